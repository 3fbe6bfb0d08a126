"""The soak's servers and processes. All of them are its own, and listen on loopback."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import kombu
from amqp.exceptions import NotFound

from benchmarks.harness import ROOT, wait_for, wait_while_moving
from benchmarks.soak.changes import Delivery
from benchmarks.soak.sabotage import OF_REPLICA
from tests.support.private_database import PrivateDatabase
from tests.support.private_mariadb import private_mariadb
from tests.support.private_postgresql import private_postgresql
from tests.support.private_rabbitmq import Node, PrivateRabbitMQ
from tests.support.proxy import Proxy

DATABASES = {"postgresql": private_postgresql, "mariadb": private_mariadb}

# These run in the replica's project.
_REPLICA_ROLES = ("set-up-replica", "declare-replica", "replicate")
_QUEUES = ("work", "replica")
_PATIENCE = 180
_DEFAULTS = {"DELIVERY": "direct", "CAPTURE": "orm"}
_AUDIT = kombu.Queue("audit", kombu.Exchange("events", "topic"), "#", queue_arguments={"x-queue-type": "quorum"})


class Stage:
    def __init__(self, stack: contextlib.ExitStack, folder: Path, nodes: int) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.nodes = stack.enter_context(PrivateRabbitMQ(folder / "rabbitmq")).cluster(nodes) if nodes else []
        if nodes:
            self.require_one_cluster(self.nodes[0])
        self.links = [stack.enter_context(contextlib.closing(Proxy(node.url))) for node in self.nodes]
        self._database_stack = stack.enter_context(contextlib.ExitStack())
        # By name: the process, and its role with its arguments.
        self.running: dict[str, tuple[subprocess.Popen[bytes], list[str]]] = {}
        self._started = 0
        self.version = ""
        stack.callback(self.kill_all)

    def reset(self, database: str, delivery: str, sabotage: str, capture: str, *, has_broker: bool) -> None:
        """A new database server for each project, and empty queues, for a run. With no broker, the two share one."""
        self.kill_all()  # A run that failed has left its processes.
        self._database_stack.close()
        # Whether the processes that start from now on are set to RabbitMQ.
        self.has_broker = has_broker
        self.database, self.database_link = source = self._start_database(database)
        self.replica_database, self.replica_link = self._start_database(database) if self.has_broker else source
        # The ids of the entries that were committed around the loss of an exchange.
        self.gaps: set[int] = set()
        self.stalled = self.queued_at_switch = self.unsent_at_switch = 0
        # Of every process of this run.
        self._names: list[str] = []
        self._delivery, self._sabotage, self._capture = delivery, sabotage, capture
        if self.nodes:
            self._reset_rabbitmq()
        for role in ("set-up", "set-up-replica"):
            self.finish(self.start(role))
        if not self.has_broker:
            with self.database.connect() as connection, connection.cursor() as cursor:  # The checker's queue.
                cursor.execute(
                    "INSERT INTO flu_django_queuebinding (digest, application, exchange, queue, pattern) "
                    f"VALUES ('audit', 'checker', '{_AUDIT.exchange.name}', '{_AUDIT.name}', '#')"
                )

    def start(self, *role: str) -> str:
        self._started += 1
        name = f"{role[0]}-{self._started}"
        is_replica = role[0] in _REPLICA_ROLES
        if is_replica:
            app, queue, server, port = "replica", "replica", self.replica_database, self.replica_link.port
            flu = {"APPLICATION_NAME": "replica"}
            if server is self.database:  # It must leave the source's outbox and history alone.
                flu |= {"DELIVERY": "outbox", "HISTORY_DAYS": 30}
        else:
            app, queue, server, port = "app", "work", self.database, self.database_link.port
            chosen = {"DELIVERY": self._delivery, "CAPTURE": self._capture}
            flu = {"APPLICATION_NAME": "soak", "HISTORY_DAYS": 30, **dict(chosen.items() - _DEFAULTS.items())}
        database = {**server.settings, "PORT": port, "CONN_MAX_AGE": None}
        flu["QUEUES"] = {queue: {"concurrency": 4, "max_attempts": 1000, "retry_delay": 0.05, "max_retry_delay": 2}}
        if self.has_broker:
            first = self._started % len(self.links)
            flu["BROKER_URL"] = [link.url for link in self.links[first:] + self.links[:first]]
        environment = {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": "benchmarks.soak.settings",
            "FLU_SOAK_SETTINGS": json.dumps([["flu_django", f"benchmarks.soak.{app}"], {"default": database}, flu]),
            "FLU_SOAK_SABOTAGE": self._sabotage if is_replica == (self._sabotage == OF_REPLICA) else "",
            "FLU_SOAK_BATCHES": "yes" if sum(each.startswith("consume") for each in self._names) % 2 else "",
        }
        command = [sys.executable, "-m", "benchmarks.soak.roles", name, *role]
        with self._log(name).open("wb") as log:
            process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        self.running[name] = process, list(role)
        self._names.append(name)
        return name

    def wait_for_output(self, name: str, text: str) -> None:
        def is_there() -> bool:
            self.require_all_alive()
            return text in self._log(name).read_text()

        wait_for(is_there, step=0.1)

    def named(self, role: str) -> list[str]:
        return [name for name, (_, given) in self.running.items() if given[0] == role]

    def possible_senders(self) -> list[str]:
        return self.named("relay") or [*self.named("write"), *self.named("consume")]

    def sender(self) -> str | None:
        """The process that holds the lease on the source's outbox, if any."""
        self.require_all_alive()
        if self.named("relay"):
            return self.lease_holder("relay")
        holder = self.query(
            "SELECT holder FROM flu_django_leaserecord WHERE digest LIKE 'sender:%' AND expires_at > now()"
        )
        line = f"It would send as {holder}."
        return next((name for name in self.possible_senders() if line in self._log(name).read_text()), None)

    def lease_holder(self, role: str) -> str | None:
        """Among the relays, or the consumers of either project."""
        pids = (self.replica_database if role == "replicate" else self.database).rows(
            "SELECT pid FROM flu_django_workerrecord JOIN flu_django_leaserecord ON holder = id "
            f"WHERE role = '{'relay' if role == 'relay' else 'consumer'}' AND expires_at > now()"
        )
        return next((name for name in self.named(role) if (self.running[name][0].pid,) in pids), None)

    def send_signal(self, name: str, number: signal.Signals) -> None:
        self.running[name][0].send_signal(number)

    def end(self, name: str, number: signal.Signals) -> list[str]:
        """Returns its role, for a successor."""
        self.require_all_alive()
        wait_for(lambda: self._log(name).stat().st_size or number == signal.SIGKILL)  # It handles signals by then.
        process, role = self.running.pop(name)
        process.send_signal(number)
        process.wait(120)
        return role

    def finish(self, name: str, timeout: float = 120) -> None:
        assert self.running.pop(name)[0].wait(timeout) == 0, self._log(name).read_text()

    def problems(self) -> dict[str, str]:
        """The advice of the source's `flu status`, by the problem's code."""
        self.running.pop(name := self.start("status", "--json"))[0].wait(120)
        output = self._log(name).read_text()
        assert "{\n" in output, output
        report, _ = json.JSONDecoder().raw_decode(output, output.index("{\n"))
        return {problem["code"]: problem["advice"] for problem in report["problems"]}

    def replay_as_advised(self, advice: str) -> None:
        """Run its command as it stands, and the same for the other services' queues, as it goes on to say."""
        command = re.search("`python manage.py flu (replay [^`]*)`", advice)
        assert command, advice
        words = shlex.split(command[1])
        others = [[queue if word == "work" else word for word in words] for queue in ("replica", _AUDIT.name)]
        for name in [self.start(*each) for each in (words, *others)]:
            self.finish(name, timeout=600)

    def delete_exchange(self) -> None:
        with kombu.Connection(self.nodes[0].url) as broker:
            broker.default_channel.exchange_delete(_AUDIT.exchange.name)

    def bindings(self) -> set[tuple[str, str]]:
        """The queue and the pattern of each binding of the exchange, but for the checker's own."""
        columns = "source_name", "destination_name", "routing_key"
        lines = self.nodes[0].control("list_bindings", "--no-table-headers", *columns).splitlines()
        rows = [line.split("\t") for line in lines]
        return {(row[1], row[2]) for row in rows if row[0] == _AUDIT.exchange.name and row[1] in _QUEUES}

    def bind_own_queue(self) -> bool:
        """False while there is no exchange, which it leaves to the product to declare."""
        with kombu.Connection(self.nodes[0].url) as broker, contextlib.suppress(NotFound):
            broker.default_channel.queue_bind(_AUDIT.name, _AUDIT.exchange.name, _AUDIT.routing_key)
            return True
        return False

    def kill_all(self) -> None:
        while self.running:
            process, _ = self.running.popitem()[1]
            process.kill()
            process.wait()

    def require_all_alive(self) -> None:
        for name, (process, _) in self.running.items():
            assert process.poll() is None, f"{name} ended with {process.poll()}:\n{self._log(name).read_text()[-3000:]}"

    def require_one_cluster(self, node: Node) -> None:
        members = json.loads(node.control("cluster_status", "--formatter", "json"))["disk_nodes"]
        assert len(members) == len(self.nodes), f"the broker's cluster has only {members}"

    def query(self, sql: str, *, of_replica: bool = False) -> Any:
        """The first value, if there is any."""
        rows = (self.replica_database if of_replica else self.database).rows(sql)
        return rows[0][0] if rows else None

    def count(self, kind: str) -> int:
        """How many changes have been "committed", or "handled"."""
        self.require_all_alive()
        return self.query(f"SELECT count(*) FROM app_entry WHERE kind = '{kind}'")

    def note_backlog(self) -> None:
        self.queued_at_switch = self._count_in_queue_table()
        self.unsent_at_switch = self.query("SELECT count(*) FROM flu_django_outboxevent WHERE state = 0")

    def committed_ids(self) -> set[int]:
        return {pk for (pk,) in self.database.rows("SELECT id FROM app_entry WHERE kind = 'committed'")}

    def wait_until_sent(self) -> None:
        """Until the broker has confirmed every event that is committed by now."""
        last = self.query("SELECT max(id) FROM flu_django_outboxevent") or 0

        def count_unsent() -> int:
            self.require_all_alive()
            return self.query(f"SELECT count(*) FROM flu_django_outboxevent WHERE state = 0 AND id <= {last}")

        if not wait_while_moving(lambda: not count_unsent(), count_unsent, _PATIENCE, step=0.2):
            raise TimeoutError(f"nobody has sent anything for {_PATIENCE} s, and {count_unsent()} events wait")

    def wait_until_done(self) -> None:
        """Until no event waits anywhere, and the handlers and the history have rested a while."""

        def is_empty() -> bool:
            self.require_all_alive()
            return not self._count_waiting()

        if not wait_while_moving(is_empty, self._progress, _PATIENCE, step=2, rest=2):
            raise TimeoutError(f"nothing has moved for {_PATIENCE} s, and events still wait: {self._count_waiting()}")

    def refused_ids(self) -> set[str]:
        """Of the events that were sent again because the broker nacked them, as it may while a node is down."""
        return set(self._find_in_logs(r"Broker refused event (\S+)"))

    def count_retries(self) -> int:
        return len(self._find_in_logs("note failed on event"))

    def delivered(self) -> list[Delivery]:
        """All that the exchange has passed on, and all replays, in their order, from a queue that nobody else reads."""
        deliveries = self.delivered_by_database()
        if not self.has_broker:
            return deliveries

        def take(message: kombu.Message) -> None:  # py-amqp decodes a body that names its encoding.
            deliveries.append(Delivery(message.body.encode(), is_replayed=not message.delivery_info["exchange"]))

        with kombu.Connection(self.nodes[0].url) as broker:
            queue = _AUDIT(channel := broker.channel())
            count = len(deliveries) + queue.queue_declare(passive=True).message_count
            with kombu.Consumer(channel, [queue], no_ack=True, on_message=take):
                while len(deliveries) < count:
                    broker.drain_events(timeout=60)
        return deliveries

    def delivered_by_database(self) -> list[Delivery]:
        rows = self.database.rows(
            f"SELECT body FROM flu_django_deferredevent WHERE queue = '{_AUDIT.name}' ORDER BY id"
        )
        return [Delivery(body, is_replayed=False) for (body,) in rows]

    def _reset_rabbitmq(self) -> None:
        with kombu.Connection(self.nodes[0].url) as broker:
            self.version = broker.connection.server_properties["version"]
            for queue in (*_QUEUES, _AUDIT.name):
                broker.default_channel.queue_delete(queue)
            _AUDIT(broker.default_channel).declare()

    def _start_database(self, kind: str) -> tuple[PrivateDatabase, Proxy]:
        server = self._database_stack.enter_context(DATABASES[kind]())
        link = Proxy(f"{kind}://127.0.0.1:{server.port}")
        self._database_stack.callback(link.close)
        return server, link

    def _progress(self) -> tuple[object, ...]:
        """With the queues' depths, since a consumer that passes over a replay's repeats writes nothing."""
        applied = self.query("SELECT count(*) FROM flu_django_handledevent", of_replica=True)
        recorded = self.query("SELECT max(id) FROM flu_django_recordedevent")
        return self.query("SELECT max(id) FROM app_entry"), applied, recorded, self._count_ready()

    def _count_ready(self) -> dict[str, int]:
        if not self.has_broker:
            return {}
        with kombu.Connection(self.nodes[0].url) as broker:
            declare = broker.default_channel.queue_declare
            return {f"ready in {queue}": declare(queue, passive=True).message_count for queue in _QUEUES}

    def _count_in_queue_table(self) -> int:
        """The source's deferred events, and those that the database broker has for either project."""
        return self.query(f"SELECT count(*) FROM flu_django_deferredevent WHERE queue <> '{_AUDIT.name}'")

    def _count_waiting(self) -> dict[str, int]:
        """By place. It leaves out the places that have none."""
        counts = {"outbox": self.query("SELECT count(*) FROM flu_django_outboxevent")}
        counts["queue table"] = self._count_in_queue_table()
        if self.replica_database is not self.database:
            counts["replica's table"] = self.query("SELECT count(*) FROM flu_django_deferredevent", of_replica=True)
        counts |= self._count_ready()
        # This also counts what a consumer holds. But it is slow, and lags by seconds.
        if self.has_broker and not any(counts.values()):
            depths = self.nodes[0].control("list_queues", "--no-table-headers", "name", "messages").split()
            counts = {f"listed in {queue}": int(depths[depths.index(queue) + 1]) for queue in _QUEUES}
        return {place: count for place, count in counts.items() if count}

    def _find_in_logs(self, pattern: str) -> list[str]:
        return [found for name in self._names for found in re.findall(pattern, self._log(name).read_text())]

    def _log(self, name: str) -> Path:
        return self._folder / f"{name}.log"
