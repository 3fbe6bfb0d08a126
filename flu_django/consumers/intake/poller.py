"""Without a broker, one thread and one connection take the events of all of a worker's queues."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping

from django.db import connections

from flu_django.broker.database.rows import newest_id, queue_database, rows_after
from flu_django.consumers.intake.queued import TableIntake
from flu_django.consumers.worker.pool import Pool
from flu_django.db import unpooled
from flu_django.db.outages import RetriedStep
from flu_django.workers.priority import Precedence
from flu_django.workers.registry import Worker

# It asks for new rows this often: while events come, and once none has for `_QUIET_SECONDS`.
_POLL_SECONDS, _QUIET_POLL_SECONDS, _QUIET_SECONDS = 0.008, 0.025, 10.0
# Each queue has a turn this often, whatever happens.
_TURN_SECONDS = 0.1
_RETRY_SECONDS = 0.5
# This often a poll does not rely on the last one, since the table's ids may have started again. Among many dead
# rows that is slow, and so it takes this share of the time at most.
_RECOUNT_SECONDS, _RECOUNT_SHARE = 1.0, 0.01
# On an unordered queue, a worker leaves a new row to those of higher priority for this long.
_HEAD_START_SECONDS = 0.25
_POLLED_ROWS = 100


class Poller:
    """A `workers.drain.WorkLoop`. It polls, because LISTEN works on one database only, and not behind a pooler."""

    def __init__(self, worker: Worker, pool: Pool, queues: Mapping[str, Callable[[], bool]]) -> None:
        """`queues` has for each name whether this worker may handle its events just now."""
        self.worker = worker
        self._woken = threading.Event()
        self.intakes = [TableIntake(name, worker, pool, may, self._woken.set) for name, may in queues.items()]
        self._precedence = Precedence(worker)
        self._polling = RetriedStep("Reading the queue table")
        # The highest ids that polls have met, each with its time. Only the first is past its head start.
        self._last_ids = deque([(0, float("-inf"))])
        self._poll_at = self._turn_at = self._recount_at = float("-inf")
        self._news_at = time.monotonic()
        self._is_stopping = self._is_released = False

    def run(self) -> None:
        alias = queue_database()
        connections[alias] = unpooled.new_connection(alias)  # One of a pool would be lost to the handlers.
        try:
            while not (self._is_released or all(intake.has_ended for intake in self.intakes)):
                self._woken.clear()
                with self._polling:
                    self._take_turn()
                if self._polling.error:
                    self._wait_for_database()
                elif not any(intake.is_woken for intake in self.intakes):
                    self._woken.wait(min(self._poll_at, self._turn_at) - time.monotonic())
        finally:
            for intake in self.intakes:
                intake.schedule.close(for_good=True)
                intake.has_ended = True

    def stop(self) -> None:
        for intake in self.intakes:
            intake.schedule.close(for_good=True)
        self._is_stopping = True
        self._woken.set()

    def stranded(self) -> Mapping[str, int]:
        return {intake.name: intake.schedule.unfinished for intake in self.intakes}

    def release(self) -> None:
        self._is_released = True
        self._woken.set()

    def _take_turn(self) -> None:
        now, is_stopping = time.monotonic(), self._is_stopping
        if now >= self._poll_at:
            self._poll(now)
        if is_for_all := now >= self._turn_at:
            self._turn_at = now + _TURN_SECONDS
        for intake in self.intakes:
            if intake.is_woken or is_for_all or is_stopping:
                is_last = is_stopping and not intake.schedule.is_busy
                intake.take_turn(self._highest_id_for(intake))
                intake.turned_at, intake.has_ended = now, intake.has_ended or is_last

    def _poll(self, now: float) -> None:
        """One query tells all queues of new rows. It is only a hint, since each also looks by itself."""
        last_ids = self._last_ids
        if hungry := any(each.room > 0 for each in self.intakes):
            is_recount, last_id = now >= self._recount_at, last_ids[-1][0]
            floor = max(each.rows.floor.id for each in self.intakes) - _POLLED_ROWS
            rows = rows_after(max(floor, 0 if is_recount else last_id), _POLLED_ROWS)
            if is_recount:
                self._recount_at = now + max(_RECOUNT_SECONDS, (time.monotonic() - now) / _RECOUNT_SHARE)
            is_full = len(rows) == _POLLED_ROWS
            if rows and (newest := newest_id() if is_full else rows[-1][0]) != last_id:
                last_ids.append((newest, now))
                lanes = {lane for _, lane in rows}
                for intake in self.intakes:
                    if is_full or intake.rows.lane in lanes:
                        intake.has_news = intake.is_woken = True
                        self._news_at = now
        while len(last_ids) > 1 and last_ids[1][1] <= now - _HEAD_START_SECONDS:
            last_ids.popleft()
        rest = _POLL_SECONDS if hungry and now < self._news_at + _QUIET_SECONDS else _QUIET_POLL_SECONDS
        self._poll_at = now + max(rest, 3 * (time.monotonic() - now))

    def _highest_id_for(self, intake: TableIntake) -> int | None:
        is_outranked = not intake.is_ordered and intake.name in self._precedence.outranked()
        return self._last_ids[0][0] if is_outranked else None

    def _wait_for_database(self) -> None:
        """What cannot be deleted or given back before the end is delivered again."""
        self._turn_at = float("-inf")
        for intake in self.intakes:
            intake.turned_at, intake.has_news = time.monotonic(), True
            intake.has_ended |= self._is_stopping and not intake.schedule.is_busy
        time.sleep(_RETRY_SECONDS)
