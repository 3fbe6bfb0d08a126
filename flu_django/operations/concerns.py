"""What in a status needs an operator, and what to do about it."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from flu_django.conf import get_settings
from flu_django.consumers.queue.lag import QueueStatus
from flu_django.delivery.backlog import Backlog
from flu_django.delivery.origins import destination_of
from flu_django.delivery.process import application_sends
from flu_django.models import OutboxEvent
from flu_django.operations.readable import ago, counted, duration
from flu_django.operations.status import Status
from flu_django.operations.triggers import explain

_TIME = "%Y-%m-%dT%H:%M:%SZ"


@dataclass(frozen=True)
class Thresholds:
    """The most that is still fine."""

    backlog_age: float = 60
    lag_age: float = 300
    lag: float = 10_000
    abandoned: float = 0
    parked: float = 0


@dataclass(frozen=True)
class Concern:
    code: str
    text: str
    advice: str
    # Set if deferred events of this queue are the cause.
    deferring_queue: str | None = None


def find_concerns(status: Status, limits: Thresholds) -> list[Concern]:
    running = [*_of_brokers(status), *_of_outboxes(status, limits), *_of_queues(status, limits)]
    running += [*_of_handlers(status), *_of_triggers(status), *_of_routing(status), *_of_replicas(status)]
    return [*(running if status.enabled else ()), *_of_failures(status, limits)]


def find_notices(status: Status) -> Iterator[str]:
    """What an operator must not overlook, although it may be meant."""
    yield from (broker.detail for broker in status.brokers if broker.up is None)
    for queue in status.queues:
        if queue.paused:
            depth = "an unknown number of events" if queue.waiting is None else counted(queue.waiting, "event")
            yield f"Queue {queue.name!r} has been paused for {duration(queue.paused_for)}, and holds {depth}."
        if queue.awaiting_deploy:
            yield f"Queue {queue.name!r} keeps {counted(queue.awaiting_deploy, 'event')} for a newer worker."


def _of_brokers(status: Status) -> Iterator[Concern]:
    if any(broker.up is not False for broker in status.brokers):
        meanwhile = "Events go to another URL of the list."
    else:
        meanwhile = "Events wait in the outbox, and none is lost."
    for broker in status.brokers:
        if broker.up is False:
            yield Concern("broker_down", broker.detail, f"{meanwhile} `manage.py flu doctor` says how to fix it.")
    if all(broker.up for broker in status.brokers):  # Or the workers would only say the same again.
        for worker in status.workers:
            if worker.state != "dead" and (trouble := worker.report.get("outage") or worker.report.get("error")):
                who = f"The {worker.role} at {worker.host} (pid {worker.pid})"
                yield Concern("worker_trouble", f"{who} reports: {trouble}", "Run `manage.py flu doctor` on that host.")


def _of_outboxes(status: Status, limits: Thresholds) -> Iterator[Concern]:
    for alias, why in status.unreadable.items():
        yield Concern("outbox_unreadable", f"The outbox of {alias!r} cannot be read: {why}", "Check that database.")
    for backlog in status.outboxes:
        name, events = repr(backlog.database), counted(backlog.events, "event")
        has_relay = bool(status.living("relay", backlog.database))
        if not (has_sender := has_relay or application_sends(get_settings())):
            text = f"No relay serves the outbox of {name}, which holds {events}."
            yield Concern("no_relay", text, "Run `manage.py flu relay`.")
        if (age := backlog.oldest_age or 0) <= limits.backlog_age:
            continue
        if backlog.oldest_state == OutboxEvent.State.SETTLED:
            yield Concern(
                "unrecorded",
                f"The history lacks events that wait for it in the outbox of {name}, the oldest for {duration(age)}.",
                "They are recorded once the history's table takes writes again. The sender's log says what is wrong.",
            )
        elif has_sender:
            text = f"The outbox of {name} holds {events}, the oldest for {duration(age)}."
            yield Concern("backlog", text, _advice_on_backlog(backlog, has_relay=has_relay))


def _advice_on_backlog(backlog: Backlog, *, has_relay: bool) -> str:
    if backlog.oldest_state == OutboxEvent.State.ABANDONED:
        return "It was abandoned, and waits for ON_PUBLICATION_FAILURE. See whether that function hangs."
    if has_relay:
        return "If it does not shrink, read the active relay's log."
    if backlog.oldest_destination not in ("", destination_of(get_settings())):
        return "It was written for another broker or exchange. `manage.py flu relay --once` sends it to this one."
    return "Read the application's log. If none of its processes is at work, run `manage.py flu relay --once`."


def _of_routing(status: Status) -> Iterator[Concern]:
    accept = "Once that is done, or if nothing need be sent again, run `manage.py flu declare --accept-gaps`."
    for gap in status.gaps:
        found, start = (datetime.now(UTC) - timedelta(seconds=age) for age in (gap.age, gap.start_age))
        subject = f"queue {gap.queue!r}" if gap.vanished == "queue" else "exchange"
        missed = f"{gap.queue!r}" if gap.queue and gap.vanished != "queue" else "it" if gap.queue else "its queues"
        text = f"At {found:{_TIME}} the broker had lost the {subject}, so {missed} may have missed events."
        queue = shlex.quote(gap.queue) if gap.queue else "QUEUE"
        if get_settings().keeps_history:
            advice = f"Send them again with `manage.py flu replay --queue {queue} --since {start:{_TIME}}`."
            advice += " Give an earlier time if the queue or the outbox was behind."
        else:
            advice = f"The history is off, so send the present rows: `manage.py flu export MODEL --queue {queue}`."
        if gap.vanished == "exchange":
            advice += " Other services' queues on this exchange need the same."
        needs_accepting = not (gap.queue and get_settings().keeps_history)
        yield Concern("routing_lost", text, f"{advice} {accept}" if needs_accepting else advice)


def _of_replicas(status: Status) -> Iterator[Concern]:
    for each in status.replicas:
        if each.unrepaired:
            is_here = each.side == "source"
            subject = f"The replica of {each.model} behind {each.queue!r}" if is_here else f"The replica {each.model}"
            yield Concern(
                "replica_differs",
                f"{subject} differed from its source in {counted(each.unrepaired, 'row')}, {ago(each.age)}.",
                f"Run `manage.py flu verify` with `--repair`{'' if is_here else ' at the source'}.",
            )


def _of_triggers(status: Status) -> Iterator[Concern]:
    for alias, differences in status.triggers.items():
        for difference in differences:
            yield Concern("trigger", *explain(alias, difference))


def _of_queues(status: Status, limits: Thresholds) -> Iterator[Concern]:
    for queue in status.queues:
        waiting, age = queue.waiting or 0, queue.age or 0
        if not (queue.workers or queue.paused):
            yield Concern("no_consumer", f"No consumer serves queue {queue.name!r}.", "Run `manage.py flu consume`.")
        elif waiting > limits.lag or age > limits.lag_age:
            behind = counted(waiting or queue.deferred, "event") + (f" and {duration(age)}" if age else "")
            text = f"Queue {queue.name!r} is {behind} behind."
            yield Concern("lag", text, _advice_on_lag(queue), queue.name if queue.deferred else None)
        elif queue.paused and waiting and (queue.age is None or not queue.workers):  # No limit on age could fire.
            advice = "Resume it once you can" + ("." if queue.workers else ", and run `manage.py flu consume`.")
            yield Concern("paused", f"Events of unknown age wait in the paused queue {queue.name!r}.", advice)


def _advice_on_lag(queue: QueueStatus) -> str:
    if queue.paused:
        return "It is paused: resume it once you can."
    if queue.awaiting_deploy:
        return "Deploy the handler that its events wait for. If it was removed, run `manage.py flu declare --prune`."
    if queue.deferred:
        events = counted(queue.deferred, "deferred event")
        return f"It has {events}: `manage.py flu deferred list` says what they wait for."
    return "Look for a stuck or failing handler in the consumer's log, or raise the queue's concurrency."


def _of_handlers(status: Status) -> Iterator[Concern]:
    for call in (call for worker in status.workers for call in worker.slow_calls):
        yield Concern(
            "slow_handler",
            f"{call['handler']} has been at event {call['event_id']} of queue {call['queue']!r} "
            f"for {duration(call['seconds'])}.",
            "The consumer's log has its stack. Set the queue's `timeout` to have such a call ended.",
        )


def _of_failures(status: Status, limits: Thresholds) -> Iterator[Concern]:
    for kind, counts, limit, what in (
        ("abandoned", status.abandoned, limits.abandoned, "published"),
        ("parked", status.parked, limits.parked, "handled"),
    ):
        if (total := sum(counts.values())) > limit:
            yield Concern(
                kind,
                f"{counted(total, 'event')} could not be {what}.",
                f"Mend the cause, and retry or delete them in the admin or with `manage.py flu {kind}`.",
            )
