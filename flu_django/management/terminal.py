"""Reading numbers from a command line, and laying out tables."""

from argparse import ArgumentTypeError
from collections.abc import Sequence

from flu_django.operations.readable import printable


def positive_count(text: str) -> int:
    if not (text := text.strip()).isdecimal() or not 0 < int(text) < 2**63:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0.")
    return int(text)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [[title.upper() for title in header], *([printable(str(cell)) or "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
