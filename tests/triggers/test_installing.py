"""`flu triggers`, what `check`, `doctor` and `status` say, and tables that change behind Django's back."""

import contextlib
import itertools
import json

import pytest
from django.core import checks
from django.core.management import call_command
from django.core.management.base import CommandError
from django.db import transaction

import flu_django as flu
from flu_django.capture.build.registry import entity_of
from flu_django.capture.triggers import installing
from flu_django.contrib.prometheus import StatusCollector
from flu_django.exceptions import ConfigurationError
from flu_django.models import AbandonedEvent
from tests.app.models import Book, Country, Label, Mailbox, Note
from tests.transparency import schemas, sessions, twins

ALL = "SELECT tgrelid::regclass::text FROM pg_trigger WHERE starts_with(tgname, '0_flu') ORDER BY 1"


def problems(prefix="flu_django.E"):
    return [(each.id[-4:], each.msg) for each in checks.run_checks(tags=["flu_django"]) if each.id.startswith(prefix)]


def name_it(instance, *args):
    return "name"


@pytest.mark.parametrize(
    ("label", "options", "why"),
    [
        ("app.Note", {"when": name_it}, "option when"),
        ("app.Note", {"metadata": name_it}, "option metadata"),
        ("app.Note", {"emitter": f"{__name__}.name_it"}, "emitter is a function"),
        ("app.Bistro", {}, "it is a multi-table child"),
        ("app.Vehicle", {}, "those of a multi-table child"),
        ("app.Novel", {}, "a proxy"),
        ("app.Country", {"mask": ["code"]}, "primary key is masked"),
    ],
)
def test_check_refuses_what_needs_python(postgresql, configure, label, options, why):
    configure(DELIVERY="outbox", MODELS={label: {"capture": "triggers", **options}})
    ((code, message),) = problems()
    assert code == "E011" and label in message and why in message


def test_check_refuses_a_proxy_that_would_repeat_events(postgresql, configure):
    configure(DELIVERY="outbox", MODELS={"app.Book": {"capture": "triggers"}, "app.Novel": {}})
    assert [code for code, _ in problems()] == ["E011"]


def test_check_refuses_two_models_of_one_table(postgresql, configure, monkeypatch):
    monkeypatch.setattr(Label._meta, "db_table", Country._meta.db_table)
    configure(DELIVERY="outbox", MODELS={name: {"capture": "triggers"} for name in ("app.Label", "app.Country")})
    assert problems() == [("E011", "Triggers cannot capture both app.Label and app.Country, which share a table.")]


def test_check_refuses_a_virtual_column_until_it_is_excluded(postgresql, configure, monkeypatch):
    monkeypatch.setattr(Mailbox._meta.get_field("folded"), "db_persist", False)
    for exclude, codes in [([], ["E011"]), (["folded"], [])]:
        configure(DELIVERY="outbox", MODELS={"app.Mailbox": {"capture": "triggers", "exclude": exclude}})
        assert [code for code, _ in problems()] == codes


def test_wrong_word_is_refused():
    with pytest.raises(ConfigurationError, match="'orm' or 'triggers' or 'both'"):
        flu.track(capture="trigger")


def test_orm_capture_stands_in_where_check_says_that_triggers_cannot_work(use_database, events, configure, settings):
    connection = use_database("sqlite")
    configure(MODELS={"app.Note": {"capture": "triggers"}})
    assert problems() == [("E012", f"Trigger capture of app.Note on database {connection.alias!r} needs PostgreSQL.")]
    settings.SILENCED_SYSTEM_CHECKS = ["flu_django.E012"]
    call_command("migrate", database=connection.alias, verbosity=0, skip_checks=False)
    Note.objects.create()
    assert events.names() == ["create note"]


def test_install_check_and_remove(use_triggers, configure, outbox, flu_command, sql):
    configure(MODELS={"app.Book": {"capture": "triggers"}})
    with pytest.raises(CommandError, match=r"trigger of app\.Book is missing.*\n.*flu triggers install"):
        flu_command("triggers", "check")
    script = flu_command("triggers", "install", "--sql")
    assert sql(ALL) == []
    sql(script)
    assert flu_command("triggers", "check") == "The triggers are current on database 'default'.\n"
    assert flu_command("triggers", "install") == "The triggers are current on database 'default'.\n"
    assert "DROP TRIGGER" in flu_command("triggers", "remove", "--sql")
    assert sql(ALL) == [("app_book",), *[("app_book_labels",)] * 3]
    assert "Removed the trigger of public.app_book." in flu_command("triggers", "remove")
    assert sql(ALL) == sql("SELECT proname FROM pg_proc WHERE starts_with(proname, 'flu_django')") == []
    with pytest.raises(CommandError, match="Choose from: default"):
        flu_command("triggers", "install", "--database", "sqlite")


