"""`@replica`, and the subscriptions that stand behind it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TypeVar

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Model

from flu_django.conf import rules
from flu_django.consumers.handlers import subscriptions
from flu_django.events.event import STATUSES, Event
from flu_django.events.names import snake_case
from flu_django.exceptions import ConfigurationError
from flu_django.replicas.mapping import Names, Replica, replicas
from flu_django.replicas.verification import QUESTION

__all__ = ["replica", "replicas"]

ModelClass = TypeVar("ModelClass", bound=type[Model])

BATCH_SIZE = 1000


def replica(
    queue: str,
    *,
    emitter: str,
    entity: str | None = None,
    fields: Mapping[str, str | Sequence[str] | None] | None = None,
    using: str | None = None,
) -> Callable[[ModelClass], ModelClass]:
    """Have `manage.py flu consume` keep the decorated model equal to an entity of the service `emitter`.

    `entity` defaults to the model's name in snake case. Fields match by name. `fields` maps a name of this model's to
    the source's, to a list of its former and present names, or to None for a field of this model's own.
    """
    queue = subscriptions.queue_name(queue, "replica")
    emitter, entity = _segment("emitter", emitter), None if entity is None else _segment("entity", entity)
    names = _read_fields(fields)
    if using is not None and using not in connections:
        raise ConfigurationError(f"There is no database {using!r}. {rules.suggest(using, connections)}")

    def register(model: ModelClass) -> ModelClass:
        if not (isinstance(model, type) and issubclass(model, Model)):
            raise ConfigurationError(f"replica() decorates a model class, not {model!r}.")
        if model._meta.abstract or model._meta.proxy or model._meta.parents:
            raise ConfigurationError(
                f"{model._meta.label} is abstract, a proxy or a multi-table child, and a replica needs one table of "
                "its own. Let it inherit from abstract models only."
            )
        new = Replica(model, queue, emitter, entity or snake_case(model.__name__), names, using)
        _refuse_twin(new)
        replicas[model] = new
        if apps.ready:
            _subscribe(new)
        return model

    return register


def connect() -> None:
    """Once every model is loaded, since a router may import models."""
    subscriptions.pruners.add(_prune)
    for each in replicas.values():
        _subscribe(each)


def _subscribe(new: Replica) -> None:
    """The replicas of one queue and database share a handler, since a batch ends at another handler's event."""
    queue, using = new.queue, new.using
    handler = "flu_django.replica" + ("" if using == DEFAULT_DB_ALIAS else f".{using}")
    subscriptions.subscribe(
        queue, emitter=new.emitter, entity=new.entity, status=STATUSES, id=handler, using=using, batch=BATCH_SIZE
    )(_applier(queue, using))
    if not any(each.id == "flu_django.verify" for each in subscriptions.registry[queue]):
        subscriptions.subscribe(queue, kind=QUESTION, status="replayed", id="flu_django.verify", using=using)(
            _answerer(queue)
        )


# These three import late: what they call needs the package's models.


@cache
def _applier(queue: str, using: str) -> Callable[[list[Event]], None]:
    def apply(events: list[Event]) -> None:
        from flu_django.replicas.applying import apply_events

        apply_events([each for each in replicas.values() if (each.queue, each.using) == (queue, using)], events)

    subscriptions.comparing_sequences.add(apply)
    return apply


def _answerer(queue: str) -> Callable[[Event], None]:
    def answer(event: Event) -> None:
        from flu_django.replicas.verification.answering import answer

        answer([each for each in replicas.values() if each.queue == queue], event)

    return answer


def _prune(queues: Sequence[str]) -> bool:
    from flu_django.replicas.bookkeeping import prune

    return any(map(prune, {each.using for each in replicas.values() if each.queue in queues}))


def _segment(what: str, name: object) -> str:
    if not isinstance(name, str) or not name.strip() or set(name) & set(".*#"):
        example = {"emitter": "the source's APPLICATION_NAME, such as 'shop'", "entity": "such as 'order_line'"}[what]
        raise ConfigurationError(f"A replica's {what} is one name as events spell it, without . * or #: {example}.")
    return name.strip()


def _read_fields(fields: object) -> dict[str, Names | None]:
    wanted = "A replica's fields is a dict such as {'name': 'title', 'price': ['cost', 'price'], 'note': None}."
    if fields is not None and not isinstance(fields, Mapping):
        raise ConfigurationError(f"{wanted} To copy fewer fields, leave them out of the model.")
    read: dict[str, Names | None] = {}
    for local, given in (fields or {}).items():
        names = [given] if isinstance(given, str) else given
        is_list = isinstance(names, list | tuple) and bool(names) and all(map(rules.NAME.accepts, names))
        if not isinstance(local, str) or not (names is None or is_list):
            raise ConfigurationError(f"{wanted} Its entry for {local!r} is none of these.")
        read[local.strip()] = None if names is None else tuple(name.strip() for name in names)
    return read


def _refuse_twin(new: Replica) -> None:
    for other in replicas.values():
        if other.model is new.model:
            raise ConfigurationError(f"{new.label} is a replica already, and can have only one source.")
        if (other.queue, other.emitter, other.entity) == (new.queue, new.emitter, new.entity):
            raise ConfigurationError(
                f"{other.label} and {new.label} both copy {new.entity!r} through queue {new.queue!r}. "
                "Give one of them another queue."
            )
