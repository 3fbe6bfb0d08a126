"""Reads an event in the names of a replica."""

import logging
from functools import cache, lru_cache
from typing import Any

from flu_django.capture.meta import AnyField, Key
from flu_django.events.event import Event
from flu_django.events.names import FILTERED
from flu_django.replicas.mapping import Replica, source_name
from flu_django.replicas.merging import Delta
from flu_django.replicas.values import Keys, converter

logger = logging.getLogger("flu_django")


class Translator:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.keys = Keys(replica.key_fields, replica.using)
        # By a column's attribute, and by a many-to-many field's name.
        self.converters = {field.attname: converter(field, replica.using) for field in replica.columns}
        self.targets = {name: Keys([each.target], replica.using) for name, each in replica.relations.items()}
        # Events name few different sets of fields.
        self._match = lru_cache(maxsize=1024)(self._match_anew)

    def read(self, event: Event) -> tuple[Key, Delta]:
        """Raises MisfitError over a key. A value is converted only if it turns out to be the newest."""
        action = event.name.partition(" ")[0]
        if event.sequence is None:
            _warn_of_no_sequence(self._replica)
        key = self.keys.read(event.entity_id)
        if action == "destroy":
            return key, Delta(action, event.sequence, {}, [])
        sent = {name: pair[1] for name, pair in event.changes.items()}
        sent.update(dict.fromkeys(event.data.get("nulls") or ()))
        matches = self._match(tuple(sent))
        values = {attname: value for attname, name in matches if (value := sent[name]) != FILTERED}
        if action == "create" and len(values) < len(self.converters) and event.key:  # flu-rails leaves nulls out.
            for field in self._replica.columns:
                if field.attname not in values:
                    _warn_of_no_value(self._replica, field)
        return key, Delta(action, event.sequence, values, self._links(event.relations) if event.relations else [])

    def _match_anew(self, sent: tuple[str, ...]) -> list[tuple[str, str]]:
        columns = self._replica.columns.items()
        return [(field.attname, name) for field, names in columns if (name := source_name(names, sent))]

    def _links(self, relations: dict[str, Any]) -> list[tuple[str, str, bool]]:
        links = []
        for field, names in self._replica.links.items():
            if (name := source_name(names, relations)) and (targets := self.targets.get(field.name)):
                for side, is_linked in (("removed", False), ("added", True)):
                    shown = [each for each in relations[name].get(side, ()) if each != FILTERED]
                    links += [(field.name, targets.text(targets.read(each)), is_linked) for each in shown]
        return links


translator_of = lru_cache(maxsize=1024)(Translator)


@cache  # Once.
def _warn_of_no_sequence(replica: Replica) -> None:
    logger.warning(
        "Events for the replica %s have no sequence, so they are applied as they come, and one that is late can undo "
        "a newer one. If %r uses flu_django, upgrade it.",
        replica.label,
        replica.emitter,
    )


@cache
def _warn_of_no_value(replica: Replica, field: AnyField) -> None:
    logger.warning(
        "A create of %r has no value for %s.%s, or a masked one, so the field stays as it is. If the source calls it "
        "something else, say so in the replica's fields; if it is the replica's own, map it to None there.",
        replica.entity,
        replica.label,
        field.name,
    )
