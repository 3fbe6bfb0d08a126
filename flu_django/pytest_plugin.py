"""pytest loads this in every run, so it imports nothing until a test asks for the fixture."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from flu_django.testing import CapturedEvents


@pytest.fixture
def flu_events() -> Iterator["CapturedEvents"]:
    """A live list of the events that this test would publish. None reaches a broker."""
    from flu_django.testing import capture

    with capture() as events:
        yield events
