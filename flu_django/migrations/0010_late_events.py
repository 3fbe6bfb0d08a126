from typing import Any

from django.conf import settings
from django.db import migrations, models


def name_lanes(apps: Any, schema_editor: Any) -> None:
    """As workers have chosen them so far, from each queue's options."""
    rows = apps.get_model("flu_django", "DeferredEvent").objects.using(schema_editor.connection.alias)
    rows.update(lane=models.F("queue_digest"))
    for queue, options in getattr(settings, "FLU", {}).get("QUEUES", {}).items():
        if not options.get("ordered", True):
            rows.filter(queue=queue).update(lane=models.F("digest"))
        elif options.get("concurrency", 1) > 1:
            rows.filter(queue=queue).update(lane=models.F("key_digest"))


class Migration(migrations.Migration):
    dependencies = [
        ("flu_django", "0009_delete_unrecordedevent"),
    ]

    operations = [
        migrations.AddField(
            model_name="abandonedevent",
            name="overtaken_by",
            field=models.CharField(blank=True, db_default="", default="", max_length=255),
        ),
        migrations.AddField(
            model_name="parkedevent",
            name="overtaken_by",
            field=models.CharField(blank=True, db_default="", default="", max_length=255),
        ),
        migrations.AddField(
            model_name="parkedevent",
            name="retried_at",
            field=models.DateTimeField(db_index=True, null=True),
        ),
        migrations.AddField(
            model_name="deferredevent",
            name="lane",
            field=models.CharField(db_default="", max_length=32),
        ),
        migrations.RemoveIndex(model_name="deferredevent", name="flu_deferred_by_lane"),
        migrations.RemoveIndex(model_name="deferredevent", name="flu_deferred_by_queue"),
        migrations.RunPython(name_lanes, migrations.RunPython.noop, hints={"model_name": "deferredevent"}),
        migrations.AddIndex(
            model_name="deferredevent",
            index=models.Index(fields=["lane", "id"], name="flu_deferred_in_lane"),
        ),
    ]
