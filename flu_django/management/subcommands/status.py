import contextlib
import json
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from typing import Any

from django.core.management.base import CommandError

from flu_django.consumers.queue.lag import QueueStatus
from flu_django.events.printing import printable
from flu_django.management.base import Subcommand
from flu_django.management.terminal import table
from flu_django.operations.brokers import broker_patience
from flu_django.operations.concerns import Concern, Thresholds, find_concerns, find_hints, find_notices
from flu_django.operations.readable import ago, counted, duration
from flu_django.operations.status import Status, read_status

_LIMITS = {
    "backlog_age": ("SECONDS", "The age of an outbox's oldest event"),
    "lag": ("EVENTS", "The events that wait in a queue"),
    "lag_age": ("SECONDS", "How far a queue is behind"),
    "abandoned": ("EVENTS", "Abandoned events"),
    "parked": ("EVENTS", "Parked events"),
}


class Command(Subcommand):
    """Show brokers, outboxes, workers, queues, replicas and failed events. Exit 1 if something needs an operator."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--json", action="store_true", help="Print one JSON object.")
        for name, (unit, subject) in _LIMITS.items():
            parser.add_argument(
                f"--max-{name.replace('_', '-')}",
                type=_limit,
                default=getattr(Thresholds, name),
                metavar=unit,
                help=f"{subject}, at most. Default: %(default)s; inf for no limit.",
            )

    def handle(self, **options: Any) -> None:
        status = read_status(broker_patience())
        concerns = find_concerns(status, Thresholds(**{name: options[f"max_{name}"] for name in _LIMITS}))
        if options["json"]:
            self.stdout.write(json.dumps(_to_json(status, concerns), indent=2))
        else:
            self._show(status, concerns)
        if concerns:
            raise CommandError(f"Found {counted(len(concerns), 'problem')}.")

    def _show(self, status: Status, concerns: list[Concern]) -> None:
        self.stdout.write(f"Delivery: {status.delivery if status.enabled else 'none, since ENABLED is False'}")
        if status.in_place_of_broker:
            self.stdout.write(f"Broker: {status.in_place_of_broker}")
        else:
            brokers = [[each.url, "up" if each.up else "down", each.detail] for each in status.brokers]
            self._table(["broker", "state", "detail"], brokers)
        self._table(
            ["events", "past hour", "past day", "last"],
            [
                [kind, f"{each.past_hour:,}", f"{each.past_day:,}", ago(each.last_age)]
                for kind, each in status.activity.items()
            ],
        )
        self._table(
            ["outbox", "events", "oldest"],
            [
                [each.database, f"{'' if each.exact else 'up to '}{each.events:,}", duration(each.oldest_age)]
                for each in status.outboxes
            ],
        )
        self._table(
            ["worker", "state", "priority", "host", "pid", "serves", "last seen"],
            [
                [w.role, w.state, w.priority, w.host, w.pid, ", ".join(w.serves), f"{duration(w.heartbeat_age)} ago"]
                for w in status.workers
            ],
        )
        self._table(["queue", "state", "workers", "waiting", "behind", "deferred"], list(map(_to_cells, status.queues)))
        self._table(
            ["model", "side", "queue", "state", "rows", "differ", "verified"],
            [
                [r.model, r.side, r.queue, r.state, _number(r.rows), _number(r.unrepaired), ago(r.age)]
                for r in status.replicas
            ],
        )
        failed = {"abandoned": status.abandoned, "parked": status.parked}
        self._table(
            ["failed", "reason", "events"],
            [[kind, reason, f"{count:,}"] for kind, counts in failed.items() for reason, count in counts.items()],
        )
        self.stdout.write("")
        for hint in find_hints(status):
            self.stdout.write(hint)
        for notice in (notices := list(find_notices(status))):
            self.stdout.write(self.style.WARNING(printable(notice)))
        for concern in concerns:
            self.stdout.write(f"{self.style.ERROR(printable(concern.text))}\n  {concern.advice}")
        if not (concerns or notices):
            self.stdout.write(self.style.SUCCESS("Nothing needs an operator."))

    def _table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        if rows:
            self.stdout.write(f"\n{table(header, rows)}")


def _to_cells(queue: QueueStatus) -> list[object]:
    waiting = "unknown" if queue.waiting is None else f"{queue.waiting:,}"
    age = "unknown" if queue.age is None else duration(queue.age)
    state = f"paused for {duration(queue.paused_for)}" if queue.paused else queue.state
    return [queue.name, state, queue.workers, waiting, age, f"{queue.deferred:,}"]


def _number(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def _to_json(status: Status, concerns: list[Concern]) -> dict[str, Any]:
    def fields(subjects: Sequence[object], names: str) -> list[dict[str, Any]]:
        return [{name: getattr(subject, name) for name in names.split()} for subject in subjects]

    return {
        "ok": not concerns,
        "problems": fields(concerns, "code text advice"),
        "enabled": status.enabled,
        "delivery": status.delivery,
        "brokers": fields(status.brokers, "url up detail"),
        "outboxes": fields(status.outboxes, "database events exact oldest_age"),
        "workers": fields(
            status.workers, "id role state priority host pid serves standing_by uptime heartbeat_age slow_calls"
        ),
        "queues": fields(status.queues, "name state paused paused_for workers waiting deferred age"),
        "replicas": fields(status.replicas, "side model queue state age rows missing left_over different repaired"),
        "abandoned": status.abandoned,
        "parked": status.parked,
        **{kind: fields([each], "past_hour past_day last_age")[0] for kind, each in status.activity.items()},
    }


def _limit(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (limit := float(text)) >= 0:
            return limit
    raise ArgumentTypeError("give a number from 0 up, with no unit, or inf")
