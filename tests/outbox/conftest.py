import pytest


@pytest.fixture
def broker(rabbit, configure):
    """RabbitMQ, under outbox delivery."""
    configure(DELIVERY="outbox", TIMEOUT=10)
    return rabbit
