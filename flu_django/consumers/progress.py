"""How far each handler has come with one event. A deferred event's row keeps it, in JSON."""

import json
from dataclasses import dataclass, field
from typing import Self

# Stands for the handler of a newer worker, in an event that none here wants.
UNKNOWN_HANDLER = ""

_STORED = ("attempts", "due", "error", "alone")


@dataclass(slots=True, eq=False)
class Task:
    """One handler's share of an event. Instants are seconds since the epoch."""

    handler: str
    attempts: int = 0
    due: float = 0.0
    error: str = ""
    # It was in a batch that failed and could not be split.
    alone: bool = False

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

    def finish(self, task: Task) -> None:
        self.done.append(task.handler)
        del self.tasks[task.handler]

    def dump(self) -> str:
        # A copy, and before `done` is read: the handler of a slow event may finish while its row is written.
        tasks = {task.handler: {name: getattr(task, name) for name in _STORED} for task in list(self.tasks.values())}
        replay = {"is_replay": True, "again": self.again} if self.is_replay else {}
        return json.dumps({"only": self.only, "done": self.done, "tasks": tasks, **replay})

    @classmethod
    def load(cls, text: str) -> Self:
        stored = json.loads(text) if text else {}
        done = stored.get("done", [])
        tasks = {
            handler: Task(handler, *(values[name] for name in _STORED))
            for handler, values in stored.get("tasks", {}).items()
            if handler not in done
        }
        return cls(stored.get("only", ""), done, tasks, stored.get("is_replay", False), stored.get("again", ""))
