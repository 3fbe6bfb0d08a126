"""What in a status needs an operator, and what to do about it."""

import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from flu_django.advice import LEAVE_MEMORY, command
from flu_django.capture.build.options import fixed_emitter
from flu_django.capture.build.registry import entity_of, tracked_entities
from flu_django.capture.meta import concrete
from flu_django.conf import get_settings
from flu_django.consumers.handlers import subscriptions
from flu_django.consumers.queue.lag import QueueStatus
from flu_django.delivery.backlog import Backlog
from flu_django.delivery.origins import destination_of
from flu_django.delivery.process import application_sends
from flu_django.delivery.routing import Gap
from flu_django.events.event import ENTITY_CHANGE
from flu_django.events.topics import topic_matches
from flu_django.models import OutboxEvent
from flu_django.operations.readable import ago, counted, duration
from flu_django.operations.status import Status
from flu_django.operations.triggers import explain
from flu_django.replicas.verification.results import ReplicaStatus

_TIME = "%Y-%m-%dT%H:%M:%SZ"
_PRUNE = command("declare", "--prune")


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
    running = [*_of_brokers(status), *_of_outboxes(status, limits), *_of_consumers(status), *_of_lag(status, limits)]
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


def find_hints(status: Status) -> Iterator[str]:
    """What only a command can find out."""
    for replica in status.replicas if status.enabled else ():
        if replica.age is None:
            yield f"{replica.model} was never compared with its source, so damage would not show. {_verify(replica)}"


def _of_brokers(status: Status) -> Iterator[Concern]:
    meanwhile = "Events go to another URL of the list."
    if status.is_broker_down:
        meanwhile = "Events wait in the outbox, and none is lost."
    for broker in status.brokers:
        if broker.up is False:
            yield Concern("broker_down", broker.detail, f"{meanwhile} {command('doctor')} says how to fix it.")
    if all(broker.up for broker in status.brokers):  # Or the workers would only say the same again.
        for worker in status.workers:
            if worker.state != "dead" and (trouble := worker.report.get("outage") or worker.report.get("error")):
                who = f"The {worker.role} at {worker.host} (pid {worker.pid})"
                yield Concern("worker_trouble", f"{who} reports: {trouble}", f"Run {command('doctor')} on that host.")


def _of_outboxes(status: Status, limits: Thresholds) -> Iterator[Concern]:
    for alias, why in status.unreadable.items():
        yield Concern("outbox_unreadable", f"The outbox of {alias!r} cannot be read: {why}", "Check that database.")
    for backlog in status.outboxes:
        name, events = repr(backlog.database), counted(backlog.events, "event")
        if not (has_sender := status.living("relay", backlog.database) or application_sends(get_settings())):
            text = f"No relay serves the outbox of {name}, which holds {events}."
            yield Concern("no_relay", text, f"Run {command('relay')}.")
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
            yield Concern("backlog", text, _advice_on_backlog(backlog, status))


def _advice_on_backlog(backlog: Backlog, status: Status) -> str:
    if backlog.oldest_state == OutboxEvent.State.ABANDONED:
        return "It was abandoned, and waits for ON_PUBLICATION_FAILURE. See whether that function hangs."
    has_relay = status.living("relay", backlog.database)
    if not has_relay and backlog.oldest_destination not in ("", destination_of(get_settings())):
        if get_settings().in_memory:
            return "It was written for a real broker, and memory:// never takes it. Set BROKER_URL as it was."
        return f"It was written for another broker or exchange. {command('relay', '--once')} sends it to this one."
    if status.is_broker_down:
        return "They are sent once the broker is back."
    if has_relay:
        return "If it does not shrink, read the active relay's log."
    return f"Read the application's log. If none of its processes is at work, run {command('relay', '--once')}."


def _of_routing(status: Status) -> Iterator[Concern]:
    for gap in status.gaps:
        subject = f"queue {gap.queue!r}" if gap.vanished == "queue" else "exchange"
        missed = f"{gap.queue!r}" if gap.queue and gap.vanished != "queue" else "it" if gap.queue else "its queues"
        text = f"At {_time_ago(gap.age)} the broker had lost the {subject}, so {missed} may have missed events."
        advice = _advice_on_gap(gap)
        if gap.vanished == "exchange":
            advice += " Other services' queues on this exchange may have missed events too."
        if not (gap.queue and get_settings().keeps_history):  # Otherwise the replay closes the gap.
            advice += f" When there is no more to send, run {command('declare', '--accept-gaps')}."
        yield Concern("routing_lost", text, advice)


def _advice_on_gap(gap: Gap) -> str:
    if get_settings().keeps_history:
        replay = command("replay", "--queue", gap.queue or "QUEUE", "--since", _time_ago(gap.start_age))
        # A broker does not tell us what other services call their queues.
        unknown = "" if gap.queue else ", with each queue's name for QUEUE"
        return f"Send them again with {replay}{unknown}. Give an earlier time if the queue or the outbox was behind."
    if not (models := list(_models_to_export(gap.queue))):
        return "The history is off and no handler takes exported rows, so those events cannot be sent again."
    export = command("export", *models, *(["--queue", gap.queue] if gap.queue else []))
    return f"The history is off, so send the present rows with {export}."


