"""The relay reads its next batch while the broker is at work on one. Nothing but the rate may show it."""

import contextlib
from unittest.mock import Mock

import pytest
from django.db import OperationalError, transaction

import flu_django as flu
from flu_django.broker.amqp.publishing import AmqpPublishLink
from flu_django.broker.publisher import WINDOW_EVENTS
from flu_django.conf import get_settings
from flu_django.delivery.sender import Sender
from flu_django.models import OutboxEvent


@pytest.fixture
def sender(database, broker):
    sender = Sender("default", get_settings())
    with contextlib.closing(sender.publisher):
        yield sender


def store_a_window_and_one_more(first):
    with transaction.atomic():
        flu.publish(first, {}, key="k")
        for _ in range(WINDOW_EVENTS - 1):
            flu.publish("filler", {})
        flu.publish("last", {}, key="k")


def test_next_batch_is_ready_when_its_turn_comes(sender, broker, monkeypatch):
    store_a_window_and_one_more("first")
    assert sender.send_next()
    monkeypatch.setattr(sender.table, "read", Mock(side_effect=AssertionError))
    assert not sender.send_next()
    assert broker.names(WINDOW_EVENTS + 1) == ["first", *["filler"] * (WINDOW_EVENTS - 1), "last"]
    assert not OutboxEvent.objects.exists()


def test_next_batch_does_not_overtake_a_refused_event(sender, broker):
    broker.refuse("*.*.*.nacked")
    store_a_window_and_one_more("nacked")
    while sender.send_next():
        pass
    assert "last" not in broker.names(WINDOW_EVENTS)
    assert OutboxEvent.objects.count() == 2


def test_next_batch_does_not_overtake_one_that_met_an_outage(sender, broker, monkeypatch):
    store_a_window_and_one_more("first")
    with monkeypatch.context() as patch:
        # A real cut could come after the confirms.
        patch.setattr(AmqpPublishLink, "await_settled", Mock(side_effect=ConnectionResetError))
        sender.send_next()
    assert sender.outage
    while sender.send_next():
        pass
    assert broker.names(WINDOW_EVENTS + 1)[-1] == "last"


def test_database_error_while_reading_ahead_is_not_blamed_on_the_broker(sender, broker, monkeypatch):
    store_a_window_and_one_more("first")
    first_window = sender.table.read([head.id for head in sender.table.heads(WINDOW_EVENTS)])
    monkeypatch.setattr(sender.table, "read", Mock(side_effect=[first_window, OperationalError, OperationalError]))
    assert sender.send_next() and not sender.outage
    assert OutboxEvent.objects.count() == 1
    with pytest.raises(OperationalError):
        sender.send_next()


def test_relay_that_was_replaced_drops_what_it_had_read(sender, broker):
    store_a_window_and_one_more("first")
    sender.send_next()
    OutboxEvent.objects.all().delete()  # As the relay that took over would.
    sender.forget()
    sender.send_next()
    assert "last" not in broker.names(WINDOW_EVENTS)
