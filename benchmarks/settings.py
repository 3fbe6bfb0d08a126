"""The shop on PostgreSQL and RabbitMQ. FLU_BENCH_KEYS, in JSON, changes keys of FLU in a child process."""

import json
import os
from urllib.parse import urlsplit

from benchmarks.harness import BROKER_URL
from testproject.settings import *  # noqa: F403

_name = os.environ["FLU_BENCH_NAME"]
_server = urlsplit(os.environ.get("FLU_TEST_POSTGRESQL", "postgresql://postgres@127.0.0.1:5432"))

DEBUG = False
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": _server.hostname,
        "PORT": _server.port,
        "USER": _server.username,
        "PASSWORD": _server.password or "",
        "NAME": _name,
        "TEST": {"NAME": _name},
        "CONN_MAX_AGE": None,
    },
}
FLU = {
    "APPLICATION_NAME": "shop",
    "BROKER_URL": BROKER_URL,
    "EXCHANGE": _name,
    **json.loads(os.environ.get("FLU_BENCH_KEYS", "{}")),
}
