"""A statement of Django's, caught on its way from the compiler to the cursor."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.lookups import Exact, In
from django.utils.functional import cached_property

from flu_django.capture.meta import AnyField, Key, pk_fields
from flu_django.capture.orm.rows import Clause, Raw, inlined, match_sql
from flu_django.db.tables import CHUNK_SIZE

# A filter with the first chooses other rows each time. One with the second may, as time passes and others write.
_RANDOM = re.compile(r"\b(RAND|RANDOM|RANDOMBLOB|GEN_RANDOM_UUID|UUID|NEXTVAL)\(", re.IGNORECASE)
_UNSTEADY = re.compile(r"\bSELECT\b|\bRAND|\bNOW\b|\b(CLOCK|CURRENT|STATEMENT|UTC)_TIMESTAMP\b", re.IGNORECASE)
_TOKENS = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|[()]| WHERE | ORDER BY """)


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
        """A condition to add to it. Django may have used up the parameters that a statement can take."""
        clause = match_sql(fields, keys, self.connection)
        is_limited = self.connection.vendor == "postgresql" or (
            self.connection.vendor == "sqlite" and len(keys) > CHUNK_SIZE
        )
        return (inlined(clause, self.connection), []) if is_limited else clause


class FilteredStatement(Statement):
    """An UPDATE or a DELETE."""

    @cached_property
    def deletes(self) -> bool:
        return not hasattr(self.query, "related_updates")

    @cached_property
    def parts(self) -> tuple[Clause, Clause, Clause]:
        """What comes before WHERE, the condition (which may be empty), and what follows it."""
        if self.deletes:
            head, where = _split(self.sql, " WHERE ")
            where, tail = where.removeprefix(" WHERE "), ""
        elif where := self.compiler.flu_where:
            head, _, tail = self.sql.rpartition(f" WHERE {where}")
        else:
            head, tail = _split(self.sql, " ORDER BY ") if self.query.order_by else (self.sql, "")
        end = len(self.params) - _placeholders(tail)
        start = end - _placeholders(where)
        return (head, self.params[:start]), (where, self.params[start:end]), (tail, self.params[end:])

    @property
    def where(self) -> Clause:
        sql, params = self.parts[1]
        return sql or "1 = 1", params

    @cached_property
    def is_random(self) -> bool:
        return bool(_RANDOM.search(self.where[0]))

    @property
    def is_steady(self) -> bool:
        """Whether a locked row that matched is sure to match again."""
        return not (self.is_random or _UNSTEADY.search(self.where[0]))

    @property
    def can_be_rehearsed(self) -> bool:
        """Whether running its filter once more changes nothing: it draws no number, and no subquery of it locks."""
        return not (self.is_random or " FOR " in self.where[0])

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
        if where and self.is_steady:  # It may lead to the right partition.
            match, params = f"({where}) AND {match}", [*where_params, *params]
        return f"{head} WHERE {match}{tail}", [*head_params, *params, *tail_params]


def _split(sql: str, keyword: str) -> tuple[str, str]:
    """Before the statement's own keyword, and from it on. One in a subquery or in quotes does not count."""
    depth = 0
    for token in _TOKENS.finditer(sql):
        depth += (token[0] == "(") - (token[0] == ")")
        if token[0] == keyword and not depth:
            return sql[: token.start()], sql[token.start() :]
    return sql, ""


def _placeholders(sql: str) -> int:
    return sql.replace("%%", "").count("%s")
