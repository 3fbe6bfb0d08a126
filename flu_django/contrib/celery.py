"""Makes each Celery task a scope, which inherits from the scope that enqueued the task."""

from typing import Any

import orjson
from celery import signals

from flu_django.delivery.flushing import scope
from flu_django.delivery.process import shut_down
from flu_django.events.scopes import current_scope
from flu_django.events.values import to_json
from flu_django.exceptions import InvalidEventError

_HEADER = "flu_scope"


def connect() -> None:
    signals.before_task_publish.connect(_pass_scope_on)
    signals.task_prerun.connect(_enter_scope)
    signals.task_postrun.connect(_leave_scope)
    signals.worker_process_shutdown.connect(_shut_down)  # A prefork child skips atexit.


def _pass_scope_on(headers: dict[str, Any], **kwargs: Any) -> None:
    if (current := current_scope()) is None:
        return
    try:
        metadata = to_json(current.metadata)  # Masked, since the header rests in Celery's broker.
    except InvalidEventError:
        metadata = {}
    # As text, which every serializer and AMQP's own tables carry unchanged.
    headers[_HEADER] = orjson.dumps([current.request_id, metadata, current.causation_id]).decode()


def _enter_scope(task: Any, **kwargs: Any) -> None:
    header = (task.request.headers or {}).get(_HEADER)
    request_id, metadata, causation_id = orjson.loads(header) if header else (None, None, None)
    block = task.request.flu_block = scope(metadata, request_id=request_id)
    entered = block.__enter__()
    entered.causation_id = causation_id or entered.causation_id


def _leave_scope(task: Any, **kwargs: Any) -> None:
    if block := vars(task.request).pop("flu_block", None):
        block.__exit__()


def _shut_down(**kwargs: Any) -> None:
    shut_down()
