"""Where the benchmarks find their servers. The peers' environments import this too."""

import os
from urllib.parse import urlsplit

BROKER_URL = os.environ.get("FLU_TEST_RABBITMQ", "amqp://guest:guest@127.0.0.1:5672//")
POSTGRESQL_URL = os.environ.get("FLU_TEST_POSTGRESQL", "postgresql://postgres@127.0.0.1:5432")
MARIADB_URL = os.environ.get("FLU_TEST_MARIADB", "mysql://root@127.0.0.1:3306")
# A contender whose name ends so has its database there.
ON_MARIADB = " on MariaDB"
ON_RABBITMQ = " on RabbitMQ"


def database_settings(name: str, *, on_mariadb: bool = False, kept: bool = True) -> dict[str, object]:
    """Unless connections are `kept`, Django closes them as it does by default."""
    server = urlsplit(MARIADB_URL if on_mariadb else POSTGRESQL_URL)
    return {
        "ENGINE": "django.db.backends.mysql" if on_mariadb else "django.db.backends.postgresql",
        "HOST": server.hostname,
        "PORT": server.port,
        "USER": server.username,
        "PASSWORD": server.password or "",
        "NAME": name,
        "CONN_MAX_AGE": None if kept else 0,
    }
