import contextlib

import pytest
from django.core.cache import cache
from django.db import transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from tests.ecosystem.cached.models import Item, Shelf
from tests.ecosystem.copies import Copy


def upsert(connection):
    target = {"unique_fields": ["pk"]} if connection.features.supports_update_conflicts_with_target else {}
    items = [Item(pk=1, stock=6), Item(pk=2, stock=7)]
    Item.objects.bulk_create(items, update_conflicts=True, update_fields=["stock"], **target)


# Each write to a table that holds item 1 with a stock of 5, and the table after it.
WRITES = {
    "save": (lambda connection: Item(pk=1, stock=6).save(), {1: 6}),
    "save-new": (lambda connection: Item(pk=2, stock=7).save(), {1: 5, 2: 7}),
    "create": (lambda connection: Item.objects.create(pk=2, stock=7), {1: 5, 2: 7}),
    "bulk_create": (lambda connection: Item.objects.bulk_create([Item(pk=2), Item(pk=3)]), {1: 5, 2: 0, 3: 0}),
    "upsert": (upsert, {1: 6, 2: 7}),
    "update": (lambda connection: Item.objects.update(stock=F("stock") + 1), {1: 6}),
    "bulk_update": (lambda connection: Item.objects.bulk_update([Item(pk=1, stock=6)], ["stock"]), {1: 6}),
    "delete": (lambda connection: Item(pk=1).delete(), {}),
    "delete-many": (lambda connection: Item.objects.all().delete(), {}),
}


def stocks():
    return dict(Item.objects.values_list("pk", "stock"))


@pytest.fixture(autouse=True)
def empty_cache():
    cache.clear()


@pytest.fixture
def copy(each_database, events):
    """Of a table with one item, whose reading is cached."""
    copy = Copy({"item": Item.objects.all()})
    Item.objects.create(pk=1, stock=5)
    assert stocks() == {1: 5}
    with CaptureQueriesContext(each_database) as queries:
        assert stocks() == {1: 5}
    assert len(queries) == 0
    return copy


@pytest.mark.parametrize("block", [contextlib.nullcontext, transaction.atomic], ids=["autocommit", "atomic"])
@pytest.mark.parametrize("name", WRITES)
def test_read_after_a_write_is_fresh_and_the_events_are_true(copy, each_database, events, name, block):
    write, expected = WRITES[name]
    with block(each_database.alias):
        write(each_database)
        assert stocks() == expected
    assert stocks() == expected
    copy.follow(events)


def test_read_after_a_rollback_is_of_the_old_rows(copy, each_database, events):
    copy.follow(events)
    with transaction.atomic(each_database.alias):
        Item(pk=1, stock=6).save()
        assert stocks() == {1: 6}
        transaction.set_rollback(True, each_database.alias)
    assert stocks() == {1: 5}
    assert copy.follow(events) == []


def test_read_after_a_change_of_links_is_fresh(copy, events):
    item, shelf = Item.objects.get(), Shelf.objects.create()
    assert list(item.shelves.all()) == []
    item.shelves.add(shelf)
    assert list(item.shelves.all()) == [shelf]
    copy.follow(events)
    item.shelves.clear()
    assert list(item.shelves.all()) == []
    copy.follow(events)


@pytest.mark.parametrize(
    "write", [lambda: Item(pk=1, stock=5).save(), lambda: Item.objects.update(stock=5)], ids=["save", "update"]
)
def test_before_value_comes_from_the_row_and_not_from_the_cache(copy, each_database, events, write):
    write()  # Changes nothing, but would cache whatever is read around it.
    events.take()
    with each_database.cursor() as cursor:
        cursor.execute("UPDATE cached_item SET stock = 9")
    write()
    assert [event.changes for event in events.take()] == [{"stock": [9, 5]}]


def test_export_comes_from_the_rows_and_not_from_the_cache(copy, each_database, events, flu_command):
    flu_command("export", "cached.Item")
    events.take()
    with each_database.cursor() as cursor:
        cursor.execute("UPDATE cached_item SET stock = 9")
    flu_command("export", "cached.Item")
    assert events.one().after("stock") == 9


def test_outbox_is_not_read_from_the_cache(each_database, events, configure):
    configure(DELIVERY="outbox")
    item = Item.objects.create()
    for stock in (1, 2):
        item.stock = stock
        item.save()
    assert [event.after("stock") for event in events.take()] == [0, 1, 2]
    assert len(events.messages) == 3
