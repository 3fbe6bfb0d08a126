"""Lets one trace span a request, the publication of its events, and their handlers.

The trace context travels in the event's `meta`, so it passes through the outbox, a retry and any broker.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from flu_django import signals
from flu_django.broker.families import broker_at
from flu_django.broker.publisher import Outcomes
from flu_django.conf import get_settings
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.events.message import Message

_tracer = trace.get_tracer("flu_django")
# Not the application's own propagator: its baggage would reach every consumer, unmasked.
_propagator = TraceContextTextMapPropagator()


def connect() -> None:
    if _propagator.inject not in wire.meta_contributors:
        wire.meta_contributors.append(_propagator.inject)
    signals.batch_published.connect(_trace_publication)
    signals.handler_running.connect(_trace_handler)


def _context_in(headers: dict[str, str]) -> Context | None:
    return (_propagator.extract(headers) or None) if headers else None


def _attributes(operation: str, destination: str, subject: Event | Message | None = None) -> dict[str, str]:
    settings = get_settings()
    attributes = {
        "messaging.system": broker_at(settings.broker_urls[0], settings).system,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": destination,
    }
    if subject:
        attributes["messaging.message.id"] = subject.id
        attributes["messaging.rabbitmq.destination.routing_key"] = subject.routing_key
    return attributes


def _trace_publication(outcomes: Outcomes, seconds: float, **kwargs: Any) -> None:
    """A span for each event that the broker has answered for. An outage makes none, however long it lasts."""
    ended = time.time_ns()
    for message in (*outcomes.confirmed, *outcomes.refused):
        if parent := _context_in(message.headers):
            destination = message.queue or get_settings().exchange
            span = _tracer.start_span(
                f"send {destination}",
                parent,
                trace.SpanKind.PRODUCER,
                _attributes("send", destination, message),
                start_time=ended - int(seconds * 1e9),
            )
            if refusal := outcomes.refused.get(message):
                _mark_failed(span, refusal)
            span.end(ended)


@contextmanager
def _trace_handler(
    queue: str, handler: str, events: Sequence[Event], bodies: Sequence[bytes], **kwargs: Any
) -> Iterator[None]:
    """A span has one parent, so that of a batch starts a trace of its own, with a link to each event's."""
    contexts = [context for body in bodies if (context := _context_in(wire.headers_of(body)))]
    attributes: dict[str, Any] = {"flu.handler": handler}
    parent, links = None, []
    if len(events) == 1:
        parent = next(iter(contexts), None)
        attributes |= _attributes("process", queue, events[0])
    else:
        links = [trace.Link(trace.get_current_span(context).get_span_context()) for context in contexts]
        attributes |= {**_attributes("process", queue), "messaging.batch.message_count": len(events)}
    with _tracer.start_as_current_span(
        f"process {queue}",
        parent,
        trace.SpanKind.CONSUMER,
        attributes,
        links,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield
        except BaseException as error:
            _mark_failed(span, error)
            raise


def _mark_failed(span: trace.Span, error: BaseException) -> None:
    # The type alone: an error's text may quote anything.
    span.set_attribute("error.type", type(error).__qualname__)
    span.set_status(trace.StatusCode.ERROR)
