"""Runs in a contender's own process: calls the function that its arguments name, and prints the result as JSON."""

import contextlib
import json
import random
import sys
import time

import django
from django.conf import settings
from django.core.management import call_command
from django.db import transaction

# The number of a job that only shows that everything has started.
WARM_UP = -1


def prepare() -> None:
    call_command("migrate", run_syncdb=True, verbosity=0)
    if settings.IS_OURS:
        call_command("flu", "declare")


def enqueue(number: int) -> None:
    if settings.IS_OURS:
        import flu_django

        flu_django.publish("job", {"number": number}, key=f"row:{number}")
    else:
        from benchmarks.contenders.jobs.tasks import insert

        (insert.defer if settings.CONTENDER == "procrastinate" else insert.enqueue)(number=number)


def fill(count: int) -> float:
    """In one transaction. Returns the seconds that our sender then takes to move them from the outbox to the queue."""
    with transaction.atomic():
        for number in range(count):
            enqueue(number)
    started = time.perf_counter()
    if settings.IS_OURS:
        import flu_django

        if flu_django.flush(600):
            raise AssertionError("events still wait")
    return time.perf_counter() - started


def fill_directly(count: int) -> None:
    """Past the outbox, which is quicker."""
    from flu_django.broker.publisher import Publisher
    from flu_django.conf import get_settings
    from flu_django.events import wire

    with contextlib.closing(Publisher(get_settings())) as publisher:
        for start in range(0, count, 2000):
            numbers = range(start, min(count, start + 2000))
            messages = [wire.encode("job", "manual", "shop", {"number": n}, {}, key=f"row:{n}") for n in numbers]
            assert len(publisher.publish(messages).confirmed) == len(messages)


def trickle(count: int, pause: int) -> list[float]:
    """The time of each commit. They are `pause` seconds and 10 to 500 ms apart, so that no poll falls into step."""
    from benchmarks.contenders.jobs.models import Effect

    enqueue(WARM_UP)
    while not Effect.objects.filter(number=WARM_UP).exists():
        time.sleep(0.05)
    gaps, commits = random.Random(0), []
    for number in range(count):
        time.sleep(pause + 0.01 * 50 ** gaps.random())
        with transaction.atomic():
            transaction.on_commit(lambda: commits.append(time.time()))
            enqueue(number)
    # An exit would hurry the last event along.
    while not Effect.objects.filter(number=count - 1).exists():
        time.sleep(0.25)
    return commits


def hold_lease() -> None:
    """As a web process does that writes now and then. No handler wants its events."""
    import flu_django

    while True:
        flu_django.publish("unwanted", {})
        time.sleep(10)


if __name__ == "__main__":
    name, *sizes = sys.argv[1:]
    with contextlib.redirect_stdout(sys.stderr):
        django.setup()
        result = globals()[name](*map(int, sizes))
    print(json.dumps(result))
