"""Which of a request's parameters are secret, by their names."""

import re

from django.apps import apps

from flu_django.capture.build.entities import holds_secret
from flu_django.capture.build.registry import derived, entity_of
from flu_django.events.names import hides, snake_case

# Forms, formsets and filters build on a field's name: lines-0-iban, customer[iban], iban__exact, and iban_0.
_JOINTS = re.compile(r"[-.\[\]]|__|_\d+$")


def is_secret(name: str, value: object = "") -> bool:
    return any(hides(part, value) or snake_case(part) in _masked_fields() for part in {name, *_JOINTS.split(name)})


@derived
def _masked_fields() -> set[str]:
    """A form that edits a model has the value of each of its masked fields."""
    return {
        snake_case(name)
        for model in apps.get_models()
        for field in (*model._meta.concrete_fields, *model._meta.many_to_many)
        if (entity.masks(field) if (entity := entity_of(model)) else holds_secret(field))
        for name in (field.name, field.attname)
    }
