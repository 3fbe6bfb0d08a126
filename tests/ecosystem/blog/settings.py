from tests.ecosystem.settings import *  # noqa: F403
from tests.ecosystem.settings import FLU, INSTALLED_APPS

INSTALLED_APPS = [
    *INSTALLED_APPS,
    "wagtail",
    "wagtail.admin",
    "wagtail.search",
    "wagtail.users",
    "taggit",
    "django.contrib.postgres",
    "tests.ecosystem.blog",
]
ROOT_URLCONF = "wagtail.urls"
LANGUAGE_CODE = "en"
WAGTAIL_SITE_NAME = "blog"
WAGTAILADMIN_BASE_URL = "http://testserver"
# The default one needs tables that only its migrations make.
WAGTAILSEARCH_BACKENDS = {"default": {"BACKEND": "wagtail.search.backends.database.fallback"}}
FLU = {**FLU, "MODELS": {"wagtailcore.Page": {}}}
