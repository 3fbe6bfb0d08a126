"""The one publisher: a batch in, one outcome per event out."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from flu_django import signals
from flu_django.broker.errors import describe, display_url
from flu_django.broker.families import broker_at
from flu_django.broker.protocol import BatchRefusedError, BlockedError, ExchangeMissingError, PublishLink
from flu_django.conf import Settings
from flu_django.events.message import Message
from flu_django.exceptions import OutageError, RefusedError

Item = TypeVar("Item")

WINDOW_EVENTS = 1000
WINDOW_BYTES = 2 * 1024 * 1024
# A broker that is slower than TIMEOUT gets more time on each new connection, up to this.
_MAX_PATIENCE_SECONDS = 5.0


@dataclass
class Outcomes:
    """A message that is neither confirmed nor refused met the `outage`: keep it, and spend no attempt."""

    confirmed: list[Message] = field(default_factory=list)
    refused: dict[Message, RefusedError] = field(default_factory=dict)
    outage: OutageError | None = None


def windows(messages: Iterable[Message]) -> Iterator[list[Message]]:
    """Cut messages into runs that may be unconfirmed together."""
    return in_windows((message, len(message.body)) for message in messages)


def in_windows(
    sized: Iterable[tuple[Item, int]], most: int | None = None, most_bytes: int | None = None
) -> Iterator[list[Item]]:
    """The same for anything that comes with the size of its body, such as the number of a row."""
    most, most_bytes = most or WINDOW_EVENTS, most_bytes or WINDOW_BYTES
    window: list[Item] = []
    total = 0
    for item, size in sized:
        if window and (len(window) == most or total + size > most_bytes):
            yield window
            window, total = [], 0
        window.append(item)
        total += size
    if window:
        yield window


class Publisher:
    """Connects on first use, fails over and reconnects. It belongs to one thread at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._urls = settings.broker_urls
        self._link: PublishLink | None = None
        self._patience = settings.timeout
        self._outcomes = Outcomes()
        self._meanwhile: Callable[[], None] | None = None
        # When the broker last settled a message, on the monotonic clock. Other threads may read it.
        self.answered_at = 0.0

    @property
    def is_connected(self) -> bool:
        return self._link is not None

    def publish(self, messages: Sequence[Message], *, meanwhile: Callable[[], None] | None = None) -> Outcomes:
        """Send messages in order and wait for the broker's word on each. Never raises over the broker.

        `meanwhile` is called at most once, while the broker is at work. It must not raise.
        """
        started, self._meanwhile = time.monotonic(), meanwhile
        outcomes = self._outcomes = Outcomes()
        try:
            for window in windows(messages):
                self._send_anywhere(window)
        except OutageError as outage:
            outcomes.outage = outage
        self._outcomes, self._meanwhile = Outcomes(), None
        signals.notify(
            signals.batch_published, messages=messages, outcomes=outcomes, seconds=time.monotonic() - started
        )
        return outcomes

    def tick(self) -> None:
        """Keep an idle connection alive. Call it every second or so."""
        try:
            if self._link:
                self._link.tick()
                self._declare(self._link, is_needed=False)
        except Exception:
            self.drop()

    def close(self) -> None:
        if link := self._link:
            self._link = None
            link.close()

    def drop(self) -> None:
        if link := self._link:
            self._link = None
            link.drop()

    def _send_anywhere(self, messages: Sequence[Message]) -> None:
        failures: dict[str, str] = {}
        # A connection that died while idle says nothing about its broker, so it earns one more try.
        for _ in range(len(self._urls) + (self._link is not None)):
            url, was_open = self._urls[0], self._link is not None
            try:
                self._link = self._link or broker_at(url, self._settings).open_publishing(self._patience)
                self._declare(self._link, is_needed=not was_open)
                self._send(self._link, self._unsettled(messages) if failures else messages)
                return
            except BlockedError:
                raise
            except Exception as error:  # By now no message is to blame, whatever the library calls the error.
                self.drop()
                failures[display_url(url)] = describe(error, self._settings)
                if timed_out := isinstance(error, TimeoutError):
                    self._patience = max(self._patience, min(2 * self._patience, _MAX_PATIENCE_SECONDS))
                if timed_out or not was_open:
                    self._urls.append(self._urls.pop(0))
                    if len(failures) == len(self._urls):
                        break
        raise OutageError("Cannot publish to " + "; nor to ".join(f"{url} ({why})" for url, why in failures.items()))

    def _declare(self, link: PublishLink, *, is_needed: bool) -> None:
        """Called before each batch and at each tick. It `is_needed` on a new link, and after the exchange was lost."""
        if is_needed or link.declares_cheaply:
            link.declare(None)

    def _send(self, link: PublishLink, messages: Sequence[Message], *, redeclared: bool = False) -> None:
        try:
            link.send(messages, self._settle)
            if meanwhile := self._meanwhile:
                self._meanwhile = None
                meanwhile()
            link.await_settled()
        except BatchRefusedError as error:
            unsettled = self._unsettled(messages)
            if isinstance(error, ExchangeMissingError) and not redeclared:
                self._declare(link, is_needed=True)
                self._send(link, unsettled, redeclared=True)
            elif len(messages) == 1 and unsettled:
                self._settle(messages[0], error)
            else:
                for message in unsettled:  # Singly, to find the guilty one.
                    self._send(link, [message], redeclared=True)

    def _settle(self, message: Message, refusal: RefusedError | None) -> None:
        self.answered_at = time.monotonic()
        if refusal is None:
            self._outcomes.confirmed.append(message)
        else:
            self._outcomes.refused[message] = refusal

    def _unsettled(self, messages: Sequence[Message]) -> list[Message]:
        settled = {*self._outcomes.confirmed, *self._outcomes.refused}
        return [message for message in messages if message not in settled]
