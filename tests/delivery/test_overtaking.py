"""The retry of an abandoned event undoes no newer one, unless an operator asks for that."""

import contextlib

import pytest
from django.core.management import CommandError
from django.db import OperationalError, transaction

import flu_django as flu
from flu_django.conf import get_settings
from flu_django.delivery import abandonment, overtaking
from flu_django.delivery.sender import Sender
from flu_django.models import AbandonedEvent
from tests.app.models import Note
from tests.operations import rows

LARGE = {"text": "x" * 2000}


@pytest.fixture(autouse=True)
def small_limit(configure):
    configure(MAX_EVENT_BYTES=1000)


def marks():
    assert flu.flush(30) == 0
    return list(AbandonedEvent.objects.order_by("pk").values_list("overtaken_by", flat=True))


@pytest.mark.parametrize("many_keys", [False, True])
def test_event_that_was_passed_is_left(each_database, rabbit, configure, flu_command, monkeypatch, many_keys):
    monkeypatch.setattr(overtaking, "_MAX_KEYS", 1 if many_keys else 900)
    using = each_database.alias
    old, other = (flu.publish("set", LARGE, key=key, using=using) for key in ("a", "A"))
    assert marks() == ["", ""]
    new = flu.publish("set", {}, key="a", using=using)
    flu.publish("set", {}, key="A", emitter="another tenant", using=using)
    assert marks() == [new.id, ""]
    rabbit.take(2)
    configure(MAX_EVENT_BYTES=5000)
    with pytest.raises(CommandError, match="--overtaken"):
        flu_command("abandoned", "retry", "--all")
    assert rabbit.flushed() == [other]
    flu_command("abandoned", "retry", "--all", "--overtaken")
    assert rabbit.flushed() == [old]


def test_event_is_passed_within_its_own_batch(database, rabbit, configure):
    configure(MAX_ATTEMPTS=2)
    rabbit.refuse("*.*.*.nacked")
    with transaction.atomic():
        flu.publish("set", {}, key="a")
        flu.publish("set", LARGE, key="a")
        flu.publish("nacked", {}, key="a")
        new = flu.publish("set", {}, key="a")
        flu.publish("set", LARGE, key="a")
    assert marks() == [new.id, "", new.id]


@pytest.mark.parametrize("capture", ["orm", "triggers"])
def test_retry_does_not_join_the_outbox_behind_a_later_event(rabbit, use_triggers, configure, flu_command, capture):
    use_triggers(Note, capture=capture)
    Note.objects.create(text="x" * 2000)
    flu_command("relay", "--once", "--database", "default")
    Note.objects.update(password="new")
    configure(MAX_EVENT_BYTES=5000)
    with pytest.raises(CommandError, match="--overtaken"):
        flu_command("abandoned", "retry", "--all")


def test_events_of_one_key_that_were_all_abandoned_are_retried_together(database, rabbit, configure, flu_command):
    sent = [flu.publish("set", LARGE, key="a") for _ in range(3)]
    assert marks() == [""] * 3
    configure(MAX_EVENT_BYTES=5000)
    flu_command("abandoned", "retry", "--all")
    assert rabbit.flushed() == sent


def test_overtaken_event_that_is_abandoned_again_keeps_its_mark(database, rabbit, configure, flu_command):
    configure(MAX_ATTEMPTS=1)
    rabbit.refuse()
    rows.abandoned(key="a", overtaken_by="later")
    flu_command("abandoned", "retry", "--all", "--overtaken")
    assert marks() == ["later"]


@pytest.mark.parametrize("step", ["marking", "abandoning"])
def test_mark_outlasts_a_sender_that_fails(database, rabbit, configure, flu_command, monkeypatch, step):
    def fail(*arguments):
        raise OperationalError

    configure(DELIVERY="outbox")
    flu.publish("set", LARGE, key="a")
    if step == "marking":
        flu_command("relay", "--once", "--database", "default")
    new = flu.publish("set", {}, key="a")
    sender = Sender("default", get_settings(), has_threads=False)
    with monkeypatch.context() as patch, contextlib.closing(sender.publisher), pytest.raises(OperationalError):
        patch.setattr(*(overtaking, "mark_abandoned") if step == "marking" else (abandonment, "store"), fail)
        sender.send_next()
    flu_command("relay", "--once", "--database", "default")
    assert AbandonedEvent.objects.get().overtaken_by == new.id
