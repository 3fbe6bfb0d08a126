"""EMBEDDED_WORKER: `servers.py` finds out that this process serves the web, and `worker.py` then runs the handlers."""
