import pytest

import flu_django as flu


@pytest.fixture(scope="session")
def databases(databases):
    """Emptying the tables must make no events for the next test, and takes the layouts along."""
    databases.empty = flu.muted()(databases.empty)
    return databases


@pytest.fixture(autouse=True)
def layouts(postgresql, events, flu_command):
    flu_command("triggers", "install")