def _models_to_export(queue: str) -> Iterator[str]:
    """Those whose exported rows the queue wants, since it would park any others. With no queue, all."""
    patterns = subscriptions.patterns(queue) if queue in subscriptions.registry else [] if queue else ["#"]
    for entity in tracked_entities():
        model, emitter = entity.model, fixed_emitter(entity.options.emitter)
        if model._meta.proxy and entity_of(concrete(model)):
            continue
        for pattern in (pattern.split(".") for pattern in patterns):
            # Where a function chooses the emitter, it may choose the one that the pattern names.
            key = ["replayed", emitter or "".join(pattern[1:2]), ENTITY_CHANGE, f"create {entity.name}"]
            if topic_matches(pattern, key):
                yield model._meta.label
                break


def _time_ago(seconds: float) -> str:
    return f"{datetime.now(UTC) - timedelta(seconds=seconds):{_TIME}}"


def _of_replicas(status: Status) -> Iterator[Concern]:
    for each in status.replicas:
        if each.unrepaired:
            is_here = each.side == "source"
            subject = f"The replica of {each.model} behind {each.queue!r}" if is_here else f"The replica {each.model}"
            text = f"{subject} differed from its source in {counted(each.unrepaired, 'row')}, {ago(each.age)}."
            yield Concern("replica_differs", text, _verify(each, "--repair"))


def _verify(replica: ReplicaStatus, *flags: str) -> str:
    run = f"In the project {replica.source_project!r}, run" if replica.source_project else "Run"
    return f"{run} {command('verify', replica.source, '--queue', replica.queue, *flags)}."


def _of_triggers(status: Status) -> Iterator[Concern]:
    for alias, differences in status.triggers.items():
        for difference in differences:
            yield Concern("trigger", *explain(alias, difference))


def _of_consumers(status: Status) -> Iterator[Concern]:
    unserved = [queue for queue in status.queues if queue.state == "unserved"]
    if get_settings().in_memory:
        yield from _of_memory(status)
    elif names := [queue.name for queue in unserved if queue.name in subscriptions.registry]:
        consume = command("consume", *(names if len(names) < len(subscriptions.registry) else ()))
        advice = f"Run {consume}, or set EMBEDDED_WORKER to have the web processes run the handlers."
        if get_settings().embedded_worker:
            advice = f"Start a web process, which runs the handlers under EMBEDDED_WORKER, or run {consume}."
        yield Concern("no_consumer", f"No consumer serves {_queues(names)}.", advice)
    for queue in unserved:
        if queue.name not in subscriptions.registry:
            has_rows = queue.waiting or queue.deferred
            park = f" and {command('deferred', 'park', '--queue', queue.name)}" if has_rows else ""
            advice = f"This project has no handler for it. Deploy one or, if it was removed, run {_PRUNE}{park}."
            yield Concern("no_consumer", f"No consumer serves queue {queue.name!r}.", advice)


def _of_memory(status: Status) -> Iterator[Concern]:
    here = socket.gethostname(), os.getpid()
    if unreached := [
        name
        for name in sorted(subscriptions.registry)
        if here not in [(worker.host, worker.pid) for worker in status.living("consumer", name)]
    ]:
        text = f"memory:// carries nothing between processes, so the events for {_queues(unreached)} are dropped."
        yield Concern("in_memory", text, LEAVE_MEMORY)


def _queues(names: list[str]) -> str:
    return f"{'queue' if len(names) == 1 else 'the queues'} {', '.join(map(repr, names))}"


def _of_lag(status: Status, limits: Thresholds) -> Iterator[Concern]:
    for queue in (queue for queue in status.queues if queue.state != "unserved"):
        waiting, age = queue.waiting or 0, queue.age or 0
        is_age_known = queue.age is not None and (queue.workers or get_settings().in_database)
        if waiting > limits.lag or age > limits.lag_age:
            behind = counted(waiting or queue.deferred, "event") + (f" and {duration(age)}" if age else "")
            text = f"Queue {queue.name!r} is {behind} behind."
            yield Concern("lag", text, _advice_on_lag(queue), queue.name if queue.deferred else None)
        elif waiting and not is_age_known and (queue.paused_for or 0) > limits.lag_age:
            text = f"Events may have waited in queue {queue.name!r} for {duration(queue.paused_for)}."
            yield Concern("paused", text, _advice_on_lag(queue))


def _advice_on_lag(queue: QueueStatus) -> str:
    if queue.paused:
        consume = "" if queue.workers else f" and {command('consume')}"
        return f"It is paused. Once you can, run {command('resume', queue.name)}{consume}."
    if queue.awaiting_deploy:
        return f"Deploy the handler that its events wait for. If it was removed, run {_PRUNE}."
    if queue.deferred:
        events = counted(queue.deferred, "deferred event")
        return f"It has {events}: {command('deferred', 'list', '--queue', queue.name)} says what they wait for."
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
                f"The admin and {command(kind, 'list')} say why. Mend the cause, and then retry them there or with "
                f"{command(kind, 'retry', '--all')}.",
            )
