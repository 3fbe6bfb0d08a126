import base64

from tests.ecosystem.settings import *  # noqa: F403
from tests.ecosystem.settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "modeltranslation", "pgtrigger", "reversion", "taggit", "tests.ecosystem.libraries"]
LANGUAGE_CODE = "en"
LANGUAGES = [("en", "English"), ("de", "German"), ("pt-br", "Brazilian Portuguese")]
SALT_KEY = "only-for-tests"
FIELD_ENCRYPTION_KEY = base64.urlsafe_b64encode(bytes(32))
