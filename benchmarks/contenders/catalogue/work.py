"""Runs one job in a process of the catalogue, and ends its stderr with when it ran and with its peak memory."""

import json
import sys
import time
from datetime import timedelta
from decimal import Decimal

import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command, execute_from_command_line
from django.db.models import F
from django.utils import timezone

from benchmarks.memory import memory_mb


def prepare() -> None:
    call_command("migrate", run_syncdb=True, verbosity=0)
    if settings.CONTENDER == "flu" and not settings.IS_SOURCE:
        call_command("flu", "declare")


def manage(*arguments: str) -> None:
    execute_from_command_line(["django", *arguments])


def creates(first: str, last: str) -> None:
    model = apps.get_model("catalogue.Product")
    rows = [
        model(
            pk=number,
            name=f"Espresso beans {number}",
            description=f"A dark roast from three farms, ground to order. Lot {number}.",
            price=Decimal(number % 10_000) / 100,
            stock=number % 500,
            is_listed=number % 7 > 0,
            checked_at=timezone.now(),
            brand_id=1 + number % 100,
        )
        for number in range(int(first), int(last) + 1)
    ]
    getattr(model, "cqrs", model.objects).bulk_create(rows, batch_size=1000)


def updates(first: str, last: str) -> None:
    model = apps.get_model("catalogue.Product")
    rows = model.objects.filter(pk__range=(first, last))
    changes = {"price": F("price") + 1, "stock": F("stock") + 1000, "checked_at": F("checked_at") + timedelta(hours=1)}
    if settings.CONTENDER == "django-cqrs":
        model.cqrs.bulk_update(rows, **changes)
    else:
        rows.update(**changes)


if __name__ == "__main__":
    django.setup()
    started, status = time.monotonic(), 0
    try:
        globals()[sys.argv[1]](*sys.argv[2:])
    except SystemExit as stop:
        status = stop.code
    print(f"\n{json.dumps([started, time.monotonic(), memory_mb(peak=True), status])}", file=sys.stderr)
