"""Ids for events and scopes: UUIDv7."""

import hashlib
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


def derived_id(microseconds: int, source: bytes) -> str:
    """The id for this time, with a digest of `source` in the place of the random bits."""
    milliseconds, rest = divmod(microseconds, 1000)
    start, digest = f"{milliseconds:012x}", hashlib.blake2b(source, digest_size=8).hexdigest()
    variant = "89ab"[int(digest[0], 16) % 4]
    return f"{start[:8]}-{start[8:]}-7{rest * 4096 // 1000:03x}-{variant}{digest[1:4]}-{digest[4:]}"
