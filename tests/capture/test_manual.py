import asyncio
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

import flu_django as flu
from tests.app.models import Book, Label

pytestmark = pytest.mark.usefixtures("database")


def test_publish_returns_the_event_that_is_sent(events):
    returned = flu.publish("invoice sent ", {"total": Decimal("9.50"), "apiKey": "k"}, key="invoice:1")
    assert returned == events.one()
    assert (returned.routing_key, returned.key) == ("new.shop.manual.invoice sent", "invoice:1")
    assert returned.data == {"total": "9.50", "apiKey": "[FILTERED]"}


def test_manual_events_keep_their_place_and_their_data(events):
    data = {"step": 1}
    with transaction.atomic():
        book = Book.objects.create()
        flu.publish("shelved", data, kind="audit", emitter="library", key=Label.objects.create(pk=4))
        data["step"] = 2
        book.delete()
    created, manual, destroyed = events.take()
    assert (created.action, destroyed.action) == ("create", "destroy")
    assert (manual.routing_key, manual.key, manual.data) == ("new.library.audit.shelved", "label:4", {"step": 1})


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("a.b", {}, {}, "cannot hold"),
        ("a*", {}, {}, "cannot hold"),
        ("a", {}, {"kind": "#"}, "cannot hold"),
        ("a", {}, {"emitter": "a.b"}, "cannot hold"),
        (" ", {}, {}, "not empty"),
        ("é" * 125, {}, {}, "over 255 bytes"),
        ("a", [1], {}, "is a dict"),
        ("a", {"value": object()}, {}, "no JSON form"),
        ("a", {}, {"key": 7}, "string or a model instance"),
        ("a", {}, {"key": Book()}, "Save it first"),
        ("a", {}, {"using": "nowhere"}, "no database 'nowhere'"),
    ],
)
def test_mistake_raises_at_the_caller(events, name, data, options, message):
    with pytest.raises(flu.FluError, match=message):
        flu.publish(name, data, **options)
    assert events.take() == []


def test_inner_scope_keeps_the_id_and_merges_metadata(events):
    assert flu.current_scope() is None
    with flu.scope({"job": "import", "step": 1}, request_id="r1"):
        with flu.scope({"step": 2, "password": "p"}, request_id="r2"):
            assert flu.current_scope().metadata == {"job": "import", "step": 2, "password": "p"}
            Book.objects.create()
        flu.publish("done", {})
    inner, outer = events.take()
    assert (inner.request_id, outer.request_id, inner.data["requestId"]) == ("r1", "r1", "r1")
    assert (
        inner.request_metadata
        == inner.data["requestMetadata"]
        == {"job": "import", "step": 2, "password": "[FILTERED]"}
    )
    assert outer.request_metadata == {"job": "import", "step": 1}


def test_each_call_of_a_decorated_function_is_a_scope_of_its_own(rabbit):
    @flu.scope({"kind": "async"})
    async def job(barrier):
        await flu.apublish("started", {})
        await barrier.wait()
        await flu.apublish("ended", {})
        assert await flu.aflush() == 0
        return flu.current_scope().request_id

    async def both():
        barrier = asyncio.Barrier(2)
        return await asyncio.gather(job(barrier), job(barrier))

    ids = async_to_sync(both)()
    assert len(set(ids)) == 2
    assert sorted(event.request_id for event in rabbit.take()) == sorted(ids * 2)


@pytest.mark.parametrize("decorator", [flu.scope, flu.muted])
def test_decorator_without_its_brackets_says_so(decorator):
    with pytest.raises(flu.FluError, match="As a decorator, write"):
        decorator(print)
