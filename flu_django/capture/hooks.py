"""Every method of Django's that capture wraps.

Signals cannot do this job. In autocommit `post_save` comes after the commit, too late for a lock or an outbox row,
and bulk writes send no signal at all. Each hook hands an untracked model straight on.
"""

import functools
from collections.abc import Callable
from typing import Any

from django.core.serializers.base import DeserializedObject
from django.db.models import Model, QuerySet
from django.db.models.deletion import Collector
from django.db.models.sql import DeleteQuery, UpdateQuery

from flu_django.capture import deletes, inserts, saves, updates
from flu_django.capture.muting import muted


def _load_fixture(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with muted():  # Its many-to-many writes are not marked as raw.
        original(*args, **kwargs)


HOOKS: list[tuple[type, str, Callable[..., Any]]] = [
    (Model, "_save_parents", saves.save_parents),
    (Model, "_save_table", saves.save_table),
    (Model, "_do_insert", saves.do_insert),
    (Model, "_do_update", saves.do_update),
    (QuerySet, "update", updates.update),
    (UpdateQuery, "update_batch", deletes.update_batch),
    (QuerySet, "_batched_insert", inserts.batched_insert),
    (Collector, "_has_signal_listeners", deletes.has_signal_listeners),
    (Collector, "delete", deletes.delete),
    (DeleteQuery, "delete_batch", deletes.delete_batch),
    (DeserializedObject, "save", _load_fixture),
]


@functools.cache  # Once, although `ready()` runs again when a test overrides INSTALLED_APPS.
def install() -> None:
    for owner, name, hook in HOOKS:
        setattr(owner, name, _wrap(getattr(owner, name), hook))


def _wrap(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return method
