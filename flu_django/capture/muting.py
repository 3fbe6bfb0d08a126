"""Blocks of code whose writes make no events."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar, Token
from typing import Self

from django.db.models import Model

from flu_django.events.blocks import Block
from flu_django.exceptions import ConfigurationError

# `object` stands for everything: all models, and manual and request events too.
_muted: ContextVar[tuple[type, ...]] = ContextVar("flu_muted", default=())


def mutes_anything() -> bool:
    return bool(_muted.get())


def is_muted(*models: type) -> bool:
    """Whether everything is muted, or any of these models."""
    return bool(classes := _muted.get()) and any(issubclass(model, classes) for model in (object, *models))


def muted_by_application() -> list[type[Model]]:
    """The models that open `muted()` blocks name."""
    return [each for each in _muted.get() if each is not Model and issubclass(each, Model)]


@contextlib.contextmanager
def muted_models() -> Iterator[None]:
    """No events from ORM capture. Manual events still go, and so do those of triggers."""
    token = _muted.set((*_muted.get(), Model))
    try:
        yield
    finally:
        _muted.reset(token)


class muted(Block[None]):
    """No events inside from these models and their subclasses or, given none, from anything."""

    def __init__(self, *models: type[Model]) -> None:
        if not all(isinstance(model, type) and issubclass(model, Model) for model in models):
            raise ConfigurationError("muted() takes model classes. As a decorator, write @muted() or @muted(Order).")
        self._models = models
        self._tokens: list[Token[tuple[type, ...]]] = []

    def fresh(self) -> Self:
        return type(self)(*self._models)

    def __enter__(self) -> None:
        # A proxy shares its entity with the concrete model.
        classes = tuple(model._meta.concrete_model or model for model in self._models) or (object,)
        self._tokens.append(_muted.set(_muted.get() + classes))

    def __exit__(self, *exc_info: object) -> None:
        _muted.reset(self._tokens.pop())
