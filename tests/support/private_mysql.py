"""A MySQL server on a private loopback port. As a program, this runs a command with it in MariaDB's place."""

import os
import signal
import subprocess
import sys

import pymysql

from tests.support.private_database import PrivateDatabase


class MySQLFamily(PrivateDatabase):
    """What MySQL and MariaDB have in common."""

    login = {"ENGINE": "django.db.backends.mysql", "USER": "root", "NAME": "flu"}
    refusal = pymysql.OperationalError

    def __init__(self, folder):
        super().__init__(folder)
        # Without --no-defaults it would read the files of the machine's MariaDB.
        self.file_options = ["--no-defaults", f"--datadir={folder}/data"]
        # A server that starts deletes all temporary tables in this folder, which can crash another that shares it.
        self.file_options.append(f"--tmpdir={folder}")
        if os.geteuid() == 0:
            self.file_options.append("--user=root")
        (folder / "start.sql").write_text("CREATE DATABASE IF NOT EXISTS flu CHARACTER SET utf8mb4;\n")
        self.server_options = [
            *self.file_options,
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            f"--socket={folder}/socket",
            f"--init-file={folder}/start.sql",
            "--skip-log-bin",
        ]

    def connect(self):
        return pymysql.connect(host="127.0.0.1", port=self.port, user="root", database="flu", autocommit=True)


class PrivateMySQL(MySQLFamily):
    """The first `mysqld` on PATH. It is fast rather than durable."""

    def install_command(self):
        return ["mysqld", *self.file_options, "--initialize-insecure"]

    def server_command(self):
        return ["mysqld", *self.server_options, "--mysqlx=OFF", "--innodb-flush-log-at-trx-commit=0"]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the server is stopped then too.
    with PrivateMySQL.running() as server:
        url = f"mysql://root@127.0.0.1:{server.port}"
        sys.exit(subprocess.run(sys.argv[1:], env={**os.environ, "FLU_TEST_MARIADB": url}).returncode)
