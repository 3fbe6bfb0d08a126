"""A small shop, used by the demo, the tests and the benchmarks."""

from testproject.celery import app as celery_app

__all__ = ["celery_app"]
