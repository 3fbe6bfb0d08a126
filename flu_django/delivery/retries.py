"""The one retry policy: when an event is sent again after a refusal, during an outage, or once its sender has died."""

import logging

from flu_django.broker.publisher import WINDOW_EVENTS
from flu_django.conf import Settings
from flu_django.events.message import Message

logger = logging.getLogger("flu_django")

# How often a process that is at work looks for events that a dead one has left.
SWEEP_SECONDS = 3.0

_MAX_RETRY_DELAY_SECONDS = 300.0
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 1.0


def retry_delay(attempts: int, first: float = 1.0, cap: float = _MAX_RETRY_DELAY_SECONDS) -> float:
    """Seconds until an event that has failed this many times is tried again."""
    return min(first * 2.0 ** min(attempts - 1, 64), cap)


def delay_after_refusal(attempts: int, settings: Settings) -> float | None:
    """None once the attempts are used up, and the event is to be abandoned."""
    return retry_delay(attempts) if attempts < settings.max_attempts else None


def log_refusal(message: Message, attempts: int, refusal: Exception, settings: Settings) -> None:
    logger.warning(
        "Broker refused event %s (attempt %d of %d); it will be sent again. %s",
        message.id,
        attempts,
        settings.max_attempts,
        refusal,
        extra={"event_id": message.id, "routing_key": message.routing_key},
    )


class Backoff:
    """The pause before the next batch. It is 0 while the broker answers."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @property
    def batch_size(self) -> int:
        """During an outage one event probes the broker, so that each try repeats one at most."""
        return 1 if self.seconds else WINDOW_EVENTS

    def note(self, *, failed: bool) -> None:
        self.seconds = min(2 * self.seconds or _FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS) if failed else 0.0
