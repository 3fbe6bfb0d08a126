"""Which cases of a slow test `make test` runs. The soak runs the rest."""

import pytest

from tests.support.databases import KINDS


def first_only(*values):
    return [values[0], *(pytest.param(value, marks=pytest.mark.soak) for value in values[1:])]


first_database = pytest.mark.parametrize("each_database", first_only(*KINDS), indirect=True)


def across_databases(name, values):
    """Every value on every database, of which `make test` runs enough pairs to meet each of them once."""
    usual = {(step % len(KINDS), step % len(values)) for step in range(max(len(KINDS), len(values)))}
    cases = [
        pytest.param(kind, value, marks=() if (row, column) in usual else pytest.mark.soak)
        for row, kind in enumerate(KINDS)
        for column, value in enumerate(values)
    ]
    return pytest.mark.parametrize(("each_database", name), cases, indirect=["each_database"])
