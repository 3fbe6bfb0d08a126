"""Each peer is set up as its README advises. It imports nothing of ours unless it is one of ours."""

import os
import sys

from benchmarks.servers import ON_MARIADB, database_settings

CONTENDER = os.environ["FLU_BENCH_CONTENDER"]
EXCHANGE = os.environ["FLU_BENCH_NAME"]
BROKER_URL = os.environ["FLU_BENCH_BROKER"]

SECRET_KEY = "only-for-benchmarks"
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "benchmarks.contenders.app.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": database_settings(EXCHANGE, on_mariadb=CONTENDER.endswith(ON_MARIADB))}
INSTALLED_APPS = ["benchmarks.contenders.app"]

if CONTENDER.endswith(ON_MARIADB):
    import pymysql

    pymysql.install_as_MySQLdb()

if CONTENDER.startswith("flu"):
    sys.modules.update(dict.fromkeys(["opentelemetry", "prometheus_client"]))  # As where they are not installed.
    INSTALLED_APPS += ["flu_django"]
    MIDDLEWARE = ["flu_django.middleware.FluMiddleware"]
    FLU = {"APPLICATION_NAME": "shop", "BROKER_URL": BROKER_URL, "EXCHANGE": EXCHANGE}
    _words = set(CONTENDER.split())
    FLU["DELIVERY"] = "outbox" if _words & {"outbox", "triggers"} else "direct"
    FLU["CAPTURE"] = "triggers" if "triggers" in _words else "orm"
    FLU["HISTORY_DAYS"] = 30 if "history" in _words else 0
    FLU["BROKER_URL"] = "memory://" if "memory" in _words else BROKER_URL
    FLU["MODELS"] = {} if "idle" in _words else {"app.Item": {}}
elif CONTENDER == "django-cqrs":
    INSTALLED_APPS += ["dj_cqrs"]
    CQRS = {"transport": "dj_cqrs.transport.rabbit_mq.RabbitMQTransport", "url": BROKER_URL, "exchange": EXCHANGE}
elif CONTENDER == "django-pghistory":
    INSTALLED_APPS += ["pghistory", "pgtrigger"]
    PGTRIGGER_INSTALL_ON_MIGRATE = True  # The app has no migrations to hold them.
elif CONTENDER in ("django-simple-history", "django-auditlog"):
    _app = "auditlog" if CONTENDER == "django-auditlog" else "simple_history"
    INSTALLED_APPS += ["django.contrib.contenttypes", "django.contrib.auth", _app]
    # The app has no migrations, and its history refers to users, so all tables are made together.
    MIGRATION_MODULES = dict.fromkeys(["contenttypes", "auth", "auditlog"])
elif CONTENDER == "django-jaiminho":
    INSTALLED_APPS += ["jaiminho"]
    JAIMINHO_CONFIG = {"PUBLISH_STRATEGY": "keep-order", "DELETE_AFTER_SEND": True}
elif CONTENDER == "django-celery-outbox":
    INSTALLED_APPS += ["django_celery_outbox"]
    CELERY_OUTBOX_APP = "benchmarks.contenders.app.publishing.celery_app"
