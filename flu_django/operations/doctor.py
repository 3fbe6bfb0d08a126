"""Tries the real thing, step by step, and says how to fix what fails."""

import contextlib
import dataclasses
import re
import time
from collections.abc import Iterator
from concurrent.futures import wait

from django.core import checks
from django.db import Error, connections, router
from django.db.migrations.executor import MigrationExecutor

from flu_django.advice import command, migrate_command
from flu_django.broker.errors import display_url
from flu_django.broker.families import broker_at
from flu_django.broker.protocol import Broker, Tap
from flu_django.broker.publisher import Publisher
from flu_django.capture.build.options import fixed_emitter
from flu_django.capture.build.registry import tracked_entities
from flu_django.checks.project import MIDDLEWARE, event_databases, has_middleware
from flu_django.conf import Settings, get_settings
from flu_django.consumers.handlers import subscriptions
from flu_django.db.errors import first_line
from flu_django.delivery import routing
from flu_django.events import wire
from flu_django.events.event import ACTIONS, ENTITY_CHANGE
from flu_django.events.names import segment
from flu_django.events.topics import topic_matches
from flu_django.exceptions import FluError, OutageError
from flu_django.models import AbandonedEvent
from flu_django.models.deferred import DeferredEvent
from flu_django.operations.background import in_background
from flu_django.operations.brokers import describe_no_broker
from flu_django.operations.concerns import Thresholds, find_concerns
from flu_django.operations.findings import Finding
from flu_django.operations.status import Status, read_status
from flu_django.operations.tables import examine_tables
from flu_django.operations.tenants import examine_tenants
from flu_django.operations.triggers import examine_triggers

# Logging in, declaring, publishing and receiving may each take TIMEOUT.
_WAITS_PER_URL = 6

_TAP_RIGHTS = "Run doctor as a user who may read the exchange, write amq.default, and has all rights on flu.tap.*."
# By a part of the library's error. The first that matches is given.
_FIXES = {
    "CERTIFICATE_VERIFY_FAILED": "Use the host name on the broker's certificate, and name its authority in "
    "FLU['BROKER_OPTIONS'] = {'ssl': {'ca_certs': PATH}}.",
    "SSL": "That port does not speak TLS as expected. Use the broker's TLS port (5671), or amqp:// for a plain one.",
    "inequivalent arg": "The exchange exists with other arguments. Match them with FLU['EXCHANGE_DURABLE'], or choose "
    "another FLU['EXCHANGE'].",
    "Login was refused": "Check the user and password in FLU['BROKER_URL']. The user guest may only log in locally.",
    "may not make it": "Make it a topic exchange as an administrator, or let the user configure it.",
    "ACCESS_REFUSED": _TAP_RIGHTS,
    "NOT_ALLOWED": "Check the virtual host, which is the URL's path, and that the user may enter it. // stands for /.",
    "blocks publishers": "Free memory or disk space on the broker: `rabbitmq-diagnostics alarms` says which.",
    "gaierror": "Check the host's name in FLU['BROKER_URL'].",
    "refused": "Start the broker, or check the host and port in FLU['BROKER_URL'].",
    "redis": "Check the URL, and that Redis's client is installed: pip install 'kombu[redis]'.",
}
_USUAL_FIX = "Check the host and port in FLU['BROKER_URL'] (amqps:// for TLS), any firewall, and the broker's log."


