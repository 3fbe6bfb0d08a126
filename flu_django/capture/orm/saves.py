"""`save()`: it gives its statements an instance, and makes one write of those on a multi-table model's tables."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.db import connections
from django.db.models import Model

from flu_django.capture.meta import concrete, lineage
from flu_django.capture.orm.plans import active_plan
from flu_django.capture.orm.writes import Write


@dataclass
class _Save:
    instance: Model
    write: Write | None = None


_saving: ContextVar[_Save | None] = ContextVar("flu_saving", default=None)


def save_base(original: Callable[..., None], instance: Model, *args: Any, **kwargs: Any) -> None:
    model = type(instance)
    if not concrete(model)._meta.parents or not any(active_plan(model, table) for table in lineage(model)):
        return original(instance, *args, **kwargs)
    token = _saving.set(_Save(instance))
    try:
        return original(instance, *args, **kwargs)
    finally:
        _saving.reset(token)


def save_table(original: Callable[..., bool], instance: Model, *args: Any, **kwargs: Any) -> bool:
    """It runs between `pre_save` and `post_save`, so their receivers see the commit where Django puts it."""
    model, save = type(instance), _saving.get()
    table, using = _table_and_database(*args, **kwargs)
    if not (save and save.instance is instance):
        if not active_plan(model, concrete(model), using):
            return original(instance, *args, **kwargs)
        save = _Save(instance)
    save.write = save.write or Write(connections[using], model, instance)
    return save.write.run(partial(original, instance, *args, **kwargs), is_last=table is concrete(model))


def _table_and_database(
    raw: bool = False,
    cls: Any = None,
    force_insert: Any = False,
    force_update: bool = False,
    using: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[type[Model], str]:
    return cls, using
