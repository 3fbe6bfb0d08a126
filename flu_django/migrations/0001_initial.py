import django.db.models.functions.datetime
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="AbandonedEvent",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("name", models.CharField(blank=True, db_index=True, max_length=255)),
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
                        db_index=True,
                        max_length=16,
                    ),
                ),
                ("abandoned_at", models.DateTimeField(db_index=True, default=django.utils.timezone.now)),
            ],
            options={
                "permissions": [("retry_abandonedevent", "Can retry abandoned event")],
                "default_permissions": ("view", "delete"),
            },
        ),
        migrations.CreateModel(
            name="OutboxEvent",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("event_id", models.CharField(max_length=36)),
                ("routing_key", models.TextField()),
                ("key", models.TextField(null=True)),
                ("body", models.BinaryField()),
                ("notes", models.JSONField(null=True)),
                ("created_at", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("attempts", models.PositiveIntegerField(db_default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ParkedEvent",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("name", models.CharField(blank=True, db_index=True, max_length=255)),
                ("key", models.CharField(blank=True, db_index=True, max_length=255)),
                ("routing_key", models.TextField()),
                ("body", models.BinaryField()),
                ("error", models.TextField()),
                ("attempts", models.PositiveIntegerField(default=0)),
                ("event_id", models.CharField(blank=True, db_index=True, max_length=255)),
                ("queue", models.CharField(db_index=True, max_length=255)),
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
                        db_index=True,
                        max_length=16,
                    ),
                ),
                ("parked_at", models.DateTimeField(db_index=True, default=django.utils.timezone.now)),
            ],
            options={
                "permissions": [("retry_parkedevent", "Can retry parked event")],
                "default_permissions": ("view", "delete"),
            },
        ),
    ]
