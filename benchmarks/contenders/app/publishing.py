"""How the contenders that do not watch models announce a saved row. None of them sends before-values."""

import contextlib
import json
from functools import cache, partial
from typing import Any

import kombu
from django.conf import settings
from django.db import connection, transaction

_CONFIRMS = {"confirm_publish": settings.CONTENDER != "on_commit"}
_IS_OUTBOX = settings.CONTENDER in ("django-jaiminho", "django-celery-outbox")


@cache
def _producer() -> kombu.Producer:
    broker = kombu.Connection(settings.BROKER_URL, transport_options=_CONFIRMS)
    return kombu.Producer(broker, kombu.Exchange(settings.EXCHANGE, "topic"), "item", auto_declare=False)


def send(body: str) -> None:
    # With kombu's retries, as its manual shows; without them a producer would never connect again.
    _producer().publish(body, content_type="application/json", retry=True, retry_policy={"max_retries": 3})


def transaction_for_save() -> contextlib.AbstractContextManager[object]:
    return transaction.atomic() if _IS_OUTBOX and not connection.in_atomic_block else contextlib.nullcontext()


def _on_commit(row: dict[str, Any]) -> None:
    transaction.on_commit(partial(send, json.dumps(row, default=str)))


announce = None
if settings.CONTENDER.startswith("on_commit"):
    announce = _on_commit
elif settings.CONTENDER == "django-jaiminho":
    from jaiminho.send import save_to_outbox

    @save_to_outbox
    def announce(row: dict[str, Any]) -> None:
        send(json.dumps(row, default=str))

elif settings.CONTENDER == "django-celery-outbox":
    from django_celery_outbox import OutboxCelery

    celery_app = OutboxCelery("shop", broker=settings.BROKER_URL)
    celery_app.conf.broker_transport_options = _CONFIRMS
    celery_app.conf.task_default_queue = f"{settings.EXCHANGE}.sink"
    celery_app.conf.task_queues = [
        kombu.Queue(f"{settings.EXCHANGE}.sink", kombu.Exchange(settings.EXCHANGE, "topic"), "#")
    ]

    def announce(row: dict[str, Any]) -> None:
        celery_app.send_task("item_saved", args=[json.loads(json.dumps(row, default=str))])
