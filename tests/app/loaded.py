"""A WSGI application that publishes as it loads, which uWSGI does once, before it forks."""

import flu_django as flu
from testproject.wsgi import application

flu.publish("loaded", {})

__all__ = ["application"]
