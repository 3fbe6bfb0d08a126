"""Databases with no tables, for the processes that a test starts. The suite's own connections never see them."""

import uuid

import psycopg
import pymysql

from tests.support import servers


class ScratchDatabase:
    def __init__(self, server):
        self.server, self.name = server, f"flu_test_{uuid.uuid4().hex[:12]}"
        self.settings = servers.database_settings(server, self.name)
        self.on_server(f"CREATE DATABASE {self.name} {'CHARACTER SET utf8mb4' if server == 'mariadb' else ''}")

    def remove(self):
        self.on_server(f"DROP DATABASE {self.name} {'WITH (FORCE)' if self.server == 'postgresql' else ''}")

    def on_server(self, statement):
        """Run a statement from outside this database."""
        address = {key.lower(): self.settings[key] for key in ("HOST", "PORT", "USER", "PASSWORD")}
        if self.server == "postgresql":
            connection = psycopg.connect(**address, dbname="postgres", autocommit=True)
        else:
            connection = pymysql.connect(**address)
        with connection, connection.cursor() as cursor:
            cursor.execute(statement)
