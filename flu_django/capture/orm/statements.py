"""A statement of Django's, caught on its way from the compiler to the cursor."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.lookups import Exact, In
from django.utils.functional import cached_property

from flu_django.capture.meta import AnyField, Key, pk_fields
from flu_django.capture.orm.rows import Clause, Raw, match_sql

# A filter with one of these may choose other rows each time.
_UNSTEADY = re.compile(r"\bSELECT\b|\bRAND", re.IGNORECASE)


class Statement:
    def __init__(
        self, compiler: Any, execute: Callable[..., Any], sql: str, params: Sequence[Any], context: Any
    ) -> None:
        self.compiler = compiler
        self.query = compiler.query
        self.connection: BaseDatabaseWrapper = compiler.connection
        self.cursor = context["cursor"]
        self.result: Any = None
        self._execute, self._context = execute, context
        # `sql` is without the RETURNING list of Django's own, which is `returning`.
        self.sql, self.params, self.returning = sql, params, ""
        if getattr(compiler, "returning_fields", None) and self.connection.features.can_return_columns_from_insert:
            self.sql, _, self.returning = sql.rpartition(" RETURNING ")

    def run(self, instead: Clause | None = None, *, returning: Sequence[str] = ()) -> list[Raw]:
        """Send it, and give the further columns in `returning`. Django finds on its cursor just what it asked for."""
        sql, params = instead or (self.sql, self.params)
        if columns := ", ".join([*returning, self.returning] if self.returning else returning):
            sql = f"{sql} RETURNING {columns}"
        self.result = self._execute(sql, params, False, self._context)
        if not columns:
            return []
        rows, ours = self.cursor.cursor.fetchall(), len(returning)
        if self.returning:
            theirs = [row[ours:] for row in rows]
            self.cursor.fetchall = lambda: theirs
            self.cursor.fetchone = lambda: theirs[0] if theirs else None
        return [row[:ours] for row in rows]

    @property
    def count(self) -> int:
        """The rows that it matched, once it has run."""
        return int(self.cursor.rowcount)

    def match(self, fields: Sequence[AnyField], keys: Sequence[Key]) -> Clause:
        """A condition to add to it. Django may have used up the parameters that server-side binding allows."""
        sql, params = match_sql(fields, keys, self.connection)
        if self.connection.vendor == "postgresql" and params:
            return self.connection.ops.compose_sql(sql, params).replace("%", "%%"), []  # type: ignore[attr-defined]
        return sql, params


class FilteredStatement(Statement):
    """An UPDATE or a DELETE."""

    @cached_property
    def deletes(self) -> bool:
        return not hasattr(self.query, "related_updates")

    @cached_property
    def parts(self) -> tuple[Clause, Clause, Clause]:
        """What comes before WHERE, the condition (which may be empty), and what follows it."""
        if self.deletes:
            head, _, where = self.sql.partition(" WHERE ")
            tail = ""
        elif where := self.compiler.flu_where:
            head, _, tail = self.sql.rpartition(f" WHERE {where}")
        else:
            ordered = self.connection.vendor == "mysql" and self.query.order_by
            head, order, tail = self.sql.rpartition(" ORDER BY ") if ordered else ("", "", "")
            head, tail = (head, order + tail) if order else (self.sql, "")
        end = len(self.params) - _placeholders(tail)
        start = end - _placeholders(where)
        return (head, self.params[:start]), (where, self.params[start:end]), (tail, self.params[end:])

    @property
    def where(self) -> Clause:
        sql, params = self.parts[1]
        return sql or "1 = 1", params

    @cached_property
    def named_keys(self) -> int | None:
        """How many keys its filter lists, if it matches no row but those."""
        where = self.query.where
        if where.negated or (where.connector != "AND" and len(where.children) > 1):
            return None
        for lookup in where.children:
            if isinstance(lookup, Exact | In) and lookup.rhs_is_direct_value():
                column = lookup.lhs
                fields = getattr(column, "targets", None) or [getattr(column, "target", None)]
                if list(fields) == pk_fields(self.query.model) and column.alias == self.query.base_table:
                    return 1 if isinstance(lookup, Exact) else len(lookup.rhs)
        return None

    def only(self, keys: Sequence[Key]) -> Clause:
        """The statement for these rows alone, which are locked and were seen to match."""
        (head, head_params), (where, where_params), (tail, tail_params) = self.parts
        match, params = self.match(pk_fields(self.query.model), keys)
        if where and not _UNSTEADY.search(where):  # It may lead to the right partition.
            match, params = f"({where}) AND {match}", [*where_params, *params]
        return f"{head} WHERE {match}{tail}", [*head_params, *params, *tail_params]


def _placeholders(sql: str) -> int:
    return sql.replace("%%", "").count("%s")
