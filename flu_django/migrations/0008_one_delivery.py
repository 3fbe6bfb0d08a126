from typing import Any

from django.db import migrations, models


def restore_the_last_id(apps: Any, schema_editor: Any) -> None:
    """On SQLite a table is made anew for a new column, and forgets the ids of the rows that it no longer has."""
    if schema_editor.connection.vendor == "sqlite":
        schema_editor.execute("DELETE FROM sqlite_sequence WHERE name = 'flu_django_outboxevent'")
        schema_editor.execute(
            "INSERT INTO sqlite_sequence"
            " SELECT 'flu_django_outboxevent', COALESCE(MAX(sequence - \"offset\"), 0) FROM flu_django_highestsequence"
        )


class Migration(migrations.Migration):
    dependencies = [
        ("flu_django", "0007_queueprefetch"),
    ]

    operations = [
        migrations.AddField(
            model_name="outboxevent",
            name="origin",
            field=models.CharField(db_default="", max_length=32),
        ),
        migrations.AddField(
            model_name="outboxevent",
            name="state",
            field=models.SmallIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="outboxevent",
            name="is_recorded",
            field=models.BooleanField(db_default=False),
        ),
        migrations.RunPython(
            restore_the_last_id, migrations.RunPython.noop, atomic=False, hints={"model_name": "outboxevent"}
        ),
        migrations.CreateModel(
            name="Route",
            fields=[
                ("digest", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("destination", models.CharField(max_length=8)),
                ("queue", models.CharField(blank=True, max_length=255)),
                ("declared_at", models.DateTimeField()),
                ("seen_at", models.DateTimeField()),
                ("vanished", models.CharField(blank=True, max_length=16)),
                ("lost_at", models.DateTimeField(null=True)),
                ("gap_from", models.DateTimeField(null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
