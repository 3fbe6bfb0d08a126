"""A trigger's row in the outbox: the SQL that writes it, and its reader.

Its routing key is the digest of its layout. Its body is PostgreSQL's eight bytes for the time, and then these, in
UTF-8 and parted by SEPARATOR: the statement's comment, the positions of the slots whose columns were missing, the
action, and one or more records. A record is a JSON object of slots, without those that are null.
"""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from flu_django.capture.triggers import comments
from flu_django.capture.triggers.layouts import Layout, Slot
from flu_django.delivery import origins
from flu_django.events.values import to_json

# JSON holds no control character of this kind as it is.
SEPARATOR = "\x1e"

# A create and a destroy have the row as their record. An update has it before and after, with no more than its changes
# and its context. A change of links has their owner, and then a record for each link, which starts with + or -.
CREATE, UPDATE, DESTROY, LINKS = "create", "update", "destroy", "links"
# The owner of these links has no row yet, so its record has the key alone.
EARLY_LINKS = "early links"
# The links could not be read. In the place of a record it has the SQLSTATE.
UNREAD_LINKS = "unread links"

_TIME_BYTES = 8
_MICROSECONDS_TO_2000 = 946_684_800_000_000


class Recorded(NamedTuple):
    microseconds: int
    comment: str
    missing: str
    action: str
    records: list[str]


def parse_body(body: bytes) -> Recorded:
    comment, missing, action, *records = body[_TIME_BYTES:].decode().split(SEPARATOR)
    microseconds = int.from_bytes(body[:_TIME_BYTES], signed=True) + _MICROSECONDS_TO_2000
    return Recorded(microseconds, comment, missing, action, records)


def salvage(body: bytes) -> list[Any]:
    """Whatever is JSON in a body that cannot be built, as an event may show it."""
    found = []
    for part in body[_TIME_BYTES:].split(SEPARATOR.encode()):
        try:
            found.append(to_json(json.loads(part.lstrip(b"+-"))))
        except (ValueError, RecursionError):
            continue
    return found


def literal(text: str) -> str:
    """It means the same whatever `standard_conforming_strings` is."""
    quoted = text.replace("'", "''")
    escaped = quoted.replace("\\", r"\\").replace("\n", r"\n").replace(SEPARATOR, r"\x1e")
    return f"'{quoted}'" if escaped == quoted else f"E'{escaped}'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def entry_sql(position: int, slot: Slot, value: str, disguise: str = "0") -> str:
    """A slot's key and value, or NULL. A masked slot has `disguise` for any value that is not null."""
    key = literal(f'"{position}":')
    if slot.masked:
        is_set = f"to_json({value})::text <> 'null'" if slot.form == "json" else f"num_nonnulls({value}) = 1"
        return f"CASE WHEN {is_set} THEN {key} || ({disguise})::text END"
    return f"{key} || to_json({value}{slot.written_as and '::' + slot.written_as})::text"


def array_sql(items: Iterable[str]) -> str:
    return "ARRAY[" + ",".join(f"\n            {item}" for item in items) + "]"


def record_sql(entries: Iterable[str]) -> str:
    return f"'{{' || array_to_string({array_sql(entries)}, ',') || '}}'"


def joined_sql(*parts: str) -> str:
    return f" || {literal(SEPARATOR)} || ".join(parts)


DECLARATIONS = """\
    stamp text := encode(timestamptz_send(statement_timestamp()), 'hex');
    told text := current_setting('flu.comment', true);
    missing text := '';
    changes text[];
    change text;
    written bytea;"""

# Each call of current_query() copies the whole statement, which would take quadratic time over a bulk insert. So the
# comment is kept in a setting, with the time of its statement, until the transaction ends.
READ_COMMENT = f"""\
    IF told IS NULL OR NOT starts_with(told, stamp) THEN
        told := split_part(current_query(), {literal(comments.OPENING)}, -1);
        told := CASE WHEN told ~ '{comments.REST_PATTERN}' THEN told ELSE '' END;
        told := set_config('flu.comment', stamp || told, true);
    END IF;"""


def is_muted_sql(marks: Iterable[str]) -> str:
    found = " OR ".join(f"strpos(told, '{mark}') > 0" for mark in marks)
    return f"strpos(told, '{comments.MARK}') > 0 AND ({found})"


def store_sql(outbox: str, layout: Layout) -> str:
    """Writes a row for each of `changes`. The sender derives the event's id, since a random one is costly here."""
    text = joined_sql("substr(told, 17)", "missing", "change")
    origin = f"left(split_part(told, '{comments.ORIGIN}', 2), {origins.LENGTH})"
    return f"""\
    FOREACH change IN ARRAY coalesce(changes, '{{}}') LOOP
        written := timestamptz_send(clock_timestamp()) || convert_to({text}, 'UTF8');
        INSERT INTO {outbox} (event_id, routing_key, body, size, origin)
        VALUES ('', '{layout.digest}', written, length(written), {origin});
    END LOOP;"""
