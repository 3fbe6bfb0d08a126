"""Real processes, with the running test's database and FLU setting."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from django.conf import settings
from django.db import connections

from tests.support.databases import Router
from tests.support.waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]


class Process(subprocess.Popen):
    def __init__(self, arguments, environment, log, cwd=ROOT):
        self._log = log
        with log.open("wb") as output:
            super().__init__(
                arguments, cwd=cwd, env=environment, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for_output(self, text, timeout=30):
        wait_until(lambda: self.poll() is not None or text in self.output, timeout)
        assert text in self.output, self.output

    def finish(self, code=0, timeout=60):
        """Wait for the exit, check its code, and return the output."""
        assert self.wait(timeout) == code, self.output
        return self.output

    def end(self):
        """Kill it and its children, and print its output for a failing test's report."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        print(f"--- {self.args[1:]!r:.100}\n{self.output[-5000:]}")


class Processes:
    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def python(self, *arguments, flu=None, env=None, **overrides):
        """`flu` changes keys of FLU, and other keywords change other settings."""
        overrides.setdefault("DATABASES", {"default": connections[Router.alias].settings_dict})
        overrides["FLU"] = {**settings.FLU, **(flu or {})}
        environment = {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": "tests.settings",
            "FLU_TEST_SETTINGS": json.dumps(overrides),
            "PYTHONUNBUFFERED": "1",
            **(env or {}),
        }
        log = self._folder / f"process-{len(self._started)}.log"
        self._started.append(Process([sys.executable, *map(str, arguments)], environment, log))
        return self._started[-1]

    def manage(self, *arguments, **options):
        return self.python("manage.py", *arguments, **options)

    def script(self, code, **options):
        preamble = "import django; django.setup()\nimport flu_django as flu\n"
        return self.python("-c", preamble + textwrap.dedent(code), **options)

    def end_all(self):
        for process in self._started:
            process.end()
