"""The steps of the upgrade page, on what the first release's own code has stored."""

import json
from collections import Counter

import pytest

from tests.support import servers
from tests.support.waiting import wait_until

pytestmark = pytest.mark.soak

ABANDONED = {"refused", "oversized", "unbuildable", "overflow", "shutdown"}
PARKED = {"failed", "crashed", "undecodable", "unmatched"}


def meta(body):
    return json.loads(bytes(body))["meta"]


def newly_arrived(shop):
    """The bodies that have reached the exchange since the last call, by id."""
    seen = len(shop.broker.messages)
    shop.broker.arrived()
    return {message.event.id: message.body for message in shop.broker.messages[seen:]}


def receipts(shop, event_id):
    return [row for row in shop.database.rows("shop_receipt") if row.event_id == event_id]


def status(version, code):
    output = version.run("flu", "status", "--json", code=code)
    return json.JSONDecoder().raw_decode(output)[0]


def store_everything(shop):
    """Have the release abandon and park events for every reason, and leave others in the outbox and the queue."""
    release, database, broker, queue = shop.release, shop.database, shop.broker, shop.queue
    before = {table: {row.id for row in database.rows(table)} for table in ("abandonedevent", "parkedevent")}

    def new(table):
        return [row for row in database.rows(table) if row.id not in before[table]]

    no_broker = f"amqp://guest:guest@127.0.0.1:{servers.free_port()}//"
    release.act("order('a', 'b', 'c')", DELIVERY="direct", BROKER_URL=no_broker, MAX_PENDING_EVENTS=1, TIMEOUT=0.5)
    release.act("order('fatal', 'declined', 'oversized', 'unbuildable'); announce('sale', 'fair'); amend()")
    full = broker.refuse("*.*.manual.*")
    release.run("flu", "relay", "--once")
    broker.channel.queue_delete(full)
    assert {row.reason for row in new("abandonedevent")} == ABANDONED
    *_, sale, fair, amended = newly_arrived(shop).values()
    broker.send(b"\xffno event", queue)
    broker.send(sale, queue)

    while True:
        consumer = release.start("flu", "consume")
        wait_until(lambda c=consumer: c.poll() is not None or {row.reason for row in new("parkedevent")} == PARKED)
        if consumer.poll() is None:
            break
        release.finish(consumer, 9)
        database.execute("DELETE FROM flu_django_leaserecord")  # Spares the wait for the dead worker's lease.
    release.stop(consumer)
    assert len(receipts(shop, meta(amended)["id"])) == 2

    release.act("order('queued'); amend()")
    release.run("flu", "relay", "--once")
    broker.send(amended, queue)  # A repeat, which only the inbox keeps from being handled again.
    release.act("order('waiting', 'oversized'); amend()")
    release.run("flu", "export", "shop.Order", "--filter", "note=queued", "--queue", queue)
    release.run("flu", "abandoned", "retry", meta(fair)["id"])
    notes = [json.loads(row.notes or "{}") for row in database.rows("outboxevent")]
    assert {name for each in notes for name in each} == {"reason", "error", "queue", "repeat"}


def migrate(shop):
    database, present = shop.database, shop.present
    before = database.dump()
    assert [row.name for row in before["django_migrations"] if row.app == "flu_django"] == ["0001_initial"]
    present.finish(present.start_step("manage.py check"))
    assert "Applying flu_django.0002" in present.finish(present.start_step("manage.py migrate"))
    after = database.dump()
    for table, rows in before.items():
        kept = [{name: vars(now)[name] for name in vars(row)} for row, now in zip(rows, after[table], strict=False)]
        assert kept == list(map(vars, rows)), table
        assert len(after[table]) == len(rows) or table in (
            "django_migrations",
            "django_content_type",
            "auth_permission",
        )
    database.grant_as_the_page_says()


def open_everything(shop, version):
    opened, report = version.act("open_admin()"), status(version, code=1)
    for kind in ("abandoned", "parked"):
        rows = shop.database.rows(f"{kind}event")
        assert opened.count(f"Opened {kind}event") == len(rows)
        assert report[kind] == Counter(row.reason for row in rows)
        assert len(version.run("flu", kind, "list").splitlines()) == 1 + len(rows)
        listed = [json.loads(line)["body"] for line in version.run("flu", kind, "list", "--json").splitlines()]
        assert sorted(listed) == sorted(bytes(row.body).decode(errors="backslashreplace") for row in rows)
    assert [outbox["events"] for outbox in report["outboxes"]] == [len(shop.database.rows("outboxevent"))]


