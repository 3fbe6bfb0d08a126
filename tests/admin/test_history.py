"""Recorded events and timelines, through the test client."""

import re
from datetime import timedelta

import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.utils import timezone

import flu_django as flu
from flu_django.admin import listing, replaying
from flu_django.consumers.handlers import inbox, subscriptions
from flu_django.delivery.recording.history import store
from flu_django.history.fates import fates_of
from flu_django.history.reading import Position
from flu_django.models import RecordedEvent
from flu_django.models.deferred import DeferredEvent
from testproject.shop.models import Customer, Product
from tests.admin.test_pages import ABANDONED, PARKED, act, answer
from tests.history import rows
from tests.operations import rows as failed

RECORDED = "/admin/flu_django/recordedevent/"


@pytest.fixture(autouse=True)
def history(configure):
    configure(HISTORY_DAYS=30, TIMEOUT=10)


def text_of(response):
    assert response.status_code == 200
    return " ".join(re.sub("<[^>]*>", " ", response.text.partition('id="content"')[2]).replace("&quot;", '"').split())


def assert_in_order(text, *phrases):
    for phrase in phrases:
        _, found, text = text.partition(phrase)
        assert found, f"{phrase!r} is missing, or too early"


def timeline(product):
    return f"/admin/shop/product/{product}/history/"


def test_list_is_searched_and_filtered(client, log_in):
    old = rows.recorded("order paid", "order:7", age=timedelta(days=3), requestId="Request-1")
    new = rows.recorded("invoice sent", "order:70", {"text": "x" * 200_000})
    log_in()
    assert {client.get(page).status_code for page in (RECORDED, f"{RECORDED}{old.pk}/change/")} == {403}
    log_in("view_recordedevent")
    yesterday = f"{timezone.now() - timedelta(days=1):%Y-%m-%dT%H:%M}"
    searches = [" Order:7 ", old.event_id.upper(), "Request-1", "PAID", f"{old.event_id} {'0' * 36}"]
    for query in [*({"q": each} for each in searches), {"name": "order paid"}, {"before": yesterday, "since": ""}]:
        assert list(client.get(RECORDED, query).context["cl"].result_list) == [old], query
    assert list(client.get(RECORDED, {"since": yesterday}).context["cl"].result_list) == [new]
    assert "too large to show" in client.get(RECORDED).text
    assert "That is no time" in client.get(RECORDED, {"since": "Tuesday"}).text
    assert client.get(RECORDED, {"q": "x" * 5000, "name": "\0"}, follow=True).status_code == 200


def test_long_list_says_where_it_ends_and_is_not_replayed(client, log_in, monkeypatch):
    for module in (listing, replaying):
        monkeypatch.setattr(module, "MAX_LISTED", 100)
    store([rows.body() for _ in range(120)])
    log_in("view_recordedevent", "replay_recordedevent")
    page = client.get(RECORDED, {"p": 2})
    assert "More than 100 events match" in page.text
    assert [row.event_id for row in page.context["cl"].result_list] == rows.ids()[::-1][50:100]
    shown = page.context["cl"].result_list
    assert "has no such limit" in act(client, RECORDED, "replay_selected", shown, select_across="1").text


def test_timeline_shows_each_change_with_who_and_what_has_not_left(events, configure, client, log_in):
    with flu.scope({"user": "ada"}, request_id="request-1"):
        product = Product.objects.create(name="Beans", price="9.50")
        Product.objects.update(price=12)
    store([bytes(failed.abandoned("price announced", key=f"product:{product.pk}").body)])
    rows.recorded("of another tenant", f"product:{product.pk}", emitter="north")
    flu.flush(30)
    configure(DELIVERY="outbox", BROKER_URL="amqp://127.0.0.1:1//")
    Product.objects.update(name=failed.MARKUP + failed.CONTROLS)
    log_in("view_order", "view_recordedevent")
    assert client.get(timeline(product.pk)).status_code == 403
    log_in("view_product")
    page = client.get(timeline(product.pk))
    assert_in_order(
        text_of(page),
        *("update product waiting in the outbox", "price announced abandoned as refused"),
        *("by ada , in request request-1", 'price "9.50" &rarr; "12.00"', "pending billing", "create product"),
    )
    ours = page.text.partition('id="flu-timeline"')[2]
    assert "another tenant" not in ours and "<script>document" not in ours and not failed.has_controls(ours)
    assert RECORDED not in ours, "it links to no page that this user cannot open"


