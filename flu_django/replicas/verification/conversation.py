"""Questions to a replica's consumer, and its answers.

A question goes the way of every event, so it arrives behind the changes that were committed before it.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from django.db import connections

from flu_django.advice import command
from flu_django.broker.protocol import Tap
from flu_django.conf import get_settings
from flu_django.db.tables import own_rows
from flu_django.delivery.pending import enqueue
from flu_django.events import wire
from flu_django.events.names import segment
from flu_django.exceptions import FluError
from flu_django.models.outbox import OutboxEvent
from flu_django.replicas.verification import QUESTION

Note = TypeVar("Note")
Answer = dict[str, Any]

# What can differ in a row, besides a field by its name, and a link as "tags + 7" or "tags - 7".
MISSING, LEFT_OVER = ":missing", ":left_over"

# So that both sides work at once.
_ASKED_AHEAD = 4
_POLL_SECONDS = 1.0


class VerificationError(FluError):
    """A comparison cannot go on."""


class Conversation:
    """About one entity. `emitter` is None where a function chooses it for each row."""

    def __init__(
        self, tap: Tap, queue: str, entity: str, emitter: str | None, using: str, timeout: float, rate: float | None
    ) -> None:
        """`timeout` is for each answer, and `rate` is in rows a second."""
        self.queue = queue
        # The replica's names for what is compared.
        self.fields: list[str] = []
        self.bytes = 0
        self._tap = tap
        self._subject = {"entity": entity, "emitter": emitter, "replyTo": tap.queue}
        self._using = using
        self._timeout = timeout
        self._rate = rate
        self._paced_at = time.monotonic()
        self._answers: dict[str, Answer | None] = {}

    def ask(self, what: str, **arguments: Any) -> Answer:
        return self._await(self._send(what, arguments))

    def ask_each(self, what: str, questions: Iterable[tuple[Note, dict[str, Any]]]) -> Iterator[tuple[Note, Answer]]:
        """Each answer comes with the note that was given with its question, in their order."""
        open_questions: deque[tuple[Note, str]] = deque()
        for note, arguments in questions:
            open_questions.append((note, self._send(what, arguments)))
            if len(open_questions) > _ASKED_AHEAD:
                first, question = open_questions.popleft()
                yield first, self._await(question)
        yield from ((note, self._await(question)) for note, question in open_questions)

    def keep_pace(self, rows: int) -> None:
        """Call it after reading so many rows."""
        if self._rate:
            self.pause_until(self._paced_at + rows / self._rate)
            self._paced_at = time.monotonic()

    def pause_until(self, instant: float) -> None:
        """On the monotonic clock. Unlike a sleep, it keeps the connection to the broker alive."""
        while (left := instant - time.monotonic()) > 0:
            self._listen(left)

    def _send(self, what: str, arguments: dict[str, Any]) -> str:
        data = {**self._subject, "ask": what, "with": arguments, "fields": self.fields}
        name, application = f"verify {self._subject['entity']}", segment(get_settings().application_name)
        # As a replayed event, it is in no history, and handlers pass it over unless they ask for such events.
        message = wire.encode(name, QUESTION, application, data, {}, status="replayed")
        if message.fault:
            raise VerificationError(f"A question cannot be sent. {message.fault.error}")
        message.queue = self.queue
        self.bytes += len(message.body)
        self._answers[message.id] = None
        enqueue(connections[self._using], [message])
        return message.id

    def _await(self, question: str) -> Answer:
        deadline = time.monotonic() + self._timeout
        while (answer := self._answers[question]) is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise VerificationError(self._explain_silence(question))
            self._listen(left)
        del self._answers[question]
        if "error" in answer:
            raise VerificationError(f"Queue {self.queue!r} cannot be compared. {answer['error']}")
        return answer

    def _listen(self, seconds: float) -> None:
        if sighting := self._tap.receive(min(seconds, _POLL_SECONDS)):
            self.bytes += len(sighting.body)
            if (answer := wire.parse(sighting.body))["question"] in self._answers:  # Otherwise it is a repeat.
                self._answers[answer["question"]] = answer

    def _explain_silence(self, question: str) -> str:
        text = f"No consumer of queue {self.queue!r} answered in {self._timeout:g} s."
        outbox = own_rows(OutboxEvent, self._using)
        if outbox.filter(event_id=question).exists():
            return f"{text} The question is still in the outbox. {command('status')} says what that waits for."
        return (
            f"{text} See that a @flu.replica names this queue, that {command('consume', self.queue)} runs in that "
            "project, and that the queue is not paused. If it is far behind, raise --timeout."
        )
