"""A PostgreSQL server and a PgBouncer of a test's own, on private loopback ports."""

import contextlib
import os
import signal
import socket

import psycopg

from tests.support import servers
from tests.support.private_database import PrivateDatabase, server_folder, start_program
from tests.support.waiting import wait_until

# Neither server runs as root.
_USER = "nobody" if os.geteuid() == 0 else None


class PrivatePostgreSQL(PrivateDatabase):
    login = {"ENGINE": "django.db.backends.postgresql", "USER": "postgres", "NAME": "postgres"}
    refusal = psycopg.OperationalError
    # An immediate shutdown. SIGKILL would leave the server's children running.
    crash_signal = signal.SIGQUIT
    system_user = _USER

    @property
    def dsn(self):
        return f"host=127.0.0.1 port={self.port} user=postgres dbname=postgres connect_timeout=5"

    def install_command(self):
        return ["initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "-N"]

    def server_command(self):
        return ["postgres", "-D", "data", "-p", str(self.port), "-h", "127.0.0.1", "-k", ""]

    def connect(self):
        return psycopg.connect(self.dsn, autocommit=True)


private_postgresql = PrivatePostgreSQL.running


@contextlib.contextmanager
def pgbouncer(database):
    """In transaction mode, with one server connection for all clients. Gives the database's settings through it."""
    port = servers.free_port()
    target = f"host={database['HOST']} port={database['PORT']} user={database['USER']}"
    if database["PASSWORD"]:
        target += f" password={database['PASSWORD']}"
    with server_folder(_USER) as folder:
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = {target}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        process = start_program(["pgbouncer", "pgbouncer.ini"], folder, _USER)
        try:
            wait_until(lambda: _listens(port))
            yield {**database, "HOST": "127.0.0.1", "PORT": port, "DISABLE_SERVER_SIDE_CURSORS": True}
        finally:
            process.kill()
            process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
