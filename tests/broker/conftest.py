from tests.consumers.conftest import make_consumers  # noqa: F401 (a fixture)
