import pytest

import flu_django as flu


@pytest.fixture(scope="session")
def databases(databases):
    """Emptying the tables must make no events for the next test."""
    databases.empty = flu.muted()(databases.empty)
    return databases
