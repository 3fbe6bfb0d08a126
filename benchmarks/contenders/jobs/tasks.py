"""The peers' job."""

import time

import django
from django.conf import settings

from benchmarks.contenders.jobs.models import Effect

if settings.CONTENDER == "procrastinate":
    from procrastinate.contrib.django import app

    task = app.task
elif django.VERSION >= (6,):
    from django.tasks import task
else:
    from django_tasks import task


@task()
def insert(number: int) -> None:
    Effect.objects.create(number=number, began=time.time())
