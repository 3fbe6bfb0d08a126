"""`flu doctor` names each table that capture cannot observe in full."""

import pytest
from django.db import models

from flu_django.capture.build.registry import entity_of
from flu_django.operations import tables
from tests.transparency import schemas, sessions
from tests.transparency.twins import run


@pytest.fixture
def examine(monkeypatch, events, flu_command):
    def examine(model):
        monkeypatch.setattr(tables, "tracked_entities", lambda: [entity_of(model)])
        return [(finding.level, f"{finding.text} {finding.fix}") for finding in tables.examine_tables()]

    return examine


def test_plain_tables_are_sound(database, events, flu_command):
    assert "Capture can read and lock each tracked table" in flu_command("doctor")


@pytest.mark.parametrize(
    ("kind", "change", "level", "text"),
    [
        ("postgresql", schemas.view, "warning", "cannot be locked"),
        ("postgresql", schemas.soft_delete, "note", "flu.watch()"),
        ("sqlite", schemas.soft_delete, "note", "flu.watch()"),
        ("mariadb", schemas.changing_trigger, "note", "flu.watch()"),
        ("mariadb", "ALTER TABLE {} ENGINE=MyISAM", "warning", "ENGINE=InnoDB"),
        *[
            (kind, change, "warning", text)
            for kind in ("postgresql", "mariadb", "sqlite")
            for change, text in [("ALTER TABLE {} DROP COLUMN n", "go without n,"), ("DROP TABLE {}", "is missing")]
        ],
    ],
)
def test_table_that_is_not_plain(use_database, make_rows, examine, kind, change, level, text):
    connection = use_database(kind)
    model = make_rows(connection).tracked
    usual = examine(model)
    if callable(change):
        change(connection, model)
    else:
        run(connection, change.format(model._meta.db_table))
    ((found, message),) = [finding for finding in examine(model) if finding not in usual]
    assert (found, text in message, model._meta.label in message) == (level, True, True), message


def test_column_that_is_excluded_may_be_missing(postgresql, make_rows, examine):
    model = make_rows(postgresql, lambda: {"legacy": models.IntegerField()}, exclude=["legacy"]).tracked
    run(postgresql, f"ALTER TABLE {model._meta.db_table} DROP COLUMN legacy")
    assert [level for level, _ in examine(model)] == ["ok"]


def test_row_security(postgresql, make_rows, enter, examine):
    model = make_rows(postgresql).tracked
    schemas.row_security(postgresql, model)
    enter(sessions.role(postgresql))
    ((level, message),) = examine(model)
    assert (level, "SELECT policy" in message) == ("note", True)


def test_database_that_returns_no_keys(use_database, make_rows, examine, monkeypatch):
    connection = use_database("mariadb")
    monkeypatch.setattr(type(connection.features), "can_return_rows_from_bulk_insert", False)
    ((level, message),) = examine(make_rows(connection).tracked)
    assert (level, "bulk_create" in message) == ("note", True)
