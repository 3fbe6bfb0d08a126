"""Whether each broker answers, and how deep a queue is, found out within a time that the caller sets."""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass

from flu_django import conf
from flu_django.advice import LEAVE_MEMORY, command
from flu_django.broker.errors import display_url
from flu_django.broker.families import broker_at, open_queue
from flu_django.conf.rules import suggest
from flu_django.consumers.handlers import subscriptions
from flu_django.exceptions import OutageError
from flu_django.operations.background import in_background

# For so long an answer stands, while the next question is still open.
_FRESH_SECONDS = 30.0


@dataclass(frozen=True)
class BrokerStatus:
    url: str
    # None while it has not answered yet, and still has time to.
    up: bool | None
    # What it calls itself, or why it is not up.
    detail: str


class _Question:
    def __init__(self, url: str, settings: conf.Settings, earlier: "_Question | None") -> None:
        self._url = display_url(url)
        self._asked_at = time.monotonic()
        self._allowed_seconds = broker_patience()
        self._earlier = earlier.read() if earlier and self._asked_at < earlier._asked_at + _FRESH_SECONDS else None
        self.answer = in_background(broker_at(url, settings).greet)

    def read(self) -> BrokerStatus:
        url, answer, seconds = self._url, self.answer, time.monotonic() - self._asked_at
        if answer.done():
            return BrokerStatus(url, not answer.exception(), str(answer.exception() or answer.result()))
        if seconds >= self._allowed_seconds:
            return BrokerStatus(url, False, f"No answer from {url} in {seconds:.0f} s.")
        return self._earlier or BrokerStatus(url, None, f"No answer from {url} yet. It is still being asked.")


# One question at a time for each URL, so that pages that refresh leave no pile of threads on a broker that hangs.
_asked: dict[str, _Question] = {}
_asked_depths: dict[tuple[str, ...], Future[dict[str, int]]] = {}


def broker_patience() -> float:
    """How long a broker may take over a login before it counts as down."""
    return conf.get_settings().timeout + 1


def ask_brokers(patience: float) -> list[BrokerStatus]:
    settings = conf.get_settings()
    questions = []
    for url in settings.broker_urls:
        if (question := _asked.get(url)) is None or question.answer.done():
            question = _asked[url] = _Question(url, settings, question)
        questions.append(question)
    wait([question.answer for question in questions], patience)
    return [question.read() for question in questions]


def describe_no_broker(greeting: str) -> str:
    return f"None. The queues are rows in {greeting}."


def queue_exists(name: str) -> bool:
    """Raises OutageError."""
    answer, patience = ask_depths([name]), broker_patience() * len(conf.get_settings().broker_urls)
    if not wait([answer], patience).done:
        raise OutageError(f"The broker did not answer in {patience:g} s.")
    return name in answer.result()


def no_such_queue(name: str) -> str:
    others = subscriptions.registry.keys() - {name}
    hint = f" {suggest(name, sorted(others))}" if others and name not in subscriptions.registry else ""
    way_out = f"The project that handles it makes it with {command('declare')}."
    if conf.get_settings().in_memory:
        way_out = f"A queue of memory:// lives in one process. {LEAVE_MEMORY}"
    holder = "The database" if conf.get_settings().in_database else "The broker"
    return f"{holder} has no queue {name!r}, so nothing was sent. {way_out}{hint}"


def ask_depths(queues: Sequence[str]) -> Future[dict[str, int]]:
    """It leaves out a queue that does not exist."""
    if (earlier := _asked_depths.get(names := tuple(queues))) is None or earlier.done():
        earlier = _asked_depths[names] = in_background(lambda: _read_depths(names))
    return earlier


def _read_depths(queues: Sequence[str]) -> dict[str, int]:
    settings, depths = conf.get_settings(), {}
    for queue in queues:
        with contextlib.closing(open_queue(settings.broker_urls, settings, queue)) as link, link.guarded():
            if link.exists():
                depths[queue] = link.depth()
    return depths


conf.on_change(_asked.clear)
conf.on_change(_asked_depths.clear)
