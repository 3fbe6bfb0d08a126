import pytest

from tests.consumers.conftest import consumers, make_consumers  # noqa: F401 (fixtures)


@pytest.fixture(autouse=True)
def history(configure):
    configure(HISTORY_DAYS=30, TIMEOUT=10)
