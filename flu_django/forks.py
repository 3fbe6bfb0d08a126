"""State that a forked child must not inherit. It goes by process id, since uWSGI forks without running any hook."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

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
