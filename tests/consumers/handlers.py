"""Handlers for the consumers that tests start. An event's data says how its handler behaves."""

import os
import signal
import time
from pathlib import Path

from asgiref.sync import sync_to_async
from django.db import connection, transaction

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
    note(f"{handler} {data['number']}")
    Effect.objects.create(handler=handler, key=event.key or "", number=data["number"], pid=os.getpid())
    while "wait_for" in data and not is_open(data["wait_for"]):
        time.sleep(0.01)
    time.sleep(data.get("work", 0))
    if "fail_until" in data and not is_open(data["fail_until"]):
        raise RuntimeError("the handler failed")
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


def cause(event):
    Book.objects.create(title=str(flu.current_scope().metadata))


def record_change(event):
    Effect.objects.create(handler=event.name, key=event.after("unit_price"), number=event.entity_id, pid=0)
