from tests.ecosystem.settings import *  # noqa: F403
from tests.ecosystem.settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "cachalot", "tests.ecosystem.cached"]
# So it learns of a write only from Django's own statements.
CACHALOT_INVALIDATE_RAW = False
