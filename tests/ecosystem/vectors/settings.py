from tests.ecosystem.settings import *  # noqa: F403
from tests.ecosystem.settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "tests.ecosystem.vectors"]
# On a private server, whose address conftest.py adds.
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "TEST": {"NAME": "vectors", "MIGRATE": False}}}
