import pytest

from tests.transparency.conftest import enter, outbox  # noqa: F401 (fixtures)
from tests.transparency.twins import run


@pytest.fixture
def sql(postgresql):
    """Runs statements through Django's cursor."""
    return lambda *statements: run(postgresql, *statements)


@pytest.fixture
def psql(postgresql):
    """Runs a statement as a program does that knows nothing of Django."""
    with postgresql.Database.connect(**postgresql.get_connection_params(), autocommit=True) as stranger:
        yield stranger.execute


@pytest.fixture
def relay(rabbit, flu_command):
    """Drains the outbox to RabbitMQ, and gives the events that are new there."""

    def drain():
        flu_command("relay", "--once", "--database", "default")
        return rabbit.take()

    return drain
