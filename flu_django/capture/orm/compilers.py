"""Every write of the ORM passes one of three compilers. Those for a tracked table show their statement to a `Write`.

The compiler's class is extended for that one query, so whatever other packages put on the class still runs, once.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from django.db.models.sql import DeleteQuery, InsertQuery

from flu_django.capture.meta import concrete
from flu_django.capture.orm.plans import Plan, active_plan
from flu_django.capture.orm.reporting import amender
from flu_django.capture.orm.statements import FilteredStatement, Statement
from flu_django.capture.orm.writes import Write, running

logger = logging.getLogger("flu_django")


def get_compiler(original: Callable[..., Any], query: Any, *args: Any, **kwargs: Any) -> Any:
    compiler, table = original(query, *args, **kwargs), concrete(query.model)
    write = running.get()
    if isinstance(query, DeleteQuery):
        if amender.get() is None:  # `_raw_delete()`, called by hand, counts as raw SQL.
            return compiler
        write = None
    elif write and not (write.connection is compiler.connection and issubclass(write.writer, table)):
        write = None
    if plan := active_plan(write.writer if write else query.model, table, compiler.connection.alias):
        compiler.__class__ = _observed(compiler.__class__)
        compiler.flu_plan, compiler.flu_write = plan, write
    return compiler


@cache
def _observed(base: type) -> type:
    return type(base.__name__, (_Observed, base), {"__module__": base.__module__})


class _Observed:
    connection: Any
    query: Any
    flu_plan: Plan
    # The larger write that this statement is a part of, such as a `save()`.
    flu_write: Write | None
    flu_sql: str | None = None
    flu_where = ""
    flu_running = False
    flu_seen = False

    def compile(self, node: Any) -> Any:
        compiled = super().compile(node)  # type: ignore[misc]
        if node is self.query.where:
            self.flu_where = compiled[0]
        return compiled

    def as_sql(self, *args: Any, **kwargs: Any) -> Any:
        compiled = super().as_sql(*args, **kwargs)  # type: ignore[misc]
        self.flu_sql = compiled[0][0] if isinstance(self.query, InsertQuery) else compiled[0]
        return compiled

    def execute_sql(self, *args: Any, **kwargs: Any) -> Any:
        return self._flu_execute(partial(super().execute_sql, *args, **kwargs))  # type: ignore[misc]

    def execute_returning_sql(self, *args: Any, **kwargs: Any) -> Any:
        """An update, from Django 6.0."""
        return self._flu_execute(partial(super().execute_returning_sql, *args, **kwargs))  # type: ignore[misc]

    def _flu_execute(self, execute: Callable[[], Any]) -> Any:
        if self.flu_running or self.connection.needs_rollback:
            return execute()
        write = self.flu_write or Write(self.connection, self.flu_plan.writer)
        # Outermost, so that other packages' wrappers see the SQL that is really sent.
        self.connection.execute_wrappers.insert(0, wrapper := partial(self._flu_intercept, write))
        self.flu_running, self.flu_seen, self.flu_sql = True, False, None
        try:
            result = execute() if self.flu_write else write.run(execute)
        finally:
            self.flu_running = False
            self.connection.execute_wrappers.remove(wrapper)
        if self.flu_sql and not self.flu_seen:
            label = self.flu_plan.table._meta.label
            logger.warning("A package rewrote a statement on %s in Django's cursor, so it makes no events.", label)
        return result

    def _flu_intercept(
        self, write: Write, execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any
    ) -> Any:
        if self.flu_seen or not (own := self.flu_sql) or own not in sql:
            return execute(sql, params, many, context)
        self.flu_seen = True
        if sql != own:
            before, _, after = sql.partition(own)
            execute = partial(_execute_between, before, after, execute)
        kind = Statement if isinstance(self.query, InsertQuery) else FilteredStatement
        statement = kind(self, execute, own, params, context)
        write.observe(statement, self.flu_plan)
        return statement.result


def _execute_between(before: str, after: str, execute: Callable[..., Any], sql: str, *args: Any) -> Any:
    """With what a package has put around the statement in Django's cursor, such as comments."""
    return execute(before + sql + after, *args)
