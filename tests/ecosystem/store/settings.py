import oscar
from oscar.defaults import *  # noqa: F403

from testproject.settings import MIDDLEWARE as SHOP_MIDDLEWARE
from tests.ecosystem.settings import *  # noqa: F403

INSTALLED_APPS = [*oscar.INSTALLED_APPS, "flu_django"]
MIDDLEWARE = [*SHOP_MIDDLEWARE, "oscar.apps.basket.middleware.BasketMiddleware"]
ROOT_URLCONF = "tests.ecosystem.store.urls"
SITE_ID = 1
HAYSTACK_CONNECTIONS = {"default": {"ENGINE": "haystack.backends.simple_backend.SimpleEngine"}}
