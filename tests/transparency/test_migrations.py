"""A data migration may import a real model, and so write to it before the outbox has a table."""

import pytest

from tests.support import servers
from tests.support.scratch import ScratchDatabase

MODELS = """
from django.db import models

import flu_django as flu


@flu.track
class Shelf(models.Model):
    id = models.IntegerField(primary_key=True)
"""

MIGRATION = """
from django.db import migrations, models


def fill(apps, editor):
    from archive.models import Shelf

    Shelf.objects.create(pk=1)
    Shelf.objects.bulk_create([Shelf(pk=2), Shelf(pk=3)])
    Shelf.objects.filter(pk=3).delete()


class Migration(migrations.Migration):
    run_before = [("flu_django", "0001_initial")]
    operations = [
        migrations.CreateModel("Shelf", [("id", models.IntegerField(primary_key=True))]),
        migrations.RunPython(fill),
    ]
"""

MIGRATE_THEN_WRITE = """
from django.core.management import call_command

from archive.models import Shelf
from tests.transparency.copies import Outbox, summary

call_command("migrate", verbosity=0)
Shelf.objects.create(pk=4)
print("rows", sorted(Shelf.objects.values_list("pk", flat=True)), "events", summary(Outbox().take()))
"""


@pytest.fixture(params=["postgresql", *(pytest.param(kind, marks=pytest.mark.soak) for kind in ("mariadb", "sqlite"))])
def empty_database(request, tmp_path):
    """The settings of a database with no tables."""
    if request.param == "sqlite":
        yield {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "empty.sqlite3")}
        return
    servers.require(request.param)
    database = ScratchDatabase(request.param)
    yield database.settings
    database.remove()


@pytest.mark.soak
def test_migration_writes_a_tracked_model_with_no_event(empty_database, outbox, processes, tmp_path):
    (tmp_path / "archive/migrations").mkdir(parents=True)
    files = {"__init__": "", "models": MODELS, "migrations/__init__": "", "migrations/0001_initial": MIGRATION}
    for name, source in files.items():
        (tmp_path / f"archive/{name}.py").write_text(source)
    process = processes.script(
        MIGRATE_THEN_WRITE,
        env={"PYTHONPATH": str(tmp_path)},
        INSTALLED_APPS=["archive", "flu_django"],
        DATABASES={"default": empty_database},
    )
    assert "rows [1, 2, 4] events [('create', 4)]" in process.finish()
