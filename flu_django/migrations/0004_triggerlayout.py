from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("flu_django", "0003_deferredevent")]

    operations = [
        migrations.CreateModel(
            name="TriggerLayout",
            fields=[
                ("digest", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("description", models.TextField()),
            ],
            options={"default_permissions": ()},
        ),
    ]
