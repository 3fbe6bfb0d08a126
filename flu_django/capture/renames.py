"""What a model and its fields were called before some migrations."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from django.db.migrations import AddField, CreateModel, RenameField, RenameModel
from django.db.migrations.operations.base import Operation
from django.db.models import Model


class Names(NamedTuple):
    model: str
    # By each field's present name. A field that did not exist yet is left out.
    fields: dict[str, str]

    @classmethod
    def of(cls, model: type[Model]) -> Self:
        return cls(model.__name__, {each.name: each.name for each in (*model._meta.fields, *model._meta.many_to_many)})

    def before(self, operations: Sequence[Operation]) -> "Names | None":
        """`operations` are of the model's app, in the order in which they are applied. None if they create it."""
        model, fields = self
        for each in reversed(list(on_state(operations))):
            is_of_model = getattr(each, "model_name_lower", None) == model.lower()
            if isinstance(each, CreateModel) and each.name_lower == model.lower():
                return None
            if isinstance(each, RenameModel) and each.new_name.lower() == model.lower():
                model = each.old_name
            elif isinstance(each, RenameField) and is_of_model:
                fields = {now: each.old_name if then == each.new_name else then for now, then in fields.items()}
            elif isinstance(each, AddField) and is_of_model:
                fields = {now: then for now, then in fields.items() if then != each.name}
        return Names(model, fields)


def on_state(operations: Iterable[Any]) -> Iterator[Operation]:
    """With `RunSQL` and `SeparateDatabaseAndState` replaced by what they say that they do to the models."""
    for each in operations:
        yield from on_state(each.state_operations) if hasattr(each, "state_operations") else [each]
