"""What the demo and the shop say about their broker."""

from flu_django.broker.errors import display_url
from flu_django.conf import get_settings

_RABBITMQ = "amqp://guest:guest@localhost//"


def describe_broker() -> str:
    if (settings := get_settings()).in_database:
        return "There is no broker: the queues are rows in the shop's own database."
    return f"The broker is {display_url(settings.broker_urls[0])}."


def suggest_rabbitmq(target: str) -> str:
    """Empty if there is a broker already. `target` is the one of the Makefile."""
    if not get_settings().in_database:
        return ""
    return (
        f'RabbitMQ is one more line in the settings, FLU["BROKER_URL"] = "{_RABBITMQ}". To try it here:\n'
        f"    FLU_BROKER_URL={_RABBITMQ} make {target}\n"
    )
