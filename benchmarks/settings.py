"""The shop on PostgreSQL and RabbitMQ. FLU_BENCH_KEYS, in JSON, changes keys of FLU in a child process."""

import json
import os
import sys

from benchmarks.servers import BROKER_URL, database_settings
from testproject.settings import *  # noqa: F403
from testproject.settings import INSTALLED_APPS

# As where these extras are not installed.
sys.modules.update(dict.fromkeys(["opentelemetry", "prometheus_client"]))

_name = os.environ["FLU_BENCH_NAME"]

DEBUG = False
ALLOWED_HOSTS = ["testserver"]
INSTALLED_APPS = [app for app in INSTALLED_APPS if app not in ("testproject.reports", "testproject.storefront")]
DATABASES = {"default": database_settings(_name, kept=False)}
DATABASE_ROUTERS = []
FLU = {"APPLICATION_NAME": "shop", "BROKER_URL": BROKER_URL, "EXCHANGE": _name}
FLU |= json.loads(os.environ.get("FLU_BENCH_KEYS", "{}"))
