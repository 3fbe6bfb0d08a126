import itertools

import pytest
from django.db import connections, transaction

import flu_django as flu
from flu_django.broker.families import open_queue
from flu_django.conf import get_settings
from flu_django.consumers import subscriptions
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
            self._subscribe(name, handler, {"name": suffix, **(subscribe or {})})
        link = open_queue([self.broker.url], get_settings(), name)
        link.declare(subscriptions.patterns(name))
        link.close()
        return name

    def _subscribe(self, queue, handler, options):
        flu.subscribe(queue, **options)(getattr(handlers, handler))
        self._subscriptions.append(f"flu.subscribe({queue!r}, **{options!r})(handlers.{handler})")

    def start(self, *arguments, **options):
        lines = ["from tests.consumers import handlers", *self._subscriptions]
        lines += ["from django.core.management import execute_from_command_line as run"]
        lines += [f"run(['manage.py', 'flu', 'consume', *{arguments!r}])"]
        options.setdefault("DATABASES", {"default": {**connections[Router.alias].settings_dict, "CONN_MAX_AGE": None}})
        return self._processes.script("\n".join(lines), env={"HANDLER_FOLDER": str(self._folder)}, **options)

    def send(self, count=1, key=None, name="work", **data):
        """Events with rising numbers. `key` may be a function of the number."""
        with transaction.atomic():
            events = [
                flu.publish(name, {"number": number, **data}, key=key(number) if callable(key) else key)
                for number in itertools.islice(self._numbers, count)
            ]
        assert flu.flush(30) == 0
        return events

    def open(self, gate):
        (self._folder / gate).touch()

    def attempts(self, handler="record"):
        lines = path.read_text().splitlines() if (path := self._folder / "attempts").exists() else []
        return [int(line.split()[1]) for line in lines if line.split()[0] == handler]

    def handled(self, count=0, timeout=60, **filters):
        """The numbers whose effects have committed, once there are at least `count`."""
        effects = Effect.objects.filter(**filters).order_by("pk")
        wait_until(lambda: effects.count() >= count, timeout)
        return list(effects.values_list("number", flat=True))

    def assert_once_and_in_order(self, count):
        assert sorted(self.handled(count)) == list(range(count))
        for key in set(Effect.objects.values_list("key", flat=True)):
            assert (numbers := self.handled(key=key)) == sorted(numbers)

    def ready(self, queue):
        return self.broker.channel.queue_declare(queue, passive=True).message_count

    def subscribers(self, queue):
        return self.broker.channel.queue_declare(queue, passive=True).consumer_count


@pytest.fixture
def make_consumers(processes, configure, tmp_path):
    return lambda broker: Consumers(broker, processes, configure, tmp_path)


@pytest.fixture
def consumers(database, rabbit, make_consumers):
    return make_consumers(rabbit)
