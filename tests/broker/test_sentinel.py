"""A Redis and a Sentinel of the test's own."""

import contextlib
import signal

import pytest

import flu_django as flu
from flu_django.broker.publisher import Publisher
from flu_django.conf import get_settings
from flu_django.events import wire


@pytest.mark.timeout(60)
@pytest.mark.parametrize("given", [{}, {"sentinel_kwargs": {"client_name": "shop"}}], ids=["plain", "own options"])
def test_sentinel_delivers_and_no_frozen_server_holds_the_publisher(
    database, start_redis, use_broker, configure, given
):
    master = start_redis('save ""')
    sentinel = start_redis(f"sentinel monitor main 127.0.0.1 {master.port} 1", "--sentinel")
    broker = use_broker(f"redis://127.0.0.1:{master.port}/0", removed=False)
    options = {"transport_options": {"master_name": "main", **given}}
    configure(BROKER_URL=f"sentinel://127.0.0.1:{sentinel.port}/0", BROKER_OPTIONS=options, TIMEOUT=10)
    flu.publish("through the sentinel", {})
    assert broker.names(1) == ["through the sentinel"]

    configure(TIMEOUT=0.2)
    for frozen in (master, sentinel):
        frozen.send_signal(signal.SIGSTOP)
        with contextlib.closing(Publisher(get_settings())) as publisher:
            assert publisher.publish([wire.encode("lost", "manual", "shop", {}, {})]).outage
        frozen.send_signal(signal.SIGCONT)
