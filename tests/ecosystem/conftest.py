import io
import json

import pytest
from django.core.management import call_command
from jsonschema import Draft7Validator

pytest.register_assert_rewrite("tests.ecosystem.copies")


@pytest.fixture
def track(configure):
    """Gives one model these options in place of its own."""
    return lambda model, **options: configure(MODELS={model._meta.label: options})


@pytest.fixture
def check():
    """Runs `manage.py check`, which raises at an error, and gives our warnings."""

    def run():
        call_command("check", stdout=(output := io.StringIO()), stderr=output)
        return [line for line in output.getvalue().splitlines() if "(flu" in line]

    return run


class Schema:
    """What `flu schema` writes."""

    def __init__(self, document):
        self._components = document["components"]
        self.payloads = {
            name: message["payload"]
            for channel in document["channels"].values()
            for name, message in channel["messages"].items()
        }

    def data(self, name):
        return self.payloads[name]["properties"]["data"]["properties"]

    def assert_describes(self, events):
        assert events.arrived()
        for message in events.messages:
            event, name = message.event, f"{message.event.entity_name}.{message.event.action}"
            Draft7Validator({**self.payloads[name], "components": self._components}).validate(json.loads(message.body))
            # A schema admits keys that it does not name.
            assert event.changes.keys() <= self.data(name)["changes"]["properties"].keys()
            if event.action == "update" and "relations" in event.data:
                assert event.data["relations"].keys() <= self.data(name)["relations"]["properties"].keys()


@pytest.fixture
def schema(flu_command):
    return lambda: Schema(json.loads(flu_command("schema")))
