"""What triggers' events hold. Under capture="both" each write makes its event twice, and the two must be equal."""

import datetime as dt
import json
import uuid
from decimal import Decimal

import pytest
from django.contrib.postgres.search import SearchVector
from django.core.management import call_command
from django.db import models, transaction
from django.db.backends.postgresql.psycopg_any import DateRange, DateTimeTZRange, NumericRange
from django.db.models import Value
from django.utils import timezone

import flu_django as flu
from flu_django.capture.triggers import reading
from flu_django.models import AbandonedEvent, OutboxEvent
from flu_django.signals import rows_changed
from flu_django.testing import capture
from tests.app.models import (
    Author,
    Book,
    Club,
    Country,
    Label,
    Membership,
    Note,
    Novel,
    PostgresSample,
    Sample,
    Seat,
    Ticket,
)
from tests.capture.test_fields import ID, NOON, column
from tests.transparency import twins


@pytest.fixture
def twice(outbox):
    """Gives each new event once, having found it twice."""

    def take():
        told = [(event.routing_key, event.key, json.dumps(event.data)) for event in outbox.take()]
        assert told and all(told.count(each) == 2 for each in told), told
        return [json.loads(data) for _, _, data in dict.fromkeys(told)]

    return take


@pytest.mark.parametrize("options", [{}, {"snapshot": True, "mask": ["json", "point", "ticket"], "emitter": "Depot 1"}])
def test_every_field_of_django(use_triggers, twice, configure, options):
    configure(CAMELIZE_KEYS=bool(options))
    use_triggers(Sample, capture="both", **options)
    with flu.muted():
        Ticket.objects.create(pk=ID)
    sample = Sample.objects.create(**column(0))
    Sample.objects.update(**column(1))
    Sample.objects.update(json=Value(None, models.JSONField()), float=1e-300, text="\x1e'\\\"")
    Sample(pk=sample.pk, preset=42).save()
    Sample.objects.update(**column(0))
    sample.delete()
    assert [data["actionName"] for data in twice()] == ["create", "update", "update", "update", "destroy"]


def test_json_that_is_no_object(use_triggers, twice):
    use_triggers(Note, capture="both")
    values = ["text", '{"a": 1}', True, 1, 1.5, 10**30, [], [None]]
    for value in values:
        Note.objects.update_or_create(pk=1, defaults={"details": value})
    assert [data["changes"]["details"][1] for data in twice()] == values


def test_fields_of_postgresql(use_triggers, twice):
    use_triggers(PostgresSample, capture="both")
    sample = PostgresSample.objects.create(
        amounts=[1.5, None],
        grid=[[1], [2]],
        spans=[NumericRange(1, 2)],
        pairs={"colour": "red", "api_key": "k", "unset": None},
        big_integers=NumericRange(empty=True),
        decimals=NumericRange(Decimal("0.5"), None),
        instants=DateTimeTZRange(None, NOON),
        search=SearchVector(Value("cats"), config="english"),
    )
    PostgresSample(pk=sample.pk, amounts=[], pairs={}, integers=NumericRange(1, 5, "[]")).save()
    created, updated = twice()
    assert created["changes"]["pairs"][1] == {"colour": "red", "api_key": "[FILTERED]", "unset": None}
    assert len(updated["changes"]) == 9


def test_values_do_not_depend_on_the_writers_settings(use_triggers, outbox, psql):
    use_triggers(Sample, PostgresSample)
    psql("SET DateStyle = 'SQL, DMY'; SET IntervalStyle = sql_standard; SET TimeZone = 'Asia/Kathmandu'")
    psql("SET extra_float_digits = -3; SET bytea_output = escape; SET standard_conforming_strings = off")
    psql("SET search_path = ''")
    psql(
        'INSERT INTO public.app_sample (duration, float, instant, "binary")'
        " VALUES (make_interval(days => -1, hours => -2), 0.1::float + 0.2, '2026-03-01 12:00Z', decode('00ff', 'hex'))"
    )
    psql("INSERT INTO public.app_postgressample (dates) VALUES ('[2026-01-02,2026-01-03)')")
    sample, ranges = outbox.take()
    assert [sample.after(name) for name in ("duration", "float", "instant", "binary")] == [
        "-P1DT02H00M00S",
        0.1 + 0.2,
        "2026-03-01T12:00:00.000000Z",
        "AP8=",
    ]
    assert PostgresSample.objects.get().dates == DateRange(dt.date(2026, 1, 2), dt.date(2026, 1, 3))
    assert ranges.after("dates")["lower"] == "2026-01-02"


def typed(db_type, base=models.TextField):
    return type("Typed", (base,), {"db_type": lambda self, connection: db_type})(null=True)


