"""`flu verify`, with a relay and a consumer at work."""

import datetime
import itertools
import threading
import time
import uuid
from decimal import Decimal

import pytest
from django.db import connections, models, transaction
from django.db.models import F

import flu_django as flu
from flu_django import signals
from flu_django.consumers.handlers import subscriptions
from flu_django.management import terminal
from flu_django.models import ParkedEvent
from flu_django.models.deferred import DeferredEvent
from flu_django.models.outbox import HighestSequence
from flu_django.models.replicas import ReplicaLock, ReplicaRow
from flu_django.replicas.verification import answering, comparing, suspects
from flu_django.testing import deliver, make_event
from tests.app import models as source
from tests.app.models import Author, Book, Label
from tests.replicas import test_fuzzing
from tests.replicas.copies import contents
from tests.replicas.samples import SAMPLE, copy_of
from tests.support.marks import first_only
from tests.support.waiting import run_in_threads, wait_until


def stock_library(count=12):
    Label.objects.bulk_create(Label(pk=pk) for pk in range(1, 7))
    Author.objects.create(pk=1, name="Ada")
    with transaction.atomic():
        for book in Book.objects.bulk_create(
            Book(pk=2 * pk, title=f"t{pk}", author_id=1) for pk in range(1, count + 1)
        ):
            book.labels.add(1, 2)


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(comparing, "PAGE_SIZE", 4)


@pytest.fixture
def library(link, copies):
    author, book = copies.library()
    link.start()
    stock_library()
    wait_until(lambda: contents(author, book, "default") == contents(Author, Book, "default"))
    return author, book


@pytest.mark.usefixtures("small_pages")
def test_every_kind_of_damage_is_named_and_repaired(link, make_project, each_kind):
    project = make_project(each_kind, link.queue)
    (author, book), using = project.library(), project.using
    books, labels = book.objects.using(using), book.labels.through.objects.using(using)
    link.start()
    stock_library()
    assert link.run("app.Book", "app.Author") == (
        "app.Book and its replica copies.Book: 12 rows, all equal.\n"
        "app.Author and its replica copies.Author: 1 row, all equal.\n",
        None,
    )

    books.filter(pk=2).update(name="T1")
    books.filter(pk=4).update(name="t2 ", pages=Decimal("0.1"))
    books.filter(pk=6).update(author=None, isbn="")
    books.filter(pk=8).delete()
    books.bulk_create(book(pk=pk, pages=0) for pk in (1, 9, 99))
    labels.filter(book=10, label=1).delete()
    labels.create(book_id=12, label_id=5)
    with flu.muted():
        Book.objects.filter(pk=22).delete()
        Book.objects.filter(pk=24).update(pages=5)
    damage = [
        (1, "left_over"),
        (2, "different", "name"),
        (4, "different", "name", "pages"),
        (6, "different", "author_id", "isbn"),
        (8, "missing"),
        (9, "left_over"),
        (10, "different", "labels"),
        (12, "different", "labels"),
        (22, "left_over"),
        (24, "different", "pages"),
        (99, "left_over"),
    ]
    damaged = contents(author, book, using)
    assert link.differences(Book) == damage
    assert contents(author, book, using) == damaged

    written = []
    signals.replica_changed.connect(note := lambda pks, **kwargs: written.extend(pks), sender=book)
    assert link.differences(Book, "--repair") == damage
    assert contents(author, book, using) == contents(Author, Book, "default")
    assert set(written) == {key for key, *_ in damage}, note
    assert link.differences(Book) == []


@pytest.mark.soak
def test_a_person_reads_what_differs_and_what_to_do(link, library, flu_command):
    library[1].objects.filter(pk=2).update(name="other")
    library[1].objects.filter(pk=4).delete()
    printed, error = link.run("app.book")
    assert [line.split() for line in printed.splitlines()] == [
        "app.Book and its replica copies.Book: 12 rows, 1 missing, 1 different.".split(),  # noqa: SIM905
        ["KEY", "PROBLEM", "FIELDS"],
        ["2", "different", "name"],
        ["4", "missing", "-"],
    ]
    assert error == "The replica of app.Book differs. Add --repair to mend that."
    printed, error = link.run("app.Book", "--repair")
    assert (printed.splitlines()[-1], error) == ("Repaired 2 rows.", None)


