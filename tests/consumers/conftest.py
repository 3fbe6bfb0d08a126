import contextlib
import itertools
import json

import pytest
from django.core.management import CommandError
from django.db import transaction

import flu_django as flu
from flu_django.broker.families import open_queue
from flu_django.conf import get_settings
from flu_django.consumers.handlers import subscriptions
from flu_django.consumers.queue import bindings
from flu_django.models.deferred import DeferredEvent
from flu_django.models.workers import WorkerRecord
from flu_django.workers.registry import list_workers
from tests.app.models import Effect
from tests.consumers import handlers
from tests.support.databases import Router
from tests.support.waiting import wait_until


class Consumers:
    """Queues of a test's own, and `flu consume` processes that serve them with the handlers of `handlers`."""

    def __init__(self, broker, processes, configure, folder):
        self.broker = broker
        self._processes = processes
        self._configure = configure
        self._folder = folder
        self._subscriptions = []
        self._numbers = itertools.count()

    def queue(self, suffix="work", handlers=("record",), subscribe=None, **options):
        """Declare a queue for the events named `suffix`."""
        name = self.broker.name(suffix)
        self._configure(QUEUES={**get_settings().queues, name: {"retry_delay": 0.01, **options}})
        for handler in handlers:
            self.subscribe(name, handler, **{"name": suffix, **(subscribe or {})})
        if get_settings().in_database:
            bindings.record([name], get_settings())
        link = open_queue([self.broker.url], get_settings(), name)
        link.declare(subscriptions.patterns(name))
        link.close()
        return name

    def subscribe(self, queue, handler, **options):
        flu.subscribe(queue, **options)(getattr(handlers, handler))
        self._subscriptions.append(f"flu.subscribe({queue!r}, **{options!r})(handlers.{handler})")

    def unsubscribe(self, handler):
        """For the consumers that start from now on."""
        self._subscriptions = [line for line in self._subscriptions if not line.endswith(f"(handlers.{handler})")]

    def start(self, *arguments, constants=None, **options):
        """`constants` shortens waits of minutes or hours, by their paths below `flu_django.consumers`."""
        lines = ["from tests.consumers import handlers", *self._subscriptions]
        for path, value in (constants or {}).items():
            module, _, name = f"flu_django.consumers.{path}".rpartition(".")
            lines += [f"import {module} as module; assert module.{name}; module.{name} = {value!r}"]
        lines += ["from django.core.management import execute_from_command_line as run"]
        lines += [f"run(['manage.py', 'flu', 'consume', *{arguments!r}])"]
        options["env"] = {"HANDLER_FOLDER": str(self._folder), **options.get("env", {})}
        return self._processes.script("\n".join(lines), **options)

    def send(self, count=1, key=None, name="work", **data):
        """Events with rising numbers. `key` may be a function of the number."""
        with transaction.atomic(Router.alias):
            events = [
                flu.publish(
                    name, {"number": number, **data}, key=key(number) if callable(key) else key, using=Router.alias
                )
                for number in itertools.islice(self._numbers, count)
            ]
        if get_settings().delivery == "direct":  # Otherwise the test has yet to start a relay.
            assert flu.flush(30) == 0
        return events

    def messages(self, queue):
        """How many the broker holds, unacked ones too. It ends the consumers, whose messages then come back."""
        self._processes.end_all()
        WorkerRecord.objects.all().delete()
        wait_until(lambda: self.subscribers(queue) == 0)
        return self.ready(queue) + self.broker.unacked(queue)

    def open(self, gate):
        (self._folder / gate).touch()

    def notes(self, handler):
        lines = path.read_text().splitlines() if (path := self._folder / "attempts").exists() else []
        return [list(map(int, line.split()[1:])) for line in lines if line.split()[0] == handler]

    def attempts(self, handler="record"):
        """The number of the event of each call."""
        return [number for number, _ in self.notes(handler)]

    def attempt_numbers(self, handler="record"):
        return [attempt for _, attempt in self.notes(handler)]

    def deferred(self, count):
        """The rows in their order, once there are exactly so many and no worker has one in hand."""

        def settled():
            rows = list(DeferredEvent.objects.order_by("pk"))
            return len(rows) == count and not any(row.holder for row in rows) and [rows]

        return wait_until(settled)[0]

    def handled(self, count=0, timeout=60, **filters):
        """The numbers whose effects have committed, once there are at least `count`."""
        effects = Effect.objects.filter(**filters).order_by("pk")
        wait_until(lambda: effects.count() >= count, timeout)
        return list(effects.values_list("number", flat=True))

    def assert_once_and_in_order(self, count):
        assert sorted(self.handled(count)) == list(range(count))
        for key in set(Effect.objects.values_list("key", flat=True)):
            assert (numbers := self.handled(key=key)) == sorted(numbers)

    def reading(self, process, queue):
        """What the worker last reported of the queue. It is empty until the first report."""
        reports = (worker.report for worker in list_workers() if worker.pid == process.pid)
        return next((report["lag"].get(queue) for report in reports), None) or {}

    def held(self, process, queue):
        """How many events the worker has taken and not acked."""
        return self.broker.unacked(queue) if get_settings().in_database else self.reading(process, queue).get("held")

    def ready(self, queue):
        return self.broker.ready(queue)

    def subscribers(self, queue):
        return self.broker.subscribers(queue)


@pytest.fixture
def status(flu_command):
    """What `flu status` prints, whether or not it finds a problem."""

    def read(*arguments):
        with contextlib.suppress(CommandError):
            flu_command("status", *arguments)
        printed = flu_command.out.getvalue()
        return json.loads(printed) if "--json" in arguments else printed

    return read


@pytest.fixture
def kill(expire_leases):
    """Kills a worker, and lets the next one take over at once."""

    def run(process):
        process.kill()
        process.wait()
        expire_leases()

    return run


@pytest.fixture
def make_consumers(processes, configure, tmp_path):
    return lambda broker: Consumers(broker, processes, configure, tmp_path)


@pytest.fixture
def consumers(database, each_broker, make_consumers):
    return make_consumers(each_broker)
