from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

from flu_django.models.clock import UtcNow


def remember_the_last_id(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """Until now the id was the sequence. A row that is inserted and deleted again tells it on every database."""
    alias = schema_editor.connection.alias
    outbox = apps.get_model("flu_django", "OutboxEvent").objects.using(alias)
    last_id = outbox.create(event_id="", routing_key="", body=b"").id
    outbox.filter(id=last_id).delete()
    highest = apps.get_model("flu_django", "HighestSequence").objects.using(alias)
    highest.create(sequence=last_id, offset=0, reached_at=UtcNow())


class Migration(migrations.Migration):
    dependencies = [("flu_django", "0001_initial")]

    operations = [
        migrations.CreateModel(
            name="HighestSequence",
            fields=[
                ("sequence", models.BigIntegerField(primary_key=True, serialize=False)),
                ("offset", models.BigIntegerField()),
                ("reached_at", models.DateTimeField()),
            ],
            options={"default_permissions": ()},
        ),
        # Atomic on MySQL too, where a migration is not, so that no relay sees the row.
        migrations.RunPython(
            remember_the_last_id, migrations.RunPython.noop, atomic=True, hints={"model_name": "outboxevent"}
        ),
    ]
