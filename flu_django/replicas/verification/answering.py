"""The replica's side. An answer has keys, digests and sequences, and none of the replica's other values."""

import base64
import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import orjson
from django.db import transaction
from django.db.models import Value

from flu_django.broker.protocol import TAP_PREFIX
from flu_django.broker.publisher import Publisher
from flu_django.capture.changes import Values
from flu_django.conf import get_settings
from flu_django.db.errors import first_line
from flu_django.events.event import Event
from flu_django.events.ids import new_id
from flu_django.events.message import Message
from flu_django.events.names import FILTERED
from flu_django.exceptions import FluError, Park
from flu_django.replicas import applying, bookkeeping
from flu_django.replicas.deltas import translator_of
from flu_django.replicas.mapping import Replica
from flu_django.replicas.merging import Delta, Sequences
from flu_django.replicas.values import MisfitError
from flu_django.replicas.verification import results
from flu_django.replicas.verification.conversation import LEFT_OVER, MISSING, Answer
from flu_django.replicas.verification.forms import DIGEST_BYTES, digest_of, own_form, shape_of
from flu_django.replicas.verification.tables import ComparedTable, links_form, range_digest

logger = logging.getLogger("flu_django")


def answer(replicas: Sequence[Replica], question: Event) -> None:
    """What goes wrong is the answer. A retry would hold up the queue for a command that may have ended."""
    if not str(reply_to := question.data.get("replyTo")).startswith(TAP_PREFIX):
        raise Park("It is not a question of `flu verify`, since it names no temporary queue for the answer.")
    send = partial(_send, str(reply_to), question)
    try:
        replica = _choose(replicas, question)
        with transaction.atomic(replica.using):
            respondent = _Respondent(replica, question)
            said = getattr(respondent, f"on_{question.data['ask']}")(**question.data["with"])
            transaction.on_commit(partial(send, said), replica.using)
    except FluError as error:
        send({"error": str(error)})
    except Exception as error:
        logger.exception("A question of `flu verify` could not be answered.")
        send({"error": f"Its consumer failed ({first_line(error)}), and has logged why."})


def _choose(replicas: Sequence[Replica], question: Event) -> Replica:
    entity, emitter = question.data["entity"], question.data["emitter"]
    for replica in replicas:
        if replica.entity == entity and emitter in (replica.emitter, None):
            return replica
    kept = ", ".join(f"{each.entity!r} from {each.emitter!r}" for each in replicas)
    raise FluError(f"It keeps no replica of {entity!r} from {emitter or question.emitter!r}, only of {kept}.")


def _send(queue: str, question: Event, said: Answer) -> None:
    body = orjson.dumps({"question": question.id, "sequence": question.sequence, **said})
    with contextlib.closing(Publisher(get_settings())) as publisher:
        outcomes = publisher.publish([Message(new_id(), queue, body, queue=queue)])
    for error in filter(None, (outcomes.outage, *outcomes.refused.values())):
        logger.warning("An answer did not reach `flu verify`, which may have ended. %s", error)


