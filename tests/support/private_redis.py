"""A Redis, or a Sentinel, of a test's own."""

import contextlib
import shutil
import subprocess

import pytest
import redis

from tests.support import servers
from tests.support.waiting import wait_until


@pytest.fixture
def start_redis(tmp_path):
    program = shutil.which("redis-server") or servers.unavailable("redis-server is not installed")
    started = []

    def answers(port):
        with contextlib.suppress(redis.ConnectionError), redis.Redis("127.0.0.1", port) as client:
            return client.ping()

    def start(configuration, *arguments):
        port = servers.free_port()
        (path := tmp_path / f"{port}.conf").write_text(
            f"bind 127.0.0.1\nport {port}\ndir {tmp_path}\n{configuration}\n"
        )
        started.append(process := subprocess.Popen([program, path, *arguments], stdout=subprocess.DEVNULL))
        process.port = port
        wait_until(lambda: answers(port))
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()
