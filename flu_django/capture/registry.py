"""Which models are tracked, and who watches the writes to each."""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, TypeVar, overload

from django.db.models import Model
from django.db.models.signals import class_prepared

from flu_django import conf
from flu_django.capture.draft import Emitter
from flu_django.capture.entities import Entity, root_of
from flu_django.capture.links import Links
from flu_django.capture.muting import is_muted, mutes_anything
from flu_django.capture.options import MetadataFunction, TrackOptions, find_problems
from flu_django.events.names import segment, snake_case
from flu_django.exceptions import ConfigurationError, InvalidEventError

ModelClass = TypeVar("ModelClass", bound=type[Model])
Watcher = Entity | Links

_declared: dict[type, TrackOptions] = {}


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
    when: Callable[[Any, str], object] | None = None,
    metadata: MetadataFunction | Mapping[str, MetadataFunction] | None = None,
    emitter: Emitter = None,
    snapshot: bool = False,
) -> Callable[[ModelClass], ModelClass]: ...


def track(model: Any = None, **options: Any) -> Any:
    """Publish an event for every committed change to a row of the model, its subclasses and its proxies.

    `fields` and `exclude` choose what is reported, and `mask` hides values. `when(instance, action)` can veto an
    event. `metadata` and `emitter` may be functions of the instance. `snapshot` adds the whole row.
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
    if hasattr(model, "_meta") and model.__module__ != "__fake__":
        for label, options in conf.get_settings().models.items():
            if label.strip().lower() == model._meta.label_lower:
                for problem in find_problems(f"FLU['MODELS'][{label!r}]", options):
                    raise ConfigurationError(f"{problem.message} {problem.hint}")
                return TrackOptions(**options)
    return _declared.get(model)


@cache
def entity_of(model: type[Model]) -> Entity | None:
    options = next(filter(None, map(declared_options, model.__mro__)), None)
    return Entity(model, options, _entity_name(model), _entity_name(root_of(model))) if options else None


def _entity_name(model: type[Model]) -> str:
    """A proxy shares the name that its concrete model chose; a multi-table child does not."""
    concrete = model._meta.concrete_model or model
    for base in model.__mro__:
        if base in concrete._meta.parents:
            break
        if (options := declared_options(base)) and options.entity:
            return segment(options.entity)
    return snake_case(concrete.__name__)


def key_of(instance: Model) -> str:
    """The `key` of an instance's events, whether or not its model is tracked."""
    model = type(instance)
    if not instance._is_pk_set():
        raise InvalidEventError(f"An unsaved {model._meta.label} cannot be an event's key. Save it first.")
    entity = entity_of(model) or Entity(model, TrackOptions(), "", _entity_name(root_of(model)))
    return entity.key_of(instance)


def watchers_of(model: type[Model]) -> tuple[Watcher, ...]:
    """Who must hear of a write to this model now. For an untracked model this is one look-up."""
    if not (watchers := _all_watchers(model)) or not mutes_anything():
        return watchers
    return tuple([watcher for watcher in watchers if not is_muted(model, watcher.subject)])


@cache
def _all_watchers(model: type[Model]) -> tuple[Watcher, ...]:
    if model.__module__ == "__fake__" or model._meta.app_label == "flu_django" or not conf.get_settings().enabled:
        return ()
    table = model._meta.concrete_model or model
    links = [
        Links(owner, field)
        for target in {key.related_model for key in table._meta.concrete_fields if isinstance(key.related_model, type)}
        for owner in _entities_over(target)
        for field in owner.many_to_many
        if field.remote_field.through is table and field.model._meta.concrete_model is target._meta.concrete_model
    ]
    return (*_entities_over(model), *sorted(links, key=lambda watcher: (watcher.owner.name, watcher.name)))


def _entities_over(model: type[Model]) -> list[Entity]:
    """The model's entity or else, since they inherit its columns, those of its multi-table children."""
    if entity := entity_of(model):
        return [entity]
    concrete = model._meta.concrete_model or model
    return [
        entity
        for relation in concrete._meta.related_objects
        if relation.parent_link and relation.model is concrete
        for entity in _entities_over(relation.related_model)
    ]


def _forget(**kwargs: object) -> None:
    entity_of.cache_clear()
    _all_watchers.cache_clear()


conf.on_change(_forget)
class_prepared.connect(_forget)
