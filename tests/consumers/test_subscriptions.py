import functools

import pytest
from django.core.management import CommandError

import flu_django as flu
from flu_django.consumers.handlers import subscriptions
from flu_django.models.consumers import QueueBinding
from flu_django.testing import make_event


def handle(event):
    pass


def generate(event):
    yield


def test_filters_match_whole_values_lists_and_anything():
    flu.subscribe("billing", name=["a", "b "], emitter="shop")(handle)
    assert subscriptions.patterns("billing") == ["new.shop.*.a", "new.shop.*.b"]
    events = [make_event("b"), make_event("ab"), make_event("a", emitter="crm"), make_event("a", status="replayed")]
    assert [bool(subscriptions.matching("billing", event)) for event in events] == [True, False, False, False]


def test_entity_stands_for_its_three_model_events():
    flu.subscribe("search", entity=["order", "order_line "])(handle)
    assert len(subscriptions.patterns("search")) == 6
    names = ["create order", "update order_line", "destroy order", "update orders", "request order"]
    events = [*map(make_event, names), make_event("create order", {"by": "hand"})]
    assert [bool(subscriptions.matching("search", event)) for event in events] == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    ("subscribe", "message"),
    [
        (lambda: flu.subscribe(handle), "takes a queue's name first"),
        (lambda: flu.subscribe("amq.mine"), "keeps names"),
        (lambda: flu.subscribe("q", name="create *"), "matched whole"),
        (lambda: flu.subscribe("q", name=[]), "never empty"),
        (lambda: flu.subscribe("q", using="defualt"), "Did you mean 'default'"),
        (lambda: flu.subscribe("q", entity="order", name="paid"), "chooses the name and the kind"),
        (lambda: flu.subscribe("q", entity="order", kind="manual"), "chooses the name and the kind"),
        (lambda: flu.subscribe("q", entity=QueueBinding), "not a class"),
        (lambda: flu.subscribe("q", entity=[]), "never empty"),
        (lambda: flu.subscribe("q", batch=True), "from 1 to 10,000"),
        (lambda: flu.subscribe("q", batch=10_001), "from 1 to 10,000"),
        (lambda: flu.subscribe("q")(lambda: None), "one argument"),
        (lambda: flu.subscribe("q")(generate), "Remove the yield"),
        (lambda: flu.subscribe("q")(functools.partial(handle)), "Pass id="),
        (lambda: [flu.subscribe("q")(lambda event: None) for _ in range(2)], "its own id="),
    ],
)
def test_mistake_is_refused_where_it_is_written(subscribe, message):
    with pytest.raises(flu.FluError, match=message):
        subscribe()


def test_declare_binds_and_prune_unbinds_only_what_we_bound(database, each_broker, configure, flu_command):
    queue = each_broker.name("billing")
    configure(QUEUES={queue: {"type": "classic", "ordered": False}})
    flu.subscribe(queue, name=["kept", "dropped"])(handle)
    assert "with 2 bindings" in flu_command("declare")
    by_hand = [] if each_broker.url == "database://" else ["by hand"]
    for name in by_hand:
        each_broker.channel.queue_bind(queue, each_broker.exchange, f"*.*.*.{name}")
    subscriptions.registry.clear()
    flu.subscribe(queue, name="kept")(handle)

    def routed():
        for name in ("kept", "dropped", "by hand"):
            flu.publish(name, {})
        assert flu.flush(30) == 0
        return [message.delivery_info["routing_key"].split(".")[-1] for message in each_broker.drain(queue)]

    assert "--prune would unbind" in flu_command("declare")
    assert "--prune would unbind" in flu_command("declare", "--prune", "--dry-run")
    assert routed() == ["kept", "dropped", *by_hand]
    assert "Unbound" in flu_command("declare", "--prune")
    assert routed() == ["kept", *by_hand]
    assert QueueBinding.objects.get().pattern == "new.*.*.kept"


@pytest.mark.parametrize("command", ["declare", "consume"])
def test_queue_with_other_arguments_says_what_to_do(database, rabbit, flu_command, command):
    flu.subscribe(rabbit.bind("classic"))(handle)
    with pytest.raises(CommandError, match=r"exists with other arguments .* subscribe under a new name"):
        flu_command(command)


def test_declare_fails_over_and_says_when_no_broker_answers(database, proxy, rabbit, configure, flu_command):
    flu.subscribe(rabbit.name("billing"))(handle)
    proxy.refuse()
    with pytest.raises(CommandError, match=r"Cannot use amqp://guest:\*\*@"):
        flu_command("declare")
    configure(BROKER_URL=[proxy.url, rabbit.url])
    assert "Declared" in flu_command("declare")


@pytest.mark.parametrize("command", ["consume", "pause", "resume"])
def test_misspelled_queue_gets_a_hint(database, flu_command, command):
    flu.subscribe("billing")(handle)
    with pytest.raises(CommandError, match="Did you mean 'billing'"):
        flu_command(command, "Billing")