def test_timeline_is_paged(client, log_in, configure):
    configure(DELIVERY="outbox", BROKER_URL="amqp://127.0.0.1:1//")
    with flu.muted():
        product = Product.objects.create(price=1)
    Product.objects.update(price=2)
    store([rows.body(f"step {n}", f"product:{product.pk}", age=timedelta(hours=70 - n)) for n in range(70)])
    log_in("view_product")
    first = client.get(timeline(product.pk))
    second = client.get(timeline(product.pk), {"before": first.context["earlier"]})
    names = [entry.event.name for page in (first, second) for entry in page.context["entries"]]
    assert names == ["update product", *(f"step {n}" for n in reversed(range(70)))]
    assert "Earlier events" in first.text and "Earlier events" not in second.text


def test_long_value_is_shown_where_it_changed(client, log_in):
    product = Product.objects.create(price=1)
    changes = {"name": ["x" * 5000 + " before", "x" * 5000 + " after"]}
    rows.recorded("update product", f"product:{product.pk}", {"entityName": "product", "changes": changes})
    log_in("view_product")
    assert_in_order(text_of(client.get(timeline(product.pk))), 'x before"', 'x after"')


def test_deleted_row_keeps_its_timeline_for_those_who_could_view_it(events, track, client, log_in, monkeypatch):
    track({"emitter": lambda product: product.name, "capture": "orm"})
    Product.objects.bulk_create([Product(pk=1, name="north", price=1), Product(pk=2, name="south", price=1)])
    Product.objects.filter(pk=1).delete()
    flu.flush(30)
    log_in("view_order")
    assert client.get(timeline(1)).status_code == 403
    log_in("view_product")
    page = client.get("/admin/shop/product/1/change/", follow=True)
    assert_in_order(text_of(page), "History of the deleted product 1", "destroy product", 'name "north"')
    assert {client.get(timeline(pk)).url for pk in (3, "x", 10**30)} == {"/admin/"}

    product_admin = admin.site.get_model_admin(Product)
    with monkeypatch.context() as patch:
        patch.setattr(product_admin, "has_view_permission", lambda request, row=None: not row or row.name == "south")
        assert [client.get(timeline(pk)).status_code for pk in (1, 2)] == [403, 200]
    monkeypatch.setattr(product_admin, "get_queryset", lambda request: Product.objects.filter(name="west"))
    assert [client.get(timeline(pk)).status_code for pk in (1, 2)] == [403, 302]
    log_in("view_product", "view_recordedevent")
    assert [client.get(timeline(pk)).status_code for pk in (1, 2)] == [200, 302]


