"""Ours has its defaults and Django's. Each peer is set up as its manual advises, and keeps its connections."""

import os
import sys

from benchmarks.servers import BROKER_URL, ON_MARIADB, ON_RABBITMQ, database_settings

CONTENDER = os.environ["FLU_BENCH_CONTENDER"]
QUEUE = os.environ["FLU_BENCH_NAME"]
BATCH = int(os.environ["FLU_BENCH_BATCH"]) or None
IS_OURS = CONTENDER.startswith("flu")

SECRET_KEY = "only-for-benchmarks"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": database_settings(QUEUE, on_mariadb=CONTENDER.endswith(ON_MARIADB), kept=not IS_OURS)}
INSTALLED_APPS = ["benchmarks.contenders.jobs"]

if CONTENDER.endswith(ON_MARIADB):
    import pymysql

    pymysql.install_as_MySQLdb()

if IS_OURS:
    sys.modules.update(dict.fromkeys(["opentelemetry", "prometheus_client"]))  # As where they are not installed.
    INSTALLED_APPS += ["flu_django"]
    FLU = {"APPLICATION_NAME": "shop"}
    if CONTENDER.endswith(ON_RABBITMQ):
        FLU |= {"BROKER_URL": BROKER_URL, "EXCHANGE": QUEUE}
elif CONTENDER == "procrastinate":
    INSTALLED_APPS += ["procrastinate.contrib.django"]
else:
    INSTALLED_APPS += ["django_tasks_db"]
    TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
