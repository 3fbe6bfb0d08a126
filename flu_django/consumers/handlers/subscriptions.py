"""Which handlers want which events."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, TypedDict, TypeVar, Unpack, overload

from django.db import DEFAULT_DB_ALIAS, connections

from flu_django.conf import rules
from flu_django.events.event import ACTIONS, ENTITY_CHANGE, Event
from flu_django.events.wire import MAX_ROUTING_KEY_BYTES
from flu_django.exceptions import ConfigurationError

Handler = TypeVar("Handler", bound=Callable[[Any], Any])
EventHandler = TypeVar("EventHandler", bound=Callable[[Event], Any])
BatchHandler = TypeVar("BatchHandler", bound=Callable[[list[Event]], Any])
Filter = str | Collection[str] | None

MAX_QUEUE_BYTES = 255
MAX_PATTERNS = 1000
MAX_BATCH = 10_000


@dataclass(frozen=True, eq=False, kw_only=True)
class Subscription:
    queue: str
    id: str
    handler: Callable[[Any], Any]
    # None matches anything.
    statuses: frozenset[str] | None
    emitters: frozenset[str] | None
    kinds: frozenset[str] | None
    names: frozenset[str] | None
    atomic: bool
    using: str
    # The most events in the list that the handler takes. None if it takes one event.
    batch: int | None

    def matches(self, event: Event) -> bool:
        return (
            (self.names is None or event.name in self.names)
            and (self.kinds is None or event.kind in self.kinds)
            and (self.emitters is None or event.emitter in self.emitters)
            and (self.statuses is None or event.status in self.statuses)
        )

    def minds_order(self, event: Event) -> bool:
        """Whether the event could undo a later one, if this handler got it after that."""
        return event.sequence is None or self.handler not in comparing_sequences

    def misses(self, event: Event) -> dict[str, frozenset[str]]:
        """The filters that the event does not pass, by its attribute."""
        filters = {"name": self.names, "kind": self.kinds, "emitter": self.emitters, "status": self.statuses}
        return {part: wanted for part, wanted in filters.items() if wanted and getattr(event, part) not in wanted}

    def patterns(self) -> Iterable[str]:
        # A name from flu-rails may hold dots, so any name is "#".
        segments = (self.statuses or "*", self.emitters or "*", self.kinds or "*", self.names or "#")
        return map(".".join, product(*segments))


# By queue, in the order of their declaration.
registry: dict[str, list[Subscription]] = {}
# The handlers that take events in any order, as those of replicas do.
comparing_sequences: set[Callable[[Any], Any]] = set()
# A worker calls each now and then with its queues, to remove what has expired. It says whether more may be left.
pruners: set[Callable[[Sequence[str]], bool]] = set()


class _Options(TypedDict, total=False):
    name: Filter
    entity: Filter
    kind: Filter
    emitter: Filter
    status: Filter
    id: str | None
    atomic: bool
    using: str | None


@overload
def subscribe(
    queue: str, *, batch: None = None, **options: Unpack[_Options]
) -> Callable[[EventHandler], EventHandler]: ...


@overload
def subscribe(queue: str, *, batch: int, **options: Unpack[_Options]) -> Callable[[BatchHandler], BatchHandler]: ...


def subscribe(
    queue: str,
    *,
    name: Filter = None,
    entity: Filter = None,
    kind: Filter = None,
    emitter: Filter = None,
    status: Filter = "new",
    id: str | None = None,
    atomic: bool = True,
    using: str | None = None,
    batch: int | None = None,
) -> Callable[[Handler], Handler]:
    """Have `manage.py flu consume` call the decorated function, sync or async, with each matching event.

    A filter of None matches anything, and a list any of its items. `entity` stands for the names of that entity's
    create, update and destroy. The function's work on database `using` commits together with an inbox row named by
    `id`, so it happens once; `atomic=False` gives up both. With `batch`, it gets a list of up to so many events.
    """
    queue = queue_name(queue)
    if id is not None and not rules.NAME.accepts(id):
        raise ConfigurationError(f"A handler's id is {rules.NAME.wanted}.")
    if not isinstance(atomic, bool):
        raise ConfigurationError("subscribe() takes True or False for atomic.")
    if using is not None and using not in connections:
        raise ConfigurationError(f"There is no database {using!r}. {rules.suggest(using, connections)}")
    if batch is not None and not (type(batch) is int and 0 < batch <= MAX_BATCH):
        raise ConfigurationError(f"A handler's batch is a whole number from 1 to {MAX_BATCH:,}, or None.")
    statuses, emitters = _choices("status", status, ".*#"), _choices("emitter", emitter, ".*#")
    kinds, names = _choices("kind", kind, ".*#"), _choices("name", name, "*#")
    if entity is not None:
        if names or kinds not in (None, {ENTITY_CHANGE}):
            raise ConfigurationError("entity= chooses the name and the kind. Leave those out, or subscribe twice.")
        kinds, names = frozenset([ENTITY_CHANGE]), _names_of(entity)

    def register(handler: Handler) -> Handler:
        _check_handler(handler)
        _add(
            Subscription(
                queue=queue,
                id=id or _dotted_path(handler),
                handler=handler,
                statuses=statuses,
                emitters=emitters,
                kinds=kinds,
                names=names,
                atomic=atomic,
                using=using or DEFAULT_DB_ALIAS,
                batch=batch,
            )
        )
        return handler

    return register


def matching(queue: str, event: Event) -> dict[str, Subscription]:
    """The queue's handlers that want the event, by id."""
    return {each.id: each for each in registry.get(queue, ()) if each.matches(event)}


