import time

from django.conf import settings

import flu_django as flu
from benchmarks.contenders.jobs.models import Effect


def insert(event: flu.Event) -> None:
    Effect.objects.create(number=event.data["number"], began=time.time())


def insert_all(events: list[flu.Event]) -> None:
    began = time.time()
    Effect.objects.bulk_create(Effect(number=event.data["number"], began=began) for event in events)


flu.subscribe(settings.QUEUE, name="job", id="insert", batch=settings.BATCH)(insert_all if settings.BATCH else insert)
