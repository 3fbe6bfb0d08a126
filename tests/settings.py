"""The shop's settings, with a database of each kind under a name that no other run has."""

import gc
import json
import os
import tempfile
import uuid
from pathlib import Path

import pymysql

from testproject.settings import *  # noqa: F403
from testproject.settings import INSTALLED_APPS
from tests.support import servers

# Until the apps are loaded. Tests start hundreds of processes, which would spend much of that time collecting.
GC_THRESHOLD = gc.get_threshold()
gc.set_threshold(1_000_000)
pymysql.install_as_MySQLdb()

DEBUG = False
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "testserver"]
ROOT_URLCONF = "tests.app.urls"
# Without the shop's own consumers, so that each test has only the queues that it subscribes to.
INSTALLED_APPS = [app for app in INSTALLED_APPS if app not in ("testproject.reports", "testproject.storefront")]
INSTALLED_APPS += ["django.contrib.postgres", "rest_framework", "rest_framework.authtoken", "tests.app"]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
DATABASE_ROUTERS = ["tests.support.databases.Router"]
FLU = {"APPLICATION_NAME": "shop", "BROKER_URL": "memory://"}


def _sqlite(name):
    path = str(Path(tempfile.gettempdir()) / f"{name}.sqlite3")
    options = {"transaction_mode": "IMMEDIATE", "timeout": 30, "init_command": "PRAGMA synchronous=OFF"}
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": path, "TEST": {"NAME": path}, "OPTIONS": options}


if overrides := os.environ.get("FLU_TEST_SETTINGS"):  # In a process that a test started.
    globals().update(json.loads(overrides))
else:
    _name = f"flu_test_{uuid.uuid4().hex[:12]}"
    DATABASES = {
        "default": servers.database_settings("postgresql", _name) if servers.is_up("postgresql") else _sqlite(_name),
        "sqlite": _sqlite(f"{_name}_other"),
    }
    if servers.is_up("mariadb"):
        DATABASES["mariadb"] = servers.database_settings("mariadb", _name)