class _Respondent:
    """Each `on_` method answers one kind of question. Keys are as events show them."""

    def __init__(self, replica: Replica, question: Event) -> None:
        self._replica = replica
        self._translator = translator_of(replica)
        using, compared = replica.using, question.data["fields"]
        self._key_forms = [(field.attname, own_form(field, using)) for field in replica.key_fields]
        forms = {field.attname: own_form(field, using) for field in replica.columns}
        forms |= {name: links_form(own_form(each.target, using)) for name, each in replica.relations.items()}
        if unknown := set(compared) - set(forms):
            raise FluError(f"Its workers differ over the field {min(unknown)!r}. Try again once the deploy is over.")
        self._forms = {name: forms[name] for name in compared}
        relations = {name: each for name, each in replica.relations.items() if name in compared}
        self._table = ComparedTable(replica.model, using, [*self._key_forms, *self._forms.items()], relations)

    def on_describe(self) -> Answer:
        replica = self._replica
        return {
            "replica": replica.label,
            "emitter": replica.emitter,
            "key": list(map(shape_of, replica.key_fields)),
            "columns": {field.attname: [names, shape_of(field)] for field, names in replica.columns.items()},
            "links": {
                name: [replica.links[each.field], shape_of(each.target)] for name, each in replica.relations.items()
            },
            "highest": bookkeeping.highest_sequence(replica),
        }

    def on_range(self, after: Any, upto: Any, count: int, digest: str) -> Answer:
        """Whether the rows after one key, and up to another, are so many and have this digest."""
        table = self._table
        digests: list[bytes] = []
        for page in table.pages(table.keys.find(after), table.keys.find(upto)):
            digests += map(table.digest, page.rows)
            if len(digests) > count:
                break
        return {"equal": range_digest(digests) == digest}

    def on_keys(self, after: Any, upto: Any) -> Answer:
        """The first keys of a range. A bound that the replica's key cannot hold is no bound."""
        table = ComparedTable(self._replica.model, self._replica.using, self._key_forms, {})
        page = next(table.pages(table.keys.find(after), table.keys.find(upto)), None)
        return {"keys": [table.keys.show(table.key_of(row)) for row in page.rows] if page else []}

    def on_rows(self, keys: list[Any], digests: str) -> Answer:
        """The places of those that are not here, and of those that have another digest."""
        table, given = self._table, base64.b64decode(digests)
        wanted = list(map(table.keys.find, keys))
        own = {key: table.digest(row) for key, row in table.find(filter(None, wanted))}
        said: Answer = {"missing": [], "unequal": []}
        for place, key in enumerate(wanted):
            if key is None or key not in own:
                said["missing"].append(place)
            elif own[key] != given[place * DIGEST_BYTES : (place + 1) * DIGEST_BYTES]:
                said["unequal"].append(place)
        return said

    def on_look(self, rows: list[list[Any]]) -> Answer:
        """For each row, what differs. Each such thing has a mark, which changes when an event writes it.

        A row is its key, and then None if the source lacks it, or else its values, which may be left out as a whole.
        """
        table, replica = self._table, self._replica
        bookkeeping.lock(replica.name, replica.using)  # So that values and sequences are of one moment.
        places = {key: place for place, (shown, _) in enumerate(rows) if (key := table.keys.find(shown))}
        records = dict(zip(places, bookkeeping.load(replica, map(table.keys.text, places)), strict=True))
        marks: list[dict[str, Any]] = [{} if given is None else {MISSING: 0} for _, given in rows]
        for key, place in places.items():
            marks[place] = dict.fromkeys(marks[place], records[key].sequences.destroyed)
        for key, own in table.find(places):
            if key in places:
                given, sequences = rows[places[key]][1], records[key].sequences
                found = {LEFT_OVER: sequences.highest} if given is None else self._compare(own, given, sequences)
                marks[places[key]] = dict(found)
        return {"marks": marks}

    def on_remove(self, rows: list[list[Any]]) -> Answer:
        """Each is a key, the `key` of its events, and the marks of what the source lacks.

        It counts as removed at the sequence that `on_look` saw, so whatever has come since then stays.
        """
        changes = []
        for shown, event_key, marks in rows:
            key = self._table.keys.read(shown)
            for item, mark in marks.items():
                name, _, target = item.partition(" - ")
                delta = Delta("update", mark, {}, [(name, target, False)]) if target else Delta("destroy", mark, {}, [])
                changes.append(applying.Change(key, delta, event_key))
        applying.announce(self._replica, applying.apply_changes(self._replica, changes))
        return {}

    def on_report(self, **counts: int) -> Answer:
        counts = {name: counts[name] for name in results.COUNTS}
        results.record(results.Side.REPLICA, self._replica.label, self._replica.queue, counts)
        return {}

    def _compare(self, own: Values, given: dict[str, Any], sequences: Sequences) -> Iterator[tuple[str, Any]]:
        for name, theirs in given.items():
            if name in self._replica.relations:
                yield from self._compare_links(name, own[name], theirs, sequences)
                continue
            digest, *values = theirs
            own_digest = self._digest(name, own.get(name))
            if digest != own_digest and not any(self._would_store(name, value, own_digest) for value in values):
                yield name, sequences.fields.get(name, 0)

    def _would_store(self, name: str, value: Any, own_digest: str) -> bool:
        if value == FILTERED:  # A text that looks like the mask, and so is never stored either.
            return True
        try:
            stored = self._translator.converters[name](value)
        except MisfitError:
            return False
        return self._digest(name, None if isinstance(stored, Value) else stored) == own_digest

    def _digest(self, name: str, value: Any) -> str:
        form = self._forms[name]
        return digest_of(form(value) if form and value is not None else value).hex()

    def _compare_links(
        self, name: str, own: Sequence[Any], theirs: list[Any], sequences: Sequences
    ) -> Iterator[tuple[str, Any]]:
        targets = self._translator.targets[name]
        here = {targets.text((each,)) for each in own}
        there = {targets.text(key) if (key := targets.find(each)) else json.dumps(each) for each in theirs}
        for sign, differing in (("+", there - here), ("-", here - there)):
            yield from ((f"{name} {sign} {each}", sequences.stamp_of(name, each) // 2) for each in differing)
