import uuid

import pytest

from tests.consumers.conftest import consumers, make_consumers  # noqa: F401 (fixtures)


@pytest.fixture(autouse=True)
def history(configure):
    configure(HISTORY_DAYS=30, TIMEOUT=10)


@pytest.fixture
def renamed(database, settings, configure, tmp_path, monkeypatch):
    """Gives the test app a past with these operations."""

    def write(*operations):
        (package := tmp_path / f"past_{uuid.uuid4().hex}").mkdir()
        (package / "__init__.py").touch()
        (package / "0001_past.py").write_text(
            "from django.db import migrations\nfrom django.db.migrations import RenameField, RenameModel\n"
            f"class Migration(migrations.Migration):\n    operations = [{', '.join(operations)}]\n"
        )
        monkeypatch.syspath_prepend(tmp_path)
        settings.MIGRATION_MODULES = {"app": package.name}
        configure()

    return write
