from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("flu_django", "0005_history"),
    ]

    operations = [
        migrations.CreateModel(
            name="ReplicaLock",
            fields=[
                ("digest", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("highest_sequence", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ReplicaRow",
            fields=[
                ("digest", models.UUIDField(primary_key=True, serialize=False)),
                ("replica", models.CharField(max_length=255)),
                ("key", models.CharField(blank=True, max_length=255)),
                ("sequences", models.TextField()),
                ("held", models.TextField(blank=True)),
                ("kept_since", models.FloatField(db_index=True, null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Verification",
            fields=[
                ("digest", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("side", models.CharField(choices=[("source", "Source"), ("replica", "Replica")], max_length=16)),
                ("model", models.CharField(max_length=255)),
                ("queue", models.CharField(max_length=255)),
                ("rows", models.BigIntegerField()),
                ("missing", models.BigIntegerField()),
                ("left_over", models.BigIntegerField()),
                ("different", models.BigIntegerField()),
                ("repaired", models.BigIntegerField()),
                ("finished_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
