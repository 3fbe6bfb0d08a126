"""A tracked model: which of its fields events report, and which of those they mask."""

import re

from django.db.models import Model

from flu_django.capture.build.options import TrackOptions
from flu_django.capture.build.relations import relation_of
from flu_django.capture.meta import AnyField, is_named, is_wide, lineage, parent_links, pk_fields, root_of, with_origins
from flu_django.conf import get_settings
from flu_django.events.names import is_masked

# Packages share no base class for such fields, but they name theirs alike.
_ENCRYPTING_CLASS = re.compile("(?<!Un)Encrypt|Fernet|PGP")


class Entity:
    def __init__(self, model: type[Model], options: TrackOptions, name: str, root_name: str) -> None:
        self.model = model
        self.options = options
        self.name = name
        self.root_name = root_name
        self.capture = options.capture or get_settings().capture
        meta = model._meta
        excluded = {*options.exclude, *get_settings().excluded_fields}
        visible = [field for field in (*meta.concrete_fields, *meta.many_to_many) if not is_named(field, excluded)]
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
        return is_named(field, self.options.mask) or (looks_secret(field) and not is_named(field, self.options.unmask))


def looks_secret(field: AnyField) -> bool:
    """Whether a field is masked by its name or its type."""
    return any(is_masked(each.attname) for each in with_origins(field)) or _encrypts(field)


def _encrypts(field: AnyField) -> bool:
    item = getattr(field, "base_field", None)  # Of an array.
    return any(_ENCRYPTING_CLASS.search(base.__name__) for base in (*type(field).__mro__, *type(item).__mro__))