@pytest.mark.parametrize(
    ("statement", "models", "state"),
    [
        ("DROP TRIGGER {name} ON app_country", None, "missing"),
        ("ALTER TABLE app_country DISABLE TRIGGER USER", None, "disabled"),
        ("ALTER TABLE app_country ENABLE REPLICA TRIGGER {name}", None, "disabled"),
        ("SELECT", {"app.Country": {"capture": "triggers", "mask": ["name"]}}, "out of date"),
        ("SELECT", {"app.Label": {}}, "not wanted"),
    ],
)
def test_status_and_doctor_report_it_and_migrate_mends_it(
    use_triggers, events, configure, flu_command, sql, statement, models, state
):
    use_triggers(Country)
    ((name,),) = sql("SELECT quote_ident(tgname) FROM pg_trigger WHERE tgrelid = 'app_country'::regclass")
    sql(statement.format(name=name))
    if models:
        configure(MODELS=models)
    with pytest.raises(CommandError):
        flu_command("status", "--json")
    (problem,) = json.loads(flu_command.out.getvalue())["problems"]
    assert problem["code"] == "trigger" and f"is {state}" in problem["text"]
    with contextlib.nullcontext() if state == "not wanted" else pytest.raises(CommandError):
        flu_command("doctor")
    assert flu_command.out.getvalue().count(problem["text"]) == 1
    (gauge,) = [metric for metric in StatusCollector().collect() if metric.name == "flu_trigger_problems"]
    assert [(sample.labels, sample.value) for sample in gauge.samples] == [({"database": "default"}, 1)]
    call_command("migrate", verbosity=0)
    assert json.loads(flu_command("status", "--json"))["ok"]
    Country.objects.create(code="be")
    assert events.one().key == "country:be"


def test_doctor_has_a_line_for_triggers_that_are_current(use_triggers, events, flu_command):
    use_triggers(Country)
    assert "Installed and current on database 'default'" in flu_command("doctor")


def test_migrate_waits_for_no_lock_but_to_add_a_trigger_and_then_gives_up(
    use_triggers, outbox, configure, psql, monkeypatch
):
    monkeypatch.setattr(installing, "LOCK_SECONDS", 0.05)
    use_triggers(Book)
    psql("BEGIN; LOCK app_book, app_book_labels, app_country")
    call_command("migrate", verbosity=0)
    configure(MODELS={"app.Book": {"capture": "triggers", "snapshot": True}})
    call_command("migrate", verbosity=0)
    configure(MODELS={"app.Country": {"capture": "triggers"}})
    with pytest.raises(CommandError, match=r"app\.Country .* still missing: another transaction held a lock"):
        call_command("migrate", verbosity=0)


def test_process_with_events_off_and_another_project_leave_triggers_alone(use_triggers, outbox, configure, sql):
    use_triggers(Country)
    for keys in ({"ENABLED": False}, {"ENABLED": True, "APPLICATION_NAME": "other"}):
        configure(MODELS={}, **keys)
        call_command("migrate", verbosity=0)
        assert sql(ALL) == [("app_country",)]
    configure(APPLICATION_NAME="shop")


def test_switching_through_both_loses_nothing(use_triggers, outbox, configure):
    """At each step migrate runs first, and the processes of the step before go on for a while."""
    steps, counts = ["orm", "both", "triggers", "both", "orm"], []
    for old, new in itertools.pairwise(steps):
        use_triggers(Note, capture=new)
        for running in (old, new):
            configure(MODELS={"app.Note": {"capture": running}})
            Note.objects.create()
            counts.append(len(outbox.take()))
    assert counts == [2, 2, 2, 1, 1, 2, 1, 1]