def examine() -> Iterator[Finding]:
    problems = checks.run_checks(tags=["flu_django"])
    for problem in problems:
        yield Finding("failure" if problem.is_serious() else "warning", "settings", problem.msg, problem.hint or "")
    if any(problem.is_serious() for problem in problems):
        return
    if not (settings := get_settings()).enabled:
        yield Finding("warning", "settings", "FLU['ENABLED'] is False, so there are no events.", "Set it to True.")
        return
    yield Finding("ok", "settings", f"Application {settings.application_name!r}, {settings.delivery} delivery.")
    yield _middleware()
    yield from (databases := list(map(_migrations, _databases())))
    is_migrated = all(finding.level == "ok" for finding in databases)
    if is_migrated:
        _note_lost_routes(settings)
    status = read_status(None) if is_migrated else None
    if status:
        yield from examine_tables()
        yield from examine_triggers(status.triggers)
        yield from examine_tenants()
    reachable = None
    # Without its tables, a database would only fail again as the broker.
    for url in settings.broker_urls if is_migrated or not settings.in_database else ():
        yield from (findings := _broker(url, settings))
        reachable = reachable or (broker_at(url, settings) if findings[-1].level == "ok" else None)
    if reachable:
        if reachable.capabilities.checks_queues:
            yield from (_queue(name, reachable) for name in sorted(subscriptions.registry))
        if not (status and status.gaps):
            yield _routing(reachable, settings)
    if status:
        yield from _workers(status)


def _middleware() -> Finding:
    if has_middleware():
        return Finding("ok", "middleware", "Installed.")
    fix = f"Add {MIDDLEWARE!r} to MIDDLEWARE."
    if get_settings().flush_waits:
        return Finding("warning", "middleware", "Not installed, so FLUSH_WAITS does nothing for a request.", fix)
    return Finding("note", "middleware", "Not installed. With it, the events of one request would share an id.", fix)


def _databases() -> list[str]:
    aliases = {router.db_for_write(AbandonedEvent)}
    aliases |= {each.using for queue in subscriptions.registry.values() for each in queue if each.atomic}
    aliases |= event_databases()
    return sorted(aliases)


def _migrations(alias: str) -> Finding:
    try:
        executor = MigrationExecutor(connections[alias])
        missing = executor.migration_plan(executor.loader.graph.leaf_nodes("flu_django"))
    except Error as error:
        text = f"Database {alias!r} cannot be read: {first_line(error)}"
        return Finding("failure", "migrations", text, f"Start it, or check DATABASES[{alias!r}].")
    if missing:
        text = f"Database {alias!r} lacks {', '.join(migration.name for migration, _ in missing)}."
        return Finding("failure", "migrations", text, f"Run {migrate_command(alias)}.")
    return Finding("ok", "migrations", f"Applied on database {alias!r}.")


def _note_lost_routes(settings: Settings) -> None:
    """The trial below makes a missing exchange, which would hide its loss from everybody else."""

    def declare() -> routing.Check:
        with contextlib.closing(broker_at(settings.broker_urls[0], settings).open_publishing(settings.timeout)) as link:
            started_at = time.monotonic()
            return routing.Check([], link.declare({}), started_at)

    answer = in_background(declare)
    if wait([answer], settings.timeout).done and not answer.exception() and answer.result().missing:
        routing.note(answer.result(), settings)


def _broker(url: str, settings: Settings) -> list[Finding]:
    findings: list[Finding] = []
    patience = _WAITS_PER_URL * settings.timeout
    trial = in_background(lambda: findings.extend(_try_broker(url, dataclasses.replace(settings, broker_url=url))))
    if not wait([trial], patience).done:
        return [*findings, Finding("failure", "broker", f"No answer from {display_url(url)}.", _fix("", settings))]
    trial.result()
    return findings


def _try_broker(url: str, settings: Settings) -> Iterator[Finding]:
    subject, broker = "broker", broker_at(url, settings)
    try:
        greeting = broker.greet()
        logged_in = f"Logged in at {display_url(url)} ({greeting})."
        yield Finding("ok", subject, describe_no_broker(greeting) if settings.in_database else logged_in)
        if broker.is_encrypted:
            yield Finding("ok", "TLS", "The connection is encrypted.")
        subject = "queues" if settings.in_database else "exchange"
        with broker.tap("flu-doctor") as tap:
            if not settings.in_database:
                text = f"{settings.exchange!r} is a topic exchange, and a queue can be bound to it."
                yield Finding("ok", subject, text)
            subject = "round trip"
            yield Finding("ok", subject, _round_trip(broker, tap, settings))
    except FluError as error:
        if "ACCESS_REFUSED" in str(error) and re.search(r"'(flu\.tap\.\w+|amq\.default)'", str(error)):
            text = "The exchange is there, but this user may not send an event through a temporary queue."
            yield Finding("warning", "round trip", text, _TAP_RIGHTS)
            return
        yield Finding("failure", subject, str(error), _fix(str(error), settings))


