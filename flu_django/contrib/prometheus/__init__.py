"""Prometheus metrics."""

from flu_django.contrib.prometheus.activity import connect
from flu_django.contrib.prometheus.exposition import metrics, serve
from flu_django.contrib.prometheus.status import StatusCollector

__all__ = ["StatusCollector", "connect", "metrics", "serve"]
