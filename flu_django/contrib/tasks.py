"""Makes each task of `django.tasks` a scope."""

from typing import Any

from django.tasks.signals import task_finished, task_started

from flu_django.delivery.flushing import scope

_running: dict[str, scope] = {}


def connect() -> None:
    task_started.connect(_enter_scope)
    task_finished.connect(_leave_scope)


def _enter_scope(task_result: Any, **kwargs: Any) -> None:
    block = _running[task_result.id] = scope()
    block.__enter__()


def _leave_scope(task_result: Any, **kwargs: Any) -> None:
    if block := _running.pop(task_result.id, None):
        block.__exit__()
