"""What the private database servers share: a folder, a loopback port, and a process that may be crashed."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path

from tests.support import servers
from tests.support.waiting import wait_until


def find_program(program):
    folders = [os.environ["PATH"], "/usr/sbin", *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))]
    return shutil.which(program, path=os.pathsep.join(folders)) or servers.unavailable(f"{program} is not installed")


@contextlib.contextmanager
def server_folder(user):
    with tempfile.TemporaryDirectory(prefix="flu-server-") as folder:
        if user:
            shutil.chown(folder, user)
        yield Path(folder)


def start_program(command, folder, user):
    program, *arguments = command
    with (folder / "output").open("ab") as output:
        return subprocess.Popen(
            [find_program(program), *arguments], user=user, cwd=folder, stdout=output, stderr=subprocess.STDOUT
        )


class PrivateDatabase(ABC):
    # Django's settings, but for the address.
    login: dict[str, str]
    # What the driver raises while the server is not up.
    refusal: type[Exception]
    crash_signal = signal.SIGKILL
    system_user = None

    def __init__(self, folder):
        self.folder = folder
        self.port = servers.free_port()
        self.settings = {**self.login, "HOST": "127.0.0.1", "PORT": self.port}
        self._process = None

    @classmethod
    @contextlib.contextmanager
    def running(cls):
        with server_folder(cls.system_user) as folder:
            server = cls(folder)
            installer = start_program(server.install_command(), folder, cls.system_user)
            assert installer.wait(120) == 0, server._output()
            try:
                server.start()
                yield server
            finally:
                server.crash()

    @abstractmethod
    def install_command(self):
        """Makes the data directory."""

    @abstractmethod
    def server_command(self):
        """Runs the server in the foreground."""

    @abstractmethod
    def connect(self):
        """A connection of the driver's own, in autocommit."""

    def start(self):
        self._process = start_program(self.server_command(), self.folder, self.system_user)
        wait_until(self._is_up, 60)

    def crash(self):
        """No checkpoint, and a recovery at the next start."""
        if self._process:
            self._process.send_signal(self.crash_signal)
            self._process.wait(60)

    def rows(self, sql):
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.execute(sql)
            return list(cursor.fetchall())

    def _is_up(self):
        assert self._process.poll() is None, self._output()
        with contextlib.suppress(self.refusal), self.connect():
            return True
        return False

    def _output(self):
        return (self.folder / "output").read_text()
