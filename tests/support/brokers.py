"""An exchange of a test's own, watched through kombu alone, or in the queue table."""

import contextlib
import itertools
import uuid
from types import SimpleNamespace

import kombu

import flu_django as flu
from flu_django.broker.publisher import Publisher
from flu_django.conf import get_settings
from flu_django.events.message import Message
from flu_django.events.wire import decode
from flu_django.models.consumers import PausedQueue, QueueBinding, digest
from flu_django.models.deferred import QUEUED, DeferredEvent
from flu_django.workers.registry import list_workers
from tests.support.waiting import wait_until


class Broker:
    def __init__(self, url):
        self.url = url
        self.exchange = f"flu-test-{uuid.uuid4().hex[:12]}"
        self.connection = kombu.Connection(url)
        self.channel = self.connection.channel()
        self.channel.auto_decode = False
        # Every message that has arrived, repeats included.
        self.messages = []
        self._queues = []
        self._taken = 0
        self.queue = self.bind("all")

    def name(self, suffix):
        """A name for a queue that is removed with this exchange."""
        self._queues.append(f"{self.exchange}.{suffix}")
        return self._queues[-1]

    def bind(self, suffix, pattern="#", **arguments):
        name = self.name(suffix)
        exchange = kombu.Exchange(self.exchange, "topic")
        kombu.Queue(name, exchange, pattern, queue_arguments=arguments)(self.channel).declare()
        return name

    def watch(self):
        """Have `take` see every event. It does so from the start."""

    def refuse(self, pattern="#"):
        """Have the broker nack what matches, until the returned queue is deleted."""
        return self.bind("full", pattern, **{"x-max-length": 0, "x-overflow": "reject-publish"})

    def send(self, body, routing_key, exchange=""):
        """As a stranger would."""
        kombu.Producer(self.channel).publish(body, routing_key, exchange=exchange, content_type="application/json")

    def drain(self, queue):
        """What waits now. To read until the queue is empty would never end beside a writer that is faster."""
        messages = iter(lambda: self.channel.basic_get(queue, no_ack=True), None)
        if (first := next(messages, None)) is None:
            return []
        return [first, *itertools.islice(messages, first.delivery_info.get("message_count"))]

    def ready(self, queue):
        """How many messages no consumer has been given."""
        return self.channel.queue_declare(queue, passive=True).message_count

    def unacked(self, queue):
        """How many messages dead consumers still have."""
        return 0

    def subscribers(self, queue):
        return self.channel.queue_declare(queue, passive=True).consumer_count

    def arrived(self):
        """The first arrival of every event so far."""
        for message in self.drain(self.queue):
            message.event = decode(message.body)
            self.messages.append(message)
        return list({message.event.id: message.event for message in self.messages}.values())

    def take(self, count=0, timeout=30):
        """The events that have arrived since the last call, once there are at least `count`."""
        wait_until(lambda: len(self.arrived()) >= self._taken + count, timeout)
        events = self.arrived()[self._taken :]
        self._taken += len(events)
        return events

    def flushed(self):
        """The same, once all that this thread has committed is confirmed."""
        assert flu.flush(30) == 0
        return self.take()

    def names(self, count=0):
        return [event.name for event in self.take(count)]

    def one(self):
        (event,) = self.take(1)
        return event

    def remove(self):
        with contextlib.suppress(Exception):
            self.connection.release()
        with kombu.Connection(self.url) as connection:  # A fresh one, in case the test broke the first.
            channel = connection.channel()
            for queue in self._queues:
                channel.queue_delete(queue)
            with contextlib.suppress(KeyError):
                channel.exchange_delete(self.exchange)


class DatabaseBroker(Broker):
    def __init__(self, url):
        self.url, self.exchange = url, "events"
        self.messages, self._queues, self._taken = [], [], 0
        self.queue = self.name("all")

    def bind(self, suffix, pattern="#"):
        name = self.name(suffix)
        QueueBinding.objects.create(digest=digest(name, pattern), exchange=self.exchange, queue=name, pattern=pattern)
        return name

    def watch(self):
        """From now on. Unlike a broker's, this queue shows in `flu status`."""
        self.bind("all")

    def send(self, body, routing_key, exchange=""):
        message = Message("stranger", routing_key, body.encode() if isinstance(body, str) else body)
        message.queue = "" if exchange else routing_key
        assert Publisher(get_settings()).publish([message]).confirmed

    def drain(self, queue):
        rows = list(self._queued(queue).order_by("pk"))
        self._queued(queue).filter(pk__in=[row.pk for row in rows]).delete()
        return [SimpleNamespace(body=bytes(row.body), delivery_info={"routing_key": row.routing_key}) for row in rows]

    def ready(self, queue):
        return self._queued(queue).filter(holder="").count()

    def unacked(self, queue):
        return self._queued(queue).exclude(holder="").count()

    def subscribers(self, queue):
        if PausedQueue.objects.filter(queue=queue).exists():
            return 0
        return sum(queue in each.serves and queue not in each.standing_by for each in list_workers())

    def remove(self):
        """Its rows go with the test's others."""

    def _queued(self, queue):
        return DeferredEvent.with_queued.filter(queue=queue, reason=QUEUED)
