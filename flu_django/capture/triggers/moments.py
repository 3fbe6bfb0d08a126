"""The tracked models as they are between two steps of the migrations.

The code has only the final models. So each field of a moment is traced to the field that it will become, and takes that
one's options. For a field that will be gone, the installed trigger has the say: see `layouts.in_transition`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from django.db.migrations.operations.base import Operation
from django.db.models import Model

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.options import TrackOptions
from flu_django.capture.meta import AnyField, pk_fields
from flu_django.capture.renames import Names
from flu_django.capture.triggers.wanted import entities_with_triggers
from flu_django.events.names import snake_case


@dataclass
class Moment:
    using: str
    # The historical models.
    apps: Any
    # By app, what has yet to be applied.
    ahead: Mapping[str, Sequence[Operation]]

    @cached_property
    def entities(self) -> list[Entity]:
        return list(filter(None, map(self._trace, entities_with_triggers(self.using))))

    def leavers(self, is_wanted: Callable[[type[Model]], bool]) -> list[Entity]:
        """For some other models, in case they still have triggers. Nothing is known of one but its key."""
        tables = {entity.model._meta.db_table for entity in self.entities}
        models = [each for each in self.apps.get_models() if not (each._meta.proxy or each._meta.db_table in tables)]
        return list(map(_leaver, filter(is_wanted, models)))

    def _trace(self, final: Entity) -> Entity | None:
        """None if its model does not exist yet."""
        meta = final.model._meta
        if not (ahead := self.ahead.get(meta.app_label)):
            return final
        names = Names.of(final.model).before(ahead)
        if not (names and (model := self.apps.all_models[meta.app_label].get(names.model.lower()))):
            return None
        present = {field.name: field for field in (*model._meta.concrete_fields, *model._meta.many_to_many)}
        successors = {present[then]: meta.get_field(now) for now, then in names.fields.items() if then in present}
        is_renamed = not final.options.entity and model._meta.model_name != meta.model_name
        name = snake_case(model.__name__) if is_renamed else final.name
        entity = Entity(model, _inherited_options(model, successors, final), name, name, lambda other: None)
        entity.known, entity.label = list(successors), final.label
        return entity


def _inherited_options(model: type[Model], successors: Mapping[AnyField, Any], final: Entity) -> TrackOptions:
    chosen = [*final.tracked, *(relation.field for relation in final.relations)]
    shown = [*chosen, *final.associations, *final.state]
    masked = {field.name for field, successor in successors.items() if final.masks(successor)}
    leaving_links = [field.name for field in model._meta.many_to_many if field not in successors]
    return replace(
        final.options,
        fields=[field.name for field, successor in successors.items() if successor in chosen] + leaving_links,
        exclude=[field.name for field in model._meta.concrete_fields if successors.get(field) not in shown],
        mask=masked,
        unmask={field.name for field in successors} - masked,
    )


def _leaver(model: type[Model]) -> Entity:
    key = pk_fields(model)
    options = TrackOptions(
        exclude=[field.name for field in model._meta.concrete_fields if field not in key], snapshot=True
    )
    entity = Entity(model, options, "", "", lambda other: None)
    entity.known = key
    return entity
