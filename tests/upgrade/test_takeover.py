"""The steps of the upgrade page, on what each release's own code has stored."""

import json
import uuid
from collections import Counter

import pytest

from tests.support import servers
from tests.support.waiting import wait_until

pytestmark = pytest.mark.soak

FIRST, LAST = "d9498cf", "8ca4a17"
# The first migration that each lacks.
NEXT_MIGRATION = {FIRST: "0002", LAST: "0008"}
# `migrate` adds rows to these.
GROWING = ("django_migrations", "django_content_type", "auth_permission", "flu_django_triggerlayout")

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


def migrate(shop, commit, step="manage.py migrate"):
    """Every row must stay as it was."""
    database, present = shop.database, shop.present
    before = database.dump()
    moved = before.pop("flu_django_unrecordedevent", [])
    present.finish(present.start_step("manage.py check"))
    output = present.finish(present.start_step(step))
    assert output.partition("Applying flu_django.")[2].startswith(NEXT_MIGRATION[commit])
    after = database.dump()
    for table, rows in before.items():
        now = {next(iter(vars(row).values())): vars(row) for row in after[table]}
        for row in map(vars, rows):
            assert row.items() <= now[next(iter(row.values()))].items(), table
        assert len(now) == len(rows) + (len(moved) if table == "flu_django_outboxevent" else 0) or table in GROWING
    database.grant_as_the_page_says()


def open_everything(shop):
    version = shop.present
    opened = version.act("open_admin()", DELIVERY="outbox")  # Or these requests would have the outbox sent.
    report, _ = json.JSONDecoder().raw_decode(version.run("flu", "status", "--json", code=1))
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
    sender = present.start_step("flu relay") if shop.has_relay else present.start_act("browse()")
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
    assert "1 overtaken" in present.run("flu", "abandoned", "retry", "--all", code=1)  # By an amendment.
    present.run("flu", "abandoned", "retry", "--all", "--overtaken")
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
    wait_until(
        lambda: [(row.reason, row.event_id, bytes(row.body)) for row in database.rows("parkedevent")] == hopeless
    )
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
    assert "permission denied" not in present.stop(sender) + present.stop(consumer)
    assert {row.kind for row in database.rows("activitycount")} == {"published", "handled"}


@pytest.mark.parametrize(
    ("commit", "kind", "sender"),
    [
        (FIRST, "postgresql", "application"),
        (FIRST, "mariadb", "relay"),
        (LAST, "postgresql", "relay"),
        (LAST, "mariadb", "application"),
    ],
)
def test_present_code_takes_over_all_that_a_release_stored(open_shop, commit, kind, sender):
    shop = open_shop(commit, kind, has_relay=sender == "relay")
    store_everything(shop)
    migrate(shop, commit)
    open_everything(shop)
    take_over(shop)


def store_deferred_recorded_and_replica_rows(shop):
    """Returns the first events of two rows that have since been changed and deleted."""
    release, database = shop.release, shop.database
    release.act(
        "order('first', 'old', 'cancelled', 'delayed'); change('old', 'new'); cancel('cancelled');"
        "change('delayed', 'behind')"
    )
    release.run("flu", "relay", "--once")
    consumer = release.start("flu", "consume")
    wait_until(lambda: {row.reason for row in database.rows("deferredevent")} == {"retry", "behind"}, 60)
    wait_until(lambda: database.rows("shop_copy") == database.rows("shop_order"), 60)
    release.stop(consumer)
    assert (len(database.rows("recordedevent")), len(database.rows("replicarow"))) == (7, 4)
    return list(newly_arrived(shop).values())[1:3]


def store_unrecorded_rows(shop):
    shop.release.act("order('unrecorded'); amend(); announce('sale')")
    shop.database.execute("ALTER TABLE flu_django_recordedevent RENAME TO out_of_reach")
    shop.release.run("flu", "relay", "--once")
    shop.database.execute("ALTER TABLE out_of_reach RENAME TO flu_django_recordedevent")
    unrecorded = {row.event_id: bytes(row.body) for row in shop.database.rows("unrecordedevent")}
    assert len(unrecorded) == 3 and unrecorded == newly_arrived(shop)


@pytest.mark.parametrize(("kind", "capture"), [("postgresql", "triggers"), ("mariadb", "orm")])
def test_consumer_alone_takes_over_the_tables_that_the_last_release_added(open_shop, kind, capture):
    shop = open_shop(LAST, kind, has_replica=True, max_attempts=1000, HISTORY_DAYS=30, CAPTURE=capture)
    present, database, broker = shop.present, shop.database, shop.broker
    outdated = store_deferred_recorded_and_replica_rows(shop)
    store_unrecorded_rows(shop)
    shop.release.act("order('waiting'); amend()")
    expected = [("create order", "waiting"), ("update order", "first" + 2 * ", amended in Zürich")]

    migrate(shop, LAST, step="--database")
    if capture == "triggers":
        database.execute("UPDATE shop_order SET note = 'by hand' WHERE note = 'waiting'")
        unbuilt = [json.loads(row.notes or "{}") for row in database.rows("outboxevent") if not row.event_id]
        assert unbuilt == [{"reason": "unbuilt"}, {"reason": "unbuilt"}, {}]  # The last is a new trigger's.
        expected.append(("update order", "by hand"))

    # Under new ids, so that only the replica's own rows can tell that they are outdated.
    for body in outdated:
        broker.send(body.replace(meta(body)["id"].encode(), str(uuid.uuid4()).encode()), shop.replica_queue)
    sent_before = len(broker.messages)
    consumer = present.start_step("manage.py flu consume")
    wait_until(lambda: not (database.rows("outboxevent") or database.rows("deferredevent")), 60)
    events = broker.arrived()
    assert [(each.event.name, each.event.after("note")) for each in broker.messages[sent_before:]] == expected
    assert [event.sequence for event in events] == sorted({event.sequence for event in events})
    history = [(row.event_id, bytes(row.body)) for row in database.rows("recordedevent")]
    assert sorted(history) == sorted((each.event.id, each.body) for each in broker.messages)

    wanted = [event.id for event in events if event.name in ("create order", "update order")]
    wait_until(lambda: len(database.rows("shop_receipt")) >= 2 * len(wanted), 60)
    wait_until(lambda: database.rows("shop_copy") == database.rows("shop_order"), 60)
    assert "Nothing needs an operator." in present.finish(present.start_step("flu status"))
    assert "permission denied" not in present.stop(consumer)
    assert database.rows("shop_copy") == database.rows("shop_order")
    for handler in ("bill", "ship"):
        rows = [row for row in database.rows("shop_receipt") if row.handler == handler]
        assert sorted(row.event_id for row in rows) == sorted(wanted)
        rows.sort(key=lambda row: json.loads(row.data)["entityId"])
        assert rows == sorted(rows, key=lambda row: (json.loads(row.data)["entityId"], row.sequence))
