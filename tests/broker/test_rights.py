"""Exchanges that somebody else has made, and users with only the permissions that the manual lists."""

import json
from urllib.parse import urlsplit

import pytest
from amqp import spec
from django.core.management import CommandError

import flu_django as flu
from flu_django.models import AbandonedEvent, OutboxEvent
from tests.app.models import Book
from tests.consumers.conftest import Consumers
from tests.support.private_rabbitmq import PrivateRabbitMQ
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.usefixtures("database"), pytest.mark.timeout(400)]

EXCHANGE, QUEUES, TAPS, DEFAULT = r"^flu-test-\w+$", r"\.work$", r"^flu\.tap\.", r"^amq\.default$"
# What each may configure, write and read.
USERS = {
    "guest": (".*", ".*", ".*"),
    "nobody": ("^$", "^$", "^$"),
    "publisher": ("^$", EXCHANGE, "^$"),
    "exporter": ("^$", DEFAULT, "^$"),
    "consumer": (QUEUES, QUEUES, f"{EXCHANGE}|{QUEUES}"),
    "replica": (QUEUES, f"{QUEUES}|{DEFAULT}", f"{EXCHANGE}|{QUEUES}"),
    "verifier": (TAPS, DEFAULT, TAPS),
    "tail": (TAPS, TAPS, f"{EXCHANGE}|{TAPS}"),
    "doctor": (f"{TAPS}|{QUEUES}", f"{TAPS}|{QUEUES}|{DEFAULT}", f"{EXCHANGE}|{TAPS}|{QUEUES}"),
}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rights")
    definitions = {
        "vhosts": [{"name": "/"}],
        "users": [{"name": user, "password": "guest", "tags": ""} for user in USERS],
        "permissions": [
            {"user": user, "vhost": "/", **dict(zip(["configure", "write", "read"], rights, strict=True))}
            for user, rights in USERS.items()
        ],
    }
    (folder / "definitions.json").write_text(json.dumps(definitions))
    with PrivateRabbitMQ(folder) as group:
        yield group.node(f"load_definitions = {folder / 'definitions.json'}").start()


@pytest.fixture
def broker(node, use_broker, configure):
    broker = use_broker(node.url, removed=False)
    broker.log_in = lambda user: configure(BROKER_URL=f"amqp://{user}:guest@127.0.0.1:{urlsplit(node.url).port}//")
    configure(TIMEOUT=10, MAX_ATTEMPTS=1)
    return broker


@pytest.mark.soak
def test_each_role_works_with_its_own_permissions(broker, processes, configure, flu_command, tmp_path, caplog):
    """In one test, so that one node is started however the tests are spread over processes."""
    consumers = Consumers(broker, processes, configure, tmp_path)
    broker.log_in("consumer")
    queue = consumers.queue()
    consumer = consumers.start()

    broker.log_in("publisher")
    consumers.send()
    configure(DELIVERY="outbox")
    consumers.send()
    flu_command("relay", "--once", "--database", "default")
    assert (consumers.handled(2), broker.names(2), caplog.text) == ([0, 1], ["work", "work"], "")

    # The consumer's user may not publish, so that process must not keep the sending to itself.
    flu.publish("left over", {})
    consumer.wait_for_output("ACCESS_REFUSED")
    configure(DELIVERY="direct")
    flu.publish("next", {})
    assert broker.names(2) == ["left over", "next"]
    assert "flu.tap" in flu_command("doctor")

    broker.log_in("tail")
    (tail := processes.manage("flu", "tail", "--limit=1")).wait_for_output("Listening")
    broker.log_in("publisher")
    flu.publish("watched", {})
    assert "watched" in tail.finish() and broker.names(1) == ["watched"]

    broker.log_in("doctor")
    assert "An event was confirmed" in flu_command("doctor")

    broker.log_in("exporter")
    flu.subscribe(queue, status="replayed")(print)
    with flu.muted():
        Book.objects.create()
    assert "Exported 1 of 1" in flu_command("export", "app.Book", "--queue", broker.queue)
    assert broker.names(1) == ["create book"]

    broker.log_in("replica")
    replica = processes.script(f"""
        from django.core.management import call_command
        from tests.app.models import Label
        flu.replica({broker.name("copies.work")!r}, emitter="shop", entity="author")(Label)
        call_command("flu", "consume")
    """)
    replica.wait_for_output("Serving queue")
    broker.log_in("verifier")
    assert "all equal" in flu_command("verify", "app.Author", "--queue", broker.name("copies.work"))

    # A queue of the project's that a sender may not make is waited for.
    broker.log_in("publisher")
    configure(DELIVERY="outbox")
    flu.subscribe(late := broker.name("late.work"))(print)
    flu.publish("early", {})
    with pytest.raises(CommandError, match="does not exist, and this user may not make it"):
        flu_command("relay", "--once", "--database", "default")
    broker.log_in("consumer")
    flu_command("declare")
    broker.log_in("publisher")
    flu_command("relay", "--once", "--database", "default")
    wait_until(lambda: broker.channel.queue_declare(late, passive=True).message_count == 1)

    # No event is to blame for a missing permission, so none is given up.
    broker.log_in("nobody")
    configure(DELIVERY="outbox")
    flu.publish("waiting", {})
    with pytest.raises(CommandError, match=r"ACCESS_REFUSED.*exchange"):
        flu_command("relay", "--once", "--database", "default")
    broker.log_in("publisher")
    remake_exchange(broker, internal=True)
    with pytest.raises(CommandError, match="internal exchange"):
        flu_command("relay", "--once", "--database", "default")
    configure(EXCHANGE="flu-test-missing")
    with pytest.raises(CommandError, match="does not exist, and this user may not make it"):
        flu_command("relay", "--once", "--database", "default")
    assert (OutboxEvent.objects.get().attempts, AbandonedEvent.objects.count()) == (0, 0)


def remake_exchange(rabbit, kind="topic", auto_delete=False, internal=False, arguments=None):
    rabbit.channel.exchange_delete(rabbit.exchange)
    # By hand, because py-amqp has no parameter for `internal`.
    values = (0, rabbit.exchange, kind, False, True, auto_delete, internal, False, arguments)
    rabbit.channel.send_method(spec.Exchange.Declare, "BssbbbbbF", values, wait=spec.Exchange.DeclareOk)
    rabbit.channel.queue_bind(rabbit.queue, rabbit.exchange, "#")


@pytest.mark.parametrize("options", [{"arguments": {"alternate-exchange": "unrouted"}}, {"auto_delete": True}])
def test_exchange_with_further_arguments_is_used_as_it_is(rabbit, configure, flu_command, options, caplog):
    remake_exchange(rabbit, **options)
    configure(TIMEOUT=10)
    flu.publish("first", {})
    assert (rabbit.names(1), caplog.text) == (["first"], "")
    flu.subscribe(queue := rabbit.name("work"))(print)
    flu_command("declare")
    flu.publish("second", {})
    assert wait_until(lambda: rabbit.channel.queue_declare(queue, passive=True).message_count)
    assert "An event was confirmed" in flu_command("doctor")


@pytest.mark.parametrize(("options", "named"), [({"kind": "direct"}, "'type'"), ({"internal": True}, "'internal'")])
def test_exchange_that_would_lose_events_is_an_outage(rabbit, configure, flu_command, options, named):
    remake_exchange(rabbit, **options)
    configure(DELIVERY="outbox", TIMEOUT=10)
    flu.publish("waiting", {})
    with pytest.raises(CommandError, match=named):
        flu_command("relay", "--once", "--database", "default")
    assert OutboxEvent.objects.get().attempts == 0
