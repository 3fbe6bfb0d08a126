"""Answers a scrape: through a view, or on a port of its own."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from django.db import connections
from django.http import HttpRequest, HttpResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe
from prometheus_client import REGISTRY, CollectorRegistry, Metric, multiprocess, start_http_server
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from flu_django.contrib.prometheus import activity
from flu_django.contrib.prometheus.status import StatusCollector


@require_safe
@never_cache
def metrics(request: HttpRequest) -> HttpResponse:
    """Every metric of this host's processes, the application's own included, and the state of the whole system."""
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode(_registry_of(_Everything())), content_type=content_type)


def serve(port: int, host: str = "127.0.0.1") -> None:
    """Serve the same from a daemon thread, for a process that has no web server."""
    start_http_server(port, host, _registry_of(_OnItsOwnThread()))


def _registry_of(collector: Collector) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(collector)
    return registry


class _Everything(Collector):
    def collect(self) -> Iterator[Metric]:
        activity.register()
        if folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
            _forget_dead_processes(folder)
            yield from multiprocess.MultiProcessCollector(None, folder).collect()  # type: ignore[no-untyped-call]
        else:
            yield from REGISTRY.collect()
        yield from StatusCollector().collect()


class _OnItsOwnThread(_Everything):
    def collect(self) -> Iterator[Metric]:
        try:
            yield from super().collect()
        finally:
            connections.close_all()


def _forget_dead_processes(folder: str) -> None:
    """Or the events that a killed process held would count as pending for ever."""
    for path in Path(folder).glob("gauge_livesum_*.db"):
        pid = path.stem.rpartition("_")[2]
        if pid.isdecimal() and not _is_running(int(pid)):
            with contextlib.suppress(FileNotFoundError):  # Another scrape was quicker.
                multiprocess.mark_process_dead(pid, folder)  # type: ignore[no-untyped-call]


def _is_running(pid: int) -> bool:
    try:
        if os.name == "posix":  # Windows would take this for an order.
            os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
