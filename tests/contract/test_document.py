"""The document, held against AsyncAPI's own schema and against real events."""

import datetime as dt
import json
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from decimal import Decimal

import pytest
from django.contrib.auth.models import User
from django.contrib.postgres.search import SearchVector
from django.db.backends.postgresql.psycopg_any import DateRange, DateTimeTZRange, NumericRange
from django.db.models import Value
from django.utils import translation
from jsonschema import Draft7Validator, FormatChecker, ValidationError

import flu_django as flu
from tests.app import models
from tests.capture.test_fields import ID, NOON, column
from tests.support import servers
from tests.support.processes import ROOT

SPECS_VERSION = "6.11.1"

VARIED = {
    "auth.User": {"snapshot": True, "emitter": lambda user: "accounts"},
    "app.Book": {"snapshot": True, "mask": ["labels", "author"]},
    "app.Novel": {"mask": ["pages"], "exclude": ["isbn"], "emitter": "library"},
    "app.Country": {"mask": ["code"], "entity": "país / land"},
    "app.Seat": {"mask": ["letter"], "snapshot": True},
    "app.Sample": {"snapshot": True, "mask": ["json", "float", "decimal"]},
}
PROJECTS = pytest.mark.parametrize(
    "keys", [{}, {"MODELS": VARIED, "CAMELIZE_KEYS": True, "DELIVERY": "outbox"}], ids=["plain", "varied"]
)


