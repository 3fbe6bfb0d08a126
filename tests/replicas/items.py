"""Events of another service's entity `item`, made by hand."""

from flu_django.testing import deliver, make_event

ITEM = {"emitter": "depot", "entity": "item"}


def change(action, sequence, pk=1, *, added=(), removed=(), status="new", entity="item", **values):
    nulls = [name for name, value in values.items() if value is None and action == "create"]
    return make_event(
        f"{action} {entity}",
        {"nulls": nulls} if nulls else {},
        emitter="depot",
        status=status,
        entity_id=pk,
        sequence=sequence,
        changes={name: [None, value] for name, value in values.items() if name not in nulls},
        relations={"tags": {"added": list(added), "removed": list(removed)}} if added or removed else None,
    )


def create(sequence, pk=1, **parts):
    return change("create", sequence, pk, **parts)


def export(sequence, pk=1, **parts):
    return change("create", sequence, pk, status="replayed", **parts)


def update(sequence, pk=1, **parts):
    return change("update", sequence, pk, **parts)


def destroy(sequence, pk=1, **parts):
    return change("destroy", sequence, pk, **parts)


def one_by_one(*events):
    for event in events:
        deliver(event)
