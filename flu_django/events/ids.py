"""Ids for events and scopes: UUIDv7."""

import os
import sys
import threading

if sys.version_info >= (3, 14):
    from uuid import uuid7

    def new_id() -> str:
        return str(uuid7())

else:
    from uuid_utils import reseed_rng, uuid7

    _seeded = threading.local()

    def new_id() -> str:
        # Each thread has a generator, which a child inherits. The library's own hook misses a fork by uWSGI.
        if getattr(_seeded, "pid", None) != (pid := os.getpid()):
            reseed_rng()
            _seeded.pid = pid
        return str(uuid7())
