"""Triggers' rows on their way to the broker."""

import json

import pytest
from django.core.management.base import CommandError

from flu_django.capture.build import registry
from flu_django.conf import get_settings
from flu_django.delivery import batches
from flu_django.delivery.sender import Sender
from flu_django.delivery.table import OutboxTable
from flu_django.models import AbandonedEvent, OutboxEvent
from flu_django.models.outbox import TriggerLayout
from tests.app.models import Country, Note, Point, Sample


def bodies():
    return [message.body for message in batches.read_oldest(OutboxTable("default"), 100).rows]


def test_repeat_has_the_same_bytes_whatever_has_become_of_the_model(use_triggers, outbox, configure, sql):
    use_triggers(Country)
    sql("INSERT INTO app_country VALUES ('be', 'Belgium'), ('nl', '')", "DELETE FROM app_country")
    first = bodies()
    assert len({json.loads(body)["meta"]["id"] for body in first}) == 4
    use_triggers(Country, entity="land", exclude=["name"], emitter="atlas")
    assert bodies() == first


def test_refused_event_holds_its_key_and_no_other(use_triggers, rabbit, configure):
    configure(MAX_ATTEMPTS=100)
    use_triggers(Country)
    full, sender = rabbit.refuse("*.*.*.create country"), Sender("default", get_settings())
    Country.objects.create(code="be")
    sender.send_next()
    rabbit.take(1)  # The other queue has taken it.
    OutboxEvent.objects.update(retry_at="2100-01-01T00:00Z")
    rabbit.channel.queue_delete(full)
    Country.objects.update(name="Belgium")
    Country.objects.create(code="nl")
    while sender.send_next():
        pass
    assert [event.key for event in rabbit.take(1)] == ["country:nl"]
    OutboxEvent.objects.update(retry_at=None)
    sender.send_next()
    sender.publisher.close()
    assert rabbit.names(1) == ["update country"]
    first, _, repeat, _ = rabbit.messages
    assert repeat.body == first.body


def test_value_that_cannot_be_read_abandons_its_event_alone(use_triggers, relay, sql):
    use_triggers(Sample)
    sql(
        "INSERT INTO app_sample (id, date, point) VALUES"
        " (1, NULL, '1,2'), (2, 'infinity', '1,2'), (3, NULL, 'no point'), (4, '2026-01-01', NULL)"
    )
    assert [event.entity_id for event in relay()] == [1, 4]
    first, second = AbandonedEvent.objects.order_by("key")
    assert (first.key, first.error, second.key) == ("sample:2", "The value of date cannot be read as date.", "sample:3")
    assert json.loads(bytes(first.body))["data"]["changes"]["point"] == [None, "1,2"]


def test_bytes_that_differ_for_an_equal_value_leave_no_event_and_no_row(use_triggers, relay, sql):
    use_triggers(Sample)
    sql("INSERT INTO app_sample (duration) VALUES ('1 day')", "UPDATE app_sample SET duration = '24 hours'")
    assert OutboxEvent.objects.count() == 2
    assert [event.action for event in relay()] == ["create"]
    assert not OutboxEvent.objects.exists()


def rewrite_layouts(old, new):
    """As if other code than the relay's had installed them."""
    for layout in TriggerLayout.objects.all():
        TriggerLayout.objects.filter(pk=layout.pk).update(description=layout.description.replace(old, new))
    registry._forget()


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [('"format": 1', '"format": 2', "a later release"), ("PointField", "PlaceField", "lacks the field point")],
)
def test_relay_waits_at_a_row_that_only_newer_code_can_build(use_triggers, relay, rabbit, old, new, why):
    use_triggers(Sample)
    Note.objects.create()
    Sample.objects.create(point=Point(1, 2))
    Note.objects.create()
    rewrite_layouts(old, new)
    with pytest.raises(CommandError, match=f"{why}.*Deploy the code"):
        relay()
    assert (rabbit.names(), OutboxEvent.objects.count()) == (["create note"], 2)
    rewrite_layouts(new, old)
    assert [event.name for event in relay()] == ["create sample", "create note"]


def test_running_relay_reports_such_a_row_and_goes_on_once_it_can(use_triggers, rabbit, processes, flu_command):
    use_triggers(Country)
    Country.objects.create(code="be")
    TriggerLayout.objects.all().delete()
    processes.manage("flu", "relay", flu={"MODELS": {}}).wait_for_output("its layout has been deleted")
    assert "Updated" in flu_command("triggers", "install")
    assert rabbit.one().key == "country:be"


def test_current_layout_need_not_be_stored(use_triggers, relay):
    use_triggers(Country)
    TriggerLayout.objects.all().delete()
    Country.objects.create(code="be")
    assert [event.key for event in relay()] == ["country:be"]


def test_custom_field_that_is_gone_abandons_only_the_events_that_have_a_value_of_it(use_triggers, relay):
    use_triggers(Sample)
    Sample.objects.bulk_create([Sample(pk=1, point=Point(1, 2)), Sample(pk=2)])
    use_triggers(Sample, exclude=["point"])
    rewrite_layouts("PointField", "PlaceField")
    assert [event.entity_id for event in relay()] == [2]
    assert "point has been changed or removed" in AbandonedEvent.objects.get(key="sample:1").error


def test_row_that_nothing_can_build_any_more_is_abandoned_with_its_values(use_triggers, relay):
    use_triggers(Note)
    Note.objects.create(text="kept", details={"api_key": "hunter"})
    use_triggers()
    TriggerLayout.objects.all().delete()
    registry._forget()
    assert relay() == []
    body = bytes(AbandonedEvent.objects.get(name="unknown change").body)
    assert b"kept" in body and b"hunter" not in body
