"""A broker's URL and its library's errors, in words that show no password."""

import contextlib
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from django.views.decorators.debug import sensitive_variables

from flu_django.conf import Settings
from flu_django.exceptions import FluError, OutageError


@contextlib.contextmanager
def as_outage(url: str, settings: Settings) -> Iterator[None]:
    """Whatever the library calls an error, the connection is of no more use."""
    try:
        yield
    except FluError:
        raise
    except Exception as error:
        raise OutageError(f"Cannot use {display_url(url)} ({describe(error, settings)}).") from None


def display_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.password is None:
        return url.partition("?")[0]
    return f"{parts.scheme}://{parts.username}:**@{parts.netloc.rpartition('@')[2]}{parts.path}"


@sensitive_variables()
def describe(error: BaseException, settings: Settings) -> str:
    """An error of the broker's library, in words that are safe to store and show."""
    text = f"{type(error).__name__}: {error}"
    passwords = [urlsplit(url).password for url in settings.broker_urls] + [settings.broker_options.get("password")]
    for password in filter(None, passwords):
        text = text.replace(password, "**").replace(unquote(password), "**")
    return text