def _fix(error: str, settings: Settings) -> str:
    if settings.in_database:
        alias = router.db_for_write(DeferredEvent)
        return f"Check that the user in DATABASES[{alias!r}] may write flu_django's tables, and that none is locked."
    return next((fix for sign, fix in _FIXES.items() if sign in error), _USUAL_FIX)


def _round_trip(broker: Broker, tap: Tap, settings: Settings) -> str:
    message = wire.encode("doctor", "manual", segment(settings.application_name), {}, {})
    message.queue = tap.queue  # Past the exchange, so that no other queue can take it.
    publisher, started = Publisher(settings), time.monotonic()
    outcomes = publisher.publish([message])
    if outcomes.outage:
        raise outcomes.outage
    publisher.close()
    for refusal in outcomes.refused.values():
        raise refusal
    while (sighting := tap.receive(settings.timeout)) is None or sighting.body != message.body:
        if time.monotonic() > started + 2 * settings.timeout:
            raise OutageError("An event was taken, but not delivered.")
    sent = "confirmed" if broker.capabilities.confirms else "sent (this transport has no confirms)"
    return f"An event was {sent} and received in {1000 * (time.monotonic() - started):.0f} ms."


def _queue(name: str, broker: Broker) -> Finding:
    try:
        with contextlib.closing(broker.open_queue(name)) as link, link.guarded():
            if not link.exists():
                text = f"{name!r} does not exist, so the broker keeps no events for it."
                return Finding("warning", "queue", text, f"Run {command('declare')}.")
            link.declare([])
    except FluError as error:
        return Finding("failure", "queue", str(error))
    return Finding("ok", "queue", f"{name!r} exists, with the arguments of FLU['QUEUES'].")


def _routing(broker: Broker, settings: Settings) -> Finding:
    try:
        bound = broker.bound_patterns()
    except OutageError:
        bound = None
    ours = [pattern for queue in subscriptions.registry for pattern in subscriptions.patterns(queue)]
    # A sender binds this project's queues before its first event, so they count even if they are not bound yet.
    if not (unheard := ", ".join(_unheard([*ours, *(bound or ())]))):
        return Finding("ok", "routing", "Each tracked model has a queue that wants its events.")
    if bound is not None and settings.keeps_history:
        return Finding("note", "routing", f"Only the history keeps the events of: {unheard}.")
    if bound is not None:
        fix = "They are dropped. Subscribe to them, keep them with FLU['HISTORY_DAYS'], or stop tracking these models."
        return Finding("warning", "routing", f"No queue takes the events of: {unheard}.", fix)
    fix = "AMQP cannot list other applications' queues. See `rabbitmqctl list_bindings`, or set FLU['MANDATORY']."
    return Finding("note", "routing", f"No handler of this project wants the events of: {unheard}.", fix)


def _unheard(patterns: list[str]) -> Iterator[str]:
    for entity in tracked_entities():
        if (emitter := fixed_emitter(entity.options.emitter)) is not None:
            start = ["new", emitter, ENTITY_CHANGE]
            keys = [[*start, f"{action} {entity.name}"] for action in ACTIONS]
            if not any(topic_matches(pattern.split("."), key) for pattern in patterns for key in keys):
                yield entity.model._meta.label


def _workers(status: Status) -> Iterator[Finding]:
    concerns = find_concerns(status, Thresholds())
    for concern in (concern for concern in concerns if concern.code != "trigger"):  # Those have had their turn.
        subject = "routing" if concern.code == "routing_lost" else "status"
        is_failure = concern.code in ("no_relay", "routing_lost", "in_memory")
        yield Finding("failure" if is_failure else "warning", subject, concern.text, concern.advice)
    for backlog in status.outboxes:
        if status.living("relay", backlog.database):
            yield Finding("ok", "outbox", f"A relay serves database {backlog.database!r}.")
