import json
import threading

import pytest
from django.core.management import CommandError

from flu_django.consumers.consumer import Consumer
from flu_django.delivery.relay import make_relays
from flu_django.replicas.verification import suspects
from flu_django.workers import drain
from tests.consumers.conftest import status  # noqa: F401
from tests.replicas.copies import Project
from tests.support.databases import KINDS, Router


@pytest.fixture
def make_project(use_database):
    """A project whose replicas are on a database of this kind. The source stays where it was."""
    projects = []

    def make(kind=None, queue="copies"):
        source = Router.alias
        projects.append(Project(use_database(kind or source).alias, queue))
        Router.alias = source
        return projects[-1]

    yield make
    for project in projects:
        project.remove()


@pytest.fixture
def project(database, make_project):
    return make_project()


@pytest.fixture
def each_project(each_database, make_project):
    return make_project()


class Link:
    """A source under outbox delivery, and a queue for its replicas. The workers are threads."""

    def __init__(self, broker, flu_command):
        self.broker = broker
        self.queue = broker.name("copies")
        self._flu = flu_command
        self._running = []

    def start(self, *, relay=True, consumer=True):
        self._flu("declare")
        loops = [*(make_relays([Router.alias]) if relay else ()), *(Consumer([self.queue]).loops if consumer else ())]
        self._running.append((loops, thread := threading.Thread(target=drain.serve, args=[loops, 30])))
        thread.start()

    def stop(self):
        while self._running:
            loops, thread = self._running.pop()
            for loop in loops:
                loop.stop()
            thread.join()

    def run(self, *arguments):
        """What `flu verify` prints, and the error that makes it exit 1."""
        try:
            return self._flu("verify", "--queue", self.queue, *arguments), None
        except CommandError as error:
            return self._flu.out.getvalue(), str(error)

    def verify(self, model, *arguments):
        printed, error = self.run(model._meta.label, "--json", *arguments)
        assert printed, error
        report = json.loads(printed)
        assert report["ok"] == (error is None)
        return report["models"][0]

    def differences(self, model, *arguments):
        found = self.verify(model, *arguments)["differences"]
        assert all(each["repaired"] == ("--repair" in arguments) for each in found), found
        return sorted((each["key"], each["kind"], *each["fields"]) for each in found)


@pytest.fixture
def link(database, each_broker, make_project, configure, flu_command, monkeypatch):
    monkeypatch.setattr(suspects, "PAUSE_SECONDS", (0, 0, 0))
    configure(DELIVERY="outbox")
    yield (link := Link(each_broker, flu_command))
    link.stop()


@pytest.fixture
def copies(link, make_project):
    return make_project(queue=link.queue)


@pytest.fixture(params=KINDS)
def each_kind(request):
    return request.param
