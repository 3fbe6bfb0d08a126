"""Handlers for the consumers that tests start. An event's data says how its handler behaves."""

import asyncio
import contextlib
import os
import signal
import time
from pathlib import Path

from asgiref.sync import sync_to_async
from django.db import DatabaseError, connection, transaction

import flu_django as flu
from tests.app.models import Book, Effect


def note(line):
    """Outside any transaction, so that it also tells of attempts that are rolled back."""
    with Path(os.environ["HANDLER_FOLDER"], "attempts").open("a") as attempts:
        attempts.write(f"{line}\n")


def is_open(gate):
    return Path(os.environ["HANDLER_FOLDER"], gate).exists()


def record(event, handler="record"):
    data = event.data
    note(f"{handler} {data['number']} {flu.current_attempt()}")
    Effect.objects.create(handler=handler, key=event.key or "", number=data["number"], pid=os.getpid())
    while "wait_for" in data and not is_open(data["wait_for"]):
        time.sleep(0.01)
    time.sleep(1000 if data.get("hang_at") == flu.current_attempt() else data.get("work", 0))
    if "fail_until" in data and not is_open(data["fail_until"]):
        raise RuntimeError("the handler failed")
    if flu.current_attempt() <= data.get("retries", 0):
        raise flu.Retry(after=data.get("after"))
    if "park" in data:
        raise flu.Park(data["park"])
    if data.get("crash"):
        os.kill(os.getpid(), signal.SIGKILL)
    if data.get("fail_after_commit"):
        transaction.on_commit(lambda: 1 / 0)
    if data.get("exit"):
        raise SystemExit
    if data.get("hang_up"):
        connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")


def succeed(event):
    Effect.objects.create(handler="succeed", key="", number=event.data["number"], pid=os.getpid())


async def record_async(event):
    await sync_to_async(record)(event)


def count_down(event):
    succeed(event)
    if left := event.data["left"]:
        flu.publish("count down", {**event.data, "left": left - 1})


def leave_transaction_open(event):
    connection.cursor().execute("BEGIN")
    succeed(event)


def fail_in_own_transaction(event):
    leave_transaction_open(event)
    raise RuntimeError("the handler failed")


def cause(event):
    Book.objects.create(title=str(flu.current_scope().metadata))


def record_change(event):
    Effect.objects.create(handler=event.name, key=event.after("unit_price"), number=event.entity_id, pid=0)


def copy_customer(event):
    if not is_open("fixed"):
        raise RuntimeError(f"cannot copy {event.state}")
    Effect.objects.create(handler=event.action, key=event.after("email", default=""), number=event.entity_id, pid=0)


def refund(event):
    record(event, "refund")


def record_batch(events):
    note(f"batch {' '.join(str(event.data['number']) for event in events)}")
    for event in events:
        record(event)


async def record_batch_async(events):
    await sync_to_async(record_batch)(events)


def succeed_batch(events):
    for event in events:
        succeed(event)


_ENDLESS_QUERIES = {
    "postgresql": "SELECT pg_sleep(1000)",
    "mysql": "SELECT SLEEP(1000)",
    "sqlite": "WITH RECURSIVE endless(n) AS (SELECT 1 UNION ALL SELECT n FROM endless) SELECT count(*) FROM endless",
}


def hang_in_query(event):
    record(event)
    if event.data.get("hang") and flu.current_attempt() == 1:
        connection.cursor().execute(_ENDLESS_QUERIES[connection.vendor])


def write_for_ever(event):
    record(event)
    while event.data.get("hang") and flu.current_attempt() == 1:
        with contextlib.suppress(DatabaseError):
            Effect.objects.filter(number=event.data["number"]).update(pid=0)


async def hang_in_coroutine(event):
    await sync_to_async(record)(event)
    if event.data.get("hang") and flu.current_attempt() == 1:
        await asyncio.sleep(1000)
