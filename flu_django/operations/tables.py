"""For `flu doctor`: what keeps capture from seeing all that happens in the tracked tables."""

from collections.abc import Iterator

from django.db import Error, connections, router
from django.db.models import Model

from flu_django.capture.build.methods import has_hooks
from flu_django.capture.build.registry import tracked_entities
from flu_django.capture.meta import lineage
from flu_django.capture.orm.plans import plan_of
from flu_django.capture.orm.tables import Table, table_of
from flu_django.db.errors import first_line
from flu_django.operations.findings import Finding

_WATCH = "Put such writes in flu.watch(), with a queryset of the rows that they change."


def examine_tables() -> Iterator[Finding]:
    findings: list[Finding] = []
    for alias, models in _tracked_tables().items():
        try:
            tables = [table_of(model, connections[alias], fresh=True) for model in models]
        except Error as error:
            text = f"Database {alias!r} cannot be read: {first_line(error)}"
            findings.append(Finding("failure", "tables", text, f"Start it, or check DATABASES[{alias!r}]."))
            continue
        findings += [finding for table in tables for finding in _examine(table)]
        if not connections[alias].features.can_return_rows_from_bulk_insert:
            text = f"Database {alias!r} does not return keys, so bulk_create makes no events for rows that lack one."
            findings.append(Finding("note", "tables", text, "Set the key, or a unique field, in Python."))
    yield from findings or [Finding("ok", "tables", "Capture can read and lock each tracked table.")]


def _tracked_tables() -> dict[str, list[type[Model]]]:
    """By database."""
    found: dict[str, list[type[Model]]] = {}
    for entity in tracked_entities():
        alias = router.db_for_write(entity.model)
        if has_hooks(entity, alias) and entity.model._meta.required_db_vendor in (None, connections[alias].vendor):
            found.setdefault(alias, []).extend([*lineage(entity.model), *(each.through for each in entity.relations)])
    return {alias: list(dict.fromkeys(models)) for alias, models in found.items()}


def _examine(table: Table) -> Iterator[Finding]:
    label, traits, migrate = table.model._meta.label, table.traits, "Run migrate, or grant this role SELECT on it."
    if not table.is_readable:
        text = f"The table of {label} is missing, or closed to this role, so its writes make no events."
        yield Finding("warning", "tables", text, migrate)
        return
    if missing := table.missing & plan_of(table.model, table.model).needs["create"]:
        text = f"Events of {label} go without {', '.join(sorted(missing))}, which cannot be read from its table."
        yield Finding("warning", "tables", text, f"{migrate} Or name that in exclude.")
    if not traits.locks and table.connection.vendor == "mysql":
        text = f"The table of {label} has neither row locks nor rollbacks, so its events can be false."
        yield Finding("warning", "tables", text, f"Run: ALTER TABLE {table.sql} ENGINE=InnoDB")
    elif not traits.locks and traits.is_view:
        text = f"The view of {label} cannot be locked, so two writers of one row can report stale former values."
        yield Finding("warning", "tables", text, "Track a model of the table beneath it, and write through that.")
    elif traits.rewrites:
        text = f"{label} has a trigger, a rule or a view. What that does to other rows than the written has no event."
        yield Finding("note", "tables", text, _WATCH)
    if traits.has_row_security:
        text = f"{label} has row security. A row that this role may write but not read makes a warning, and no event."
        yield Finding("note", "tables", text, "Let the SELECT policy cover each row that the role writes.")
