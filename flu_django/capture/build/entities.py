"""A tracked model: which of its fields events report, and which of those they mask."""

import re
from collections.abc import Callable

from django.db.models import AutoField, BooleanField, ForeignKey, Model

from flu_django.capture.build.options import TrackOptions
from flu_django.capture.build.relations import relation_of
from flu_django.capture.meta import (
    AnyField,
    is_named,
    is_wide,
    lineage,
    parent_links,
    pk_fields,
    root_of,
    stored_as,
    with_origins,
)
from flu_django.conf import get_settings
from flu_django.events import names

# Packages share no base class for such fields, but they name theirs alike.
_ENCRYPTING_CLASS = re.compile("(?<!Un)Encrypt|Fernet|PGP")


class Entity:
    def __init__(self, model: type[Model], options: TrackOptions, name: str, root_name: str, find: "Finder") -> None:
        self.model = model
        self._find = find
        self.options = options
        self.name = name
        self.root_name = root_name
        self.capture = options.capture or get_settings().capture
        meta = model._meta
        # Amid migrations, the model may have yet to get its label, and its options may say nothing of some fields.
        self.label, self.known = meta.label, [*meta.concrete_fields, *meta.many_to_many]
        excluded = {*options.exclude, *get_settings().excluded_fields}
        visible = [field for field in self.known if not is_named(field, excluded)]
        self.excluded = [field for field in self.known if field not in visible]
        chosen = [field for field in visible if options.fields is None or is_named(field, options.fields)]
        links = {field: relation_of(field) for field in chosen if field.many_to_many}
        self.relations = list(filter(None, links.values()))
        self.unobservable_links = [field for field, relation in links.items() if not relation]
        self.tracked = [field for field in chosen if not field.many_to_many]
        self.associations = [field for field in visible if field.many_to_one or field.one_to_one]
        self.state = [field for field in visible if options.snapshot and not field.many_to_many]
        self.root_key = pk_fields(root_of(model))

    def needs(self, action: str) -> frozenset[str]:
        """The columns that an event is made from, by attribute. An update needs those that were written too."""
        keys = [key for table in lineage(self.model) for key in (*pk_fields(table), *parent_links(table))]
        fields = [*keys, *self.associations, *self.state, *(relation.owner_key for relation in self.relations)]
        if action == "create":
            fields += self.tracked
        elif self.options.needs_instance:  # A wide field is loaded only if the user's function reads it.
            fields += [field for field in self.tracked if not is_wide(field)]
        return frozenset(field.attname for field in fields)

    def masks(self, field: AnyField) -> bool:
        if getattr(field.remote_field, "parent_link", False) and self.masks(field.target_field):  # type: ignore[attr-defined]
            return True
        if is_named(field, self.options.mask):
            return True
        return not is_named(field, self.options.unmask) and (holds_secret(field) or self.points_at_secret(field))

    def points_at_secret(self, field: AnyField) -> bool:
        """Whether its values are those of a masked key of another model."""
        key = relation.target if field.many_to_many and (relation := relation_of(field)) else field
        if not isinstance(key, ForeignKey):
            return False
        other = self._find(key.related_model)
        return other.masks(key.target_field) if other else holds_secret(key.target_field)


# Gives the entity of another model, if that is tracked.
Finder = Callable[[type[Model]], Entity | None]


def holds_secret(field: AnyField) -> bool:
    """Whether a field is masked by its name or its type."""
    origins = with_origins(field)
    if _encrypts(field) or any(names.is_listed(each.attname) for each in origins):
        return True
    if isinstance(field, AutoField) or isinstance(stored_as(field), BooleanField):
        return False
    # By both, since a foreign key to a talk's `session` has the attribute `session_id`.
    return any(names.looks_secret(each.name) and names.looks_secret(each.attname) for each in origins)


def _encrypts(field: AnyField) -> bool:
    item = getattr(field, "base_field", None)  # Of an array.
    return any(_ENCRYPTING_CLASS.search(base.__name__) for base in (*type(field).__mro__, *type(item).__mro__))
