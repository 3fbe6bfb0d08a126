"""Keeps the broker's password off Django's debug page, and out of its mails to ADMINS.

Both list the settings, and hide them only by name. Whatever filter a project uses, they show FLU through `repr`, so
the strings themselves are made discreet.
"""

import re
from collections.abc import Mapping
from typing import Any

from django.conf import settings


class _Password(str):
    def __repr__(self) -> str:
        return "'**'"


class _Url(str):
    def __repr__(self) -> str:
        """It is not parsed, since a report may be about a URL that is malformed."""
        return repr(re.sub(r"^(\w+://)?.*@", r"\1**@", self, flags=re.DOTALL).partition("?")[0])


def hide() -> None:
    if isinstance(given := getattr(settings, "FLU", None), Mapping):
        # By a part of the name, so that a misspelt key is covered too.
        settings.FLU = {
            key: _discreet(value, name) if "broker" in (name := str(key).lower()) else value
            for key, value in given.items()
        }


def _discreet(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _discreet(item, str(key).lower()) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(_discreet(item, name) for item in value)
    if isinstance(value, str) and "password" in name:
        return _Password(value)
    return _Url(value) if isinstance(value, str) and ("url" in name or "://" in value) else value
