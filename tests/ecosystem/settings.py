"""What the projects share: the suite's databases, built straight from the models, and none of its apps."""

from tests.settings import *  # noqa: F403
from tests.settings import DATABASES

INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "flu_django"]
MIDDLEWARE = []
ROOT_URLCONF = None

for _database in DATABASES.values():
    _database["TEST"]["MIGRATE"] = False
