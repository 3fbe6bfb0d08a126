"""Keys under CAMELIZE_KEYS, and how deep a whole body may nest."""

import json

import pytest
from django.db import models
from django.test.utils import isolate_apps
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import flu_django as flu
from flu_django.capture.build.columns import columns_for
from flu_django.exceptions import InvalidEventError
from flu_django.models import AbandonedEvent
from flu_django.testing import make_event
from tests.app.models import Note

pytestmark = pytest.mark.usefixtures("database", "events")


@pytest.fixture
def camelized(configure):
    configure(CAMELIZE_KEYS=True)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"EUR": 1, "user_ID": 4, "a": 5, "A": 6}, {"EUR": 1, "userID": 4, "a": 5, "A": 6}),
        ({"Order_line_2": 1, "le_été": 2, "_id": 3}, {"OrderLine2": 1, "leÉté": 2, "_id": 3}),
        ({"user_id": 1, "userId": 2, "is_new": 3}, {"user_id": 1, "userId": 2, "isNew": 3}),
        ({"line_1": 1, "line__1": 2}, {"line_1": 1, "line__1": 2}),
    ],
)
def test_keys_are_camelized_unless_two_would_meet(camelized, data, expected):
    assert flu.publish("spelled", {"in": [data], **data}).data == {"in": [expected], **expected}


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text("aAß_1", max_size=4), unique=True, max_size=30))
def test_no_value_is_lost_to_a_spelling(camelized, names):
    data = {name: number for number, name in enumerate(names)}
    assert list(make_event("spelled", data).data.values()) == list(data.values())


def test_parameters_of_the_query_and_the_body_do_not_meet(camelized, configure, client, events):
    configure(TRACK_REQUESTS=True)
    client.post("/echo/?user_id=1&is_new=3", {"userId": 2}, content_type="application/json")
    assert events.one().data["params"] == {"user_id": "1", "isNew": "3", "userId": 2}


def test_columns_that_would_meet_keep_their_names(camelized):
    with isolate_apps("tests.app"):

        class Address(models.Model):
            line_1, line1, post_code = (models.TextField() for _ in range(3))

            class Meta:
                app_label = "app"

        columns = columns_for(flu.track(Address))
    assert [column.name for column in columns.tracked] == ["id", "line_1", "line1", "postCode"]


@pytest.mark.parametrize(
    ("field", "sent"), [("user_ID", "userID"), ("user_ID", "userId"), ("EUR", "eUR"), ("userID", "user_ID")]
)
def test_field_is_found_as_this_release_or_the_first_spelled_it(field, sent):
    assert make_event("update rate", changes={sent: [1, 2]}).after(field) == 2


def test_fields_that_differ_in_case_are_told_apart():
    event = make_event("update rate", changes={"a": [0, 5], "A": [0, 6]})
    assert (event.after("a"), event.after("A")) == (5, 6)
    assert not make_event("update rate", changes={"A": [0, 6]}).changed("a")


def nested(levels):
    return [nested(levels - 1)] if levels else 0


def depth(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, children), default=0) if isinstance(value, dict | list) else 0


def in_column(value, configure, client):
    Note.objects.create(details=value)


def in_data(value, configure, client):
    flu.publish("deep", {"value": value})


def in_scope(value, configure, client):
    with flu.scope({"value": value}):
        Note.objects.create()


def in_metadata(value, configure, client):
    configure(MODELS={"app.Note": {"metadata": lambda note: {"value": value}}})
    Note.objects.create()


def in_request(value, configure, client):
    configure(TRACK_REQUESTS=True)
    client.post("/echo/", {"value": value}, content_type="application/json")


@pytest.mark.parametrize(
    ("put", "room"), [(in_column, 96), (in_data, 98), (in_scope, 97), (in_metadata, 97), (in_request, 97)]
)
def test_body_nests_a_hundred_levels_and_no_more(events, configure, client, put, room):
    put(nested(room), configure, client)
    if put is in_data:
        with pytest.raises(InvalidEventError, match="deeper than 100"):
            put(nested(room + 1), configure, client)
    else:
        put(nested(room + 1), configure, client)
        assert AbandonedEvent.objects.count() == (put is not in_request)  # A request's event goes without that part.
    events.arrived()
    bodies = [message.body for message in events.messages] + [bytes(row.body) for row in AbandonedEvent.objects.all()]
    assert max(depth(json.loads(body)) for body in bodies) == 100
