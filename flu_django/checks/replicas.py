"""Checks of what would keep a replica from taking its events in any order."""

from collections.abc import Iterator
from typing import Any

from django.db import router
from django.db.models import ForeignKey

from flu_django.capture.build.relations import relation_of
from flu_django.capture.meta import AnyField, takes_time
from flu_django.checks.tenants import public_schema
from flu_django.conf.rules import Problem, suggest
from flu_django.models.replicas import ReplicaRow
from flu_django.replicas.mapping import Replica, replicas


def check_replicas() -> Iterator[Problem]:
    for replica in replicas.values():
        yield from _check_names(replica)
        yield from _check_constraints(replica)
        yield from _check_own_fields(replica)
        yield from _check_links(replica)
        with public_schema():
            is_admitted = router.allow_migrate_model(replica.using, ReplicaRow)
        if not is_admitted:
            yield Problem(
                "E017",
                f"The replica {replica.label} is on database {replica.using!r}, but a router keeps the tables for its "
                "bookkeeping out of that.",
                f"Let allow_migrate() admit the app 'flu_django' there, and run: migrate --database {replica.using}",
            )


def _check_names(replica: Replica) -> Iterator[Problem]:
    fields = [*replica.model._meta.concrete_fields, *replica.model._meta.many_to_many]
    known = {name for field in fields for name in (field.name, field.attname)}
    for name in replica.fields:
        if name not in known:
            hint = suggest(name, [field.name for field in fields])
            yield Problem(
                "E013",
                f"The replica {replica.label} names {name!r} in fields, but has no such field.",
                f"{hint} The replica's name goes on the left, and the source's on the right.",
            )
    for field in filter(replica.is_own, replica.key_fields):
        yield Problem(
            "E013",
            f"{replica.label}.{field.name} is the primary key, which always holds the source's key.",
            f"Take {field.name!r} out of fields.",
        )


def _check_constraints(replica: Replica) -> Iterator[Problem]:
    keys = [field for field in (*replica.key_fields, *replica.columns) if _is_constrained(field)]
    for relation in replica.relations.values():
        ends = [end for end in relation.ends if _is_constrained(end)]
        keys += [relation.field] if ends and relation.through._meta.auto_created else ends
    for field in keys:
        yield Problem(
            "E014",
            f"{field.model._meta.label}.{field.name} has a constraint, so the replica {replica.label} would refuse an "
            "event that comes before the row that it points at.",
            "Give it db_constraint=False, and make a migration.",
        )


def _check_own_fields(replica: Replica) -> Iterator[Problem]:
    own = [field for field in replica.model._meta.concrete_fields if replica.is_own(field) and not field.primary_key]
    for relation in replica.relations.values():
        fields = relation.through._meta.concrete_fields
        own += [field for field in fields if field not in relation.ends and not field.db_returning]
    for field in own:
        if not _is_optional(field):
            yield Problem(
                "E015",
                f"No event fills {field.model._meta.label}.{field.name}, and it has no default, so the replica "
                f"{replica.label} cannot insert a row.",
                "Give it a default, or null=True.",
            )


def _check_links(replica: Replica) -> Iterator[Problem]:
    for field in replica.links:
        relation = relation_of(field)
        if not relation or relation.content_type or [relation.owner_key] != replica.key_fields:
            yield Problem(
                "E016",
                f"{replica.label}.{field.name} keeps its links in a way that a replica cannot write.",
                f"Use a plain ManyToManyField, or make it the replica's own: fields={{{field.name!r}: None}}.",
            )


def _is_constrained(field: Any) -> bool:
    return isinstance(field, ForeignKey) and bool(field.db_constraint)  # type: ignore[attr-defined]


def _is_optional(field: AnyField) -> bool:
    has_default = field.has_default() or field.has_db_default() or (field.blank and field.empty_strings_allowed)
    return bool(field.null or field.generated or takes_time(field, on_insert=True) or has_default)
