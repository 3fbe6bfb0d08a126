"""State that a forked child must not inherit. It goes by process id, since uWSGI forks without running any hook."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

State = TypeVar("State")


class PerProcess(Generic[State]):
    def __init__(self, make: Callable[[], State]) -> None:
        self._make = make
        self._by_pid: dict[int, State] = {}

    def get(self) -> State:
        pid = os.getpid()
        if pid not in self._by_pid:
            self._by_pid.setdefault(pid, self._make())  # Atomic. A lock could be inherited while it is held.
            for ancestor in set(self._by_pid) - {pid}:  # Its id may be given out again.
                self._by_pid.pop(ancestor, None)
        return self._by_pid[pid]


class ForkLock:
    """A reentrant lock that a fork waits for. Make one at import, since it lives as long as the process.

    A child has only the thread that forked, so a lock that another thread held just then would stay locked for good.
    Our threads hold one of these around code that takes a library's own locks.
    """

    def __init__(self) -> None:
        self._lock = PerProcess(threading.RLock)
        _fork_locks.append(self._lock)

    def __enter__(self) -> None:
        self._lock.get().acquire()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.get().release()


_fork_locks: list[PerProcess[Any]] = []
_held_for_fork = threading.local()


def _lock_all() -> None:
    """It waits for one only while it holds no other, since a thread may take them in any order."""
    busy: Any = None
    while True:
        held = [busy] if busy and busy.acquire() else []
        for lock in [each.get() for each in _fork_locks]:
            if not lock.acquire(blocking=False):
                busy = lock
                break
            held.append(lock)
        else:
            _held_for_fork.locks = held
            return
        for lock in held:
            lock.release()


def _unlock_all() -> None:
    for lock in _held_for_fork.locks:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock_all, after_in_parent=_unlock_all)


def find_uwsgi() -> Any:
    """uWSGI's module, which the server itself provides, or None under any other server."""
    return uwsgi if hasattr(uwsgi := sys.modules.get("uwsgi"), "worker_id") else None


def forks_unsafely() -> bool:
    """Whether this is the process that uWSGI forks its workers from.

    It does so without taking the interpreter's lock. If a thread of ours held that just then, the worker would hang.
    """
    if not (uwsgi := find_uwsgi()):
        return False
    return not uwsgi.worker_id() and uwsgi.masterpid() in (0, os.getpid())  # Mules and spoolers have no id either.
