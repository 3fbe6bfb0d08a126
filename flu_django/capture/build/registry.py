"""Which models are tracked, under which names and with which options."""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, Literal, TypeVar, overload

from django.apps import apps
from django.db.models import Model
from django.db.models.signals import class_prepared

from flu_django import conf
from flu_django.capture.build.entities import Entity
from flu_django.capture.build.options import Emitter, MetadataFunction, Predicate, TrackOptions, find_problems
from flu_django.capture.meta import concrete, root_of
from flu_django.events.names import segment, snake_case
from flu_django.exceptions import ConfigurationError

ModelClass = TypeVar("ModelClass", bound=type[Model])
Function = TypeVar("Function", bound=Callable[..., Any])

_declared: dict[type, TrackOptions] = {}
_caches: list[Any] = []


@overload
def track(model: ModelClass, **options: Any) -> ModelClass: ...


@overload
def track(
    model: None = None,
    *,
    entity: str | None = None,
    fields: Collection[str] | None = None,
    exclude: Collection[str] = (),
    mask: Collection[str] = (),
    unmask: Collection[str] = (),
    when: Predicate | None = None,
    metadata: MetadataFunction | Mapping[str, MetadataFunction] | None = None,
    emitter: Emitter = None,
    snapshot: bool = False,
    inherit: bool = True,
    capture: Literal["orm", "triggers", "both"] | None = None,
) -> Callable[[ModelClass], ModelClass]: ...


def track(model: Any = None, **options: Any) -> Any:
    """Publish an event for every committed change to a row of the model, its subclasses and its proxies.

    `fields` and `exclude` choose what is reported, `mask` hides values, and `unmask` shows those that look secret.
    `when(instance, action)` can veto an event. `metadata` and `emitter` may be functions of the instance. `snapshot`
    adds the whole row. With `inherit=False`, multi-table children are reported as this model. With
    `capture="triggers"`, PostgreSQL records the changes, those of raw SQL too.
    """
    for problem in find_problems("track()", options):
        raise ConfigurationError(f"{problem.message} {problem.hint}")
    if model is None:
        return lambda model: track(model, **options)
    if not (isinstance(model, type) and issubclass(model, Model)):
        raise ConfigurationError(f"track() takes a model class, not {model!r}. Pass its options by keyword.")
    _declared[model] = TrackOptions(**options)
    _forget()
    return model


def declared_options(model: type) -> TrackOptions | None:
    """The options given for this very class. Those in the settings win."""
    # A migration's historical model shares the real one's label.
    has_label = hasattr(model, "_meta") and model.__module__ != "__fake__"
    if has_label and (label := _labels_in_settings().get(model._meta.label_lower)):  # type: ignore[attr-defined]
        options = conf.get_settings().models[label]
        for problem in find_problems(f"FLU['MODELS'][{label!r}]", options):
            raise ConfigurationError(f"{problem.message} {problem.hint}")
        return TrackOptions(**options)
    return _declared.get(model)


def derived(function: Function) -> Function:
    """Cache a function's results until what is tracked changes."""
    _caches.append(cached := cache(function))
    return cached  # type: ignore[return-value]


@derived
def _labels_in_settings() -> dict[str, str]:
    """As they are written there, by their lower case. Of two spellings of one label, the first counts."""
    return {label.strip().lower(): label for label in reversed(list(conf.get_settings().models))}


@derived
def entity_of(model: type[Model]) -> Entity | None:
    """What a row of this model is reported as, unless it is also a row of a tracked child."""
    for base in model.__mro__:
        if options := declared_options(base):
            for parent in () if options.inherit else concrete(model)._meta.parents:
                if issubclass(parent, base):
                    return entity_of(parent)
            return Entity(model, options, entity_name(model), entity_name(root_of(model)), entity_of)
    return None


def tracked_entities() -> list[Entity]:
    return list(dict.fromkeys(filter(None, map(entity_of, apps.get_models()))))


@derived
def asks_for_triggers() -> bool:
    """Whether anything in the project does."""
    settings = conf.get_settings()
    asked = [settings.capture, *(options.capture for options in _declared.values())]
    asked += [options.get("capture") for options in settings.models.values()]
    return any(capture not in (None, "orm") for capture in asked)


def entity_name(model: type[Model]) -> str:
    """A proxy shares the name that its concrete model chose; a multi-table child does not."""
    for base in model.__mro__:
        if base in concrete(model)._meta.parents:
            break
        if (options := declared_options(base)) and options.entity:
            return segment(options.entity)
    return snake_case(concrete(model).__name__)


def _forget(**kwargs: object) -> None:
    for cached in _caches:
        cached.cache_clear()


conf.on_change(_forget)
class_prepared.connect(_forget)