def test_differences_are_listed_by_key_wherever_the_database_keeps_the_rows(link, copies):
    _, book = copies.library()
    link.start()
    keys = list(range(1, 9))
    with flu.muted():
        Book.objects.bulk_create(Book(pk=pk, title="right") for pk in reversed(keys))
    book.objects.bulk_create(book(pk=pk, name="wrong", pages=0) for pk in keys[::2])
    assert [each["key"] for each in link.verify(Book)["differences"]] == keys


@pytest.mark.soak
@pytest.mark.usefixtures("small_pages")
def test_repair_fills_an_empty_replica(link, copies):
    with flu.muted():
        stock_library()
    library = copies.library()
    link.start()
    assert "without --dry-run" in link.run("app.Book", "--repair", "--dry-run")[1] and not library[1].objects.exists()
    assert link.run("app.Book", "app.Author", "--repair")[1] is None
    assert contents(*library, "default") == contents(Author, Book, "default")


def test_equal_rows_send_no_values(link, library):
    with flu.muted():
        Book.objects.update(title="x" * 50)
    library[1].objects.update(name="x" * 50)
    few = link.verify(Book)["bytes"]
    with flu.muted():
        Book.objects.bulk_create(Book(pk=pk) for pk in range(100, 3000))
    library[1].objects.bulk_create(library[1](pk=pk, pages=0) for pk in range(100, 3000))
    assert (report := link.verify(Book))["differences"] == []
    assert report["bytes"] < few + 100


@pytest.mark.parametrize("kinds", first_only("postgresql mariadb", "sqlite postgresql", "mariadb sqlite"))
def test_every_kind_of_field_is_compared_across_databases(link, use_database, make_project, kinds):
    source_kind, kind = kinds.split()
    use_database(source_kind)
    copy = copy_of(source.Sample, project := make_project(kind, link.queue))
    link.start()
    for pk, values in enumerate([SAMPLE, {}, SAMPLE], 1):
        source.Sample.objects.create(pk=pk, **values)
    assert link.differences(source.Sample) == []
    copy.objects.using(project.using).filter(pk=2).update(**SAMPLE)
    copy.objects.using(project.using).filter(pk=3).update(**dict.fromkeys(SAMPLE))
    assert link.differences(source.Sample, "--repair") == [(pk, "different", *sorted(SAMPLE)) for pk in (2, 3)]


def test_other_types_and_scales_are_equal_as_the_replica_stores_them(link, copies):
    copy = copies.replica(
        "Sample",
        id=models.CharField(primary_key=True, max_length=20),
        decimal=models.DecimalField(max_digits=12, decimal_places=1),
        tiny_decimal=models.FloatField(),
        integer=models.TextField(),
        instant=models.DateField(),
        date=models.DateTimeField(),
        uuid=models.CharField(max_length=36),
        slug=models.JSONField(),
        point=models.TextField(),
    )
    link.start()
    source.Sample.objects.bulk_create(source.Sample(pk=pk, **SAMPLE | {"decimal": "1.25"}) for pk in (2, 10))
    assert link.differences(source.Sample) == []
    copy.objects.filter(pk="10").update(decimal=Decimal("1.2"), instant=datetime.date(2000, 1, 1))
    assert link.differences(source.Sample, "--repair") == [(10, "different", "decimal", "instant")]


