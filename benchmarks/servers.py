"""Where the benchmarks find PostgreSQL and RabbitMQ. The peers' environments import this too."""

import os
from urllib.parse import urlsplit

BROKER_URL = os.environ.get("FLU_TEST_RABBITMQ", "amqp://guest:guest@127.0.0.1:5672//")
POSTGRESQL_URL = os.environ.get("FLU_TEST_POSTGRESQL", "postgresql://postgres@127.0.0.1:5432")


def database_settings(name: str) -> dict[str, object]:
    server = urlsplit(POSTGRESQL_URL)
    return {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": server.hostname,
        "PORT": server.port,
        "USER": server.username,
        "PASSWORD": server.password or "",
        "NAME": name,
        "CONN_MAX_AGE": None,
    }
