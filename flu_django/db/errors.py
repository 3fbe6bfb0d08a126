"""Tells one error of a database from another."""

from django.db import DatabaseError


def code_of(error: DatabaseError) -> object:
    """PostgreSQL's SQLSTATE, or MySQL's number."""
    diagnostics = getattr(error.__cause__, "diag", None)
    return diagnostics.sqlstate if diagnostics else next(iter(error.args), None)
