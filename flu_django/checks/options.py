"""Checks that each option of a tracked model can take effect."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from flu_django.capture.build.entities import Entity, holds_secret
from flu_django.capture.build.options import emitter_of, is_path
from flu_django.capture.build.registry import entity_of
from flu_django.capture.meta import concrete, is_named, pk_fields
from flu_django.conf import resolve
from flu_django.conf.rules import Problem, suggest
from flu_django.events.event import ACTIONS
from flu_django.events.names import is_masked, segment


def check_options(entity: Entity) -> Iterator[Problem]:
    yield from list(_check_field_names(entity)) or (*_check_unmask(entity), *_check_fields(entity))
    yield from _check_functions(entity)
    yield from _check_proxy(entity)


def why_not_callable(function: Callable[..., Any] | str | None) -> str:
    """Empty if it is a function, the path of one, or not given."""
    try:
        return "" if function is None or callable(resolve(function)) else "it is not callable"
    except ImportError as error:
        return str(error)


def _check_field_names(entity: Entity) -> Iterator[Problem]:
    meta = entity.model._meta
    fields = (*meta.concrete_fields, *meta.many_to_many)
    names = list(dict.fromkeys(name for field in fields for name in (field.name, field.attname)))
    for option in ("fields", "exclude", "mask", "unmask"):
        for name in getattr(entity.options, option) or ():
            if name not in names:
                yield Problem("E006", f"{meta.label} has no field {name!r}, named in {option}.", suggest(name, names))


def _check_unmask(entity: Entity) -> Iterator[Problem]:
    shown = [*pk_fields(entity.model), *entity.tracked, *entity.associations, *entity.state]
    shown += [relation.field for relation in entity.relations]
    for name in entity.options.unmask:
        if not (fields := [field for field in shown if is_named(field, [name])]):
            why = "events leave that field out"
        elif not any(holds_secret(each) or entity.points_at_secret(each) or is_masked(each.attname) for each in fields):
            why = "neither its name nor its type masks that field"
        elif all(map(entity.masks, fields)):
            why = "mask names that field too"
        else:
            continue
        message = f"{entity.model._meta.label} names {name!r} in unmask, but {why}."
        yield Problem("E009", message, f"Take {name!r} out of unmask, or out of the option that overrules it.")


def _check_fields(entity: Entity) -> Iterator[Problem]:
    chosen = [*entity.tracked, *(relation.field for relation in entity.relations), *entity.unobservable_links]
    for name in entity.options.fields or ():
        if not any(is_named(field, [name]) for field in chosen):
            message = f"{entity.model._meta.label} names {name!r} in fields, but it is excluded, and makes no events."
            yield Problem("W007", message, "Take it out of fields, or out of exclude and FLU['EXCLUDED_FIELDS'].")


def _check_functions(entity: Entity) -> Iterator[Problem]:
    label, options = entity.model._meta.label, entity.options
    emitter = emitter_of(options.emitter)
    problems = [*_check_function(label, "when", options.when, ["instance", "action"])]
    for action in ACTIONS:
        problems += _check_function(label, "metadata", options.metadata_for(action), ["instance"])
    if callable(emitter):
        problems += _check_function(label, "emitter", emitter, ["instance"])
    yield from dict.fromkeys(problems)  # One function may serve every action.
    if isinstance(emitter, str) and is_path(emitter):
        yield Problem(
            "W008",
            f"The emitter {emitter!r} of {label} is no function's path ({why_not_callable(emitter)}), so it is a name.",
            f"Mend the path. If it is meant as a name, write it as events have it: {segment(emitter)!r}.",
        )


def _check_function(label: str, option: str, function: Any, arguments: list[str]) -> Iterator[Problem]:
    if why := why_not_callable(function):
        message = f"The option {option} of {label} cannot be used: {why}."
        yield Problem("E004", message, "Give a path such as 'shop.events.describe'.")
    elif function and not _accepts(resolve(function), arguments):
        message = f"The function in the option {option} of {label} takes other arguments than it is given."
        yield Problem("E009", message, f"It is called as {option}({', '.join(arguments)}).")


def _accepts(function: Callable[..., Any], arguments: list[str]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions do not tell.
        pass
    return True


def _check_proxy(entity: Entity) -> Iterator[Problem]:
    """A write through the concrete model has that model's options, which may show what the proxy hides."""
    model = entity.model
    if model._meta.proxy and (other := entity_of(concrete(model))) and other.options != entity.options:
        yield Problem(
            "W007",
            f"The options of {model._meta.label} hold only for writes through this proxy, not for those through "
            f"{concrete(model)._meta.label}.",
            "Give the options to the concrete model alone. Its proxies inherit them.",
        )
