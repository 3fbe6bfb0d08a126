"""Checks that django-tenants keeps the package's tables in the public schema, and in no other."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections

from flu_django.advice import manage
from flu_django.conf.rules import Problem

_MAKE_TABLES = (
    "If the public schema lacks its tables, run "
    f"{manage('migrate_schemas', '--shared', 'flu_django', 'zero', '--fake')} "
    f"and then {manage('migrate_schemas', '--shared')}."
)
MOVE_ROWS = (
    "Tables that tenants already have go on hiding events: copy their rows to the public schema and drop them, "
    "with the SQL in docs/how-to/use-django-tenants.md."
)


def check_tenant_apps() -> Iterator[Problem]:
    if tenant_connection() is None:
        return
    lists = _app_lists()
    shared = next(iter(lists))
    holding = [name for name, listed in lists.items() if _names_us(listed)]
    if misplaced := " and ".join(name for name in holding if name != shared):
        way_out = f"Keep it in {shared} alone." if shared in holding else f"Move it to {shared}. {_MAKE_TABLES}"
        yield Problem(
            "E010",
            f"flu_django is in {misplaced}, so its outbox and its abandoned events are kept in each tenant's schema, "
            "where neither a sender nor `flu status` looks.",
            f"{way_out} {MOVE_ROWS}",
        )
    elif not holding:
        yield Problem(
            "E010",
            f"flu_django is not in {shared}, so django-tenants makes none of its tables.",
            f"Add it to {shared}. {_MAKE_TABLES}",
        )


@contextlib.contextmanager
def public_schema() -> Iterator[None]:
    """For asking a router about our tables, since that of django-tenants answers for the current schema. No query."""
    if (connection := tenant_connection()) is None:
        yield
        return
    before = connection.tenant, connection.include_public_schema
    connection.set_schema_to_public()
    try:
        yield
    finally:
        connection.set_tenant(*before)


def is_in_tenant() -> bool:
    connection = tenant_connection()
    return connection is not None and connection.schema_name != public_schema_name()


def public_schema_name() -> str:
    return getattr(settings, "PUBLIC_SCHEMA_NAME", "public")


def tenant_connection() -> Any:
    """None without django-tenants. It is known by its backend, since its settings' names could be anyone's."""
    alias = getattr(settings, "TENANT_DB_ALIAS", DEFAULT_DB_ALIAS)
    return connections[alias] if alias in connections and hasattr(connections[alias], "set_tenant") else None


def _app_lists() -> dict[str, Sequence[str]]:
    """The lists that the router reads, by name. That of the public schema comes first."""
    if not getattr(settings, "HAS_MULTI_TYPE_TENANTS", False):
        return {name: getattr(settings, name, ()) for name in ("SHARED_APPS", "TENANT_APPS")}
    types, public = getattr(settings, "TENANT_TYPES", {}), public_schema_name()
    return {f"TENANT_TYPES[{name!r}]['APPS']": types.get(name, {}).get("APPS", ()) for name in (public, *types)}


def _names_us(listed: Sequence[str]) -> bool:
    """In either of the spellings that the router accepts."""
    config = apps.get_app_config("flu_django")
    return config.name in listed or f"{config.__module__}.{type(config).__name__}" in listed
