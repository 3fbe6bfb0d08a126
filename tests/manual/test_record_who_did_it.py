"""docs/how-to/record-who-did-it.md, with a view and a Celery app around its code."""

import re

import pytest

from tests.manual.pages import Page
from tests.support.waiting import wait_until

PAGE = Page("how-to/record-who-did-it.md")
ANN = {"user": "ann", "ip": "127.0.0.1"}

SETTINGS = """
ROOT_URLCONF = "urls"
SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
MIDDLEWARE += [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
"""
URLS = """
from django.contrib.auth import login
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.urls import path
from shop.models import Order

def pay(request):
    login(request, User.objects.get_or_create(username="ann")[0])
    Order.objects.filter(pk=1).update(status="paid")
    if "ship" in request.POST:
        from jobs import ship
        ship.delay(1)
    return HttpResponse()

urlpatterns = [path("pay", pay)]
"""
JOBS = """
from celery import Celery
from shop.tasks import ship

app = Celery(broker={url!r})
app.conf.update(task_default_queue={queue!r}, worker_enable_remote_control=False)
"""
WORKER = """
from jobs import app
app.worker_main("worker --pool solo --without-gossip --without-mingle --without-heartbeat".split())
"""
PAY = """
from django.test import Client
Order.objects.bulk_create([Order(pk=1), Order(pk=2)])
assert Client().post("/pay", {form!r}).status_code == 200
"""


@pytest.fixture
def shop(make_project, broker):
    files, tasks = PAGE.files(), broker.name("tasks")
    files |= {
        "settings.py": SETTINGS + files["settings.py"],
        "urls.py": URLS,
        "jobs.py": JOBS.format(url=broker.url, queue=tasks),
    }
    project = make_project(PAGE, files=files, queues=["audit"], env={"C_FORCE_ROOT": "1"})
    project.migrate()
    yield project
    broker.channel.exchange_delete(tasks)


@pytest.mark.soak
def test_handler_and_history_tell_who_changed_an_order_in_a_request_a_task_and_a_command(shop, broker):
    shop.run("flu declare").finish()
    consumer = shop.run("flu consume")
    shop.manage("shell", "--command", WORKER)
    shop.python(PAY.format(form={"ship": "yes"}))
    created, _, paid, shipped = broker.take(4, timeout=30)
    shop.run("cancel_unpaid").finish()
    (cancelled,) = broker.take(1)

    assert (created.request_id, created.request_metadata) == (None, {})
    assert (paid.request_metadata, shipped.request_metadata) == (ANN, ANN | {"job": "ship"})
    assert cancelled.request_metadata == {"job": "cancel_unpaid"}
    assert paid.request_id == shipped.request_id != cancelled.request_id is not None

    printed = PAGE.block("was paid", "text").splitlines()
    wait_until(lambda: all(line in consumer.output for line in printed), 30)

    wait_until(lambda: shop.sql("SELECT count(*) FROM flu_django_recordedevent") == [(5,)])
    origin = PAGE.block("REQUEST_ID", "text").replace("REQUEST_ID", paid.request_id)
    of_row, of_request = shop.run("history order:1"), shop.run("--request", REQUEST_ID=paid.request_id)
    assert origin in of_row.finish()
    assert re.findall(r"order:\d+ +(\S+)", of_request.finish()) == [paid.id, shipped.id]


@pytest.mark.soak
def test_write_succeeds_and_its_event_is_abandoned_if_the_function_raises(shop):
    shop.write({"shop/events.py": "def describe_request(request):\n    raise KeyError('user')\n"})
    shop.python(PAY.format(form={}))
    assert shop.sql("SELECT status FROM shop_order WHERE id = 1") == [("paid",)]
    assert shop.sql("SELECT name, reason FROM flu_django_abandonedevent") == [("update order", "unbuildable")]
