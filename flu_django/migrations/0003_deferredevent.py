import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("flu_django", "0002_highestsequence"),
    ]

    operations = [
        migrations.AddField(
            model_name="queuebinding",
            name="is_awaited",
            field=models.BooleanField(db_default=False),
        ),
        migrations.CreateModel(
            name="DeferredEvent",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("name", models.CharField(blank=True, max_length=255)),
                ("routing_key", models.TextField()),
                ("body", models.BinaryField()),
                ("error", models.TextField()),
                ("attempts", models.PositiveIntegerField(default=0)),
                ("digest", models.CharField(max_length=32, unique=True)),
                ("key_digest", models.CharField(max_length=32)),
                ("queue_digest", models.CharField(max_length=32)),
                ("event_id", models.CharField(max_length=255)),
                ("key", models.CharField(blank=True, max_length=255)),
                ("queue", models.CharField(max_length=255)),
                ("handler", models.CharField(blank=True, max_length=255)),
                (
                    "reason",
                    models.CharField(
                        choices=[("retry", "Retry"), ("deploy", "Deploy"), ("behind", "Behind")], max_length=16
                    ),
                ),
                ("progress", models.TextField(blank=True)),
                ("holder", models.CharField(blank=True, max_length=32)),
                ("deferred_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("published", models.FloatField()),
                ("due", models.FloatField(null=True)),
            ],
            options={
                "permissions": [("run_deferredevent", "Can run or park deferred event")],
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(fields=["key_digest", "id"], name="flu_deferred_by_lane"),
                    models.Index(fields=["queue_digest", "id"], name="flu_deferred_by_queue"),
                    models.Index(fields=["queue_digest", "due"], name="flu_deferred_by_due"),
                    models.Index(fields=["event_id"], name="flu_deferred_by_event"),
                    models.Index(fields=["key"], name="flu_deferred_by_key"),
                ],
            },
        ),
    ]
