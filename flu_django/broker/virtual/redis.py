"""Reading a queue on Redis. kombu would keep a dead consumer's messages for an hour, and forget whose they were."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from flu_django.broker.protocol import Delivery
from flu_django.broker.virtual.holding import REDELIVERED, Holder
from flu_django.broker.virtual.queues import VirtualQueue, delivery_of


class RedisQueue(VirtualQueue):
    def depth(self) -> int:
        self._holder.restore()
        return int(self._channel._size(self.name))

    def peek(self, prefetch: int) -> bytes | None:
        self._recover()
        firsts = (self._client.lindex(key, -1) for key in self._lists)
        return next((self._read(b"", first).body for first in firsts if first is not None), None)

    def consume(self, priority: int, prefetch: int, batch: int) -> None:
        if not self.consuming:
            self._recover()
            self._holder.join()
        super().consume(priority, prefetch, batch)

    def ack(self, deliveries: Collection[Delivery]) -> None:
        self._holder.ack(self._let_go(deliveries))

    def give_back(self, deliveries: Sequence[Delivery]) -> None:
        self._holder.give_back(self._let_go(deliveries))

    def start_over(self) -> None:
        if self.consuming or self._unacked:
            self.consuming = False
            self._unacked.clear()
            self._holder.leave()

    def _take(self, count: int) -> list[Delivery]:
        if not (self.consuming or self._unacked):
            return []
        taken = self._holder.take(count)
        self._unacked |= dict.fromkeys(receipt for receipt, _ in taken)
        return [self._read(receipt, stored) for receipt, stored in taken]

    def _let_go(self, deliveries: Collection[Delivery]) -> list[bytes]:
        for delivery in deliveries:
            del self._unacked[delivery.receipt]
        return [delivery.receipt for delivery in deliveries]

    def _read(self, receipt: bytes, stored: bytes) -> Delivery:
        try:
            payload = json.loads(stored)
            return delivery_of(self._channel.Message(payload, self._channel), receipt, REDELIVERED in payload)
        except Exception:  # kombu did not write it. It is passed on to be parked, or it would block the queue.
            return Delivery(receipt, "", stored, False, {})

    def _recover(self) -> None:
        """The caller has an ordered queue's lease, so whoever holds its messages is dead or must stop."""
        if self._options.ordered:
            self._holder.evict_all()
        else:
            self._holder.restore()
        self._restore_kombus_unacked()

    def _restore_kombus_unacked(self) -> None:
        """What a consumer of an earlier release held at its death. It is routed anew, as it names no queue."""
        channel = self._channel
        prefix = channel.global_keyprefix
        for tag in self._client.zrevrange(prefix + channel.unacked_index_key, 0, -1):
            if entry := self._client.hget(prefix + channel.unacked_key, tag):
                _, exchange, routing_key = json.loads(entry)
                if exchange and exchange not in channel.state.exchanges:
                    channel.exchange_declare(exchange, "topic")  # It only tells this channel the exchange's type.
                if self.name in channel._lookup(exchange, routing_key):
                    channel.qos.restore_by_tag(tag)

    def _open_channel(self) -> None:
        import redis  # It is an extra.

        super()._open_channel()
        channel = self._channel
        # kombu's own client adds `global_keyprefix` only for some commands, and only to the first key of a script.
        self._client: Any = redis.Redis(connection_pool=channel.pool)
        prefix = channel.global_keyprefix
        self._lists = [prefix + channel._q_for_pri(self.name, step) for step in channel.priority_steps]
        self._holder = Holder(self._client, prefix, self.name, self._lists)
        # Each declaration counts the queue. kombu does so in a transaction, which a Redis with full memory refuses.
        channel._size = lambda queue: sum(map(self._client.llen, self._lists))
