"""Turns records back into the values that a query of their columns would give."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

from django.apps import apps
from django.core.exceptions import FieldDoesNotExist
from django.db import DataError, ProgrammingError, models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.expressions import Col

from flu_django.capture.build.relations import relation_of
from flu_django.capture.changes import Unreadable, Values
from flu_django.capture.meta import AnyField, stored_as
from flu_django.capture.orm.rows import Conversion
from flu_django.capture.triggers.layouts import Slot, custom_class
from flu_django.db.raw import raw_query
from flu_django.db.transactions import in_transaction
from flu_django.exceptions import InvalidEventError

_ALIAS = "record"


class _GoneField(AnyField):
    """Stands for a custom field that this code does not have."""

    def from_db_value(self, value: Any, *args: Any) -> None:
        if value is not None:
            raise InvalidEventError(f"The field {self.attname} has been changed or removed since the write.")


class Reader:
    """PostgreSQL and its driver do the parsing, so every type comes out as it does for ORM capture."""

    def __init__(self, label: str, slots: Sequence[Slot], connection: BaseDatabaseWrapper) -> None:
        self.fields = {slot.attname: _field_for(label, slot, str(position)) for position, slot in enumerate(slots)}
        self.gone = [name for name, field in self.fields.items() if isinstance(field, _GoneField)]
        self._types = {
            slot.attname: "integer" if slot.masked else "text" if slot.attname in self.gone else slot.type
            for slot in slots
        }
        self._whole = self._conversion(list(self.fields), connection)

    def read(self, records: Sequence[str], connection: BaseDatabaseWrapper) -> list[Values]:
        """A value that cannot be read is `Unreadable`, and spoils no other."""
        if not records:
            return []
        with contextlib.suppress(DataError, ProgrammingError):
            return self._query(records, list(self.fields), self._whole, connection)
        found: list[Values] = [{} for _ in records]
        for name in self.fields:
            conversion = self._conversion([name], connection)
            for values, one in zip(found, self._bisect(records, name, conversion, connection), strict=True):
                values |= one
        return found

    def _bisect(
        self, records: Sequence[str], name: str, conversion: Conversion, connection: BaseDatabaseWrapper
    ) -> list[Values]:
        with contextlib.suppress(DataError, ProgrammingError):
            return self._query(records, [name], conversion, connection)
        if half := len(records) // 2:
            halves = records[:half], records[half:]
            return [values for part in halves for values in self._bisect(part, name, conversion, connection)]
        # Not the database's message, which would quote the value.
        error = InvalidEventError(f"The value of {name} cannot be read as {self._types[name]}.")
        return [{name: Unreadable(records[0], error)}]

    def _conversion(self, names: list[str], connection: BaseDatabaseWrapper) -> Conversion:
        fields = {name: self.fields[name] for name in names}
        columns = {
            name: field.get_col(_ALIAS) if hasattr(field, "model") else Col(_ALIAS, field)
            for name, field in fields.items()
        }
        return Conversion(columns, connection)

    def _query(
        self, records: Sequence[str], names: list[str], conversion: Conversion, connection: BaseDatabaseWrapper
    ) -> list[Values]:
        columns = ", ".join(f'"{self.fields[name].column}" {self._types[name].replace("%", "%%")}' for name in names)
        sql = f"SELECT {conversion.sql} FROM json_to_recordset(%s::json) AS {_ALIAS}({columns})"
        with _sparing_the_transaction(connection):
            raws = raw_query(connection, sql, [f"[{','.join(records)}]"])
        return [conversion.values(raw, connection) for raw in raws]


@contextlib.contextmanager
def _sparing_the_transaction(connection: BaseDatabaseWrapper) -> Iterator[None]:
    """A sender is in none, but a test may be. Django's savepoints would count as the test's queries."""
    if not in_transaction(connection):
        yield
        return
    raw_query(connection, "SAVEPOINT flu_reading")
    try:
        yield
    except (DataError, ProgrammingError):
        raw_query(connection, "ROLLBACK TO flu_reading; RELEASE flu_reading")
        raise
    raw_query(connection, "RELEASE flu_reading")


def _field_for(label: str, slot: Slot, column: str) -> AnyField:
    field = (_live_field(label, slot) or _GoneField()) if slot.custom else _stock_field(slot)
    field.name, field.attname, field.column = slot.attname, slot.attname, column
    return field


def _live_field(label: str, slot: Slot) -> AnyField | None:
    try:
        field: Any = apps.get_model(label)._meta.get_field(slot.attname)
    except (LookupError, FieldDoesNotExist):
        return None
    if field.many_to_many and (relation := relation_of(field)):
        field = relation.target
    return copy.copy(stored_as(field)) if custom_class(field) == slot.custom else None


def _stock_field(slot: Slot) -> AnyField:
    """Django's own fields differ in no more than this, in how they read a value from PostgreSQL."""
    from django.contrib.postgres.fields import ArrayField, IntegerRangeField  # They need the driver.

    if slot.masked or slot.form == "plain":
        return models.Field()
    if slot.form == "json":
        return models.JSONField()
    return ArrayField(IntegerRangeField()) if slot.form == "ranges" else IntegerRangeField()
