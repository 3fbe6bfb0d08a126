"""The work loop of one queue. It owns the broker's connection, and keeps its heartbeat while handlers run."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable, Mapping
from datetime import datetime

from django.db import close_old_connections, connections

from flu_django.broker.families import open_queue
from flu_django.broker.protocol import QueueLink
from flu_django.conf import get_settings
from flu_django.consumers import pausing, subscriptions, topology
from flu_django.consumers.jobs import Job
from flu_django.consumers.lag import LagRegistry
from flu_django.consumers.schedule import Schedule
from flu_django.db.trouble import Trouble
from flu_django.exceptions import OutageError
from flu_django.workers.lease import Lease
from flu_django.workers.registry import Worker

logger = logging.getLogger("flu_django")

TURN_SECONDS = 0.1
REFRESH_SECONDS = 1.0
# Past this many events that wait for a retry, an unordered queue takes no more: the fault is hardly theirs.
MAX_WAITING_FOR_RETRY = 1000
_HOLD_SECONDS = _RECONNECT_SECONDS = 0.5
_DATABASE_RETRY_SECONDS = 1.0


class QueueLoop:
    """A `workers.drain.WorkLoop`. It calls `beat` on every turn."""

    def __init__(self, name: str, worker: Worker, lag: LagRegistry, beat: Callable[["QueueLoop"], None]) -> None:
        self.name = name
        self.worker = worker
        self.outage: OutageError | None = None
        self.has_ended = False
        self._lag = lag
        self._beat = beat
        self._settings = get_settings()
        self._options = self._settings.queue(name)
        self._urls = self._settings.broker_urls
        self._lease = Lease(worker, name, interval=TURN_SECONDS) if self._options.ordered else None
        self._link: QueueLink | None = None
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self._schedule = Schedule(self._options, self._may_handle, self._wake)
        self._own_trouble = Trouble(f"Looking after queue {name!r}")
        self._handler_trouble = Trouble(f"Handling an event of queue {name!r}")
        self._paused_at: datetime | None = None
        self._pause_is_known = False
        self._refresh_at = self._connect_at = self._measure_at = float("-inf")
        self._hold_until = float("inf")
        self._stopping = threading.Event()
        self._released = False
        self._failure: BaseException | None = None
        self._running = threading.Lock()

    def run(self) -> None:
        with self._running:
            for _ in range(self._options.concurrency):
                threading.Thread(target=self._handle_jobs, name=f"flu-{self.name}", daemon=True).start()
            try:
                while not (self._released or self._take_turn()):
                    if self._failure:
                        raise self._failure
            finally:
                self.has_ended = True
                self._schedule.close(for_good=True)
                if link := self._link:
                    self._link = None
                    link.close()
                if self._lease and not self._schedule.running:
                    self._lease.release()

    def stop(self) -> None:
        self._schedule.close(for_good=True)
        if all(subscription.atomic for subscription in subscriptions.registry[self.name]):
            # A slow handler's event then goes back with the others. If it does finish, the inbox skips the repeat.
            self._hold_until = time.monotonic() + _HOLD_SECONDS
        self._stopping.set()
        self._wake()

    def stranded(self) -> Mapping[str, int]:
        return {self.name: self._schedule.running}

    def release(self) -> None:
        self._released = True
        self._wake()
        with self._running:  # The loop closes its own connection.
            self._wakeup_reader.close()
            self._wakeup_writer.close()

    def _take_turn(self) -> bool:
        """Says whether the loop is over."""
        with contextlib.suppress(BlockingIOError):
            self._wakeup_reader.recv(4096)
        stopping = self._stopping.is_set()
        if stopping and not self._link and not self._schedule.running:
            return True
        self._look_for_pause()
        claimed = self._lease is None or self._lease.claim()
        self._beat(self)
        wanted = claimed and not stopping and self._pause_is_known and not self._paused_at
        if not wanted:
            self._schedule.close()
        try:
            if link := self._link or (None if stopping else self._connect()):
                with link.guarded():
                    self._exchange_with(link, wanted=wanted, stopping=stopping)
            else:
                time.sleep(TURN_SECONDS)
        except OutageError as outage:
            self._disconnect(outage)
        if self._lease and not claimed and self._schedule.is_empty:
            self._lease.release()
        return stopping and self._schedule.is_empty

    def _exchange_with(self, link: QueueLink, *, wanted: bool, stopping: bool) -> None:
        schedule, ordered = self._schedule, self._options.ordered
        # On an ordered queue, a handler that is left from an earlier subscription must end before the next begins.
        if wanted and (link.consuming or not ordered or schedule.is_empty):
            self._ack(link)
            idle = 0 if ordered else min(schedule.waiting_for_retry, MAX_WAITING_FOR_RETRY)
            link.consume(self.worker.priority, idle=idle)
            schedule.open()
        else:
            self._withdraw(link)
        if stopping and schedule.is_empty:
            return
        if jobs := [Job(delivery) for delivery in link.receive(TURN_SECONDS)]:
            schedule.add(jobs)
        if time.monotonic() >= self._measure_at:
            self._measure_at = time.monotonic() + REFRESH_SECONDS
            self._lag.refresh(self.name, link.depth(), schedule.live(), self._paused_at)

    def _withdraw(self, link: QueueLink) -> None:
        """Take no more events, and give back those that have not started."""
        running = self._schedule.close()
        self._ack(link)
        if running and not self._options.ordered:
            link.cancel()
            link.give_back([job.delivery for job in self._schedule.take_unstarted()])
        elif not running or not self._may_handle() or time.monotonic() > self._hold_until:
            # Order survives only if all go back together: a quorum queue lines events up as they return, and on a
            # cancel it returns those in transit first.
            link.start_over()
            self._schedule.forget()

    def _ack(self, link: QueueLink) -> None:
        if finished := self._schedule.take_finished():
            link.ack([job.delivery for job in finished])

    def _connect(self) -> QueueLink | None:
        if time.monotonic() < self._connect_at or self._own_trouble.error:
            return None
        with contextlib.ExitStack() as unfinished, self._own_trouble.survived():
            link = open_queue(self._urls, self._settings, self.name)
            unfinished.callback(link.drop)
            topology.declare(link)
            link.wake_on(self._wakeup_reader)
            unfinished.pop_all()
            self._link, self.outage = link, None
            logger.info("Serving queue %r with priority %d.", self.name, self.worker.priority)
        return self._link

    def _disconnect(self, outage: OutageError) -> None:
        if self.outage is None:
            logger.warning("%s Queue %r waits for the broker.", outage, self.name)
        self._connect_at = time.monotonic() + (_RECONNECT_SECONDS if self.outage else TURN_SECONDS)
        self.outage = outage
        self._schedule.forget()
        self._lag.evict(self.name)
        self._urls.append(self._urls.pop(0))
        if link := self._link:
            self._link = None
            link.drop()

    def _look_for_pause(self) -> None:
        if time.monotonic() < self._refresh_at:
            return
        self._refresh_at = time.monotonic() + REFRESH_SECONDS
        with self._own_trouble.survived():
            paused_at = pausing.paused_queues().get(self.name)
            if bool(paused_at) != bool(self._paused_at):
                logger.info("Queue %r is %s.", self.name, "paused" if paused_at else "resumed")
            self._paused_at, self._pause_is_known = paused_at, True

    def _may_handle(self) -> bool:
        return self._lease is None or self._lease.held

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # A wake-up is pending already, or the loop has been released.
            self._wakeup_writer.send(b"!")

    def _handle_jobs(self) -> None:
        recycled_at = time.monotonic()
        try:
            while job := self._schedule.next_job():
                retry_in: float | None = _DATABASE_RETRY_SECONDS
                with self._handler_trouble.survived():
                    # As around a request. On a busy queue, one event's end is the next one's start.
                    if time.monotonic() > recycled_at + TURN_SECONDS:
                        close_old_connections()
                    retry_in = job.advance(self.name, self._options)
                    close_old_connections()
                    recycled_at = time.monotonic()
                self._schedule.report(job, retry_in)
        except BaseException as error:
            self._failure = error
        finally:
            connections.close_all()
