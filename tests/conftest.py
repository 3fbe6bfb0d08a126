import io
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connections

from flu_django import conf
from flu_django.capture.build import registry
from flu_django.capture.orm import tables
from flu_django.capture.triggers import installing
from flu_django.consumers.handlers import subscriptions
from flu_django.delivery import backlog
from flu_django.history import catching_up, timeline
from flu_django.models.workers import LeaseRecord
from flu_django.operations import status
from flu_django.replicas.registry import replicas
from tests.support import servers
from tests.support.brokers import Broker, DatabaseBroker
from tests.support.databases import ALIASES, KINDS, PATHS, Databases, Router
from tests.support.marks import first_only
from tests.support.private_redis import start_redis  # noqa: F401
from tests.support.processes import Processes
from tests.support.proxy import Proxy

collect_ignore = ["ecosystem"]  # It needs other packages and settings: `make ecosystem`.


# The suite tests what a deployment does. Only `under_test` has the package notice the test runner.
IS_TESTING, conf.is_testing = conf.is_testing, lambda: False


@pytest.fixture
def under_test(configure, monkeypatch):
    monkeypatch.setattr(conf, "is_testing", IS_TESTING)
    yield
    configure()  # Stops its senders.


@pytest.fixture(autouse=True)
def no_subscriptions():
    yield
    subscriptions.registry.clear()
    replicas.clear()


@pytest.fixture(autouse=True)
def no_leftover_triggers():
    """One test's own model that asks for triggers would have the queries of all later tests wake a sender."""
    yield
    for model in [
        model for model, options in registry._declared.items() if options.capture and model._meta.apps is not apps
    ]:
        del registry._declared[model]
        registry._forget()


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
def use_database(databases, django_db_blocker, monkeypatch):
    """Opens a database of a kind, in autocommit, and routes every model to it. Returns its connection."""
    used = set()
    for module in (backlog, catching_up, status, timeline):
        monkeypatch.setattr(module, "outbox_databases", lambda: [Router.alias])  # The others may not exist yet.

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


@pytest.fixture(params=PATHS)
def each_path(request, use_database, monkeypatch):
    """Each database, and PostgreSQL once more as if its tables had triggers, which has rows read around each write."""
    kind, _, portable = request.param.partition("-")
    connection = use_database(kind)
    if portable:
        read_traits = tables.read_traits
        monkeypatch.setattr(tables, "read_traits", lambda *args: replace(read_traits(*args), rewrites=True))
        monkeypatch.setattr(tables, "FRESH_SECONDS", 0)
        for model in apps.get_models(include_auto_created=True):
            tables.table_of(model._meta.concrete_model, connection, fresh=True)
    return connection


@pytest.fixture
def configure(use_database, settings):
    """Changes keys of FLU. It is undone before the databases are emptied, which stops the process's senders."""

    def change(**keys):
        settings.FLU = {**settings.FLU, **keys}

    return change


@pytest.fixture
def use_triggers(postgresql, configure, flu_command):
    """Has triggers capture these models, with these options, and leaves the sending to a relay."""

    def use(*models, capture="triggers", **options):
        configure(DELIVERY="outbox", MODELS={model._meta.label: {"capture": capture, **options} for model in models})
        flu_command("triggers", "install", "--database", postgresql.alias)

    yield use
    postgresql.close()
    for difference in installing.compare_with_none(postgresql):
        installing.mend(postgresql, difference)


@pytest.fixture
def use_broker(configure, settings):
    brokers = []

    def use(url, *, removed=True):
        """Without `removed`, the server is the test's own, and goes as a whole."""
        broker = (DatabaseBroker if url == "database://" else Broker)(url)
        if removed:
            brokers.append(broker)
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
def no_broker(use_broker):
    return use_broker("database://")


@pytest.fixture
def each_broker(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def watched(request, each_broker):
    """Each broker, with a queue that gets every event."""
    request.getfixturevalue("each_database" if "each_database" in request.fixturenames else "database")
    each_broker.watch()
    return each_broker


def pytest_generate_tests(metafunc):
    """`make test` runs a test of both brokers on the database, and `make slow` on RabbitMQ. It may ask for one."""
    if "each_broker" in metafunc.fixturenames:
        asked = [name for name in ("no_broker", "rabbit") if name in metafunc.fixturenames]
        metafunc.parametrize("each_broker", asked or first_only("no_broker", "rabbit"), indirect=True)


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


@pytest.fixture
def database_proxy(postgresql):
    """Stands between PostgreSQL and a process that is given its `databases`."""
    proxy = Proxy(servers.URLS["postgresql"])
    proxy.databases = {"default": {**postgresql.settings_dict, "HOST": "127.0.0.1", "PORT": proxy.port}}
    yield proxy
    proxy.close()


@pytest.fixture
def expire_leases():
    """Spares a test the wait for a killed worker's lease."""
    return lambda: LeaseRecord.objects.update(expires_at=datetime(2000, 1, 1, tzinfo=UTC))


@pytest.fixture
def flu_command():
    """Runs `manage.py flu ...` in this process, and returns what it printed."""

    def run(*arguments):
        run.out, run.err = io.StringIO(), io.StringIO()
        call_command("flu", *arguments, stdout=run.out, stderr=run.err)
        return run.out.getvalue()

    return run
