"""A copy of tables that is made from their events alone."""

import datetime as dt
import json
from decimal import Decimal


def on_the_wire(field, value):
    """A column's value as docs/reference/wire-format.md spells it."""
    match value:
        case None | bool() | int() | float() | str() | list() | dict():
            return value
        case dt.datetime():
            return value.astimezone(dt.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        case dt.date():
            return value.isoformat()
        case Decimal():
            return f"{value:.{field.decimal_places}f}"
    stored = field.get_prep_value(value)
    return json.loads(json.dumps(stored, default=str))


class Copy:
    def __init__(self, tables):
        """`tables` maps an entity's name to the queryset of its rows."""
        self._tables = tables
        self._rows = {}
        self._links = set()

    def follow(self, events):
        """Applies the new events, compares the copy with the tables, and returns those events."""
        taken = events.take()
        for event in taken:
            self._apply(event)
        stored = dict(self._stored_rows())
        assert self._rows.keys() == stored.keys()
        for identity, row in stored.items():
            assert self._rows[identity] == row, identity
        assert self._links == set(self._stored_links())
        return taken

    def _apply(self, event):
        identity = (event.entity_name, event.entity_id)
        assert event.entity_name in self._tables, event
        assert (identity in self._rows) == (event.action != "create"), event
        if event.action == "destroy":
            del self._rows[identity]
            return
        # A change of these alone makes no event, so no copy can keep up with them.
        automatic = {field.attname for field in self._fields(event.entity_name) if getattr(field, "auto_now", False)}
        row = self._rows.setdefault(identity, {})
        assert event.changes or event.data["relations"], event
        for name in set(event.data.get("nulls", ())) - automatic:
            assert event.action == "create" and name not in event.changes, (event, name)
            row[name] = None
        for name in event.changes.keys() - automatic:
            before, after = event.changes[name]
            assert before == (None if event.action == "create" else row[name]), (event, name)
            assert before != after, (event, name)
            row[name] = after
        for name, relation in event.data.get("relations", {}).items():
            added, removed = ({(*identity, name, pk) for pk in relation[side]} for side in ("added", "removed"))
            assert removed <= self._links, event
            assert not added & self._links, event
            self._links = (self._links | added) - removed

    def _fields(self, entity):
        return self._tables[entity].model._meta.concrete_fields

    def _stored_rows(self):
        for entity, rows in self._tables.items():
            fields = [field for field in self._fields(entity) if not getattr(field, "auto_now", False)]
            for pk, *values in rows.values_list("pk", *(field.attname for field in fields)):
                shown = map(on_the_wire, fields, values)
                yield (entity, pk), {field.attname: value for field, value in zip(fields, shown, strict=True)}

    def _stored_links(self):
        for entity, rows in self._tables.items():
            for field in rows.model._meta.many_to_many:
                for pk, target in rows.values_list("pk", field.name):
                    if target is not None:
                        yield entity, pk, field.name, target
