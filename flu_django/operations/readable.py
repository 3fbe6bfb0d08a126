"""Events as text for people. Whatever an event holds, the text is safe to print."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from django.utils import timezone

from flu_django.events import wire
from flu_django.events.event import ENTITY_CHANGE, Event

# Control characters, line separators, surrogates, and the marks that reorder text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_VALUE_WIDTH = 200


class Change(NamedTuple):
    field: str
    before: str
    after: str


def printable(text: str) -> str:
    """One line, in which nothing can steer a terminal. Inside JSON, the escapes are JSON's own."""
    return _UNPRINTABLE.sub(lambda match: json.dumps(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    return "\n".join(printable(line.expandtabs(4)) for line in text.replace("\r\n", "\n").split("\n"))


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def gist(error: str, width: int = 120) -> str:
    """An error in one line: of a traceback, the one that names the exception."""
    lines = error.strip().splitlines() or [""]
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


def format_value(value: Any) -> str:
    return shorten(printable(json.dumps(value, ensure_ascii=False)), _VALUE_WIDTH)


def format_body(body: bytes) -> str:
    """Indented where it is JSON. Otherwise as it is, with escapes for bytes that are not text."""
    try:
        text = json.dumps(wire.parse(body), indent=2, ensure_ascii=False)
    except (ValueError, RecursionError):
        text = body.decode(errors="backslashreplace")
    return printable_lines(text)


def changes_of(event: Event) -> list[Change]:
    return [Change(printable(field), *map(format_value, pair)) for field, pair in event.changes.items()]


def format_event(event: Event) -> str:
    """A heading with the time, the routing key and the key, and under it a line for each thing that changed."""
    time = f"{event.timestamp.astimezone(timezone.get_current_timezone()):%H:%M:%S}"
    heading = "  ".join(filter(None, [time, event.routing_key, event.key]))
    return "\n".join([printable(heading), *(f"    {line}" for line in _details(event))])


def _details(event: Event) -> Iterator[str]:
    if event.kind != ENTITY_CHANGE:
        for name, value in event.data.items():
            if value not in (None, {}):
                yield f"{printable(name)}: {format_value(value)}"
        return
    for field, before, after in changes_of(event):
        yield {"create": f"+ {field}: {after}", "destroy": f"- {field}: {before}"}.get(
            str(event.action), f"~ {field}: {before} -> {after}"
        )
    for field, links in event.relations.items():
        for sign, side in (("+", "added"), ("-", "removed")):
            if isinstance(links, dict) and links.get(side):
                yield f"{sign} {printable(field)}: {format_value(links[side])}"