@pytest.fixture
def library(postgresql, use_triggers, outbox, configure, enter):
    configure(CAPTURE="triggers", MODELS={})
    library = twins.libraries().tracked
    enter(twins.tables(postgresql, *vars(library).values()))
    twins.install_triggers(postgresql, library.Paper)
    library.Paper.objects.create(pk=1).tags.add(library.Tag.objects.create(pk=1))
    library.Paper.objects.update(n=1)
    outbox.take()
    return library


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        ("ADD extra int", set()),
        ("ALTER code TYPE bigint, ALTER title TYPE text", set()),
        ("DROP code", {"code"}),
        ("RENAME code TO cipher", {"code"}),
    ],
)
def test_altering_a_table_by_hand_breaks_no_write(library, outbox, sql, caplog, change, lost):
    table = library.Paper._meta.db_table
    sql(f"ALTER TABLE {table} {change}")
    sql(f"INSERT INTO {table} (id, title, status, n) VALUES (2, 'a', '', 0)")
    sql(f"UPDATE {table} SET n = 5 WHERE id = 2", f"UPDATE {table} SET n = n", f"DELETE FROM {table} WHERE id = 2")
    created, updated, destroyed = outbox.take()
    assert set(created.data["nulls"]) == {"code", "folder_id", "origin_id"} - lost
    assert (created.after("title"), updated.changes, destroyed.changes) == ("a", {"n": [0, 5]}, {"id": [2, None]})
    assert ("has lost code" in caplog.text) == bool(lost)


@pytest.mark.parametrize(
    ("change", "write", "why"),
    [
        ("{papers} RENAME id TO key", "UPDATE {papers} SET n = 2", "has lost id"),
        ("{papers} ALTER code TYPE text", "UPDATE {papers} SET code = 'x'", "code cannot be read as integer"),
        ("{papers} RENAME TO {papers}_2", "DELETE FROM {links}", "could not read them"),
        ("{links} RENAME tag_id TO label_id", "DELETE FROM {links}", "could not read them"),
    ],
)
def test_change_by_hand_that_spoils_an_event_has_it_abandoned(library, events, sql, change, write, why):
    names = {"papers": library.Paper._meta.db_table, "links": library.Paper.tags.through._meta.db_table}
    sql(f"ALTER TABLE {change}".format(**names), write.format(**names))
    assert why in AbandonedEvent.objects.get(reason="unbuildable").error


def test_dropping_our_tables_takes_the_triggers_along(use_triggers, outbox, sql):
    use_triggers(Book)
    with transaction.atomic():
        sql("DROP TABLE flu_django_outboxevent CASCADE")
        Book.objects.create().labels.add(Label.objects.create())
        assert sql(ALL) == []
        transaction.set_rollback(True)


def test_write_straight_to_a_partition_that_is_newer_than_the_trigger(postgresql, use_triggers, outbox, enter, sql):
    model = twins.rows(capture="triggers").tracked
    enter(twins.tables(postgresql, model))
    schemas.partitions_by_key(postgresql, model)
    twins.install_triggers(postgresql, model)
    table = model._meta.db_table
    sql(f"CREATE TABLE {table}_new PARTITION OF {table} FOR VALUES FROM (10) TO (20)")
    sql(f"INSERT INTO {table}_new (id, name, status, n) VALUES (10, '', '', 0)", f"UPDATE {table} SET id = 1")
    assert [(event.action, event.entity_id) for event in outbox.take()] == [
        ("create", 10),
        ("destroy", 10),
        ("create", 1),
    ]
    assert installing.compare(postgresql, [entity_of(model)]) == []
    sql(f"ALTER TABLE {table}_new DISABLE TRIGGER USER")
    assert [each.state for each in installing.compare(postgresql, [entity_of(model)])] == ["disabled"]


def test_renamed_table_keeps_its_masks_when_another_takes_its_name(postgresql, use_triggers, outbox, configure, sql):
    use_triggers(Country, mask=["name"])
    with transaction.atomic():
        sql("ALTER TABLE app_country RENAME TO lands", "CREATE TABLE app_country (LIKE lands)")
        configure(MODELS={"app.Country": {"capture": "triggers"}})
        twins.install_triggers(postgresql, Country)
        sql("INSERT INTO lands VALUES ('a', 'hunter')", "INSERT INTO app_country VALUES ('b', 'seen')")
        assert [event.after("name") for event in outbox.take()] == ["[FILTERED]", "seen"]
        transaction.set_rollback(True)


def test_view_is_refused(postgresql, use_triggers, outbox, sql):
    with transaction.atomic():
        sql("ALTER TABLE app_country RENAME TO lands", "CREATE VIEW app_country AS SELECT * FROM lands")
        with pytest.raises(CommandError, match="on a view"):
            use_triggers(Country)
        with pytest.raises(CommandError, match="on a view"):
            call_command("migrate", verbosity=0)
        transaction.set_rollback(True)


def test_role_that_owns_nothing_is_told_who_may_install(postgresql, use_triggers, outbox):
    with sessions.role(postgresql), pytest.raises(CommandError, match=r"permission denied.*role that owns the table"):
        use_triggers(Country)
