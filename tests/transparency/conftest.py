import contextlib

import pytest

pytest.register_assert_rewrite("tests.transparency.copies", "tests.transparency.programs")

from tests.support import servers  # noqa: E402
from tests.transparency import twins  # noqa: E402
from tests.transparency.copies import Outbox  # noqa: E402


@pytest.fixture
def outbox(configure):
    """What waits in the outbox. With a real broker named and no relay running, it stays there."""
    configure(DELIVERY="outbox", BROKER_URL=servers.URLS["rabbitmq"])
    return Outbox()


@pytest.fixture
def enter(use_database):
    """Enters a context until the test ends, and leaves it before the databases are emptied."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def make_rows(enter):
    """Makes a pair of one-table models, the untracked first, and their tables."""

    def make(connection, members=dict, **options):
        pair = twins.rows(members, **options)
        enter(twins.tables(connection, *pair))
        return pair

    return make
