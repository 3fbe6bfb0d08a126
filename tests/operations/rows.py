"""Abandoned, parked and deferred events, as delivery and consumers leave them."""

import time

from flu_django.broker.protocol import Delivery
from flu_django.consumers.queue.jobs import JobMaker
from flu_django.consumers.queue.table import DeferredTable, Place
from flu_django.delivery import abandonment
from flu_django.events import wire
from flu_django.events.message import Fault
from flu_django.exceptions import RefusedError
from flu_django.models import AbandonedEvent, ParkedEvent
from flu_django.models.deferred import DeferredEvent
from flu_django.models.failures import stored_key

MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
CONTROLS = "\x1b[2J\x07\x9b31m\r\u202e"


def message(name="invoice sent", data=None, key=None, kind="manual"):
    return wire.encode(name, kind, "shop", data or {}, {}, key=key)


def abandoned(name="invoice sent", data=None, key=None, kind="manual", reason="refused", error="Nacked.", **fields):
    sent = message(name, data, key, kind)
    abandonment.store([abandonment.Abandoned(sent, Fault(reason, RefusedError(error)), 3)])
    rows = AbandonedEvent.objects.filter(pk=AbandonedEvent.objects.get(event_id=sent.id).pk)
    rows.update(**fields)
    return rows.get()


def parked(queue="billing", name="invoice sent", data=None, key=None, **fields):
    sent = message(name, data, key)
    defaults = {"event_id": sent.id, "routing_key": sent.routing_key, "body": sent.body, "reason": "failed"}
    return ParkedEvent.objects.create(queue=queue, name=name, key=stored_key(key), **defaults | fields)


def has_controls(text):
    return any(character in text for character in "\x1b\x07\x9b\r\u202e")


def deferred(queue="billing", name="invoice sent", key=None, wait=None):
    """With `wait`, its handlers have failed once, and are due again in so many seconds."""
    sent = message(name, key=key)
    job = JobMaker(queue).job_of(Delivery(1, sent.routing_key, sent.body, False, {}))
    if wait:
        job.has_run = True
        for task in job.progress.tasks.values():
            task.attempts, task.due, task.error = 1, time.time() + wait, f"RuntimeError: {MARKUP}"
    DeferredTable(queue).add({job: Place(wait and time.time() + wait)})
    return DeferredEvent.objects.get(event_id=sent.id)
