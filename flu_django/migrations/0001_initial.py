import django.utils.timezone
from django.db import migrations, models

import flu_django.models.clock


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="HandledEvent",
            fields=[
                ("digest", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("queue", models.CharField(max_length=255)),
                ("handler", models.CharField(max_length=255)),
                ("event_id", models.CharField(max_length=255)),
                ("handled_at", models.DateTimeField(db_index=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="LeaseRecord",
            fields=[
                ("digest", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("holder", models.CharField(max_length=32)),
                ("expires_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="OutboxEvent",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("event_id", models.CharField(max_length=36)),
                ("routing_key", models.TextField()),
                ("key", models.CharField(max_length=255, null=True)),
                ("body", models.BinaryField()),
                ("size", models.IntegerField(db_default=0)),
                ("notes", models.JSONField(null=True)),
                ("created_at", models.DateTimeField(db_default=flu_django.models.clock.UtcNow())),
                ("attempts", models.PositiveIntegerField(db_default=0)),
                ("retry_at", models.DateTimeField(null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="PausedQueue",
            fields=[
                ("digest", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("queue", models.CharField(max_length=255)),
                ("paused_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="QueueBinding",
            fields=[
                ("digest", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("application", models.CharField(max_length=255)),
                ("exchange", models.CharField(max_length=255)),
                ("queue", models.CharField(max_length=255)),
                ("pattern", models.CharField(max_length=255)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="UnfinishedAttempt",
            fields=[
                ("digest", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("count", models.PositiveIntegerField()),
                ("started_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="WorkerRecord",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("host", models.CharField(max_length=255)),
                ("pid", models.PositiveIntegerField()),
                ("role", models.CharField(max_length=16)),
                ("serves", models.JSONField()),
                ("standing_by", models.JSONField()),
                ("priority", models.IntegerField()),
                ("report", models.JSONField()),
                ("started_at", models.DateTimeField()),
                ("heartbeat_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="AbandonedEvent",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("name", models.CharField(blank=True, max_length=255)),
                ("key", models.CharField(blank=True, db_index=True, max_length=255)),
                ("routing_key", models.TextField()),
                ("body", models.BinaryField()),
                ("error", models.TextField()),
                ("attempts", models.PositiveIntegerField(default=0)),
                ("event_id", models.CharField(max_length=36, unique=True)),
                ("queue", models.CharField(blank=True, max_length=255)),
                (
                    "reason",
                    models.CharField(
                        choices=[
                            ("refused", "Refused"),
                            ("overflow", "Overflow"),
                            ("oversized", "Oversized"),
                            ("unbuildable", "Unbuildable"),
                            ("shutdown", "Shutdown"),
                        ],
                        max_length=16,
                    ),
                ),
                ("abandoned_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "permissions": [("retry_abandonedevent", "Can retry abandoned event")],
                "default_permissions": ("view", "delete"),
                "indexes": [
                    models.Index(fields=["abandoned_at", "id"], name="flu_abandoned_by_time"),
                    models.Index(fields=["reason", "abandoned_at", "id"], name="flu_abandoned_by_reason"),
                    models.Index(fields=["name", "abandoned_at", "id"], name="flu_abandoned_by_name"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Overview",
            fields=[],
            options={
                "verbose_name_plural": "overview",
                "permissions": [("pause_queue", "Can pause and resume queues")],
                "proxy": True,
                "default_permissions": ("view",),
                "indexes": [],
                "constraints": [],
            },
            bases=("flu_django.abandonedevent",),
        ),
        migrations.CreateModel(
            name="ParkedEvent",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("name", models.CharField(blank=True, max_length=255)),
                ("key", models.CharField(blank=True, db_index=True, max_length=255)),
                ("routing_key", models.TextField()),
                ("body", models.BinaryField()),
                ("error", models.TextField()),
                ("attempts", models.PositiveIntegerField(default=0)),
                ("event_id", models.CharField(blank=True, db_index=True, max_length=255)),
                ("queue", models.CharField(max_length=255)),
                ("handler", models.CharField(blank=True, max_length=255)),
                (
                    "reason",
                    models.CharField(
                        choices=[
                            ("failed", "Failed"),
                            ("crashed", "Crashed"),
                            ("undecodable", "Undecodable"),
                            ("unmatched", "Unmatched"),
                        ],
                        max_length=16,
                    ),
                ),
                ("parked_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "permissions": [("retry_parkedevent", "Can retry parked event")],
                "default_permissions": ("view", "delete"),
                "indexes": [
                    models.Index(fields=["parked_at", "id"], name="flu_parked_by_time"),
                    models.Index(fields=["reason", "parked_at", "id"], name="flu_parked_by_reason"),
                    models.Index(fields=["name", "parked_at", "id"], name="flu_parked_by_name"),
                    models.Index(fields=["queue", "parked_at", "id"], name="flu_parked_by_queue"),
                ],
            },
        ),
    ]
