"""How far each handler has come with one event. A deferred event's row keeps it, in JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from flu_django.db.tables import row_number
from flu_django.events.message import AGAIN_HEADER, HANDLER_HEADER, OVERTAKEN_HEADER, PARKED_HEADER, REPLAY_HEADER
from flu_django.events.values import clean_text

# Stands for the handler of a newer worker, in an event that none here wants.
UNKNOWN_HANDLER = ""

_STORED = ("attempts", "due", "error", "alone", "waited")
_ORIGIN = ("only", "is_replay", "again", "parked_row", "overtaken_by")


@dataclass(slots=True, eq=False)
class Task:
    """One handler's share of an event. Instants are seconds since the epoch."""

    handler: str
    attempts: int = 0
    due: float = 0.0
    error: str = ""
    # It joins no batch, as after one that failed and could not be split.
    alone: bool = False
    # The sum of the delays between its attempts.
    waited: float = 0.0

    # The rest is not stored.
    lost_connections: int = 0
    # How many workers died while they ran it, once that has been looked up.
    deaths: int | None = None
    # Set where it has failed for good, until it has been parked.
    fatal: BaseException | None = None
    # Set where this worker lacks the handler: when to look again whether it is still worth waiting for.
    recheck: float = 0.0

    @property
    def next_at(self) -> float:
        return max(self.due, self.recheck)

    @property
    def may_join_batch(self) -> bool:
        return not (self.attempts or self.alone or self.deaths)


@dataclass(slots=True, eq=False)
class Progress:
    # The one handler that is to run, in the retry of a parked event.
    only: str = ""
    # The handlers that succeeded or were parked.
    done: list[str] = field(default_factory=list)
    tasks: dict[str, Task] = field(default_factory=dict)
    # It was sent again from the history, past the queue's bindings.
    is_replay: bool = False
    # The id of that replay, if it asks for the event to be handled again.
    again: str = ""
    # In the retry of a parked event: its row or else, where the operator has insisted, what has overtaken it.
    parked_row: int = 0
    overtaken_by: str = ""

    @property
    def origin(self) -> dict[str, Any]:
        """What its message's headers have said."""
        return {name: value for name in _ORIGIN if (value := getattr(self, name))}

    def finish(self, task: Task) -> None:
        self.done.append(task.handler)
        del self.tasks[task.handler]

    def dump(self) -> str:
        # A copy, and before `done` is read: the handler of a slow event may finish while its row is written.
        tasks = {task.handler: {name: getattr(task, name) for name in _STORED} for task in list(self.tasks.values())}
        return json.dumps({"done": self.done, "tasks": tasks, **self.origin})

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> Self:
        names = HANDLER_HEADER, AGAIN_HEADER, PARKED_HEADER, OVERTAKEN_HEADER
        only, again, row, overtaken_by = (clean_text(headers.get(name, ""))[:255] for name in names)
        number = 0 if OVERTAKEN_HEADER in headers else row_number(row) or 0
        return cls(only, is_replay=REPLAY_HEADER in headers, again=again, parked_row=number, overtaken_by=overtaken_by)

    @classmethod
    def load(cls, text: str) -> Self:
        if not text:
            return cls()
        if "headers" in (stored := json.loads(text)):  # As a sender leaves it in the queue table.
            return cls.from_headers(stored["headers"])
        done = stored.get("done", [])
        tasks = {name: Task(name, **values) for name, values in stored.get("tasks", {}).items() if name not in done}
        return cls(done=done, tasks=tasks, **{name: stored[name] for name in _ORIGIN if name in stored})
