"""Ways to break the product on purpose, each named for the count that the checker must then raise."""

import random


def _lose() -> None:
    """The relay deletes rows without having sent them."""
    from flu_django.broker.links import AmqpLink

    send = AmqpLink.send

    def send_most(link, messages, settle):
        if len(messages) > 1:
            settle(messages[0], None)
            messages = messages[1:]
        send(link, messages, settle)

    AmqpLink.send = send_most


def _invent() -> None:
    """Events are sent as they are made, without regard for the transaction."""
    from flu_django.delivery import direct, outbox

    outbox.store = lambda connection, messages: direct.send(messages)


def _reorder() -> None:
    """The relay sends each batch backwards."""
    from flu_django.broker.publisher import Publisher

    publish = Publisher.publish
    Publisher.publish = lambda publisher, messages: publish(publisher, messages[::-1])


def _handle_twice() -> None:
    """The inbox remembers nothing, and the relay repeats itself as it would after a crash."""
    from flu_django.consumers import inbox
    from flu_django.delivery.outbox_table import OutboxTable

    delete = OutboxTable.delete
    inbox.claim = lambda *arguments: True
    OutboxTable.delete = lambda table, ids: random.random() < 0.5 or delete(table, ids)


KINDS = {"lost": _lose, "phantom": _invent, "reordered": _reorder, "twice_handled": _handle_twice}
