"""Text from an event, made safe for a terminal or a page."""

import json
import re

# Control characters, line separators, surrogates, and the marks that reorder text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ESCAPE = re.compile(r"\\([bfnrt]|u[\da-f]{4})")


def printable(text: str) -> str:
    """One line, in which nothing can steer a terminal. Inside JSON, the escapes are JSON's own."""
    return _UNPRINTABLE.sub(lambda match: json.dumps(match[0])[1:-1], text)


def spellings(typed: str) -> list[str]:
    """What somebody may mean, most literal first. They may have added spaces, or pasted what `printable` made."""
    texts = [typed, typed.strip()]
    texts += [_ESCAPE.sub(lambda match: json.loads(f'"{match[0]}"'), text) for text in texts]
    return [text for text in dict.fromkeys(texts) if text]


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def printable_lines(text: str) -> str:
    return "\n".join(printable(line.expandtabs(4)) for line in text.replace("\r\n", "\n").split("\n"))
