from django.conf import settings
from django.db import models

import flu_django as flu


def describe(order):
    if order.note == "unbuildable":
        raise ValueError("There is no describing this order.")
    return {}


@flu.track(metadata=None if settings.FLU.get("CAPTURE") == "triggers" else describe)
class Order(models.Model):
    note = models.TextField()


if settings.REPLICA_QUEUE:

    @flu.replica(settings.REPLICA_QUEUE, emitter=settings.FLU["APPLICATION_NAME"], entity="order")
    class Copy(models.Model):
        note = models.TextField()


class Receipt(models.Model):
    """One for each call of a handler that committed."""

    handler = models.CharField(max_length=20)
    event_id = models.CharField(max_length=36)
    sequence = models.BigIntegerField(null=True)
    data = models.TextField()
