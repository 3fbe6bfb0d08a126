"""Packages that write in raw SQL, under trigger capture. The test database's own migrate installs the triggers."""

from tests.ecosystem.settings import *  # noqa: F403
from tests.ecosystem.settings import DATABASES, FLU, INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "django.contrib.postgres", "mptt", "psqlextra", "tests.ecosystem.raw_sql"]
DATABASES = {"default": {**DATABASES["default"], "ENGINE": "psqlextra.backend"}}
FLU = {**FLU, "DELIVERY": "outbox", "CAPTURE": "triggers"}
