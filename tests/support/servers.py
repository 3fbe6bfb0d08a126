"""The local servers that tests use. Each address can be changed in the environment."""

import contextlib
import os
import secrets
import socket
from functools import cache
from urllib.parse import urlsplit

URLS = {
    "postgresql": os.environ.get("FLU_TEST_POSTGRESQL", "postgresql://postgres@127.0.0.1:5432"),
    "mariadb": os.environ.get("FLU_TEST_MARIADB", "mysql://root@127.0.0.1:3306"),
    "rabbitmq": os.environ.get("FLU_TEST_RABBITMQ", "amqp://guest:guest@127.0.0.1:5672//"),
    "redis": os.environ.get("FLU_TEST_REDIS", "redis://127.0.0.1:6379/0"),
}


@cache
def is_up(server):
    url = urlsplit(URLS[server])
    try:
        socket.create_connection((url.hostname, url.port), timeout=2).close()
    except OSError:
        return False
    return True


def unavailable(reason):
    """Skip the test, except under CI, where everything must be there."""
    import pytest  # Not at the top, since every process that a test starts reads this module.

    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(server):
    if not is_up(server):
        unavailable(f"{server} is not listening at {urlsplit(URLS[server]).netloc.rpartition('@')[2]}")
    return URLS[server]


def database_settings(server, name):
    url = urlsplit(URLS[server])
    return {
        "ENGINE": f"django.db.backends.{url.scheme}",
        "HOST": url.hostname,
        "PORT": url.port,
        "USER": url.username,
        "PASSWORD": url.password or "",
        "NAME": name,
        "TEST": {"NAME": name, "CHARSET": "utf8mb4" if server == "mariadb" else None},
    }


def free_port():
    """Below the ports of outgoing connections, one of which could take it while its server is down."""
    while True:
        port = 10_000 + secrets.randbelow(22_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