def test_events_page_shows_its_request_its_cause_its_effects_and_each_queue(track, events, client, log_in):
    for queue, options in {"mail": {}, "hooks": {"atomic": False}, "search": {}, "stock": {"name": "other"}}.items():
        flu.subscribe(queue, id="run", **options)(print)
    cause = rows.recorded("form posted", requestId="r")
    with flu.scope(request_id="r") as scope:
        scope.causation_id = cause.event_id
        customer = Customer.objects.create(email="a@example.com")
    flu.flush(30)
    row = RecordedEvent.objects.of(customer).get()
    rows.recorded("welcome sent", causationId=row.event_id)
    failed.abandoned("voucher sent", event_id=rows.recorded("voucher sent", causationId=row.event_id).event_id)
    inbox.claim(track.connection, subscriptions.registry["billing"][0], [row.event_id])
    parked = failed.parked("mail", event_id=row.event_id, handler="run")
    deferred = failed.deferred("search", wait=7300)
    DeferredEvent.objects.update(event_id=row.event_id)
    log_in("view_recordedevent", "view_parkedevent", "view_customer")
    page = client.get(f"{RECORDED}{row.pk}/change/")
    assert_in_order(
        text_of(page),
        *("billing bill handled", "hooks run unknown", "mail run parked", "search run deferred It is due in 2 h"),
        *("stock unwanted", "Caused by form posted", "It caused welcome sent", "voucher sent abandoned"),
        *("Events of its request form posted", "create customer", "(this event)"),
    )
    assert f"parkedevent/{parked.pk}/change/" in page.text and f"deferredevent/{deferred.pk}/" not in page.text
    assert f"/admin/shop/customer/{customer.pk}/history/" in page.text and "Replay" not in page.text


def test_replay_needs_permission_asks_first_and_is_logged(rabbit, client, log_in):
    selected, queue = [rows.recorded("order paid") for _ in range(3)], rabbit.bind("mended", "nothing")
    url = f"{RECORDED}?name=order+paid"
    log_in("view_recordedevent")
    act(client, url, "replay_selected", selected, queue=queue, replay_id="abc")
    log_in("view_recordedevent", "replay_recordedevent")
    question = act(client, url, "replay_selected", selected[:1], select_across="1", index=0)
    assert "Replay 3 recorded events?" in question.text and rabbit.drain(queue) == []
    rows.recorded("order paid")

    def reply(queue):
        return answer(client, question, **question.context["form"].initial | {"queue": queue, "again": "on"}).text

    assert "The broker has no queue" in reply("nowhere")
    assert "Sent 3 events" in reply(f" {queue} ")
    assert "started already" in reply(queue)
    messages = rabbit.drain(queue)
    assert [message.body for message in messages] == [bytes(row.body) for row in selected]
    assert all("flu-again" in message.headers for message in messages)
    failure, success = (entry.change_message for entry in LogEntry.objects.order_by("pk"))
    assert failure.startswith("Replay failed") and queue in success and "order paid" in success


def test_replay_of_what_the_inbox_has_forgotten_needs_again(rabbit, client, log_in):
    log_in("view_recordedevent", "replay_recordedevent")
    question = act(client, RECORDED, "replay_selected", [rows.recorded(age=timedelta(days=8))])
    answers = question.context["form"].initial | {"queue": rabbit.queue}
    assert "older than INBOX_DAYS" in (again := answer(client, question, **answers)).text and rabbit.take() == []
    assert "Sent 1 event" in answer(client, again, **answers, again="on").text


@pytest.mark.parametrize(
    ("attributes", "shown"),
    [
        ({"exclude": ["price"]}, ["Beans"]),
        ({"fields": [("stock", "price")], "readonly_fields": ["price"]}, ["9876"]),
        ({"exclude": ["price"], "history_fields": ["price"]}, ["9876"]),
        ({"exclude": ["price"], "history_fields": "__all__"}, ["Beans", "9876"]),
    ],
)
def test_timeline_shows_the_fields_of_the_rows_own_page(track, client, log_in, monkeypatch, attributes, shown):
    for name, value in attributes.items():
        monkeypatch.setattr(admin.site.get_model_admin(Product), name, value)
    product = Product.objects.create(pk=1, name="Beans", price=9876)
    flu.publish("price announced", {"offer": {"price": 9876}}, key=product, using=track.connection.alias)
    log_in("view_product")
    for _ in ("while it exists", "once it is deleted"):
        text = text_of(client.get(timeline(1))).partition("newest first")[2]
        assert [value for value in ("Beans", "9876") if value in text] == shown
        Product.objects.all().delete()


def test_history_fields_are_checked(monkeypatch):
    monkeypatch.setattr(model_admin := admin.site.get_model_admin(Product), "history_fields", ["name", "prize"])
    assert [(error.id, error.hint) for error in model_admin.check()] == [("flu_django.E018", "Did you mean 'price'?")]