def take_over(shop):
    present, database, broker = shop.present, shop.database, shop.broker
    newly_arrived(shop)
    waiting, parked = database.rows("outboxevent"), database.rows("parkedevent")

    # The outbox. Each row keeps the sequence that the release would have given it.
    relay = present.start_step("flu relay")
    wait_until(lambda: not database.rows("outboxevent"))
    sent, abandoned = newly_arrived(shop), {row.event_id: bytes(row.body) for row in database.rows("abandonedevent")}
    exported = []
    for row in waiting:
        notes, body = json.loads(row.notes or "{}"), bytes(row.body)
        if "repeat" not in notes:
            body = body.replace(b'{"meta":{', b'{"meta":{"sequence":%d,' % row.id, 1)
        if "queue" in notes:
            exported.append(body)
        else:
            assert (abandoned if "reason" in notes else sent).pop(row.event_id) == body
    assert sent == {}

    abandoned = {row.event_id: bytes(row.body) for row in database.rows("abandonedevent")}
    present.run("flu", "abandoned", "retry", "--all")
    wait_until(lambda: not database.rows("outboxevent"))
    assert (newly_arrived(shop), database.rows("abandonedevent")) == (abandoned, [])

    highest = max(event.sequence or 0 for event in broker.arrived())
    present.act("amend()")
    (latest,) = wait_until(lambda: newly_arrived(shop)).values()
    assert meta(latest)["sequence"] > max(highest, waiting[-1].id)
    amendments = [event.sequence for event in broker.arrived() if event.name == "update order"]
    assert amendments == sorted(set(amendments))

    # The queue. What is no event, or is nobody's, is parked again as it was.
    consumer = present.start_step("manage.py flu consume")
    present.run("flu", "parked", "retry", "--all")
    hopeless = [(row.reason, row.event_id, bytes(row.body)) for row in parked if not row.handler]
    wait_until(lambda: len(database.rows("parkedevent")) == len(hopeless))
    assert [(row.reason, row.event_id, bytes(row.body)) for row in database.rows("parkedevent")] == hopeless
    present.act("amend()")  # Behind all the others.
    (last,) = wait_until(lambda: newly_arrived(shop))
    wait_until(lambda: len(receipts(shop, last)) == 2)

    bodies = {*exported, *(message.body for message in broker.messages if message.event.kind != "manual")}
    expected = [
        (meta(body)["id"], handler, meta(body).get("sequence"), json.loads(body)["data"])
        for body in bodies
        for handler in ("bill", "ship")
    ]
    handled = [(row.event_id, row.handler, row.sequence, json.loads(row.data)) for row in database.rows("shop_receipt")]
    assert sorted(handled, key=lambda each: each[:2]) == sorted(expected, key=lambda each: each[:2])

    present.run("flu", "parked", "purge", "--all")
    assert "Nothing needs an operator." in present.finish(present.start_step("flu status"))
    assert "permission denied" not in present.stop(relay) + present.stop(consumer)
    assert {row.kind for row in database.rows("activitycount")} == {"published", "handled"}


@pytest.mark.parametrize("shop", ["postgresql", "mariadb"], indirect=True)
def test_present_code_takes_over_all_that_the_release_stored(shop):
    store_everything(shop)
    migrate(shop)
    open_everything(shop, shop.present)
    take_over(shop)


@pytest.mark.parametrize("shop", ["postgresql", "mariadb"], indirect=True)
def test_release_goes_on_working_on_the_migrated_tables(shop):
    migrate(shop)
    shop.database.execute("DELETE FROM flu_django_queuebinding")
    shop.release.run("flu", "declare")  # Its insert knows nothing of the table's new column.
    store_everything(shop)
    open_everything(shop, shop.release)
    assert "Retried 1 parked event" in shop.release.run("flu", "parked", "retry", "--reason", "failed")
    assert "Purged 1 parked event" in shop.release.run("flu", "parked", "purge", "--reason", "undecodable")
    assert "Purged 1 abandoned event" in shop.release.run("flu", "abandoned", "purge", "--reason", "shutdown")
    take_over(shop)


def test_each_version_relays_and_handles_what_the_other_writes(shop):
    release, present = shop.release, shop.present
    present.finish(present.start_step("--database"))
    shop.database.grant_as_the_page_says()
    consumer = release.start("flu", "consume")
    release.act("order('first')")
    for writer, relay in ((release, present), (present, release), (present, present), (release, release)):
        writer.act("amend()")
        relay.run("flu", "relay", "--once")
    wait_until(lambda: len(shop.database.rows("shop_receipt")) == 10)
    release.stop(consumer)
    sequences = [row.sequence for row in shop.database.rows("shop_receipt") if row.handler == "ship"]
    assert sequences == sorted(set(sequences)) == [event.sequence for event in shop.broker.take(5)]


def test_release_shows_the_status_of_present_workers(shop):
    """The web servers are replaced last. A standby cannot tell the age of a paused queue."""
    release, present = shop.release, shop.present
    release.run("flu", "pause", shop.queue)
    migrate(shop)
    release.act("order('waiting')")
    workers = [present.start_step("flu relay")]
    shop.broker.take(1)
    workers += [present.start_step("manage.py flu consume"), present.start_step("--threads")]

    def readings():
        reports = [json.loads(row.report) for row in shop.database.rows("workerrecord")]
        return [reading["ready"] for report in reports for reading in report.get("lag", {}).values()]

    wait_until(lambda: readings() == [1, 1])
    release.act("open_admin()")
    for version in (release, present):
        (queue,) = status(version, code=0)["queues"]
        assert (queue["paused"], queue["workers"], queue["waiting"], queue["age"] > 0) == (True, 2, 1, True)
    release.run("flu", "resume", shop.queue)
    wait_until(lambda: len(shop.database.rows("shop_receipt")) == 2)
    for worker in workers:
        present.stop(worker)
