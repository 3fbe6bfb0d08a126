"""One side of the catalogue: its source or its replica."""

import os
import sys

from benchmarks.servers import database_settings

CONTENDER = os.environ["FLU_BENCH_CONTENDER"]
IS_SOURCE = os.environ["FLU_BENCH_SIDE"] == "source"
QUEUE = os.environ["FLU_BENCH_QUEUE"]
_exchange, _broker_url = os.environ["FLU_BENCH_EXCHANGE"], os.environ["FLU_BENCH_BROKER"]

SECRET_KEY = "only-for-benchmarks"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": database_settings(os.environ["FLU_BENCH_NAME"])}
INSTALLED_APPS = ["benchmarks.contenders.catalogue"]

if CONTENDER == "django-cqrs":
    INSTALLED_APPS += ["dj_cqrs"]
    CQRS = {"transport": "dj_cqrs.transport.rabbit_mq.RabbitMQTransport", "url": _broker_url, "exchange": _exchange}
    CQRS |= {} if IS_SOURCE else {"queue": QUEUE}
else:
    sys.modules.update(dict.fromkeys(["opentelemetry", "prometheus_client"]))  # As where they are not installed.
    INSTALLED_APPS += ["flu_django"]
    FLU = {"APPLICATION_NAME": "shop" if IS_SOURCE else "search", "BROKER_URL": _broker_url, "EXCHANGE": _exchange}
    FLU |= {"DELIVERY": "outbox", "MODELS": {"catalogue.Product": {}}} if IS_SOURCE else {}