def largest_batch(queue: str) -> int:
    return max((each.batch or 1 for each in registry.get(queue, ())), default=1)


def patterns(queue: str) -> list[str]:
    return sorted({pattern for each in registry.get(queue, ()) for pattern in each.patterns()})


def known_queues(also: Iterable[str] = ()) -> list[str]:
    if not (known := sorted({*registry, *also})):
        raise ConfigurationError("No queue has a handler. Write @flu.subscribe(...) in an app's subscribers.py.")
    return known


def find_queue(typed: str, also: Iterable[str] = ()) -> str:
    """The queue that someone means by this name, among those with handlers and `also`."""
    if typed.strip() not in (known := known_queues(also)):
        raise ConfigurationError(f"No handler subscribes to a queue {typed!r}. {rules.suggest(typed, known)}")
    return typed.strip()


def queue_name(queue: object, decorator: str = "subscribe") -> str:
    if not isinstance(queue, str):
        raise ConfigurationError(f"{decorator}() takes a queue's name first. Write @flu.{decorator}('billing').")
    queue = queue.strip()
    if not queue or not queue.isprintable() or len(queue.encode()) > MAX_QUEUE_BYTES:
        raise ConfigurationError(f"A queue's name is 1 to {MAX_QUEUE_BYTES} bytes of printable text.")
    if queue.startswith("amq."):
        raise ConfigurationError(f"The broker keeps names such as {queue!r} for itself. Drop the 'amq.'.")
    return queue


def _choices(what: str, given: object, forbidden: str) -> frozenset[str] | None:
    if given is None:
        return None
    items: Any = [given] if isinstance(given, str) else given
    if not rules.STRINGS.accepts(items) or not items or not all(item.strip() for item in items):
        raise ConfigurationError(f"A handler's {what} is a string, a list of strings, or None for any; never empty.")
    for item in items:
        if found := set(item) & set(forbidden):
            raise ConfigurationError(
                f"A handler's {what} is matched whole, so {item[:80]!r} cannot hold {min(found)!r}. "
                f"Give a list, or {what}=None for any."
            )
    return frozenset(item.strip() for item in items)


def _names_of(entity: object) -> frozenset[str]:
    if isinstance(entity, type):
        raise ConfigurationError("A handler's entity is a name as events spell it, such as 'order_line'; not a class.")
    return frozenset(f"{action} {each}" for each in _choices("entity", entity, "*#") or () for action in ACTIONS)


def _check_handler(handler: Any) -> None:
    try:
        inspect.signature(handler, follow_wrapped=False).bind("event")
    except TypeError:
        raise ConfigurationError(f"{handler!r} cannot be a handler: it must take one argument, the event.") from None
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise ConfigurationError(f"{handler!r} cannot be a handler: calling it would run nothing. Remove the yield.")


def _dotted_path(handler: Any) -> str:
    path = f"{handler.__module__}.{handler.__qualname__}" if hasattr(handler, "__qualname__") else ""
    if not rules.NAME.accepts(path):
        raise ConfigurationError(f"{handler!r} has no dotted path that could name it in the inbox. Pass id=.")
    return path


def _manner(subscription: Subscription) -> tuple[object, ...]:
    return subscription.handler, subscription.atomic, subscription.using, subscription.batch


def _add(new: Subscription) -> None:
    for count, pattern in enumerate(new.patterns(), 1):
        if count > MAX_PATTERNS:
            raise ConfigurationError(f"The filters of {new.id} need over {MAX_PATTERNS} bindings. Use None for one.")
        if len(pattern.encode()) > MAX_ROUTING_KEY_BYTES:
            raise ConfigurationError(f"{new.id} asks for a routing key over {MAX_ROUTING_KEY_BYTES} bytes. Shorten it.")
    for other in registry.get(new.queue, ()):
        if other.id == new.id and _manner(other) != _manner(new):
            raise ConfigurationError(
                f"Two handlers of queue {new.queue!r} have the id {new.id!r}, so the inbox would take one's work "
                "for the other's. Give each its own id=."
            )
    registry.setdefault(new.queue, []).append(new)
