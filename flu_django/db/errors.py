"""What a database's error says."""

from django.db import DatabaseError


def code_of(error: DatabaseError) -> object:
    """PostgreSQL's SQLSTATE, or MySQL's number."""
    diagnostics = getattr(error.__cause__, "diag", None)
    return diagnostics.sqlstate if diagnostics else next(iter(error.args), None)


def first_line(error: BaseException) -> str:
    """The later lines of a database's error quote the statement and its values."""
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
