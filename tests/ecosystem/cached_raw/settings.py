from tests.ecosystem.settings import *  # noqa: F403
from tests.ecosystem.settings import INSTALLED_APPS

# Here cachalot patches Django first, and also looks at every raw statement, which is its default.
INSTALLED_APPS = ["cachalot", *INSTALLED_APPS, "tests.ecosystem.cached"]
CACHALOT_INVALIDATE_RAW = True
