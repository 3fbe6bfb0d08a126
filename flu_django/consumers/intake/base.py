"""What the housekeeper asks of a queue's intake, wherever the events come from."""

import time
from typing import Any

from flu_django.consumers.queue.jobs import JobMaker
from flu_django.consumers.worker.schedule import Schedule
from flu_django.exceptions import OutageError


class Intake:
    """It fills one queue's schedule while that is open, which the housekeeper decides."""

    def __init__(self, schedule: Schedule) -> None:
        self.name = schedule.queue
        self.schedule = schedule
        self._job_maker = JobMaker(self.name)
        # When its loop last came round, on the monotonic clock.
        self.turned_at = time.monotonic()
        self.is_paused = self.has_ended = False

    @property
    def outage(self) -> OutageError | None:
        return None

    @property
    def holds_events(self) -> bool:
        """Whether it has taken events that it has yet to ack or give back."""
        return self.schedule.holds_deliveries

    def report_lag(self) -> dict[str, Any] | None:
        """For the heartbeat: what only this worker can see of the queue's events."""
        return None

    # These run on the housekeeper's thread, and so may use the database.

    @property
    def has_urgent_notes(self) -> bool:
        return False

    def write_notes(self) -> None:
        pass

    def prepare(self) -> bool:
        """This worker may serve the queue. Says whether the schedule can be opened."""
        return True

    def stand_by(self) -> None:
        """Another worker may serve the queue from now on."""
