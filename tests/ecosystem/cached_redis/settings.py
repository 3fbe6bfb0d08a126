"""Two caches of queries, both told to keep every table's in a Redis that all processes share."""

import os
import uuid

from tests.ecosystem.settings import *  # noqa: F403
from tests.ecosystem.settings import INSTALLED_APPS
from tests.support import servers

PREFIX = os.environ.setdefault("FLU_TEST_CACHE_PREFIX", f"flu-test-{uuid.uuid4().hex[:12]}")

INSTALLED_APPS = [*INSTALLED_APPS, "cachalot", "cacheops"]
CACHES = {
    "default": {
        "BACKEND": "django.core.cache.backends.redis.RedisCache",
        "LOCATION": servers.URLS["redis"],
        "KEY_PREFIX": PREFIX,
    }
}
CACHEOPS_REDIS = servers.URLS["redis"]
CACHEOPS = {"*.*": {"ops": "all", "timeout": 600}}
CACHEOPS_PREFIX = lambda query: f"{PREFIX}:"  # noqa: E731
