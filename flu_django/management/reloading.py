"""`flu consume --reload`: this process watches the code, and a child is an ordinary consumer.

Django's `run_with_reloader` has the child watch. That would not do here: a child with a syntax error dies in
`django.setup()`, which Django forgives only `runserver`, and the parent kills a child that still holds its leases.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from django.apps import apps
from django.utils import autoreload

from flu_django.threads import start_thread

_POLL_SECONDS = 0.5


def is_watcher(wants_reload: bool) -> bool:
    """The child has the same command line."""
    return wants_reload and os.environ.get(autoreload.DJANGO_AUTORELOAD_ENV) != "true"


def end_with_watcher() -> None:
    """For the child. If the watcher is killed, it would go on unseen, and keep its queues from the next consumer."""
    watcher = os.getppid()

    def wait() -> None:
        while os.getppid() == watcher:
            time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    start_thread("flu-reload", wait)


class _Files(autoreload.StatReloader):
    """What `runserver` watches, and the project's other modules, since only the child may have imported them."""

    def __init__(self) -> None:
        super().__init__()
        autoreload.autoreload_started.send_robust(sender=self)  # This adds templates and translations.
        loaded = set(super().watched_files(include_globs=False))
        folders = {path.parent for path in loaded} | {Path(app.path) for app in apps.get_app_configs()}
        # TEMPLATES may name the whole project's folder, in which a log or a database changes all the time.
        for folder in list(self.directory_globs):
            if any(path.is_relative_to(folder) for path in loaded):
                del self.directory_globs[folder]
        standard_library = Path(os.__file__).resolve().parent
        self._own_folders = [
            folder
            for folder in folders
            if not (folder.is_relative_to(standard_library) or {"site-packages", "dist-packages"} & {*folder.parts})
        ]

    def watched_files(self, include_globs: bool = True) -> Iterator[Path]:
        yield from super().watched_files(include_globs)
        folders, seen = list(self._own_folders), set()
        while folders:
            if (folder := folders.pop().resolve()) not in seen:
                seen.add(folder)
                yield from folder.glob("*.py")
                folders += [package.parent for package in folder.glob("*/__init__.py")]

    def times(self) -> dict[Path, float]:
        """Without the hidden files that editors keep beside open ones, and without folders, which change with those."""
        return {path: when for path, when in self.snapshot_files() if not (path.name.startswith(".") or path.is_dir())}


class Watcher:
    def __init__(self, say: Callable[[str], object]) -> None:
        self._say = say
        self._files = _Files()
        # None once it has ended by itself.
        self._child: subprocess.Popen[bytes] | None = None
        self._child_is_ending = self._is_stopping = False

    def run(self) -> None:
        """Until SIGTERM or SIGINT. It then exits as the running child does."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        environment = {**os.environ, autoreload.DJANGO_AUTORELOAD_ENV: "true"}
        while not self._is_stopping:
            times = self._files.times()  # Before the child reads them, so that no edit is missed.
            autoreload.ensure_echo_on()
            self._child = child = subprocess.Popen(autoreload.get_child_arguments(), env=environment)
            self._child_is_ending = False
            try:
                self._await_change(times)
            finally:
                self._end_child()
                code = child.wait()
            if self._is_stopping and self._child and code not in (0, -signal.SIGTERM, -signal.SIGINT):
                sys.exit(code if code > 0 else 128 - code)

    def _await_change(self, times: dict[Path, float]) -> None:
        while not self._is_stopping:
            if changed := self._files.times().items() ^ times.items():
                self._say(f"{min(changed)[0]} changed, reloading.")
                return
            if self._child and self._child.poll() is not None and not self._is_stopping:
                self._child = None
                self._say("The consumer has stopped. It starts again when you change a file.")
            time.sleep(_POLL_SECONDS)

    def _end_child(self) -> None:
        """Only once, since a signal that came after its drain would kill it while it still sends events."""
        if self._child and not self._child_is_ending:
            self._child_is_ending = True
            self._child.terminate()

    def _on_signal(self, number: int, frame: object) -> None:
        if self._is_stopping and self._child:
            self._child.kill()
        self._is_stopping = True
        self._end_child()
