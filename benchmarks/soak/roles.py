"""What the soak's processes run: python -m benchmarks.soak.roles NAME ROLE [ARGUMENT...]"""

import contextlib
import os
import random
import signal
import sys
import threading
import uuid

import django
from django.core.management import execute_from_command_line
from django.db import Error, connection, transaction
from django.db.models import F

import flu_django as flu
from benchmarks.soak import sabotage

COUNTERS = 200


def set_up() -> None:
    from benchmarks.soak.app.models import Counter

    execute_from_command_line(["manage.py", "migrate", "--run-syncdb"])
    execute_from_command_line(["manage.py", "flu", "declare"])
    with flu.muted():
        Counter.objects.bulk_create(Counter(pk=pk) for pk in range(COUNTERS))


def write(name: str, rate: float) -> None:
    chance, stopping = random.Random(name), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    print("Writing.", flush=True)
    while not stopping.is_set():
        counters = sorted(chance.sample(range(COUNTERS), chance.choice([1, 5, 20, 40])))
        try:
            with flu.scope(), transaction.atomic():
                _change(counters, name, chance)
                with contextlib.suppress(InterruptedError), transaction.atomic():
                    _change(counters[:1], name, chance)
                    if chance.random() < 0.5:
                        raise InterruptedError
                transaction.set_rollback(chance.random() < 0.1)
        except Error:
            connection.close()
            stopping.wait(0.2)
        stopping.wait(len(counters) / rate)


def _change(counters: list[int], name: str, chance: random.Random) -> None:
    from benchmarks.soak.app.models import Counter, Entry

    stamp, rows = uuid.uuid4().hex, Counter.objects.filter(pk__in=counters).order_by("pk")
    if len(counters) == 1 and chance.random() < 0.5:
        Counter(pk=counters[0], version=F("version") + 1, stamp=stamp).save(force_update=True)
    else:
        rows.update(version=F("version") + 1, stamp=stamp)
    Entry.objects.bulk_create(
        Entry(kind="committed", counter=row.pk, version=row.version, stamp=stamp, process=name) for row in rows
    )


if __name__ == "__main__":
    name, role, *arguments = sys.argv[1:]
    django.setup()
    if broken := os.environ.get("FLU_SOAK_SABOTAGE"):
        sabotage.KINDS[broken]()
    if role == "set-up":
        set_up()
    elif role == "write":
        write(name, float(arguments[0]))
    else:
        execute_from_command_line(["manage.py", "flu", role, *arguments])