@pytest.mark.soak
@pytest.mark.usefixtures("small_pages")
@pytest.mark.parametrize("kind", ["mariadb", "sqlite"])
def test_keys_that_the_databases_sort_otherwise(link, make_project, kind):
    project = make_project(kind, link.queue)
    parts = {"row": models.IntegerField(), "letter": models.CharField(max_length=1), "taken": models.BooleanField()}
    country = project.replica("Country", code=models.CharField(primary_key=True, max_length=9))
    ticket = project.replica("Ticket", id=models.UUIDField(primary_key=True))
    seat = project.replica("Seat", pk=models.CompositePrimaryKey("row", "letter"), **parts)
    link.start()
    source.Country.objects.bulk_create(source.Country(code=code) for code in "aBcDéFgHiJ_0Ωz")
    ids = [uuid.UUID(int=7**power % 2**128, version=1) for power in range(50, 61)]
    source.Ticket.objects.bulk_create(source.Ticket(id=each) for each in ids)
    source.Seat.objects.bulk_create(source.Seat(row=row, letter=letter) for row in (1, 2, 10) for letter in "aBc")
    assert link.run("app.Country", "app.Ticket", "app.Seat")[1] is None

    countries, tickets, seats = (each.objects.using(project.using) for each in (country, ticket, seat))
    countries.filter(code="D").update(code="k")
    countries.filter(code="g").update(code="G")
    tickets.filter(pk=ids[0]).update(id=uuid.UUID(int=2**128 - 1, version=1))
    seats.filter(row=2, letter="B").update(taken=True)
    assert link.differences(source.Country, "--repair") == [
        ("D", "missing"),
        ("G", "left_over"),
        ("g", "missing"),
        ("k", "left_over"),
    ]
    assert [kind for _, kind in link.differences(source.Ticket, "--repair")] == ["missing", "left_over"]
    assert link.differences(source.Seat, "--repair") == [([2, "B"], "different", "taken")]
    assert link.run("app.Country", "app.Ticket", "app.Seat")[1] is None


def test_it_tells_of_fields_that_are_not_sent_or_not_compared(link, copies):
    texts = {name: models.TextField(null=True) for name in ("text", "password", "scratch", "mine")}
    copies.replica("Note", {"fields": {"mine": None}}, updated_at=models.DateTimeField(), **texts)
    link.start()
    source.Note.objects.create(text="a", password="s3cret").save()
    printed, error = link.run("app.Note")
    assert error is None
    assert "app.Note sends no field for copies.Note.scratch." in printed
    assert "masked or auto_now at the source: password, updated_at." in printed
    assert "mine" not in printed


def test_rows_that_are_another_entity_or_vetoed_are_not_missed(link, copies, configure):
    configure(MODELS={"app.Label": {"when": lambda label, *_, **__: label.name != "draft"}})
    copies.replica("Label", name=models.TextField())
    copies.replica("Place", name=models.TextField())
    restaurant = copies.replica("Restaurant", name=models.TextField(), stars=models.IntegerField())
    link.start()
    Label.objects.bulk_create([Label(name="draft"), Label(name="sent"), Label(name="withdrawn")])
    Label.objects.filter(name="withdrawn").update(name="draft")
    for model in (source.Place, source.Restaurant, source.Bistro):
        model.objects.create(name="a")
    reports = [link.verify(model) for model in (Label, source.Place, source.Restaurant)]
    assert [(each["rows"], each["differences"]) for each in reports] == [(1, [])] * 3
    restaurant.objects.update(name="b")
    assert link.differences(source.Restaurant, "--repair") == [(restaurant.objects.get().pk, "different", "name")]


@pytest.mark.soak
@pytest.mark.usefixtures("small_pages")
@pytest.mark.parametrize("options", [{}, {"concurrency": 4}])
def test_constant_writes_make_no_false_difference_and_hide_no_true_one(link, copies, configure, monkeypatch, options):
    configure(QUEUES={link.queue: options})
    monkeypatch.setattr(suspects, "PAUSE_SECONDS", (0, 0.5, 1) if options else (0, 0, 0))
    library = copies.library()
    link.start()
    stock_library()
    Book.objects.create(pk=50, title="hot")
    wait_until(library[1].objects.filter(pk=50).exists)
    library[1].objects.filter(pk=50).update(name="wrong")
    is_over = threading.Event()

    def write(seed):
        for number in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            test_fuzzing.write(f"{seed} {number}", steps=2)
            Book.objects.filter(pk=50).update(pages=F("pages") + 1)
            is_over.wait(0.03)

    def verify():
        try:
            for _ in range(2):
                assert link.differences(Author) == []
                assert link.differences(Book) == [(50, "different", "name")]
            assert link.differences(Book, "--repair") == [(50, "different", "name")]
        finally:
            is_over.set()

    run_in_threads(lambda: write(1), lambda: write(2), verify)
    wait_until(lambda: contents(*library, "default") == contents(Author, Book, "default"))


