"""With flu_django in SHARED_APPS alone, every tenant's events reach the broker."""

import contextlib
import json

import pytest
from django.contrib.admin import AdminSite
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.db.models import F
from django_tenants.utils import schema_context

import flu_django as flu
from flu_django.admin import access, failures
from flu_django.models import AbandonedEvent
from tests.ecosystem.tenants.models import Order, tenant_emitter
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def tenants(deploy, rabbit, configure):
    configure(DELIVERY="outbox")
    deploy()


@contextlib.contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def create_order(tenant, total):
    with schema_context(tenant):
        return Order.objects.create(total=total)


@pytest.mark.parametrize("limit_set_calls", [False, True])
@pytest.mark.parametrize("delivery", ["direct", "outbox"])
def test_only_committed_writes_arrive(rabbit, configure, manage, settings, delivery, limit_set_calls):
    settings.TENANT_LIMIT_SET_CALLS = limit_set_calls
    configure(DELIVERY=delivery)
    if delivery == "outbox":
        manage("flu", "relay")
    for tenant, total in [("acme", 10), ("globex", 20)]:
        with schema_context(tenant):
            order = Order.objects.create(total=total)
            with rolled_back():
                Order.objects.create(total=99)
                flu.publish("order lost", {}, emitter=tenant_emitter())
            with transaction.atomic():
                Order.objects.update(total=F("total") + 1)
                with rolled_back():
                    Order.objects.update(total=99)
                flu.publish("order sent", {}, key=order, emitter=tenant_emitter())
            order.delete()
    assert [(event.emitter, event.name, event.key, event.changes.get("total")) for event in rabbit.take(8)] == [
        (emitter, name, "order:1", change)
        for emitter, total in [("shop-acme", 10), ("shop-globex", 20)]
        for name, change in [
            ("create order", [None, total]),
            ("update order", [total, total + 1]),
            ("order sent", None),
            ("destroy order", None),
        ]
    ]


@pytest.mark.parametrize("limit_set_calls", [False, True])
def test_one_transaction_spans_tenants_and_commits_in_the_public_schema(rabbit, manage, settings, limit_set_calls):
    settings.TENANT_LIMIT_SET_CALLS = limit_set_calls
    with transaction.atomic():
        create_order("acme", 10)
        create_order("globex", 20)
    manage("flu", "relay", "--once").finish()
    assert [(event.emitter, event.after("total")) for event in rabbit.take(2)] == [
        ("shop-acme", 10),
        ("shop-globex", 20),
    ]


def test_watch_as_the_first_query_in_a_tenant(rabbit, manage):
    with flu.muted():
        create_order("acme", 10)
    connection.close()
    with schema_context("acme"), flu.watch(Order.objects.all()), connection.cursor() as cursor:
        cursor.execute("UPDATE tenants_order SET total = 11")
    manage("flu", "relay", "--once").finish()
    assert rabbit.one().changes == {"total": [10, 11]}


def test_status_sees_the_events_of_every_tenant(manage):
    create_order("acme", 10)
    create_order("globex", 20)
    output = manage("flu", "status", "--json").finish(1)  # Since no relay runs.
    status, _ = json.JSONDecoder().raw_decode(output)
    assert [(outbox["database"], outbox["events"]) for outbox in status["outboxes"]] == [("default", 2)]


def test_abandoned_event_is_kept_in_the_public_schema(configure):
    configure(DELIVERY="direct", MODELS={"tenants.Order": {"metadata": lambda order: 1 / 0}})
    create_order("acme", 10)
    assert wait_until(AbandonedEvent.objects.first).reason == "unbuildable"


def test_export_of_one_tenant(rabbit, manage):
    with flu.muted():
        create_order("acme", 10)
        create_order("globex", 20)
    manage("tenant_command", "flu", "export", "tenants.Order", "--schema", "globex").finish()
    manage("flu", "relay", "--once").finish()
    event = rabbit.one()
    assert (event.status, event.emitter, event.after("total")) == ("replayed", "shop-globex", 20)


def test_handler_finds_the_tenant_by_the_emitter(rabbit, processes, manage, in_project):
    consumer = processes.script(
        f"""
        from django.core.management import call_command
        from django_tenants.utils import schema_context
        from tests.ecosystem.tenants.models import Order

        @flu.subscribe({rabbit.name("doubling")!r}, name="create order")
        def double(event):
            with schema_context(event.emitter.removeprefix("shop-")):
                Order.objects.filter(pk=event.entity_id).update(total=event.after("total") * 2)

        call_command("flu", "consume")
        """,
        **in_project,
    )
    manage("flu", "relay")
    consumer.wait_for_output("Serving queue")
    create_order("acme", 10)
    create_order("globex", 20)
    updates = {event.emitter: event.changes for event in rabbit.take(4) if event.action == "update"}
    assert updates == {"shop-acme": {"total": [10, 20]}, "shop-globex": {"total": [20, 40]}}


def test_tenants_see_no_events_of_each_other(configure, rf):
    request = rf.get("/")
    request.user = User(is_superuser=True)
    page = failures.AbandonedEventAdmin(AbandonedEvent, AdminSite())
    assert page.has_view_permission(request)
    with schema_context("acme"):
        assert not (page.has_view_permission(request) or page.has_retry_permission(request))
        assert not access.mixes_tenants(Order)
        configure(MODELS={Order._meta.label: {}})
        assert access.mixes_tenants(Order)
