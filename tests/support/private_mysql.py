"""A MySQL server on a private loopback port. As a program, this runs a command with it in MariaDB's place."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pymysql

from tests.support import servers
from tests.support.waiting import wait_until


@contextlib.contextmanager
def private_mysql():
    """Starts the first `mysqld` on PATH, and gives its URL."""
    port = servers.free_port()
    with tempfile.TemporaryDirectory(prefix="flu-server-") as folder:
        log = Path(folder) / "output"
        # Without --no-defaults it would read the files of the machine's MariaDB.
        mysqld = ["mysqld", "--no-defaults", f"--datadir={folder}/data", f"--log-error={log}"]
        if os.geteuid() == 0:
            mysqld.append("--user=root")
        assert subprocess.run([*mysqld, "--initialize-insecure"], timeout=120).returncode == 0, log.read_text()
        network = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket", "--mysqlx=OFF"]
        process = subprocess.Popen([*mysqld, *network, "--skip-log-bin", "--innodb-flush-log-at-trx-commit=0"])

        def is_up():
            assert process.poll() is None, log.read_text()
            with (
                contextlib.suppress(pymysql.OperationalError),
                pymysql.connect(host="127.0.0.1", port=port, user="root"),
            ):
                return True
            return False

        try:
            wait_until(is_up, 60)
            yield f"mysql://root@127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the server is stopped then too.
    with private_mysql() as url:
        sys.exit(subprocess.run(sys.argv[1:], env={**os.environ, "FLU_TEST_MARIADB": url}).returncode)
