"""Publishing for an operator, who waits for the outcome and must get one in time."""

import time
from concurrent.futures import Future, wait
from functools import cache
from itertools import groupby

from flu_django.broker.families import broker_at
from flu_django.broker.publisher import Outcomes, Publisher
from flu_django.conf import Settings
from flu_django.events.message import Message
from flu_django.exceptions import OutageError, RefusedError
from flu_django.operations.background import in_background
from flu_django.operations.brokers import no_such_queue, queue_exists


class TimedPublisher:
    """The publisher, on a thread that is left behind if the broker goes quiet."""

    def __init__(self, settings: Settings) -> None:
        self._publisher = Publisher(settings)
        # Enough for the publisher to give up on each URL by itself, which makes for a better message.
        self.patience = settings.timeout * len(settings.broker_urls) + 1
        self._last: Future[Outcomes] | None = None
        # Without confirms, a message for a queue that does not exist is taken like any other.
        self._must_ask = not broker_at(settings.broker_urls[0], settings).capabilities.confirms
        self._has_queue = cache(queue_exists)

    def publish(self, messages: list[Message]) -> Outcomes:
        total = Outcomes()
        # A queue at a time: one event may be parked by several, and a return names only the event.
        for _, group in groupby(sorted(messages, key=lambda message: message.queue), lambda message: message.queue):
            outcomes = self._await(list(group))
            total.confirmed += outcomes.confirmed
            total.refused |= outcomes.refused
            if outcomes.outage:
                total.outage = outcomes.outage
                break
        return total

    def close(self) -> None:
        if (last := self._last) is None:
            return
        if last.done() and not last.result().outage:
            wait([in_background(self._publisher.close)], self.patience)
        else:
            last.add_done_callback(lambda _: in_background(self._publisher.close))

    def _await(self, messages: list[Message]) -> Outcomes:
        started = time.monotonic()
        self._last = future = in_background(lambda: self._publish(messages))
        while (left := max(started, self._publisher.answered_at) + self.patience - time.monotonic()) > 0:
            if wait([future], left).done:
                return future.result()
        return Outcomes(outage=OutageError(f"The broker confirmed nothing in {self.patience:g} s."))

    def _publish(self, messages: list[Message]) -> Outcomes:
        """These are all for one queue, or for the exchange."""
        try:
            if self._must_ask and (queue := messages[0].queue) and not self._has_queue(queue):
                return Outcomes(refused=dict.fromkeys(messages, RefusedError(no_such_queue(queue))))
        except OutageError as outage:
            return Outcomes(outage=outage)
        return self._publisher.publish(messages)
