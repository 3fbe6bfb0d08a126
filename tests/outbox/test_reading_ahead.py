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
def forwarder(database, broker):
    forwarder = Sender("default", get_settings())
    with contextlib.closing(forwarder.publisher):
        yield forwarder


def store_a_window_and_one_more(first):
    with transaction.atomic():
        flu.publish(first, {}, key="k")
        for _ in range(WINDOW_EVENTS - 1):
            flu.publish("filler", {})
        flu.publish("last", {}, key="k")


def test_next_batch_is_ready_when_its_turn_comes(forwarder, broker, monkeypatch):
    store_a_window_and_one_more("first")
    assert forwarder.forward_next()
    monkeypatch.setattr(forwarder.table, "read", Mock(side_effect=AssertionError))
    assert not forwarder.forward_next()
    assert broker.names(WINDOW_EVENTS + 1) == ["first", *["filler"] * (WINDOW_EVENTS - 1), "last"]
    assert not OutboxEvent.objects.exists()


def test_next_batch_does_not_overtake_a_refused_event(forwarder, broker):
    broker.refuse("*.*.*.nacked")
    store_a_window_and_one_more("nacked")
    while forwarder.forward_next():
        pass
    assert "last" not in broker.names(WINDOW_EVENTS)
    assert OutboxEvent.objects.count() == 2


def test_next_batch_does_not_overtake_one_that_met_an_outage(forwarder, broker, monkeypatch):
    store_a_window_and_one_more("first")
    with monkeypatch.context() as patch:
        # A real cut could come after the confirms.
        patch.setattr(AmqpPublishLink, "await_settled", Mock(side_effect=ConnectionResetError))
        forwarder.forward_next()
    assert forwarder.outage
    while forwarder.forward_next():
        pass
    assert broker.names(WINDOW_EVENTS + 1)[-1] == "last"


def test_database_error_while_reading_ahead_is_not_blamed_on_the_broker(forwarder, broker, monkeypatch):
    store_a_window_and_one_more("first")
    first_window = forwarder.table.read([head.id for head in forwarder.table.heads(WINDOW_EVENTS)])
    monkeypatch.setattr(forwarder.table, "read", Mock(side_effect=[first_window, OperationalError, OperationalError]))
    assert forwarder.forward_next() and not forwarder.outage
    assert OutboxEvent.objects.count() == 1
    with pytest.raises(OperationalError):
        forwarder.forward_next()


def test_relay_that_was_replaced_drops_what_it_had_read(forwarder, broker):
    store_a_window_and_one_more("first")
    forwarder.forward_next()
    OutboxEvent.objects.all().delete()  # As the relay that took over would.
    forwarder.forget()
    forwarder.forward_next()
    assert "last" not in broker.names(WINDOW_EVENTS)
