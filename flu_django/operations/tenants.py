"""For `flu doctor`: tables that a former layout of django-tenants has left in tenants' schemas."""

from collections.abc import Iterator

from flu_django.checks.tenants import MOVE_ROWS, public_schema_name, tenant_connection
from flu_django.events.printing import shorten
from flu_django.models import OutboxEvent
from flu_django.operations.findings import Finding


def examine_tenants() -> Iterator[Finding]:
    if (connection := tenant_connection()) is None:
        return
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT schemaname FROM pg_tables WHERE tablename = %s AND schemaname <> %s ORDER BY 1",
            [OutboxEvent._meta.db_table, public_schema_name()],
        )
        schemas = ", ".join(schema for (schema,) in cursor.fetchall())
    if schemas:
        text = f"These schemas have an outbox of their own, which no sender reads: {shorten(schemas, 200)}."
        yield Finding("failure", "tenants", text, MOVE_ROWS)
