"""What this project's replicas and subscriptions need, held against a producer's document."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from flu_django.capture.build.registry import tracked_entities
from flu_django.capture.meta import AnyField
from flu_django.conf import get_settings, rules
from flu_django.consumers.handlers import subscriptions
from flu_django.consumers.handlers.subscriptions import Subscription
from flu_django.contract.fitting import Problem, misfits
from flu_django.contract.promises import ANY_EMITTER, Promise, Value, one_of
from flu_django.events.event import ACTIONS, ENTITY_CHANGE
from flu_django.replicas import registry
from flu_django.replicas.mapping import Names, Replica, source_name

_OWN_HANDLERS = "flu_django."


@dataclass
class Verdict:
    replicas: int = 0
    subscriptions: int = 0
    # Of those that were passed over.
    other_emitters: set[str] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)


def emitters_of(promises: Mapping[str, Promise]) -> set[str]:
    return {emitter for promise in promises.values() for emitter in promise.emitters}


def check_needs(promises: Mapping[str, Promise]) -> Verdict:
    verdict, emitters = Verdict(), emitters_of(promises)
    for replica in registry.replicas.values():
        if replica.emitter in emitters or _is_sent(promises.get(replica.entity), [replica.emitter]):
            verdict.replicas += 1
            verdict.problems += _check_replica(replica, promises)
        else:
            verdict.other_emitters.add(replica.emitter)
    tracked = {entity.name for entity in tracked_entities()}
    for handlers in subscriptions.registry.values():
        for subscription in handlers:
            if subscription.id.startswith(_OWN_HANDLERS):
                continue
            if (problems := _check_subscription(subscription, promises, tracked)) is None:
                verdict.other_emitters |= subscription.emitters or set()
            else:
                verdict.subscriptions += 1
                verdict.problems += problems
    if verdict.replicas or verdict.subscriptions:
        verdict.problems[:0] = _check_exchange(promises)
    verdict.problems = list(dict.fromkeys(verdict.problems))
    return verdict


def _is_sent(promise: Promise | None, emitters: Collection[str] | None) -> bool:
    """Whether the entity's events may come from one of these emitters."""
    return promise is not None and (emitters is None or not promise.emitters.isdisjoint([ANY_EMITTER, *emitters]))


def _check_exchange(promises: Mapping[str, Promise]) -> Iterator[Problem]:
    ours = get_settings().exchange
    for theirs in sorted({promise.exchange for promise in promises.values()} - {ours}):
        yield Problem(
            f"The source sends to the exchange {theirs!r}, and this project listens to {ours!r}. "
            "Give both the same EXCHANGE."
        )


def _why_unsent(entity: str, promises: Mapping[str, Promise]) -> str:
    if promise := promises.get(entity):
        return f"the source sends {entity!r} as the emitter {one_of(promise.emitters)}. Change emitter=."
    return f"the source has no entity {entity!r}. {rules.suggest(entity, promises)}"


def _check_subscription(
    subscription: Subscription, promises: Mapping[str, Promise], tracked: set[str]
) -> list[Problem] | None:
    """None where it has nothing to do with this producer."""
    wanted, theirs = subscription.emitters, emitters_of(promises)
    takes_changes = subscription.kinds is None or ENTITY_CHANGE in subscription.kinds
    names = [name.partition(" ") for name in subscription.names or ()] if takes_changes else []
    entities = {entity for action, _, entity in names if action in ACTIONS and entity}
    unsent = {entity for entity in entities if not _is_sent(promises.get(entity), wanted)}
    who = f"{subscription.id} on queue {subscription.queue!r}"
    if wanted and wanted <= theirs:
        return [Problem(f"{who}: {_why_unsent(entity, promises)}") for entity in sorted(unsent)]
    if wanted and not wanted & theirs:
        return [] if entities - unsent else None
    # It takes other emitters too, so what this producer lacks may come from one of those.
    way_out = "If another service sends it, name only that one in emitter=."
    warnings = [
        Problem(f"{who}: {_why_unsent(entity, promises)} {way_out}", is_error=False)
        for entity in sorted(unsent - tracked)
    ]
    takes_all = takes_changes and subscription.names is None
    return warnings if wanted or warnings or takes_all or entities - unsent else None


def _check_replica(replica: Replica, promises: Mapping[str, Promise]) -> Iterator[Problem]:
    if not _is_sent(promises.get(replica.entity), [replica.emitter]):
        yield Problem(f"{replica.label}: {_why_unsent(replica.entity, promises)}")
        return
    places = promises[replica.entity].places
    yield from _check_key(replica, places[""]["entityId"])
    for local, names in replica.columns.items():
        yield from _check_field(replica, local, names, places["changes"])
    for link, names in replica.links.items():
        yield from _check_field(replica, link, names, places["relations"])


def _check_key(replica: Replica, key: Value) -> Iterator[Problem]:
    parts = [part for name, part in key.parts.items() if name != "[]"] or [key]
    if len(parts) != len(replica.key_fields):
        counts = f"has {len(parts)} part{'s' * (len(parts) > 1)}, and this model's has {len(replica.key_fields)}"
        yield Problem(f"{replica.label}: the source's key {counts}. Give it a primary key like the source's.")
        return
    for local, part in zip(replica.key_fields, parts, strict=True):
        if part.masked:
            yield Problem(f"{replica.label}.{local.name}: the source masks its key. Unmask it there.")
        else:
            yield from misfits(f"{replica.label}.{local.name}", part, local)


def _check_field(replica: Replica, local: AnyField, names: Names, sent: Mapping[str, Value]) -> Iterator[Problem]:
    where, own = f"{replica.label}.{local.name}", f"fields={{{local.name!r}: None}}"
    if (name := source_name(names, sent)) is None:
        what = "link" if local.many_to_many else "field"
        hint = f" {rules.suggest(names[-1], sent)}" if sent else ""
        yield Problem(
            f"{where}: the source sends no {what} {one_of(map(repr, names))}.{hint} If it is your own, say {own}."
        )
    elif sent[name].masked:
        yield Problem(f"{where}: the source masks {name!r}. Unmask it there, or drop the field here.")
    else:
        relation = replica.relations.get(local.name)
        yield from misfits(where, sent[name], relation.target if relation else local)
