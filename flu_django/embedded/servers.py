"""When the embedded worker starts and stops, under each web server.

Loading the application proves nothing: a master does that before it forks, and so may a command or a Celery worker.
So each hook is on something that only a serving process does.
"""

import asyncio
import sys
import traceback
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

from django.apps import apps
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.servers.basehttp import WSGIServer
from django.core.signals import request_started
from django.utils import autoreload

from flu_django.embedded import worker
from flu_django.forks import find_uwsgi

# A request that is made from inside one of these comes from the project's own code, for example to warm a cache.
_NOT_SERVERS = ("importlib.", "django.core.management", "celery.")


def connect() -> None:
    _start_before(WSGIServer, "serve_forever")
    autoreload.autoreload_started.connect(_watch_for_subscribers)
    if gunicorn := sys.modules.get("gunicorn.workers.base"):
        _start_before(gunicorn.Worker, "notify")  # The heartbeat, with which every kind of worker begins its loop.
    if uvicorn := sys.modules.get("uvicorn.server"):
        _connect_uvicorn(uvicorn.Server)
    if uwsgi := find_uwsgi():
        _connect_uwsgi(uwsgi)
    request_started.connect(_start_on_request)


def _start_before(server: Any, method: str) -> None:
    original = getattr(server, method)

    @wraps(original)
    def start_first(*args: Any, **kwargs: Any) -> Any:
        worker.start()
        return original(*args, **kwargs)

    setattr(server, method, start_first)


@cache
def _connect_uvicorn(server: Any) -> None:
    """After its shutdown, uvicorn lets SIGTERM kill the process, so no exit hook runs."""
    shut_down = server.shutdown

    @wraps(shut_down)
    async def stop_afterwards(*args: Any, **kwargs: Any) -> None:
        try:
            await shut_down(*args, **kwargs)
        finally:
            await asyncio.to_thread(worker.stop)

    server.shutdown = stop_afterwards
    _start_before(server, "main_loop")


def _connect_uwsgi(uwsgi: Any) -> None:
    if uwsgi.worker_id():  # With --lazy-apps the fork is over, and Django is not set up yet.
        _start_before(WSGIHandler, "load_middleware")
        return
    previous: Callable[[], object] = getattr(uwsgi, "post_fork_hook", lambda: None)

    def start_in_worker() -> None:
        previous()
        if uwsgi.worker_id():  # Mules and spoolers are forked too.
            worker.start()

    uwsgi.post_fork_hook = start_in_worker


def _start_on_request(sender: object, **kwargs: Any) -> None:
    """For any other server. The test client has a handler of another class."""
    if worker.of_process.get().has_started:
        return
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    is_served = isinstance(sender, type) and issubclass(sender, WSGIHandler | ASGIHandler)
    if is_served and not any(caller.startswith(_NOT_SERVERS) for caller in callers):
        if uvicorn := sys.modules.get("uvicorn.server"):  # A script may have imported it after Django's setup.
            _connect_uvicorn(uvicorn.Server)
        worker.start()


def _watch_for_subscribers(sender: autoreload.BaseReloader, **kwargs: Any) -> None:
    """`runserver` overlooks a new file, but it does see that the file's folder has changed."""
    folders = {Path(app.path) for app in apps.get_app_configs() if f"{app.name}.subscribers" not in sys.modules}

    def needs_no_reload(file_path: Path, **kwargs: Any) -> bool:
        return file_path in folders and not (file_path / "subscribers.py").exists()

    sender.extra_files.update(folders)
    autoreload.file_changed.connect(needs_no_reload, weak=False)
