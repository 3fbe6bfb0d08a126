"""The pytest plugin, in runs of pytest that find it through the installed package."""

import os
import subprocess
import sys
import textwrap

import pytest

SETTINGS = """
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "flu_django"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3"}}
FLU = {"APPLICATION_NAME": "site", "BROKER_URL": "memory://", "MODELS": {"auth.Group": {}}}
"""


def run_pytest(folder, code, *arguments):
    (folder / "test_theirs.py").write_text(textwrap.dedent(code))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("DJANGO_", "PYTEST_"))}
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_run_that_does_not_use_it_loads_next_to_nothing(tmp_path):
    code = """
        import sys

        def test_modules():
            heavy = ("flu_django", "django", "kombu", "orjson", "asgiref")
            loaded = {name for name in sys.modules if name.partition(".")[0] in heavy}
            assert loaded == {"flu_django", "flu_django.pytest_plugin"}
    """
    assert "1 passed" in run_pytest(tmp_path, code, "-p", "no:django", "-W", "error")


def test_kit_can_be_imported_before_django_is_configured(tmp_path):
    code = """
        from flu_django.testing import capture, deliver, make_event

        def test_nothing():
            pass
    """
    assert "1 passed" in run_pytest(tmp_path, code)


@pytest.mark.soak
def test_fixture_gives_each_test_its_own_events_under_xdist(tmp_path):
    (tmp_path / "their_settings.py").write_text(SETTINGS)
    code = """
        import pytest
        from django.contrib.auth.models import Group

        each = pytest.mark.parametrize("name", "abc")

        def check(events, name):
            Group.objects.create(name=name)
            assert [event.after("name") for event in events] == [name]

        @each
        def test_fixture_first(flu_events, db, name):
            check(flu_events, name)

        @each
        def test_database_first(db, flu_events, name):
            check(flu_events, name)

        @each
        def test_real_commits(flu_events, transactional_db, name):
            check(flu_events, name)
    """
    assert "9 passed" in run_pytest(tmp_path, code, "--ds=their_settings", "--numprocesses=2")
