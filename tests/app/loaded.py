"""A WSGI application that publishes as it loads, which uWSGI does once, before it forks."""

import threading

from django.db import connections

import flu_django as flu
from testproject.wsgi import application

flu.publish("loaded", {})
opened = sum(each.connection is not None for each in connections.all())
print(f"Loaded with {threading.active_count()} threads and {opened} database connections.", flush=True)

__all__ = ["application"]
