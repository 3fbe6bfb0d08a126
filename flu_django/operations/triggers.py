"""For `flu status`, `flu doctor` and `flu triggers`: which databases may have triggers, and what is amiss there."""

from collections.abc import Iterator, Mapping

from django.db import connections, router

from flu_django.advice import command
from flu_django.capture.triggers.installing import Difference, compare
from flu_django.capture.triggers.wanted import entities_with_triggers, models_of
from flu_django.delivery.backlog import outbox_databases
from flu_django.operations.findings import Finding

_CONSEQUENCES = {
    "missing": "so its writes make no events",
    "impossible": "so its writes make no events",
    "disabled": "so its writes make no events",
    "out of date": "so its events do not follow the model, its options or its table",
    "not wanted": "so the table's writes make events that nothing asks for",
}


def trigger_databases() -> list[str]:
    return [alias for alias in outbox_databases() if connections[alias].vendor == "postgresql"]


def find_trigger_problems(alias: str) -> list[Difference]:
    """Raises if the database is down."""
    if connections[alias].vendor != "postgresql":
        return []
    return [difference for difference in compare(connections[alias]) if difference.is_reported]


def explain(alias: str, difference: Difference) -> tuple[str, str]:
    """What is wrong, and what to do about it."""
    subject, state = difference.subject, difference.state
    advice = f"Run {command('triggers', 'install', '--database', alias)}."
    # The subject may be the table of a many-to-many field, whose links are exported with their rows.
    sources = [
        entity.model._meta.label
        for entity in entities_with_triggers(alias)
        if subject in [model._meta.label for model in models_of(entity)]
    ]
    if sources and state in ("missing", "disabled"):
        advice += f" Then bring copies up to date with {command('export', *sources, '--database', alias)}."
    text = f"On database {alias!r}, the trigger of {subject} is {state}, {_CONSEQUENCES[state]}."
    return text, difference.obstacle or advice


def examine_triggers(by_database: Mapping[str, list[Difference]]) -> Iterator[Finding]:
    for alias, problems in by_database.items():
        for problem in problems:
            yield Finding(
                "warning" if problem.state == "not wanted" else "failure", "triggers", *explain(alias, problem)
            )
        if not problems and any(router.db_for_write(each.model) == alias for each in entities_with_triggers(alias)):
            yield Finding("ok", "triggers", f"Installed and current on database {alias!r}.")