def test_odd_columns_and_types(postgresql, use_triggers, twice, enter, sql, request):
    def members():
        names = ["old", "changed", "action", "it's a \\ b", "long" * 20]
        odd = {f"odd{number}": models.IntegerField(db_column=name, default=0) for number, name in enumerate(names)}
        return {**odd, "mood": typed("twin_mood"), "word": typed("text COLLATE twin_any_case")}

    sql("CREATE TYPE twin_mood AS ENUM ('glad')")
    sql("CREATE COLLATION twin_any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
    request.addfinalizer(lambda: sql("DROP TYPE twin_mood CASCADE", "DROP COLLATION twin_any_case CASCADE"))
    model = twins.rows(members, capture="both").tracked
    enter(twins.tables(postgresql, model))
    twins.install_triggers(postgresql, model)
    model.objects.create(mood="glad", word="a")
    model.objects.update(word="A")
    sql(f"ALTER TABLE {model._meta.db_table} ALTER n TYPE bigint")
    model.objects.update(**{f"odd{number}": 1 for number in range(5)})
    assert [len(data["changes"]) for data in twice()] == [11, 1, 5]


def test_nested_domain_and_a_type_that_django_has_no_field_for(
    postgresql, use_triggers, twice, enter, sql, request, monkeypatch
):
    sql("CREATE DOMAIN twin_count AS int", "CREATE DOMAIN twin_stock AS twin_count")
    request.addfinalizer(lambda: sql("DROP DOMAIN twin_count CASCADE"))
    fields = {"stock": typed("twin_stock", models.IntegerField), "days": typed("datemultirange", models.Field)}
    model = twins.rows(lambda: {name: field.clone() for name, field in fields.items()}, capture="both").tracked
    enter(twins.tables(postgresql, model))
    twins.install_triggers(postgresql, model)
    monkeypatch.setattr(reading, "apps", model._meta.apps)  # Where the relay looks for a custom field.
    model.objects.create(stock=5, days="{[2026-01-01,2026-02-01)}")
    (created,) = twice()
    assert created["changes"]["stock"] == [None, 5] and "2026-02-01" in created["changes"]["days"][1]


def test_links_of_an_owner_whose_key_is_of_an_extensions_type(use_triggers, outbox, sql):
    with transaction.atomic():
        sql("CREATE EXTENSION ltree", "DROP TABLE app_book, app_book_labels CASCADE")
        sql("CREATE TABLE app_book (id ltree)", "CREATE TABLE app_book_labels (book_id ltree, label_id int)")
        use_triggers(Book)
        sql("INSERT INTO app_book VALUES ('a.b')", "INSERT INTO app_book_labels VALUES ('a.b', 1)")
        sql("DELETE FROM app_book_labels")
        assert [(event.key, event.relations["labels"]) for event in outbox.take()[1:]] == [
            ("book:a.b", {"added": [1], "removed": []}),
            ("book:a.b", {"added": [], "removed": [1]}),
        ]
        transaction.set_rollback(True)


def test_keys(use_triggers, twice):
    use_triggers(Seat, Country, Ticket, capture="both")
    Seat.objects.create(row=1, letter="A")
    Seat.objects.update(letter="B")
    Country.objects.create(code="be")
    Ticket.objects.create(pk=ID)
    assert [(data["actionName"], data["entityId"]) for data in twice()] == [
        ("create", [1, "A"]),
        ("destroy", [1, "A"]),
        ("create", [1, "B"]),
        ("create", "be"),
        ("create", str(ID)),
    ]


def test_what_is_no_news_writes_no_row(use_triggers, outbox, sql):
    use_triggers(Note, exclude=["scratch"])
    with flu.muted():
        note = Note.objects.create(details={"a": 1, "b": 2})
    note.scratch, note.details = "changed", {"b": 2, "a": 1}
    note.save()
    sql("UPDATE app_note SET text = text", "TRUNCATE app_note")
    assert not OutboxEvent.objects.exists()


def test_masked_and_excluded_values_never_reach_the_outbox(use_triggers, outbox):
    use_triggers(Note, exclude=["scratch"], mask=["text"], snapshot=True)
    note = Note.objects.create(password="hunter1", scratch="hunter2", text="hunter3")
    Note.objects.update(password="hunter4", scratch="hunter5")
    Note.objects.update(password=None)
    note.delete()
    assert not any(b"hunter" in bytes(row.body) for row in OutboxEvent.objects.all())
    hidden = "[FILTERED]"
    assert [(event.changes.get("password"), event.state["text"]) for event in outbox.take()] == [
        ([None, hidden], hidden),
        ([hidden, hidden], hidden),
        ([hidden, None], hidden),
        (None, hidden),
    ]


@pytest.mark.parametrize("options", [{}, {"snapshot": True, "mask": ["labels"]}, {"fields": ["labels"]}])
def test_links(use_triggers, twice, options):
    use_triggers(Book, capture="both", **options)
    with flu.muted():
        author = Author.objects.create()
    labels = Label.objects.bulk_create([Label(), Label(), Label()])
    books = [Novel.objects.create(author=author), Book.objects.create()]
    books[0].labels.add(*labels)
    labels[0].books.set(books[1:])
    books[0].delete()
    told = [(data["actionName"], *map(len, data.get("relations", {}).get("labels", {}).values())) for data in twice()]
    assert told[2:] == [("update", 3, 0), ("update", 0, 1), ("update", 1, 0), ("update", 0, 2), ("destroy",)]


def test_link_with_two_rows_is_made_by_the_first_and_lost_with_the_last(use_triggers, twice):
    use_triggers(Club, Author, capture="both")
    with flu.muted():
        club, author = Club.objects.create(), Author.objects.create()
    rows = [Membership.objects.create(club=club, author=author) for _ in range(2)]
    Membership.objects.update(role="chair")
    for row in rows:
        row.delete()
    assert [data["relations"]["members"] for data in twice()] == [
        {"added": [author.pk], "removed": []},
        {"added": [], "removed": [author.pk]},
    ]


def test_link_that_comes_before_its_owner_is_reported(use_triggers, outbox, sql):
    use_triggers(Book)
    Label.objects.create(pk=1)
    with transaction.atomic():
        sql("INSERT INTO app_book_labels (book_id, label_id) VALUES (7, 1)")
        Book.objects.create(pk=7)
    link, create = outbox.take()
    assert (link.key, link.relations, link.associations) == ("book:7", {"labels": {"added": [1], "removed": []}}, {})
    assert create.name == "create book"


def test_order_among_other_events_and_the_time_of_the_write(use_triggers, relay, psql):
    use_triggers(Country)
    started = timezone.now()
    with transaction.atomic():
        flu.publish("first", {})
        Country.objects.create(code="be")
        Note.objects.create()
        with pytest.raises(InterruptedError), transaction.atomic():
            Country.objects.create(code="xx")
            raise InterruptedError
    psql("DELETE FROM app_country")
    ended, events = timezone.now(), relay()
    assert [event.name for event in events] == ["first", "create country", "create note", "destroy country"]
    assert [started, *sorted(event.timestamp for event in events), ended] == sorted(
        [started, *(event.timestamp for event in events), ended]
    )
    for event in events[1::2]:
        identity = uuid.UUID(event.id)
        assert (identity.version, identity.int >> 80) == (7, int(event.timestamp.timestamp() * 1000))


def test_change_is_recorded_before_those_that_another_trigger_makes_of_it(use_triggers, outbox, sql, request):
    use_triggers(Country)
    sql(
        "CREATE FUNCTION capitals() RETURNS trigger LANGUAGE plpgsql AS"
        " 'BEGIN UPDATE app_country SET name = upper(name); RETURN NULL; END'",
        'CREATE TRIGGER "A" AFTER INSERT ON app_country FOR EACH ROW EXECUTE FUNCTION capitals()',
    )
    request.addfinalizer(lambda: sql("DROP FUNCTION capitals CASCADE"))
    Country.objects.create(code="be", name="Belgium")
    assert [event.changes["name"] for event in outbox.take()] == [[None, "Belgium"], ["Belgium", "BELGIUM"]]


def test_no_hook_touches_the_write(use_triggers, outbox, django_assert_num_queries):
    use_triggers(Country)
    heard = []
    rows_changed.connect(receiver := lambda **kwargs: heard.append(kwargs))
    with django_assert_num_queries(3):
        country = Country.objects.create(code="be")
        country.name = "Belgium"
        country.save()
        Country.objects.update(name="")
    with flu.watch(Country.objects.all()):
        country.delete()
    rows_changed.disconnect(receiver)
    assert (len(outbox.take()), heard) == (4, [])


def test_loaddata(use_triggers, outbox, tmp_path):
    use_triggers(Country)
    (fixture := tmp_path / "countries.json").write_text('[{"model": "app.country", "pk": "be", "fields": {}}]')
    call_command("loaddata", fixture, verbosity=0)
    assert [event.key for event in outbox.take()] == ["country:be"]


def test_test_kit_sees_raw_sql_and_leaves_the_outbox_as_it_was(use_triggers, outbox, sql, django_assert_num_queries):
    use_triggers(Country, Sample)
    Country.objects.create(code="nl")
    with capture() as events, transaction.atomic():
        sql("LOCK app_country", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        with django_assert_num_queries(1):
            sql("INSERT INTO app_country VALUES ('be', '')")
        flu.publish("between", {})
        with pytest.raises(InterruptedError), transaction.atomic():
            Country.objects.create(code="xx")
            raise InterruptedError
        sql("INSERT INTO app_sample (date) VALUES ('infinity')", "DELETE FROM app_country WHERE code = 'be'")
        assert events == []
    assert [event.name for event in events] == ["create country", "between", "destroy country"]
    assert [failure.event.name for failure in events.abandoned] == ["create sample"]
    assert [event.key for event in outbox.take()] == ["country:nl"]


def test_memory_broker_needs_no_relay(use_triggers, events, postgresql, flu_command):
    use_triggers(Country)
    with postgresql.cursor() as cursor, cursor.copy("COPY app_country FROM STDIN") as copy:
        copy.write_row(["be", "Belgium"])
    created = events.one()
    flu_command("export", "app.Country")
    assert (exported := events.one()).status == "replayed" and exported.data == created.data
    assert not (OutboxEvent.objects.exists() or AbandonedEvent.objects.exists())
