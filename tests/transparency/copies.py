"""What a consumer can know of the tables."""

from flu_django.capture.triggers.building import build_rows
from flu_django.delivery.rows import is_unbuilt
from flu_django.delivery.table import OutboxTable
from flu_django.events.wire import decode
from flu_django.models import OutboxEvent
from tests.transparency.twins import run


class Outbox:
    """Reads the events that wait in the outbox, in its order."""

    def __init__(self):
        self._last = 0

    def take(self):
        waiting = OutboxEvent.objects.filter(id__gt=self._last)
        if not (ids := list(waiting.values_list("id", flat=True))):
            return []
        self._last, rows = max(ids), OutboxTable(waiting.db).read(ids)
        built = build_rows(waiting.db, list(filter(is_unbuilt, rows)))
        assert not any(message.fault for message in built.values() if message), built
        return [decode(bytes(each.body)) for row in rows if (each := built.get(row.id, row))]


class Copy:
    """Made from events alone. It refuses one that does not follow from those before it."""

    def __init__(self, rows=()):
        self.rows = dict(rows)
        self.links = set()

    def apply(self, events):
        for event in events:
            self._apply(event)
        return self

    def _apply(self, event):
        identity = (event.entity_name, event.entity_id)
        relations = event.data.get("relations", {})
        context = f"{event.name} {event.data}, over {self.rows.get(identity)}"
        assert (identity in self.rows) == (event.action != "create"), context
        assert event.changes or relations, context
        row = self.rows.setdefault(identity, {})
        for name, (before, after) in event.changes.items():
            assert row.pop(name, None) == before != after, context
            if after is not None:
                row[name] = after
        for relation in relations.values():
            added, removed = ({(event.entity_id, pk) for pk in relation[side]} for side in ("added", "removed"))
            assert removed <= self.links, context
            assert not added & self.links, context
            self.links = (self.links | added) - removed
        if event.action == "destroy":
            del self.rows[identity]


def rows_of(connection, *models):
    """The tables, in the form of a copy's rows."""
    found = {}
    for model in models:
        names = [field.column for field in model._meta.concrete_fields]
        for values in run(connection, f"SELECT {', '.join(names)} FROM {model._meta.db_table}"):
            row = {name: value for name, value in zip(names, values, strict=True) if value is not None}
            found[model._meta.model_name, row["id"]] = row
    return found


def summary(events, *names):
    """Each event's action and key, and its changes of the named fields. The rows of one write come in any order."""
    told = [(event.action, event.entity_id, *map(event.changes.get, names)) for event in events]
    return sorted(told, key=lambda each: each[1])
