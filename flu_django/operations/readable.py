"""Events as text for people. Whatever an event holds, the text is safe to print."""

import io
import json
import re
from bisect import bisect
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

from django.utils import timezone

from flu_django.events import wire
from flu_django.events.event import ENTITY_CHANGE, Event
from flu_django.events.printing import printable, printable_lines, shorten

_VALUE_WIDTH, _CONTEXT_WIDTH = 200, 30
_USER_KEYS = ("user", "username")


class Change(NamedTuple):
    field: str
    before: str
    after: str


class Line(NamedTuple):
    """One thing that an event says. A side that does not apply is empty."""

    # + for a value that came, - for one that went, ~ for one that changed, and nothing in an event of another kind.
    sign: str
    field: str
    before: str
    after: str


def gist(error: str, width: int = 120) -> str:
    """An error in one line: of a traceback, the one that names the exception."""
    lines = error.strip().splitlines() or [""]
    if re.fullmatch(r" +\+-+", lines[-1]):  # A group frames its own traceback, and then that of each member.
        group, *members = re.split(r"(?m)^ +\+(?:-\+)?-+ \d+ -+$", error)
        texts = [gist(re.sub(r"(?m)^ +(\| ?|\+-+$)", "", part), width) for part in (group, *members[:10])]
        return shorten(f"{texts[0]}: {'; '.join(texts[1:])}", width)
    frames = [number for number, line in enumerate(lines) if line.startswith('  File "')]
    named = (line for line in lines[frames[-1] if frames else 0 :] if line and not line.startswith(" "))
    return shorten(printable(next(named, lines[0])), width)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for size, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def ago(seconds: float | None) -> str:
    return "never" if seconds is None else f"{duration(seconds)} ago"


def format_value(value: Any) -> str:
    return _excerpt(json.dumps(value, ensure_ascii=False))


def _excerpt(text: str) -> str:
    return shorten(printable(text[: _VALUE_WIDTH + 1]), _VALUE_WIDTH)


def format_body(body: bytes, limit: int) -> tuple[str, bool]:
    """Indented where it is JSON, and otherwise with escapes for bytes that are no text. Says whether it was cut."""
    written = io.StringIO()
    try:
        for piece in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(wire.parse(body)):
            if written.write(piece) and written.tell() > limit:
                break
        text = written.getvalue()
    except (ValueError, RecursionError):
        text = body[: 4 * limit + 1].decode(errors="backslashreplace")
    return printable_lines(text[:limit]), len(text) > limit


def changes_of(event: Event) -> list[Change]:
    return [Change(printable(field), *_format_pair(*pair)) for field, pair in event.changes.items()]


def _format_pair(before: Any, after: Any) -> list[str]:
    """Long values are shown from just before where they differ, or both would look the same."""
    texts = [json.dumps(value, ensure_ascii=False) for value in (before, after)]
    start = _same_for(*texts) - _CONTEXT_WIDTH if max(map(len, texts)) > _VALUE_WIDTH else 0
    return [_excerpt(f"…{text[start:]}" if start > 0 else text) for text in texts]


def _same_for(one: str, other: str) -> int:
    """How many characters both start with."""
    return bisect(range(min(len(one), len(other))), False, key=lambda last: one[: last + 1] != other[: last + 1])


def actor_of(event: Event) -> str:
    """Who did it, as far as the metadata of its scope says. The user's name needs no label."""
    pairs = sorted(event.request_metadata.items(), key=lambda pair: pair[0] not in _USER_KEYS)
    texts = [(name, value if isinstance(value, str) else format_value(value)) for name, value in pairs if value]
    return shorten(printable(", ".join(text if name in _USER_KEYS else f"{name}: {text}" for name, text in texts)), 200)


def local_time(instant: datetime) -> str:
    return f"{instant.astimezone(timezone.get_current_timezone()):%Y-%m-%d %H:%M:%S}"


def format_event(event: Event, heading: str = "") -> str:
    """Under a heading, a line for each thing that changed. The default has the time, the routing key and the key."""
    heading = heading or "  ".join(filter(None, [local_time(event.timestamp)[-8:], event.routing_key, event.key]))
    return "\n".join([printable(heading), *(f"    {_format_line(line)}" for line in lines_of(event))])


def summarize(event: Event) -> str:
    """What it says, in one line."""
    return shorten("; ".join(_format_line(line).lstrip("~ ") for line in islice(lines_of(event), 20)), 300)


def lines_of(event: Event) -> Iterator[Line]:
    if event.kind != ENTITY_CHANGE:
        for name, value in event.data.items():
            if value not in (None, {}):
                yield Line("", printable(name), "", format_value(value))
        return
    sign = {"create": "+", "destroy": "-"}.get(str(event.action), "~")
    for field, before, after in changes_of(event):
        yield Line(sign, field, "" if sign == "+" else before, "" if sign == "-" else after)
    for field, links in event.relations.items():
        if isinstance(links, dict) and links.get("added"):
            yield Line("+", printable(field), "", format_value(links["added"]))
        if isinstance(links, dict) and links.get("removed"):
            yield Line("-", printable(field), format_value(links["removed"]), "")


def _format_line(line: Line) -> str:
    return f"{line.sign} {line.field}: {' -> '.join(filter(None, [line.before, line.after]))}".lstrip()
