"""The same tests in another process, since cachalot patches Django by its settings at the start."""

from tests.ecosystem.cached.test_cachalot import *  # noqa: F403
