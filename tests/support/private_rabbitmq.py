"""RabbitMQ nodes of a test's own, on private loopback ports, that it may stop, kill and freeze."""

import contextlib
import os
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import kombu

from tests.support import servers
from tests.support.waiting import wait_until

# The folder of RabbitMQ's own scripts, not of the wrappers that switch to a system user. Erlang must be on PATH.
SCRIPTS = Path(os.environ.get("FLU_TEST_RABBITMQ_SCRIPTS", "/usr/lib/rabbitmq/bin"))


class PrivateRabbitMQ:
    """A context manager that makes nodes. They share a port mapper and a cookie, so they can form a cluster."""

    def __init__(self, folder):
        if not (SCRIPTS / "rabbitmq-server").exists():
            servers.unavailable(f"rabbitmq-server is not in {SCRIPTS}")
        self.folder = folder
        self.nodes = []
        self._epmd_port = servers.free_port()
        self.environment = {
            **os.environ,
            "HOME": str(folder),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self._epmd_port),
        }

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        cookie = self.folder / ".erlang.cookie"
        cookie.write_text(uuid.uuid4().hex)
        cookie.chmod(0o400)
        # Erlang would start one itself, and leave it running.
        self._epmd = subprocess.Popen([shutil.which("epmd")], env=self.environment)
        return self

    def __exit__(self, *exc_info):
        for node in self.nodes:
            node.kill()
        self._epmd.kill()
        self._epmd.wait()

    def node(self, *configuration):
        """A node that is not started yet. `configuration` is further lines of rabbitmq.conf."""
        self.nodes.append(Node(self, f"node{len(self.nodes)}", configuration))
        return self.nodes[-1]

    def cluster(self, size):
        """Started nodes that have found each other."""
        # By peer discovery: a RabbitMQ 4.2 node that was reset and joined by hand forgot its cluster at its next start.
        peers = [f"cluster_formation.classic_config.nodes.{number} = node{number}@localhost" for number in range(size)]
        discovery = "cluster_formation.peer_discovery_backend = classic_config"
        nodes = [self.node(discovery, *peers).start(wait=False) for _ in range(size)]
        for node in nodes:
            wait_until(node.is_up, 300)
        return nodes


class Node:
    def __init__(self, group, name, configuration):
        self.name = f"{name}@localhost"
        self.port = servers.free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        self._process = None
        self._folder = folder = group.folder / name
        folder.mkdir()
        lines = [f"listeners.tcp.1 = 127.0.0.1:{self.port}", "distribution.listener.interface = 127.0.0.1"]
        (folder / "rabbitmq.conf").write_text("\n".join([*lines, *configuration, ""]))
        (folder / "plugins").write_text("[].")
        self._environment = {
            **group.environment,
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(servers.free_port()),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "absent.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 2 +sbwt none +sbwtdcpu none +sbwtdio none",
        }

    def start(self, *, wait=True):
        with (self._folder / "output").open("ab") as output:
            self._process = subprocess.Popen(
                [SCRIPTS / "rabbitmq-server"],
                cwd=self._folder,
                env=self._environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        if wait:
            wait_until(self.is_up, 90)
        return self

    def is_up(self):
        assert self._process.poll() is None, (self._folder / "output").read_text()
        with contextlib.suppress(Exception), kombu.Connection(self.url) as connection:
            return bool(connection.ensure_connection(max_retries=0))
        return False

    def has_saved(self, queue):
        """A new quorum queue's name is saved a second later. A node that is killed sooner loses the queue."""
        return any(queue.encode() in path.read_bytes() for path in self._folder.glob("data/*/quorum/*/names.dets"))

    def control(self, *arguments):
        """Run rabbitmqctl on this node, and return what it prints."""
        command = [SCRIPTS / "rabbitmqctl", "--quiet", "--node", self.name, *arguments]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True, timeout=90)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def stop(self):
        self._process.terminate()  # The script passes it on, and waits.
        self._process.wait(60)

    def kill(self):
        if self._process and self._process.poll() is None:
            self._signal(signal.SIGKILL)
            self._process.wait()

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def _signal(self, number):
        os.killpg(self._process.pid, number)
