"""Abandoned and parked events, as delivery and consumers leave them."""

from flu_django.delivery import abandonment
from flu_django.events import wire
from flu_django.events.message import Fault
from flu_django.exceptions import RefusedError
from flu_django.models import AbandonedEvent, ParkedEvent
from flu_django.models.failures import stored_key

MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
CONTROLS = "\x1b[2J\x07\x9b31m\r\u202e"


def message(name="invoice sent", data=None, key=None, kind="manual"):
    return wire.encode(name, kind, "shop", data or {}, {}, key=key)


def abandoned(name="invoice sent", data=None, key=None, kind="manual", reason="refused", error="Nacked.", **fields):
    sent = message(name, data, key, kind)
    abandonment.store([abandonment.Abandoned(sent, Fault(reason, RefusedError(error)), 3)])
    rows = AbandonedEvent.objects.filter(event_id=sent.id)
    rows.update(**fields)
    return rows.get()


def parked(queue="billing", name="invoice sent", data=None, key=None, **fields):
    sent = message(name, data, key)
    defaults = {"event_id": sent.id, "routing_key": sent.routing_key, "body": sent.body, "reason": "failed"}
    return ParkedEvent.objects.create(queue=queue, name=name, key=stored_key(key), **defaults | fields)


def has_controls(text):
    return any(character in text for character in "\x1b\x07\x9b\r\u202e")
