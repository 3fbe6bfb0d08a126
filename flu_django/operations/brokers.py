"""Whether each broker answers, and how deep a queue is, found out within a time that the caller sets."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass

from flu_django import conf
from flu_django.broker.errors import display_url
from flu_django.broker.families import broker_at, open_queue
from flu_django.operations.background import in_background

# One question at a time for each URL, so that pages that refresh leave no pile of threads on a broker that hangs.
_asked: dict[str, Future[str]] = {}
_asked_depths: dict[tuple[str, ...], Future[dict[str, int]]] = {}


@dataclass(frozen=True)
class BrokerStatus:
    url: str
    up: bool
    # What it calls itself, or why it is not up.
    detail: str


def ask_brokers(patience: float) -> list[BrokerStatus]:
    settings = conf.get_settings()
    answers = {}
    for url in settings.broker_urls:
        if (earlier := _asked.get(url)) is None or earlier.done():
            earlier = _asked[url] = in_background(broker_at(url, settings).greet)
        answers[url] = earlier
    wait(answers.values(), patience)
    return [_read(display_url(url), answer, patience) for url, answer in answers.items()]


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


def _read(url: str, answer: Future[str], patience: float) -> BrokerStatus:
    if not answer.done():
        return BrokerStatus(url, False, f"No answer from {url} in {patience:g} s.")
    return BrokerStatus(url, not answer.exception(), str(answer.exception() or answer.result()))


conf.on_change(_asked.clear)
conf.on_change(_asked_depths.clear)
