"""One write of the application's: its statements are observed as they run, and reported together at its end."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TypeVar

from django.db import DatabaseError, ProgrammingError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from flu_django.capture.orm import inserts, updates
from flu_django.capture.orm.locking import Matches
from flu_django.capture.orm.plans import Plan
from flu_django.capture.orm.reporting import Observed, by_subject, has_users_receiver, joined, report
from flu_django.capture.orm.rows import Row, warn_of_unseen_rows
from flu_django.capture.orm.statements import FilteredStatement, Statement
from flu_django.capture.orm.tables import Table, table_of
from flu_django.db.errors import code_of
from flu_django.db.own_transaction import OwnTransaction, reserve_sqlite
from flu_django.db.transactions import in_transaction

Result = TypeVar("Result")

_MYSQL_NO_COLUMN = (1054, 1142, 1143)  # It is unknown; the table, or that column, is closed to this role.

running: ContextVar["Write | None"] = ContextVar("flu_write", default=None)


class Write:
    def __init__(self, connection: BaseDatabaseWrapper, writer: type[Model], instance: Model | None = None) -> None:
        self.connection = connection
        self.writer = writer
        self._instance = instance
        self._in_block = connection.in_atomic_block
        self._own = OwnTransaction(connection)
        self._observed: list[Observed] = []

    def run(self, function: Callable[[], Result], *, is_last: bool = True) -> Result:
        """Call what sends the statements. Without `is_last`, another call will send more."""
        token = running.set(self)
        try:
            return function()
        except BaseException as error:
            # Django rolls a block back now. In autocommit, the statements that succeeded would stand.
            if self._in_block or not isinstance(error, Exception):
                self._observed = []
                self._own.end(error)
            raise
        finally:
            running.reset(token)
            if is_last:
                self._finish()

    def observe(self, statement: Statement, plan: Plan) -> None:
        if self._observed and self._own.is_open and self._would_wait(statement, plan):
            self._finish()  # In autocommit, Django would wait with no lock in hand, and so could not deadlock.
        if self._observed and not self._in_block:
            with transaction.atomic(self.connection.alias):  # Its failure must leave the earlier statements standing.
                parts = self._observe(statement, plan)
        else:
            try:
                parts = self._observe(statement, plan)
            except BaseException as error:
                self._own.end(error)
                raise
        if parts:
            self._observed.append((plan, parts))
        elif not self._observed:
            self._own.end()  # As in autocommit: MySQL's lock on the gap of a missing row must go before its insert.

    def _would_wait(self, statement: Statement, plan: Plan) -> bool:
        table = table_of(plan.table, self.connection)
        return isinstance(statement, FilteredStatement) and table.is_readable and Matches(statement, table).would_wait()

    def _observe(self, statement: Statement, plan: Plan) -> Iterable[list[Row]] | None:
        connection = self.connection
        reserve_sqlite(connection)
        table = table_of(plan.table, connection)
        try:
            return self._run(statement, plan, table)
        except DatabaseError as error:
            # The table has just lost a column or a grant. In autocommit, that has cost only this attempt.
            if not self._observed:
                self._own.end(error)
            if (
                not (isinstance(error, ProgrammingError) or code_of(error) in _MYSQL_NO_COLUMN)
                or in_transaction(connection)
                or (current := table_of(plan.table, connection, fresh=True)).traits == table.traits
            ):
                raise
        return self._run(statement, plan, current)

    def _run(self, statement: Statement, plan: Plan, table: Table) -> Iterable[list[Row]] | None:
        if not table.is_readable:
            statement.run()
            if statement.count:
                warn_of_unseen_rows(plan.table, statement.count, "were written by a role that may not read them")
            return None
        if isinstance(statement, FilteredStatement):
            return updates.observe(statement, plan, table, self._own)
        return inserts.observe(statement, plan, table, self._own)

    def _finish(self) -> None:
        observed, self._observed = self._observed, []
        token = running.set(None)  # What a receiver writes is a write of its own.
        try:
            parts = by_subject(self.connection, observed) if observed else ()
            # A receiver may write these rows again, which must not come between the parts of this write.
            for subject, rows in joined(parts) if has_users_receiver(observed) else parts:
                for row in rows if self._instance is not None else ():
                    row.instance = row.instance or self._instance
                report(self.connection, self.writer, subject, rows)
        except BaseException as error:
            self._own.end(error)
            raise
        else:
            self._own.end()
        finally:
            running.reset(token)
