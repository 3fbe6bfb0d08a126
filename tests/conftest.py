import pytest
from django.db import connections

from flu_django.capture import saves
from tests.support import servers
from tests.support.brokers import Broker
from tests.support.databases import ALIASES, KINDS, Databases, Router
from tests.support.processes import Processes
from tests.support.proxy import Proxy


@pytest.fixture(scope="session")
def databases(django_test_environment, django_db_blocker):
    databases = Databases()
    yield databases
    with django_db_blocker.unblock():
        databases.remove_all()


@pytest.fixture(scope="session")
def django_db_setup(databases, django_db_blocker):
    with django_db_blocker.unblock():
        databases.make("default")


@pytest.fixture
def use_database(databases, django_db_blocker):
    """Opens a database of a kind, in autocommit, and routes every model to it. Returns its connection."""
    used = set()

    def use(kind):
        if kind in servers.URLS:
            servers.require(kind)
        alias = ALIASES.get(kind, kind)
        databases.make(alias)
        used.add(alias)
        Router.alias = alias
        return connections[alias]

    with django_db_blocker.unblock():
        yield use
        Router.alias = "default"
        for alias in used:
            databases.empty(alias)


@pytest.fixture
def database(use_database):
    """The default database: PostgreSQL, or SQLite where that is absent."""
    return use_database("default")


@pytest.fixture
def postgresql(use_database):
    return use_database("postgresql")


@pytest.fixture(params=KINDS)
def each_database(request, use_database):
    return use_database(request.param)


@pytest.fixture(params=[*KINDS, "postgresql-portable"])
def each_path(request, use_database, monkeypatch):
    """Each database, and PostgreSQL once more without the values riding on the write."""
    kind, _, portable = request.param.partition("-")
    if portable:
        monkeypatch.setattr(saves, "RIDING_VENDORS", set())
    return use_database(kind)


@pytest.fixture
def configure(use_database, settings):
    """Changes keys of FLU. It is undone before the databases are emptied, since that may abandon events."""

    def change(**keys):
        settings.FLU = {**settings.FLU, **keys}

    return change


@pytest.fixture
def use_broker(configure, settings):
    brokers = []

    def use(url):
        brokers.append(broker := Broker(url))
        configure(BROKER_URL=url, EXCHANGE=broker.exchange)
        return broker

    yield use
    configure(ENABLED=False)  # Stops the sender, which would declare the exchange again.
    for broker in brokers:
        broker.remove()


@pytest.fixture
def events(use_broker):
    """What reaches the in-memory broker, which is as soon as it commits."""
    return use_broker("memory://")


@pytest.fixture
def rabbit(use_broker):
    return use_broker(servers.require("rabbitmq"))


@pytest.fixture
def proxy(rabbit, configure):
    """Stands between the package and RabbitMQ."""
    proxy = Proxy(rabbit.url)
    configure(BROKER_URL=proxy.url)
    yield proxy
    proxy.close()


@pytest.fixture
def processes(use_broker, tmp_path):
    processes = Processes(tmp_path)
    yield processes
    processes.end_all()