def test_repair_never_undoes_a_change_that_comes_after_its_last_look(link, library, monkeypatch):
    book = library[1]
    book.objects.create(pk=99, pages=0)
    book.objects.filter(pk=2).update(name="wrong")
    book.objects.filter(pk__in=[4, 6]).delete()
    book.labels.through.objects.create(book_id=8, label_id=5)
    mend = suspects.Examiner._mend

    def write_and_mend(self, found, export):
        if found[0].kind == "left_over":
            Book.objects.create(pk=99, title="new")
        else:
            Book.objects.filter(pk__in=[2, 6]).update(title="newer")
            Book.objects.filter(pk=4).delete()
            Book.objects.get(pk=8).labels.add(5)
        mend(self, found, export)

    monkeypatch.setattr(suspects.Examiner, "_mend", write_and_mend)
    assert link.run("app.Book", "--repair")[1] is None
    assert contents(*library, "default") == contents(Author, Book, "default")
    assert (book.objects.get(pk=99).name, book.objects.get(pk=8).labels.through.objects.filter(label=5).count()) == (
        "new",
        1,
    )


def test_a_removed_row_leaves_a_tombstone_with_the_key_of_its_events(link, copies):
    """That is how a parked event of the row keeps the tombstone from expiring."""
    parts = {"row": models.IntegerField(), "letter": models.CharField(max_length=1)}
    seat = copies.replica("Seat", pk=models.CompositePrimaryKey("row", "letter"), **parts)
    restaurant = copies.replica("Restaurant")
    link.start()
    rows = [source.Seat.objects.create(row=1, letter="a"), source.Restaurant.objects.create(pk=7)]
    wait_until(lambda: seat.objects.exists() and restaurant.objects.exists())
    with flu.muted():
        for row in rows:
            row.delete()
    assert link.run("app.Seat", "app.Restaurant", "--repair")[1] is None
    assert set(ReplicaRow.objects.values_list("key", flat=True)) == {"seat:1,a", "place:7"}


def test_a_value_that_does_not_fit_is_parked_and_cannot_be_repaired(link, copies, flu_command):
    book = copies.replica("Book", title=models.CharField(max_length=3))
    link.start()
    Book.objects.bulk_create([Book(pk=1, title="a"), Book(pk=2, title="too long"), Book(pk=3, title="c")])
    _, error = link.run("app.Book", "--repair")
    assert "flu parked list --queue" in error
    assert set(book.objects.values_list("pk", flat=True)) == {1, 3}
    assert all("copies.Book.title does not fit" in each.error for each in ParkedEvent.objects.all())
    assert ParkedEvent.objects.count() == 2


@pytest.mark.soak
def test_a_restored_source_is_noticed_and_its_sequences_are_raised(link, library):
    link.stop()
    ReplicaLock.objects.update(highest_sequence=(far := 10**6))
    deliver(make_event("update book", entity_id=2, changes={"title": ["t1", "lost"]}, sequence=far))
    link.start()
    printed, error = link.run("app.Book")
    assert error
    assert "higher sequences than this source gives" in printed
    assert link.differences(Book, "--repair") == [(2, "different", "name")]
    assert HighestSequence.objects.get().sequence > far
    assert link.verify(Book)["sequences_fell"] is False


def test_rate_paces_the_rows_and_progress_is_shown(link, library, monkeypatch, flu_command):
    monkeypatch.setattr(terminal, "PROGRESS_SECONDS", 0)
    pages, pace = [], comparing.Conversation.keep_pace
    monkeypatch.setattr(comparing.Conversation, "keep_pace", lambda self, rows: (pages.append(rows), pace(self, rows)))
    started = time.monotonic()
    assert link.differences(Book, "--rate", "10") == []
    assert pages == [10, 2]
    assert "Compared 10 of 12 rows so far." in flu_command.err.getvalue()
    assert time.monotonic() - started >= 1.2


