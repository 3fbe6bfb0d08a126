"""The filters that `flu history` and `flu replay` share."""

from argparse import ArgumentParser
from typing import Any

from flu_django.history.reading import Filters
from flu_django.management.selection import moment

KEY_HELP = "The events' key, such as order:17."
IS_OFF = "History is off, so no event is being recorded. Set FLU['HISTORY_DAYS'] to turn it on."


def add_filters(parser: ArgumentParser) -> None:
    parser.add_argument("--name", help="The events' name, such as 'update order'.")
    parser.add_argument("--request", metavar="ID", help="The id of the request, task or scope that caused them.")
    parser.add_argument("--emitter", help="Their emitter, where a project has several.")
    parser.add_argument("--since", type=moment, metavar="TIME", help="An age (30m, 12h, 7d) or a date and time.")
    parser.add_argument("--before", type=moment, metavar="TIME", help="Likewise.")


def read_filters(options: dict[str, Any]) -> Filters:
    return Filters(*(options[name] for name in ("key", "name", "request", "emitter", "since", "before")))