def test_value_that_was_masked_after_it_was_recorded_is_on_no_page(track, client, log_in):
    track(customer={})
    customer = Customer.objects.create(iban="DE89")
    row = RecordedEvent.objects.of(customer).get()
    abandoned, parked = failed.abandoned(body=bytes(row.body)), failed.parked(body=bytes(row.body))
    log_in("view_customer", "view_recordedevent", "view_abandonedevent", "view_parkedevent")
    pages = [f"/admin/shop/customer/{customer.pk}/history/", RECORDED, f"{RECORDED}{row.pk}/change/"]
    pages += [f"{ABANDONED}{abandoned.pk}/change/", f"{PARKED}{parked.pk}/change/"]
    assert all("DE89" in client.get(page).text for page in pages)
    track(customer={"mask": ["iban"]})
    assert not any("DE89" in text_of(client.get(page)) for page in pages)


@pytest.mark.parametrize("rule", ["field", "masked field", "links", "query"])
def test_deleting_a_row_does_not_open_its_timeline(track, client, log_in, monkeypatch, rule):
    allows = {
        "field": lambda row: row.name != "secret",
        "masked field": lambda row: row.name != "secret",
        "links": lambda row: not row.tags.exists(),
        "query": lambda row: not Product.objects.filter(pk=row.pk, name="secret").exists(),
    }[rule]
    model_admin = admin.site.get_model_admin(Product)
    monkeypatch.setattr(model_admin, "has_view_permission", lambda request, row=None: not row or allows(row))
    track({"mask": ["name"]} if rule == "masked field" else {})
    Product.objects.create(pk=1, name="secret", price=1).tags.create(label="secret")
    if rule == "field":
        RecordedEvent.objects.filter(name="create product").delete()
    log_in("view_product")
    for _ in ("while it exists", "once it is deleted"):
        assert client.get(timeline(1)).status_code == 403
        Product.objects.all().delete()


@pytest.mark.parametrize("method", ["get_object", "has_view_permission"])
def test_deleting_opens_no_timeline_where_the_rule_cannot_be_asked(track, client, log_in, monkeypatch, method):
    rules = {
        "get_object": lambda self, request, pk, field=None: Product.objects.filter(pk=pk, name="open").first(),
        "has_view_permission": lambda self, request, row=None: not row or row.name == "open",
    }
    monkeypatch.setattr(type(admin.site.get_model_admin(Product)), method, rules[method], raising=False)
    track(
        {"when": lambda product, action: product.name == "open", "capture": "orm"}
        if method == "has_view_permission"
        else {}
    )
    product = Product.objects.create(pk=1, name="open", price=1)
    product.name = "secret"
    product.save()
    product.delete()
    log_in("view_product")
    assert client.get(timeline(1)).status_code == 403


def test_earlier_row_with_the_same_key_is_shown_only_with_permission(events, client, log_in):
    for name in ("former", "present"):
        Product.objects.all().delete()
        Product.objects.create(pk=1, name=name, price=1)
    flu.flush(30)
    past_the_start = {"before": str(Position.of(RecordedEvent.objects.latest("id")))}
    log_in("view_product")
    for _ in ("while it exists", "once it is deleted"):
        for text in (text_of(client.get(timeline(1), query)) for query in ({}, past_the_start)):
            assert '"present"' in text and "another row" in text and "former" not in text
        Product.objects.all().delete()
        flu.flush(30)
    log_in("view_product", "view_recordedevent")
    assert '"former"' in text_of(client.get(timeline(1)))


def test_parked_event_with_deferred_copies_shows_each_state_once(log_in):
    event = rows.recorded().event
    failed.parked(event_id=event.id, handler="bill")
    for _ in range(2):
        failed.deferred()
    DeferredEvent.objects.update(event_id=event.id)
    assert [fate.state for fate in fates_of([event])[event.id]] == ["deferred", "parked"]
