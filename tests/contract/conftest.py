import io
import json

import pytest
from django.core.management import call_command
from django.db import models
from django.test.utils import isolate_apps

import flu_django as flu
from flu_django.capture.build import registry


@pytest.fixture
def flu_schema():
    """Runs `flu schema`, and gives the document that it wrote."""

    def run():
        call_command("flu", "schema", stdout=(output := io.StringIO()))
        return json.loads(output.getvalue())

    return run


@pytest.fixture
def release(monkeypatch):
    """Makes one model the whole project."""

    def define(name="Invoice", track=None, **fields):
        with isolate_apps("tests.app") as apps:
            type("Tag", (models.Model,), {"__module__": "tests.app.models"})
            flu.track(type(name, (models.Model,), {"__module__": "tests.app.models", **fields}), **track or {})
        monkeypatch.setattr(registry, "apps", apps)

    return define


@pytest.fixture
def contract(tmp_path):
    return tmp_path / "events.json"


@pytest.fixture
def commit(contract, flu_schema):
    return lambda: contract.write_text(json.dumps(flu_schema()))
