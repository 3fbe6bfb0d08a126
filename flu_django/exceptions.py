"""Every error that the package raises or hands to a callback, and those that a handler may raise."""

import math
from datetime import timedelta

from django.core.exceptions import ImproperlyConfigured


class FluError(Exception):
    """Root of every error that the package raises."""


class ConfigurationError(FluError, ImproperlyConfigured):
    """A setting, or an option of a decorator, is wrong."""


class InvalidEventError(FluError, ValueError):
    """An event cannot be written in, or read from, the wire format."""


class MissingFieldError(FluError, KeyError):
    """An event was asked about a field that it does not carry."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote the sentence.


class OutageError(FluError):
    """The broker cannot be reached, or does not answer."""


class RefusedError(FluError):
    """The broker answered, and would not take the event."""


class Retry(FluError):
    """Raise it in a handler to be called again after so many seconds, or the usual delay. It spends an attempt."""

    def __init__(self, after: float | timedelta | None = None) -> None:
        super().__init__(after)
        if isinstance(after, timedelta):
            after = after.total_seconds()
        if after is not None and (not isinstance(after, int | float) or math.isnan(after)):
            raise ConfigurationError(f"Retry() takes a number of seconds, a timedelta or None, not {after!r:.80}.")
        self.after = after and max(after, 0)

    def __str__(self) -> str:
        return "The handler asked for a retry" + ("." if self.after is None else f" after {self.after} s.")


class Park(FluError):
    """Raise it in a handler to have the event parked at once. An operator reads why."""

    def __init__(self, why: str = "The handler gave no reason.") -> None:
        super().__init__(why)
