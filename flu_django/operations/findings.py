"""One line of what `flu doctor` reports."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "note", "warning", "failure"]
    subject: str
    text: str
    fix: str = ""
