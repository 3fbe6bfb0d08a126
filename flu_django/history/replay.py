"""Sends recorded events to one queue again, in order, with the ids that they had and under today's masks."""

import contextlib
import uuid
from collections.abc import Generator

from django.db.models import Max

from flu_django.broker.publisher import WINDOW_EVENTS, Outcomes
from flu_django.capture.remasking import remasked
from flu_django.conf import get_settings, require_enabled
from flu_django.consumers.handlers import inbox, subscriptions
from flu_django.db.tables import own_rows
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.events.message import AGAIN_HEADER, REPLAY_HEADER, Message
from flu_django.exceptions import ConfigurationError
from flu_django.history.reading import Position, Recorded, in_order
from flu_django.models.history import OLDEST_FIRST, RecordedEvent
from flu_django.operations.brokers import no_such_queue, queue_exists
from flu_django.operations.publishing import TimedPublisher
from flu_django.operations.readable import counted


def new_replay_id() -> str:
    return uuid.uuid4().hex[:12]


class Replay:
    """With `again`, handlers run once more for each `replay_id`. So a replay that is resumed keeps its id."""

    def __init__(
        self, rows: Recorded, queue: str, *, again: bool, replay_id: str, after: Position | None = None
    ) -> None:
        self.queue = queue
        self.id = replay_id
        self.again = again
        self.sent = self.passed_over = 0
        # Without those that are recorded meanwhile, or a handler that publishes could keep it going for ever.
        newest = own_rows(RecordedEvent).aggregate(newest=Max("id"))["newest"] or 0
        self.rows = (rows.filter(after.later) if after else rows).filter(id__lte=newest)
        first = self.rows.order_by(*OLDEST_FIRST).values_list(*OLDEST_FIRST).first()
        # Every event up to here has been confirmed, or passed over. None if there are no events.
        self.position = first and Position(first[0], first[1] - 1)

    def find_risk(self) -> str:
        """Why handlers could not be trusted to skip what they have handled. Empty if they can, or need not."""
        if self.again or not (count := self.rows.filter(occurred_at__lt=inbox.horizon()).count()):
            return ""
        return (
            f"The inbox cannot tell whether {counted(count, 'event')} older than INBOX_DAYS "
            f"({get_settings().inbox_days:g}) had been handled, so nothing was sent."
        )

    def require_queue(self) -> None:
        """Raises OutageError too."""
        require_enabled()
        if not queue_exists(self.queue):
            raise ConfigurationError(no_such_queue(self.queue))

    def steps(self, size: int = WINDOW_EVENTS, *, sends: bool = True) -> Generator[int, None, None]:
        """Each says how many events it dealt with. It raises at the first that the broker does not confirm."""
        with contextlib.closing(TimedPublisher(get_settings())) as publisher:
            for rows in in_order(self.rows, size=size):
                events = {row: wire.decode(bytes(row.body)) for row in rows}
                messages = {
                    row: self._to_message(row, event) for row, event in events.items() if self._is_wanted(event)
                }
                outcomes = publisher.publish([*messages.values()]) if sends else Outcomes([*messages.values()])
                self._advance(rows, messages, set(outcomes.confirmed))
                if len(outcomes.confirmed) < len(messages):
                    raise outcomes.outage or next(iter(outcomes.refused.values()))
                yield len(rows)

    def describe(self, *, is_done: bool = True) -> str:
        text = f"{'Sent' if is_done else 'Would send'} {counted(self.sent, 'event')} to queue {self.queue!r}."
        if self.passed_over:
            text += f" No handler of that queue wants the other {self.passed_over:,}."
        if self.sent:
            rule = "run again for those that they have handled" if self.again else "skip those that they have handled"
            text += f" Its handlers {rule}."
            if not (self.again or all(each.atomic for each in subscriptions.registry.get(self.queue, ()))):
                text += " One with atomic=False keeps no record, and so runs for them all."
        return text

    def _advance(self, rows: list[RecordedEvent], messages: dict[RecordedEvent, Message], sent: set[Message]) -> None:
        for row in rows:
            if row not in messages:
                self.passed_over += 1
            elif messages[row] in sent:
                self.sent += 1
            else:
                return
            self.position = Position.of(row)

    def _is_wanted(self, event: Event) -> bool:
        """Another service's queue gets them all, and its consumer passes over those that it does not want."""
        return self.queue not in subscriptions.registry or bool(subscriptions.matching(self.queue, event))

    def _to_message(self, row: RecordedEvent, event: Event) -> Message:
        body = remasked(bytes(row.body))
        headers = {**wire.headers_of(body), REPLAY_HEADER: self.id, **({AGAIN_HEADER: self.id} if self.again else {})}
        return Message(row.event_id, event.routing_key, body, row.key or None, headers, self.queue, repeat=True)
