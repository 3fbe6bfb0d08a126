"""The package's own receivers: they turn what the hooks saw into events, and hand those to delivery."""

from typing import Any

from django.db import connections
from django.db.models import Model

from flu_django.capture.build.events import build_events, draft_event
from flu_django.capture.build.registry import entity_of
from flu_django.capture.changes import Change
from flu_django.delivery.pending import enqueue
from flu_django.signals import connect_first, rows_changed, rows_deleting


def enqueue_events(sender: type[Model], using: str, changes: list[Change], **kwargs: Any) -> None:
    if entity := entity_of(sender):
        enqueue(connections[using], build_events(entity, changes, using))


def draft_ahead(sender: type[Model], using: str, changes: list[Change], **kwargs: Any) -> None:
    """Ask the user's functions now, while the rows that they may read are all there."""
    if entity := entity_of(sender):
        for change in changes:
            change.note = draft_event(entity, change, using)


def connect() -> None:
    rows_deleting.connect(draft_ahead)
    # Ahead of receivers that were connected as the models loaded: what those write must follow its cause.
    connect_first(rows_changed, enqueue_events)
