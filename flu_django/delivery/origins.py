"""Who wrote a row of the outbox, and for which broker.

An origin is four parts of fixed width: the destination, the process, the thread and the scope. So each of the first
three, with those before it, is a prefix. A row with no origin, as one of a write in psql, suits any real broker.
"""

import hashlib
import heapq
import itertools
import os
import secrets
import threading
import weakref
from collections import deque
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from flu_django.conf import Settings, get_settings
from flu_django.events.scopes import open_work
from flu_django.forks import PerProcess

# Where each part ends.
DESTINATION, PROCESS, THREAD, LENGTH = 8, 16, 22, 32

IN_MEMORY = "memory00"
_USUAL_PORTS = {"amqp": 5672, "pyamqp": 5672, "amqps": 5671, "redis": 6379, "rediss": 6379}


@lru_cache(maxsize=8)
def destination_of(settings: Settings) -> str:
    """It stands for the brokers and the exchange, whoever logs in there and however their URLs are spelled."""
    if settings.in_memory:
        return IN_MEMORY
    places = sorted(set(map(_place, settings.broker_urls)))
    virtual_host = None if settings.in_database else settings.broker_options.get("virtual_host")
    text = repr([places, virtual_host, settings.exchange])
    return hashlib.blake2b(text.encode(), digest_size=DESTINATION // 2).hexdigest()


def takes_unaddressed(destination: str) -> bool:
    """Whether the rows that have no origin go there."""
    return destination != IN_MEMORY and destination == destination_of(get_settings())


def _place(url: str) -> str:
    if (parts := urlsplit(url)).scheme == "filesystem":
        return os.path.abspath(url.removeprefix("filesystem://"))
    if parts.scheme == "database":
        return parts.scheme
    host = "localhost" if parts.hostname in (None, "127.0.0.1", "::1") else parts.hostname
    return f"{host}:{parts.port or _USUAL_PORTS.get(parts.scheme)}/{unquote(parts.path).strip('/')}"


class _Process:
    def __init__(self) -> None:
        self.token = secrets.token_hex((PROCESS - DESTINATION) // 2)
        self.local = threading.local()
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._free: list[int] = []
        self._ended: deque[int] = deque()

    def number_for(self, thread: "Writer") -> int:
        """That of a thread that has ended, if any. Otherwise a thread for each request would escape every limit."""
        with self._lock:
            while self._ended:
                heapq.heappush(self._free, self._ended.popleft())
            number = heapq.heappop(self._free) if self._free else next(self._numbers)
        weakref.finalize(thread, self._ended.append, number).atexit = False
        return number


class Writer:
    """A thread, or a greenlet, that makes events."""

    def __init__(self, process: _Process) -> None:
        self.token = f"{process.token}{process.number_for(self):0{THREAD - PROCESS}x}"
        # Those on which it may have events that wait.
        self.databases: set[str] = set()


_process = PerProcess(_Process)


def this_writer() -> Writer:
    process = _process.get()
    if (writer := getattr(process.local, "writer", None)) is None:
        writer = process.local.writer = Writer(process)
    return writer


def of_process(settings: Settings) -> str:
    return destination_of(settings) + _process.get().token


def of_scope(number: int) -> str:
    """How the origins of a scope's events end."""
    return f"{number:0{LENGTH - THREAD}x}"


def stamp(database: str) -> str:
    """The origin of an event that the caller writes now. It also notes where a flush must look for that event."""
    writer, work = this_writer(), open_work()
    writer.databases.add(database)
    if work:
        work.databases.add(database)
    return destination_of(get_settings()) + writer.token + of_scope(work.number if work else 0)
