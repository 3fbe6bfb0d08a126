import json
import os

from django.conf import settings

import flu_django as flu
from shop.models import Receipt
from shop.origin import tell_origin

(QUEUE,) = settings.FLU["QUEUES"]
subscribe = flu.subscribe(QUEUE, name=["create order", "update order"], status=None)


def note(handler, event):
    Receipt.objects.create(handler=handler, event_id=event.id, sequence=event.sequence, data=json.dumps(event.data))


@subscribe
def ship(event):
    note("ship", event)


@subscribe
def bill(event):
    if not settings.IS_MENDED and event.after("note") == "declined":
        raise ValueError("The card was declined.")
    if not settings.IS_MENDED and event.after("note") == "fatal":
        tell_origin()
        os._exit(9)
    if not settings.IS_MENDED and event.after("note") == "delayed":
        raise flu.Retry(1)
    note("bill", event)
