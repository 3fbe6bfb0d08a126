import dataclasses
import datetime as dt
import json
import re
import uuid

import pytest

from flu_django import FluError
from flu_django.events import wire
from flu_django.testing import make_event

FROM_RAILS = {
    "meta": {
        "id": "a5b1",
        "name": "update billing.order_line",
        "emitter": "rails",
        "timestamp": "2026-03-01 09:30:00 UTC",
        "kind": "entity_change",
        "status": "new",
        "unknown": 1,
    },
    "data": {"entityId": 7, "actionName": "update", "changes": {"unitPrice": [1, 2]}, "requestId": "r1"},
}


def rails_event(**meta):
    return wire.decode(json.dumps({**FROM_RAILS, "meta": {**FROM_RAILS["meta"], **meta}}))


def test_meta_has_only_the_keys_that_have_a_value():
    message = wire.encode("sent", "manual", "shop", {}, {})
    meta = json.loads(message.body)["meta"]
    assert list(meta) == ["id", "name", "emitter", "timestamp", "kind", "status"]
    assert uuid.UUID(meta["id"]).version == 7
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z", meta["timestamp"])
    assert abs(wire.decode(message.body).timestamp - dt.datetime.now(dt.UTC)) < dt.timedelta(minutes=10)


def test_sequence_is_added_and_nothing_else_changes():
    body = wire.encode("sent", "manual", "shop", {"a": 1}, {}).body
    assert wire.decode(wire.with_sequence(body, 9)) == dataclasses.replace(wire.decode(body), sequence=9)


def test_event_of_flu_rails_is_read():
    event = rails_event()
    assert event.timestamp == dt.datetime(2026, 3, 1, 9, 30, tzinfo=dt.UTC)
    assert (event.name, event.request_id, event.entity_id) == ("update billing.order_line", "r1", 7)
    assert (event.before("unit_price"), event.after("unitPrice"), event.changed("unit_price")) == (1, 2, True)


def test_field_that_the_event_lacks():
    event = rails_event()
    assert (event.changed("total"), event.after("total", default=None)) == (False, None)
    with pytest.raises(FluError, match="only of: unitPrice"):
        event.before("total")


def test_event_is_immutable_and_hashable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        rails_event().name = "other"
    assert len({rails_event(), rails_event()}) == 1


@pytest.mark.parametrize("body", [b"", b"\xff", b"[]", b'{"meta": 1}', b'{"meta": {}}', b"[" * 500_000], ids=len)
def test_body_that_is_no_event(body):
    with pytest.raises(FluError, match="The message is not"):
        wire.decode(body)


@pytest.mark.parametrize("meta", [{"id": None}, {"id": "x" * 256}, {"timestamp": "noon"}, {"sequence": "1"}])
def test_wrong_key_of_meta_is_named(meta):
    with pytest.raises(FluError, match=next(iter(meta))):
        rails_event(**meta)


def test_relation_is_found_by_its_own_name():
    data = {"changes": {"customerId": [1, 2]}, "relations": {"tags": {"added": [1], "removed": []}}}
    event = make_event("update order", data, kind="entity_change")
    assert (event.after("customer"), event.changed("tags"), event.changed("status")) == (2, True, False)
