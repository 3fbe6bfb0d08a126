from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("flu_django", "0006_replicas"),
    ]

    operations = [
        migrations.CreateModel(
            name="QueuePrefetch",
            fields=[
                ("digest", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("size", models.IntegerField()),
                ("worker", models.CharField(max_length=32)),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
