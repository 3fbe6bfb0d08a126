"""What people type at `manage.py flu`, and forget to do first."""

import pytest
from django.core.management import CommandError

import flu_django as flu


def test_djangos_own_flags_may_come_last(database, events, flu_command):
    assert flu_command("abandoned", "list", "--settings", "tests.settings", "-v", "2", "--traceback", "--no-color")


def test_missing_table_is_no_traceback(database, processes, tmp_path):
    empty = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "empty.sqlite3")}}
    output = processes.manage("flu", "parked", "retry", "--all", DATABASES=empty).finish(1)
    assert "manage.py migrate" in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export app.Book --filter title__isnull=1", "does not fit app.Book"),
        ("export app.Book --filter id__range=1", "two values"),
        ("export app.Book --rate 5/s", "give a number above 0"),
        ("export app.Book --queue billing", "status=.'new', 'replayed'."),
        ("status --max-lag-age 5m", "give a number from 0 up"),
    ],
)
def test_slip_gets_a_way_out(database, events, flu_command, line, message):
    flu.subscribe("billing", id="bill")(print)
    with pytest.raises(CommandError, match=message):
        flu_command(*line.split())


def test_check_warns_of_names_that_match_nothing(database, configure, flu_command):
    configure(QUEUES={"biling": {}})
    flu.subscribe("billing", status="replay", id="bill")(print)
    flu_command("abandoned", "list")
    assert all(hint in flu_command.err.getvalue() for hint in ("Did you mean 'billing'", "Did you mean 'replayed'"))
