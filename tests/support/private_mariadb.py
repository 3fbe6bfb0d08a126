"""A MariaDB server of a test's own, on a private loopback port. What it has committed outlives a crash."""

from tests.support.private_mysql import MySQLFamily


class PrivateMariaDB(MySQLFamily):
    def install_command(self):
        # By default root may log in through the Unix socket alone.
        return ["mariadb-install-db", *self.file_options, "--auth-root-authentication-method=normal", "--skip-test-db"]

    def server_command(self):
        # In UTC, so that now() can be compared with the times that Django stores.
        return ["mariadbd", *self.server_options, "--innodb-flush-log-at-trx-commit=1", "--default-time-zone=+00:00"]


private_mariadb = PrivateMariaDB.running
