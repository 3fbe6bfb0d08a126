"""A PostgreSQL server and a PgBouncer of a test's own, on private loopback ports."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support import servers
from tests.support.waiting import wait_until

# Neither server runs as root.
_USER = "nobody" if os.geteuid() == 0 else None


def _find(program):
    folders = [os.environ["PATH"], "/usr/sbin", *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))]
    return shutil.which(program, path=os.pathsep.join(folders)) or servers.unavailable(f"{program} is not installed")


@contextlib.contextmanager
def _folder():
    with tempfile.TemporaryDirectory(prefix="flu-server-") as folder:
        if _USER:
            shutil.chown(folder, _USER)
        yield Path(folder)


def _start(command, folder):
    with (folder / "output").open("ab") as output:
        return subprocess.Popen(command, user=_USER, cwd=folder, stdout=output, stderr=subprocess.STDOUT)


class PrivatePostgreSQL:
    def __init__(self, folder):
        self._folder = folder
        self._process = None
        self.port = servers.free_port()
        self.dsn = f"host=127.0.0.1 port={self.port} user=postgres dbname=postgres connect_timeout=5"
        self.settings = {
            "ENGINE": "django.db.backends.postgresql",
            "HOST": "127.0.0.1",
            "PORT": self.port,
            "USER": "postgres",
            "NAME": "postgres",
        }

    def start(self):
        options = ["-D", "data", "-p", str(self.port), "-h", "127.0.0.1", "-k", ""]
        self._process = _start([_find("postgres"), *options], self._folder)
        wait_until(self._is_up, 60)

    def crash(self):
        """An immediate shutdown: no checkpoint, and a recovery at the next start."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(60)

    def _is_up(self):
        assert self._process.poll() is None, (self._folder / "output").read_text()
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.dsn):
            return True
        return False


@contextlib.contextmanager
def private_postgresql():
    with _folder() as folder:
        initdb = _start([_find("initdb"), "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "-N"], folder)
        assert initdb.wait(60) == 0, (folder / "output").read_text()
        server = PrivatePostgreSQL(folder)
        try:
            server.start()
            yield server
        finally:
            server.crash()


@contextlib.contextmanager
def pgbouncer(database):
    """In transaction mode, with one server connection for all clients. Gives the database's settings through it."""
    port = servers.free_port()
    target = f"host={database['HOST']} port={database['PORT']} user={database['USER']}"
    if database["PASSWORD"]:
        target += f" password={database['PASSWORD']}"
    with _folder() as folder:
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = {target}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        process = _start([_find("pgbouncer"), "pgbouncer.ini"], folder)
        try:
            wait_until(lambda: _listens(port))
            yield {**database, "HOST": "127.0.0.1", "PORT": port, "DISABLE_SERVER_SIDE_CURSORS": True}
        finally:
            process.kill()
            process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
