import logging
import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from django.apps import AppConfig
from django.conf import settings
from django.utils.module_loading import autodiscover_modules

logger = logging.getLogger("flu_django")

# Each module of `contrib` connects by itself where the package that it serves is installed.
_INTEGRATIONS = {
    "celery": "celery",
    "opentelemetry": "opentelemetry.trace",
    "prometheus": "prometheus_client",
    "tasks": "django.tasks",
}


class FluConfig(AppConfig):
    name = "flu_django"
    verbose_name = "Events"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from flu_django import checks
        from flu_django.conf import passwords

        passwords.hide()
        checks.register()
        _start_capture()
        _start_delivery()
        _start_history()
        _start_replicas()
        for integration, package in _INTEGRATIONS.items():
            if find_spec(package.partition(".")[0]) and find_spec(package):
                _connect(integration)
        _prepare_embedded_worker()
        _import_subscribers()


def _import_subscribers() -> None:
    from flu_django.management import reloading

    try:
        autodiscover_modules("subscribers")
    except Exception:
        # The watcher of `flu consume --reload` must live to see the fix, and its child shows the error. No command
        # has been parsed yet, so this goes by the command line, as Django does for `runserver`.
        if not reloading.is_watcher({"flu", "consume", "--reload"} <= set(sys.argv)):
            raise


def _connect(integration: str) -> None:
    try:
        module = import_module(f"flu_django.contrib.{integration}")
    except ImportError as error:  # Something else may have installed a version below our floor.
        logger.warning("The %s integration is off (%s). Install flu-django[%s].", integration, error, integration)
    else:
        module.connect()


@cache  # Once, although `ready()` runs again when a test overrides INSTALLED_APPS.
def _start_capture() -> None:
    from flu_django.capture.build import handlers, typos
    from flu_django.capture.orm import hooks
    from flu_django.capture.triggers import building, cursors, migrating

    handlers.connect()
    hooks.install()
    for part in (typos, building, cursors, migrating):
        part.connect()


@cache
def _start_delivery() -> None:
    from django.core.signals import request_finished
    from django.db.backends.signals import connection_created

    from flu_django.consumers.queue import bindings
    from flu_django.db import sqlite
    from flu_django.delivery import process
    from flu_django.signals import connect_first

    bindings.connect()
    connection_created.connect(sqlite.wait_for_writers)
    # For a project without the middleware. Django's own receiver closes the connection that it would ask on.
    connect_first(request_finished, process.sweep)


@cache
def _start_history() -> None:
    from flu_django.history import catching_up, rows

    catching_up.connect()
    rows.connect()


@cache
def _start_replicas() -> None:
    from flu_django.replicas import registry

    registry.connect()


@cache
def _prepare_embedded_worker() -> None:
    keys = getattr(settings, "FLU", None)  # As they are written, since it is for the checks to report a mistake.
    if isinstance(keys, Mapping) and keys.get("EMBEDDED_WORKER"):
        from flu_django.embedded import servers

        servers.connect()
