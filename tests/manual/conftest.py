import contextlib

import pytest

from tests.manual.pages import Project
from tests.support import servers
from tests.support.brokers import Broker


@pytest.fixture
def broker():
    """The exchange that a test's projects share. `broker.take(n)` gives the events that have reached it."""
    broker = Broker(servers.require("rabbitmq"))
    yield broker
    broker.remove()


@pytest.fixture
def make_project(broker, tmp_path):
    """Makes a `Project` from a `Page`, with `name` as its APPLICATION_NAME. It is not migrated yet."""
    servers.require("postgresql")
    with contextlib.ExitStack() as projects:

        def make(page, name="shop", **options):
            project = Project(tmp_path / name, broker, page, **options)
            projects.callback(project.remove)
            return project

        yield make
