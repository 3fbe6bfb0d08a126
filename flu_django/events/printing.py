"""Text from an event, made safe for a terminal or a page."""

import json
import re

# Control characters, line separators, surrogates, and the marks that reorder text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line, in which nothing can steer a terminal. Inside JSON, the escapes are JSON's own."""
    return _UNPRINTABLE.sub(lambda match: json.dumps(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    return "\n".join(printable(line.expandtabs(4)) for line in text.replace("\r\n", "\n").split("\n"))
