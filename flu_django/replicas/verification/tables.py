"""The rows of either side, with their links, as they are compared."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from django.db import connections
from django.db.models import Model

from flu_django.capture.build.relations import Relation
from flu_django.capture.changes import Values
from flu_django.capture.meta import Key, pk_fields
from flu_django.capture.orm.links import Links
from flu_django.capture.orm.rows import Lock, Raw, Reader
from flu_django.capture.orm.tables import table_of
from flu_django.replicas.values import Keys
from flu_django.replicas.verification.forms import Form, digest_of

PAGE_SIZE = 5000


class Page(NamedTuple):
    # Of the table, also where that row is not among `rows`.
    last_key: Key
    size: int
    rows: list[Values]


class ComparedTable:
    """A row has its links under the names of their fields. Reading locks nothing."""

    def __init__(
        self,
        model: type[Model],
        using: str,
        forms: Sequence[tuple[str, Form]],
        relations: Mapping[str, Relation],
        *,
        also: Iterable[str] = (),
        choose: Callable[[list[Values]], list[Values]] | None = None,
    ) -> None:
        """`forms` are those of all that is digested. `choose` may drop and complete rows, and needs `also` read."""
        self.keys = Keys(pk_fields(model), using)
        self.connection = connections[using]
        self._model = model
        self._names = [name for name, _ in forms]
        self._forms = [(place, form) for place, (_, form) in enumerate(forms) if form]
        self._key_names = [field.attname for field in pk_fields(model)]
        self._relations = relations
        self._read = frozenset([*self._names, *also, *(each.owner_key.attname for each in relations.values())])
        self._choose = choose

    def pages(self, after: Key | None, upto: Key | None, size: int = PAGE_SIZE) -> Iterator[Page]:
        reader = self._reader()
        for raws in reader.scan(after, upto, size):
            yield Page(reader.key(raws[-1]), len(raws), self._rows(reader, raws))

    def find(self, keys: Iterable[Key]) -> Iterator[tuple[Key, Values]]:
        """Few at a time are in memory."""
        reader = self._reader()
        for _, raws in reader.read(keys):
            yield from ((self.key_of(row), row) for row in self._rows(reader, raws.values()))

    def key_of(self, row: Values) -> Key:
        return tuple([row[name] for name in self._key_names])

    def formed(self, row: Values) -> list[Any]:
        values = list(map(row.get, self._names))
        for place, form in self._forms:
            if (value := values[place]) is not None:
                values[place] = form(value)
        return values

    def digest(self, row: Values) -> bytes:
        return digest_of(self.formed(row))

    def _reader(self) -> Reader:
        return Reader(table_of(self._model, self.connection), self._read)

    def _rows(self, reader: Reader, raws: Iterable[Raw]) -> list[Values]:
        rows = list(map(reader.values, raws))
        rows = self._choose(rows) if self._choose else rows
        for name, relation in self._relations.items():
            owner = relation.owner_key.attname
            targets = Links(relation, self.connection).current([row[owner] for row in rows], Lock.NONE)
            for row in rows:
                row[name] = targets.get(row[owner], ())
        return rows


def links_form(target_form: Form) -> Form:
    return lambda targets: sorted(map(target_form, targets) if target_form else targets, key=str)


def range_digest(digests: Iterable[bytes]) -> str:
    """Whatever order each database has its rows in."""
    return hashlib.blake2b(b"".join(sorted(digests)), digest_size=16).hexdigest()
