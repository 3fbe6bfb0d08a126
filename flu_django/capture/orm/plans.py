"""Who must hear of a write to a table, and which of its columns they need."""

from collections import defaultdict

from django.apps.registry import Apps
from django.db.models import Model

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.methods import has_hooks
from flu_django.capture.build.registry import derived, entity_of
from flu_django.capture.build.relations import Relation
from flu_django.capture.meta import child_links, columns_of, concrete, is_wide, pk_fields, unique_sets
from flu_django.capture.muting import is_muted, mutes_anything
from flu_django.conf import get_settings
from flu_django.events.event import ACTIONS


class Plan:
    """For the statements on `table` that the class `writer` sends: its own, or one of its ancestors'."""

    def __init__(self, writer: type[Model], table: type[Model]) -> None:
        self.writer = writer
        self.table = table
        own = entity_of(writer if concrete(writer) is table else table)
        # What a row is reported as, unless one of `children` claims it.
        self.entity = own if own and concrete(own.model) is table else None
        plans = [(link, plan_of(writer, link.model)) for link in child_links(table)]
        self.children = [(link, plan) for link, plan in plans if plan.entities]
        self.entities: list[Entity] = [self.entity] if self.entity else []
        self.entities += [entity for _, plan in self.children for entity in plan.entities]
        # The many-to-many fields whose links are the rows of this table, and the entities that have them.
        self.relations = _relations_by_through(table._meta.apps).get(table, {})
        self.audience = [*self.entities, *(owner for owners in self.relations.values() for owner in owners)]
        # Whether a row of this table is all that its event needs.
        self.stands_alone = not (self.children or self.relations or table._meta.parents)

        own_columns = frozenset(field.attname for field in columns_of(table))
        ends = {end.attname for relation in self.relations for end in relation.ends}
        keys = {field.attname for field in (*pk_fields(table), *(link.target_field for link, _ in self.children))}
        self.needs = {
            action: own_columns & keys.union(ends, *(entity.needs(action) for entity in self.entities))
            for action in ACTIONS
        }
        # The columns whose change is news.
        self.tracked = own_columns & keys.union(ends, [each.attname for one in self.entities for each in one.tracked])
        self.wide = frozenset(field.attname for field in columns_of(table) if is_wide(field)) - keys
        self.unique = frozenset(field.attname for fields in unique_sets(table) for field in fields)


@derived
def plan_of(writer: type[Model], table: type[Model]) -> Plan:
    return Plan(writer, table)


def active_plan(writer: type[Model], table: type[Model], using: str | None = None) -> Plan | None:
    """None if nobody listens now, on this database or else on any. For an untracked model this is one look-up."""
    plan = _heard_plan(writer, table, using)
    if plan and mutes_anything() and all(is_muted(writer, entity.model) for entity in plan.audience):
        return None
    return plan


@derived
def _heard_plan(writer: type[Model], table: type[Model], using: str | None) -> Plan | None:
    # A migration's historical models are in the module __fake__.
    if writer.__module__ == "__fake__" or writer._meta.app_label == "flu_django" or not get_settings().enabled:
        return None
    plan = plan_of(writer, table)
    return plan if any(using is None or has_hooks(entity, using) for entity in plan.audience) else None


@derived
def _relations_by_through(apps: Apps) -> dict[type[Model], dict[Relation, list[Entity]]]:
    found: dict[type[Model], dict[Relation, list[Entity]]] = defaultdict(lambda: defaultdict(list))
    for model in apps.get_models():
        if not model._meta.proxy and (entity := entity_of(model)) and entity.model is model:
            for relation in entity.relations:
                found[relation.through][relation].append(entity)
    return found
