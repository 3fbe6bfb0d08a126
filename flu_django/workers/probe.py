"""A liveness probe over HTTP. It asks neither broker nor database: a restart would mend neither."""

import contextlib
import socket
import socketserver
import time
from collections.abc import Collection, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from flu_django.conf import get_settings
from flu_django.exceptions import ConfigurationError
from flu_django.threads import start_thread
from flu_django.workers.registry import Worker

STUCK_AFTER_SECONDS = 60.0
# Connecting, opening a channel, declaring and publishing may each take TIMEOUT, on every URL.
_WAITS_PER_URL = 5


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: tuple[str, int], workers: Collection[Worker]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.workers = workers
        super().__init__(address, _Handler)

    def is_alive(self) -> bool:
        settings = get_settings()
        limit = max(STUCK_AFTER_SECONDS, _WAITS_PER_URL * settings.timeout * len(settings.broker_urls))
        return all(
            not worker.is_broken and (worker.has_left or time.monotonic() - worker.alive_at < limit)
            for worker in self.workers
        )


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 5

    def do_HEAD(self) -> None:
        self.send_response(HTTPStatus.OK if self.server.is_alive() else HTTPStatus.SERVICE_UNAVAILABLE)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # A prober that hangs up is no news.
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """A line for each probe would drown the log."""


@contextlib.contextmanager
def answering(address: tuple[str, int], workers: Collection[Worker]) -> Iterator[None]:
    """Answer 200 on any path while every worker's loop keeps calling `beat`, and 503 once one is stuck."""
    try:
        server = _Server(address, workers)
    except OSError as error:
        raise ConfigurationError(
            f"The probe cannot listen on {address[0]}:{address[1]}: {error}. Give --probe another address."
        ) from None
    with server:
        start_thread("flu-probe", server.serve_forever, 0.1)
        try:
            yield
        finally:
            server.shutdown()