@pytest.fixture(scope="session")
def asyncapi_schema():
    archive = ROOT / ".cache" / f"asyncapi-specs-{SPECS_VERSION}.tgz"
    if not archive.exists():
        if not (npm := shutil.which("npm")):
            servers.unavailable("npm is not installed")
        archive.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=archive.parent) as folder:  # Another worker may be fetching it too.
            command = [npm, "pack", "--fetch-retries=0", f"@asyncapi/specs@{SPECS_VERSION}"]
            if (fetch := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
                servers.unavailable(f"npm cannot fetch AsyncAPI's schema: {fetch.stderr}")
            os.replace(f"{folder}/{archive.name}", archive)
    with tarfile.open(archive) as package:
        return Draft7Validator(json.load(package.extractfile("package/schemas/3.0.0-without-$id.json")))


@PROJECTS
def test_document_is_valid_asyncapi(asyncapi_schema, flu_schema, configure, keys):
    configure(**keys)
    document = flu_schema()
    asyncapi_schema.validate(document)
    for operation in document["operations"].values():
        channel = document["channels"][operation["channel"]["$ref"].removeprefix("#/channels/")]
        assert set(re.findall(r"{(\w+)}", channel["address"])) == set(channel["parameters"])


def test_asyncapis_schema_looks_into_payloads(asyncapi_schema, flu_schema):
    document = flu_schema()
    document["channels"]["book.create"]["messages"]["book.create"]["payload"]["type"] = "thing"
    assert not asyncapi_schema.is_valid(document)


def closed(schema):
    """The same schema, refusing keys that it does not name."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    refusal = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return {key: closed(value) for key, value in schema.items()} | refusal


def validate(document, routing_key, body):
    (channel,) = [
        channel
        for channel in document["channels"].values()
        if re.fullmatch(re.sub(r"\\{\w+\\}", "[^.]+", re.escape(channel["address"])), routing_key)
    ]
    (message,) = channel["messages"].values()
    schema = closed({**message["payload"], "components": document["components"]})
    Draft7Validator(schema, format_checker=FormatChecker()).validate(body)


def validate_all(document, events):
    """Returns the names of the events."""
    events.arrived()
    for message in events.messages:
        validate(document, message.delivery_info["routing_key"], json.loads(message.body))
    return {message.event.name for message in events.messages}


def every_action(*entities):
    return {f"{action} {entity}" for entity in entities for action in ("create", "update", "destroy")}


@PROJECTS
def test_events_of_every_kind_of_field_fit(each_database, events, flu_schema, configure, keys):
    configure(**keys)
    models.Ticket.objects.create(pk=ID)
    sample = models.Sample.objects.create(**column(0))
    models.Sample(pk=sample.pk, preset=1).save()
    models.Sample.objects.update(duration=-dt.timedelta(microseconds=5), decimal=Decimal("-1"), json=[1], size=7)
    models.Sample.objects.create()
    models.Ticket.objects.update(seat=2)
    models.Sample.objects.all().delete()
    models.Ticket.objects.all().delete()
    assert validate_all(flu_schema(), events) == every_action("sample", "ticket")


def test_events_of_postgresqls_fields_fit(postgresql, events, flu_schema):
    sample = models.PostgresSample.objects.create(
        amounts=[1.5, None],
        grid=[[1], [2]],
        spans=[NumericRange(1, 2)],
        pairs={"api_key": "k", "unset": None},
        integers=NumericRange(1, 5, "[]"),
        big_integers=NumericRange(empty=True),
        decimals=NumericRange(Decimal("0.5"), None),
        dates=DateRange(dt.date(2026, 1, 1), dt.date(2026, 1, 2)),
        instants=DateTimeTZRange(None, NOON),
        search=SearchVector(Value("cats")),
    )
    models.PostgresSample(pk=sample.pk).save()
    sample.delete()
    assert validate_all(flu_schema(), events) == every_action("postgres_sample")


@PROJECTS
def test_events_of_every_shape_of_model_fit(database, events, flu_schema, configure, keys):
    configure(**keys)
    with flu.scope({"tenant": 1}):
        author = models.Author.objects.create()
        author.friends.add(models.Author.objects.create())
        models.Club.objects.create().members.add(author)
        for model in (models.Book, models.Novel):
            model.objects.create(author=author).labels.add(models.Label.objects.create())
        User.objects.create_user("ada", password="secret")
        for model, values, changed in [
            (models.Novel, {}, {"pages": 3}),
            (models.Note, {}, {"password": "secret", "details": {"a": 1}}),
            (models.Bistro, {}, {"name": "Chez", "terrace": True}),
            (models.Truck, {}, {"colour": "red"}),
            (models.Country, {"code": "BE"}, {"name": "Belgium"}),
            (models.Seat, {"row": 1, "letter": "A"}, {"taken": True}),
            (models.Mailbox, {"address": "A"}, {"address": "B"}),
        ]:
            model.objects.create(**values)
            model.objects.update(**changed)
            model.objects.all().delete()
    names = validate_all(flu_schema(), events)
    assert names >= every_action("book", "note", "bistro", "truck", "seat", "mailbox") | {"update club"}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda body: body["data"]["changes"].update(pages=[None, "1"]),
        lambda body: body["data"]["changes"].update(pages=[None, None]),
        lambda body: body["data"]["changes"].pop("title"),
        lambda body: body["data"]["associations"].pop("author_id"),
        lambda body: body["meta"].update(id="7"),
    ],
)
def test_event_that_is_not_ours_does_not_fit(database, events, flu_schema, spoil):
    models.Book.objects.create()
    routing_key = events.one().routing_key
    spoil(body := json.loads(events.messages[0].body))
    with pytest.raises(ValidationError):
        validate(flu_schema(), routing_key, body)


def test_document_tells_choices_and_help_in_no_language_of_the_moment(flu_schema, configure):
    configure(MODELS={"auth.User": {}})
    with translation.override("fr"):
        channels = flu_schema()["channels"]

    def value(entity, field):
        data = channels[f"{entity}.update"]["messages"][f"{entity}.update"]["payload"]["properties"]["data"]
        return data["properties"]["changes"]["properties"][field]["items"]

    assert value("user", "is_staff")["description"].startswith("Designates whether")
    assert value("order", "status") == {"type": "string", "examples": ["placed", "invoiced"], "x-max-length": 16}
    assert "label.create" not in channels
