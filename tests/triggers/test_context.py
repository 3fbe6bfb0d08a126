"""What reaches a trigger from the code that sends the statement, and what must not."""

import base64

import pytest
from django.db import Error, transaction
from opentelemetry import trace
from psycopg import sql as composing

import flu_django as flu
from flu_django.models import AbandonedEvent, OutboxEvent
from tests.app.models import Author, Book, Country, Label, Note, Novel, Stamped
from tests.support.private_postgresql import pgbouncer
from tests.transparency import sessions

HOSTILE = {"note": "*/; DROP TABLE app_country; /* %s %(x)s $1 ' \\ \x1e 😀 \n/*flu:!all*/", "n": 2**70, "token": "t"}


@pytest.mark.parametrize("options", [{}, {"server_side_binding": True}, {"pool": {"min_size": 1, "max_size": 1}}])
def test_scope_reaches_each_way_of_sending_and_no_later_statement(postgresql, use_triggers, outbox, enter, options):
    use_triggers(Country)
    enter(sessions.options(postgresql, **options))
    with transaction.atomic(), postgresql.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        cursor.execute(
            "CREATE FUNCTION pg_temp.add() RETURNS void AS $$ INSERT INTO app_country VALUES ('f', '') $$ LANGUAGE sql"
        )
        with flu.scope(HOSTILE):
            request_id = flu.current_scope().request_id
            Country.objects.create(code="a", name="100%")
            cursor.executemany("INSERT INTO app_country VALUES (%s, '') -- no newline", [["b"], ["c"]])
            cursor.execute(
                composing.SQL("INSERT INTO {} VALUES ('d', '%');").format(composing.Identifier("app_country"))
            )
            with cursor.copy("COPY app_country FROM STDIN") as copy:
                copy.write_row(["e", ""])
            cursor.execute("SELECT pg_temp.add()")
        Country.objects.create(code="g")
        with flu.muted():
            Country.objects.create(code="muted")
    postgresql.close()
    Country.objects.create(code="h")
    events = outbox.take()
    assert "".join(event.entity_id for event in events) == "abcdefgh"
    told = (request_id, {**HOSTILE, "token": "[FILTERED]"})
    assert [(event.request_id, event.request_metadata) for event in events] == [told] * 6 + [(None, {})] * 2


def test_scope_costs_no_statement_and_reads_carry_none(postgresql, use_triggers, outbox, sql):
    use_triggers(Country)
    with flu.scope({"a": 1}), sessions.another(postgresql) as other, other.cursor() as watcher:
        asked = f"SELECT query FROM pg_stat_activity WHERE pid = {sessions.session_id(postgresql)}"
        Country.objects.create(code="be")
        write = watcher.execute(asked).fetchone()[0]
        Country.objects.count()
        read = watcher.execute(asked).fetchone()[0]
    assert write.startswith("INSERT") and ";" not in write and "/*flu:" in write
    assert "flu" not in read


def test_nothing_leaks_between_clients_of_pgbouncer(postgresql, use_triggers, rabbit, processes):
    use_triggers(Country)
    script = """
        from django.core.management import call_command
        from django.db import transaction
        from tests.app.models import Country

        call_command("flu", "triggers", "remove")
        call_command("flu", "triggers", "install")
        with flu.muted():
            Country.objects.create(code="muted")
        with flu.scope({"user": 1}), transaction.atomic():
            Country.objects.create(code="a")
        Country.objects.using("other").create(code="b")
        call_command("flu", "relay", "--once", "--database", "default")
    """
    with pgbouncer(postgresql.settings_dict) as pooled:
        processes.script(script, DATABASES={"default": pooled, "other": pooled}).finish()
    assert [(event.entity_id, event.request_metadata) for event in rabbit.take(2)] == [("a", {"user": 1}), ("b", {})]


def test_value_cannot_pass_for_the_comment(use_triggers, outbox, psql):
    use_triggers(Country)
    Country.objects.create(code="a", name="\n/*flu:!all*/")
    psql("INSERT INTO app_country VALUES ('b', '\n/*flu:!all*/') /* of some other package */")
    assert [event.entity_id for event in outbox.take()] == ["a", "b"]


def test_forged_comment_stops_no_relay_and_sets_no_id(use_triggers, relay, psql):
    use_triggers(Country)
    forged = base64.urlsafe_b64encode(b'[{"id": "1", "key": "x"}]').decode()
    for code, comment in [("a", "garbage"), ("b", forged)]:
        psql(f"INSERT INTO app_country VALUES ('{code}', '')\n/*flu:{comment}*/")
    assert [(event.key, len(event.id)) for event in relay()] == [("country:b", 36)]
    assert b'"0":"a"' in bytes(AbandonedEvent.objects.get(reason="unbuildable").body)


def test_muting(use_triggers, outbox, configure, sql):
    use_triggers(Book, Note, Country)
    label = Label.objects.create()
    with flu.muted(Novel, Stamped, Author):
        Book.objects.create().labels.add(label)
        Note.objects.create()
        sql("INSERT INTO app_country VALUES ('be', '')")
    with flu.muted(Book.labels.through):
        label.books.clear()
    assert [event.key for event in outbox.take()] == ["country:be"]
    configure(ENABLED=False)
    Country.objects.all().delete()
    assert outbox.take() == []


def test_trace_context(use_triggers, relay, rabbit):
    use_triggers(Country)
    context = trace.SpanContext(1, 2, is_remote=False, trace_flags=trace.TraceFlags(1))
    with trace.use_span(trace.NonRecordingSpan(context)):
        Country.objects.create(code="be")
    relay()
    assert rabbit.messages[0].headers == {"traceparent": f"00-{1:032x}-{2:016x}-01"}


def test_metadata_with_no_json_form_abandons_the_event_and_spares_the_write(use_triggers, relay):
    use_triggers(Country)
    with flu.scope({"thing": object()}):
        Country.objects.create(code="be")
    assert relay() == [] and Country.objects.exists()
    assert "metadata raised" in AbandonedEvent.objects.get(key="country:be").error


def test_failure_callback_that_writes_does_not_feed_itself(use_triggers, configure, relay):
    def note_it(event, error):
        Note.objects.create(text="x" * 2000)

    configure(MAX_EVENT_BYTES=1500, ON_PUBLICATION_FAILURE=note_it)
    use_triggers(Note)
    note_it(None, None)
    assert relay() == relay() == relay() == []
    assert list(AbandonedEvent.objects.values_list("reason", flat=True)) == ["oversized"] * 2


def test_role_needs_no_right_on_the_outbox_and_cannot_borrow_the_function(postgresql, use_triggers, outbox, sql):
    use_triggers(Book)
    label = Label.objects.create()
    with sessions.role(postgresql):
        (role,), (function,) = (
            sql("SELECT current_user::text")[0],
            sql(
                "SELECT tgfoid::regproc::text FROM pg_trigger WHERE tgrelid = 'app_book'::regclass AND NOT tgisinternal"
            )[0],
        )
        sql("RESET ROLE", f"REVOKE ALL ON {OutboxEvent._meta.db_table} FROM {role}", f"SET ROLE {role}")
        # A writer's own objects must not be run with the rights of the function's owner.
        sql("CREATE DOMAIN pg_temp.bytea AS pg_catalog.bytea CHECK (false)", "CREATE TEMPORARY TABLE own (id int)")
        Book.objects.create().labels.add(label)
        with pytest.raises(Error, match="permission denied for function"):
            sql(f"CREATE TRIGGER borrowed AFTER INSERT ON own FOR EACH ROW EXECUTE FUNCTION {function}()")
    assert [event.action for event in outbox.take()] == ["create", "update"]
