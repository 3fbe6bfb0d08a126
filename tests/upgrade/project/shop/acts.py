"""What the shop's customers and staff do."""

import signal
import threading

from django.apps import apps
from django.contrib.auth.models import User
from django.test import Client

import flu_django as flu
from shop.models import Order


def order(*notes):
    for note in notes:
        Order.objects.create(note="long" * 1000 if note == "oversized" else note)


def amend():
    """Always the same row, so that its events span the upgrade."""
    first = Order.objects.earliest("pk")
    first.note += ", amended in Zürich"
    first.save()


def change(note, new_note):
    Order.objects.filter(note=note).update(note=new_note)


def cancel(note):
    Order.objects.get(note=note).delete()


def announce(*names):
    for name in names:
        flu.publish(name, {"city": "Zürich"})


def browse():
    """Requests that write nothing, until SIGTERM."""
    client, stopping = Client(), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    while not stopping.wait(0.2):
        assert client.get("/admin/").status_code == 302


def open_admin():
    client = Client()
    client.force_login(User.objects.get_or_create(username="staff", is_staff=True, is_superuser=True)[0])

    def page(path):
        response = client.get(f"/admin/flu_django/{path}")
        assert response.status_code == 200, (path, response.status_code)
        return response.content.decode()

    page("overview/")
    for name in ("abandonedevent", "parkedevent"):
        listing = page(f"{name}/")
        for row in apps.get_model("flu_django", name).objects.all():
            assert f"/{row.pk}/change/" in listing
            assert row.event_id in page(f"{name}/{row.pk}/change/")
            print("Opened", name, row.pk)