@pytest.mark.parametrize(
    ("running", "text"),
    [({"consumer": False}, "`python manage.py flu consume "), ({"relay": False}, "still in the outbox")],
)
def test_silence_ends_in_a_message_that_says_what_to_start(link, copies, running, text):
    copies.library()
    link.start(**running)
    _, error = link.run("app.Book", "--timeout", "1")
    assert "answered in 1 s" in error
    assert text in error


def test_what_cannot_be_compared_is_said_at_once(link, library, configure, flu_command, monkeypatch):
    assert "keeps no replica of 'ticket' from 'shop', only of 'author'" in link.run("app.Ticket")[1]
    assert "not tracked" in link.run("app.Label")[1]
    assert "no queue" in link.run("app.Book", "--queue", "nowhere")[1]
    monkeypatch.setattr(answering, "range_digest", lambda digests: 1 / 0)
    assert "Its consumer failed" in link.run("app.Book")[1]
    assert not ParkedEvent.objects.exists()


@pytest.mark.soak
def test_copy_is_compared_and_repaired_with_no_relay(link, copies, configure):
    configure(DELIVERY="direct")
    _, book = copies.library()
    link.start(relay=False)
    stock_library(3)
    assert link.differences(Book) == []
    book.objects.filter(pk=2).update(name="wrong")
    assert link.differences(Book) == [(2, "different", "name")]
    link.run("app.Book", "--repair")
    assert (link.differences(Book), book.objects.filter(name="wrong").exists()) == ([], False)


@pytest.mark.soak
def test_the_two_sides_share_nothing_but_the_broker(postgresql, rabbit, link, make_project, processes):
    library = make_project("sqlite", link.queue).library()
    subscriptions.registry.clear()
    script = f"""
        from django.core.management import call_command
        from tests.replicas.copies import Project
        Project(queue={link.queue!r}, makes_tables=False).library()
        call_command("flu", "declare")
        call_command("flu", "consume")
    """
    own = {"DATABASES": {"default": connections["sqlite"].settings_dict}, "flu": {"APPLICATION_NAME": "search"}}
    processes.script(script, **own).wait_for_output("Declared")
    with flu.muted():
        stock_library()
    link.start(consumer=False)
    output = processes.manage("flu", "verify", "app.Author", "app.Book", "--queue", link.queue, "--repair").finish()
    assert "Repaired 12 rows." in output
    assert contents(*library, "sqlite") == contents(Author, Book, "default")


@pytest.mark.soak
def test_two_applications_that_share_a_database_need_no_broker(postgresql, no_broker, link, copies, processes):
    library = copies.library()
    subscriptions.registry.clear()
    script = f"""
        from tests.replicas.copies import Project
        Project(queue={link.queue!r}, makes_tables=False).library()
        django.core.management.call_command("flu", "consume")
    """
    direct = {"DELIVERY": "direct"}
    processes.script(script, flu={"APPLICATION_NAME": "search", **direct}).wait_for_output("Serving queue")
    stock_library()  # This process only stores its events, so the other application sends them.
    wait_until(lambda: contents(*library, "default") == contents(Author, Book, "default"))
    library[1].objects.filter(pk=2).delete()
    verify = processes.manage("flu", "verify", "app.Book", "--queue", link.queue, "--repair", flu=direct)
    assert "Repaired 1 row." in verify.finish()
    assert contents(*library, "default") == contents(Author, Book, "default")
    wait_until(lambda: not DeferredEvent.with_queued.exists())


def test_replicas_parked_event_is_retried_although_later_ones_have_passed_it(link, copies, flu_command):
    book = copies.replica("Book", title=models.CharField(max_length=3), pages=models.IntegerField())
    link.start()
    Book.objects.create(title="one")
    for change in ({"title": "too long", "pages": 1}, {"title": "two"}):
        Book.objects.update(**change)
        wait_until(ParkedEvent.objects.exists)
    wait_until(book.objects.filter(title="two").exists)
    flu_command("parked", "retry", "--all")
    wait_until(book.objects.filter(title="two", pages=1).exists)
    assert not ParkedEvent.with_retried.exists()
