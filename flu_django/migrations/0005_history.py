from django.db import migrations, models

import flu_django.models.clock


class Migration(migrations.Migration):
    dependencies = [
        ("flu_django", "0004_triggerlayout"),
    ]

    operations = [
        migrations.CreateModel(
            name="UnrecordedEvent",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("event_id", models.CharField(max_length=36, unique=True)),
                ("key", models.CharField(blank=True, max_length=255)),
                ("routing_key", models.TextField()),
                ("body", models.BinaryField()),
                ("created_at", models.DateTimeField(db_default=flu_django.models.clock.UtcNow())),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ActivityCount",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("kind", models.CharField(max_length=16)),
                ("minute", models.IntegerField()),
                ("last_at", models.FloatField()),
                ("events", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
                "constraints": [models.UniqueConstraint(fields=("kind", "minute"), name="flu_activity_by_minute")],
            },
        ),
        migrations.CreateModel(
            name="RecordedEvent",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("event_id", models.CharField(max_length=36)),
                ("name", models.CharField(max_length=255)),
                ("emitter", models.CharField(max_length=255)),
                ("key", models.CharField(blank=True, max_length=255)),
                ("request_id", models.CharField(blank=True, max_length=255)),
                ("causation_id", models.CharField(blank=True, max_length=255)),
                ("sequence", models.BigIntegerField(null=True)),
                ("occurred_at", models.DateTimeField()),
                ("body", models.BinaryField()),
            ],
            options={
                "permissions": [("replay_recordedevent", "Can replay recorded event")],
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(fields=["occurred_at", "id"], name="flu_recorded_by_time"),
                    models.Index(fields=["key", "occurred_at", "id", "emitter"], name="flu_recorded_by_key"),
                    models.Index(fields=["name", "occurred_at", "id"], name="flu_recorded_by_name"),
                    models.Index(fields=["request_id", "occurred_at", "id"], name="flu_recorded_by_request"),
                    models.Index(fields=["causation_id", "occurred_at", "id"], name="flu_recorded_by_cause"),
                ],
                "constraints": [models.UniqueConstraint(fields=("event_id",), name="flu_recorded_by_id")],
            },
        ),
    ]
