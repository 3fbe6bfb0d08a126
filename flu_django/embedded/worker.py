"""A consumer of all queues, on a thread of a web process."""

import logging
import threading
import time
from importlib import import_module

from django.db import connections

from flu_django.conf import get_settings
from flu_django.consumers.consumer import Consumer
from flu_django.consumers.handlers import subscriptions
from flu_django.consumers.worker.watchdog import StuckError
from flu_django.db import unpooled
from flu_django.db.outages import RetriedStep, close_connections
from flu_django.db.tables import require_tables
from flu_django.delivery import process
from flu_django.exceptions import ConfigurationError
from flu_django.forks import PerProcess, forks_unsafely
from flu_django.history import pruning as history
from flu_django.models.consumers import HandledEvent, Route
from flu_django.models.deferred import DeferredEvent
from flu_django.models.workers import WorkerRecord
from flu_django.threads import start_thread
from flu_django.workers import drain, pruning

logger = logging.getLogger("flu_django")

_RETRY_SECONDS = 1.0


class EmbeddedWorker:
    """Where `flu consume` would exit and be started again, this makes a new consumer, since the process must go on."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._started = threading.Lock()  # The first call of `start` takes it for good.
        self._stopping = threading.Event()
        self._supervisor: drain.Supervisor | None = None
        self._last_failure = ""

    @property
    def has_started(self) -> bool:
        return self._started.locked()

    def start(self) -> None:
        """It returns at once, and only its first call in a web process does anything."""
        if not forks_unsafely() and self._started.acquire(blocking=False) and _is_wanted():
            unpooled.keep_our_threads_out_of_pools()
            # Async handlers need executors, which Python shuts down before `atexit`. These hooks run in reverse order,
            # so the import puts the executors' own hook after ours.
            import_module("concurrent.futures.thread")
            threading._register_atexit(stop)  # type: ignore[attr-defined]
            self._thread = start_thread("flu-embedded", self._keep_consuming)

    def stop(self) -> None:
        """Finish the running handlers, send their events and give up the leases, within SHUTDOWN_TIMEOUT."""
        if self._stopping.is_set() or not (self._thread and self._thread.is_alive()):
            return
        timeout = get_settings().shutdown_timeout
        deadline = time.monotonic() + timeout
        self._stopping.set()
        logger.info("The embedded worker stops within %g s.", timeout)
        if self._supervisor:
            self._supervisor.stop()
        self._thread.join(min(timeout, threading.TIMEOUT_MAX))
        process.shut_down(deadline)

    def _keep_consuming(self) -> None:
        starting = RetriedStep("Starting the embedded worker")
        while not self._stopping.is_set():
            try:
                _require_migrations()
                consumer = Consumer(subscriptions.known_queues())
            except Exception as error:
                starting.note(error)
                close_connections()
            else:
                starting.note(None)
                connections.close_all()
                self._consume(consumer)
            self._stopping.wait(_RETRY_SECONDS)

    def _consume(self, consumer: Consumer) -> None:
        self._supervisor = drain.Supervisor(consumer.loops)
        if self._stopping.is_set():  # `stop` came too early to see this supervisor.
            return
        with pruning.in_the_background(consumer.pruners | history.pruners()):
            report = self._supervisor.serve(get_settings().shutdown_timeout)
        for queue, count in sorted(report.stranded.items()):
            logger.warning("Stranded in %r: %d. They will be delivered again.", queue, count)
        if isinstance(report.failure, StuckError):
            logger.error("%s A new embedded worker takes over, and the thread is left behind.", report.failure)
        elif report.failure and repr(report.failure) != self._last_failure:
            logger.error("The embedded worker failed, and a new one takes over.", exc_info=report.failure)
        self._last_failure = repr(report.failure)


def _is_wanted() -> bool:
    try:
        settings = get_settings()
    except ConfigurationError as error:  # Raised in a server's own loop, it would end the process.
        logger.error("The embedded worker cannot start. %s", error)
        return False
    return settings.embedded_worker and settings.enabled and not settings.is_testing and bool(subscriptions.registry)


def _require_migrations() -> None:
    """A consumer would report a missing table from each of its threads, and again at every attempt."""
    require_tables(WorkerRecord, DeferredEvent, Route)
    for alias in {each.using for queue in subscriptions.registry.values() for each in queue if each.atomic}:
        require_tables(HandledEvent, using=alias)


# A forked child has none of its parent's threads, and must not give up its parent's leases.
of_process = PerProcess(EmbeddedWorker)


def start() -> None:
    of_process.get().start()


def stop() -> None:
    of_process.get().stop()
