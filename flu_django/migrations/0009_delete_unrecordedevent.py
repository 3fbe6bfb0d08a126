from typing import Any

from django.db import migrations

SETTLED = 2


def move_to_outbox(apps: Any, schema_editor: Any) -> None:
    """These were confirmed, and wait for the history. As repeats, they keep the sequences that their bodies have."""
    quote = schema_editor.quote_name
    outbox, unrecorded, key = map(quote, ("flu_django_outboxevent", "flu_django_unrecordedevent", "key"))
    if schema_editor.connection.vendor == "postgresql":  # A relay must not add a row between the copy and the drop.
        schema_editor.execute(f"LOCK TABLE {unrecorded}")
    schema_editor.execute(
        f"INSERT INTO {outbox} (event_id, routing_key, {key}, body, size, notes, state)"
        f" SELECT event_id, routing_key, NULLIF({key}, ''), body, LENGTH(body), '{{\"repeat\": true}}', {SETTLED}"
        f" FROM {unrecorded} ORDER BY id"
    )


class Migration(migrations.Migration):
    dependencies = [
        ("flu_django", "0008_one_delivery"),
    ]

    operations = [
        migrations.RunPython(
            move_to_outbox, migrations.RunPython.noop, atomic=False, hints={"model_name": "unrecordedevent"}
        ),
        migrations.DeleteModel(name="UnrecordedEvent"),
    ]
