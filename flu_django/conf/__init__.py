"""The FLU setting, validated once and read as attributes."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Literal

from django.conf import settings as django_settings
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string

from flu_django.conf import passwords, rules
from flu_django.exceptions import ConfigurationError

# Without `max_attempts`, an event may hold up its whole queue for so many attempts. It is tried for so long in all.
QUICK_ATTEMPTS, TRYING_SECONDS = 5, 86_400

DATABASE_URL = "database://"


@dataclass(frozen=True)
class QueueOptions:
    type: str = "quorum"
    ordered: bool = True
    concurrency: int = 1
    prefetch: int = 64
    max_attempts: int | None = None
    retry_delay: float = 1.0
    max_retry_delay: float = 300.0
    timeout: float | None = None


@dataclass(frozen=True, eq=False, repr=False)  # No repr: it would show the broker's password.
class Settings:
    application_name: str = ""
    broker_url: str | Sequence[str] = DATABASE_URL
    test_broker_url: str | Sequence[str] | None = None
    broker_options: Mapping[str, Any] = field(default_factory=dict)
    enabled: bool = True
    exchange: str = "events"
    exchange_durable: bool = True
    delivery: Literal["direct", "outbox"] = "direct"
    capture: Literal["orm", "triggers", "both"] = "orm"
    timeout: float = 2.0
    max_attempts: int = 3
    flush_waits: bool = False
    max_pending_events: int | None = None
    max_event_bytes: int = 8 * 1024 * 1024
    mandatory: bool = False
    on_publication_failure: Callable[..., object] | str | None = None
    store_abandoned_events: bool = True
    models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    excluded_fields: Sequence[str] = ()
    masked_names: Sequence[str] = ()
    camelize_keys: bool = False
    track_requests: bool = False
    request_metadata: Callable[..., Any] | str | None = None
    rejected_user_agents: Sequence[str] = ()
    excluded_request_params: Sequence[str] = ("csrfmiddlewaretoken",)
    queues: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    inbox_days: float = 7
    tombstone_days: float = 30
    history_days: float | None = 0
    shutdown_timeout: float = 20.0
    embedded_worker: bool = False
    # No key of FLU: a test runner has set up its environment.
    is_testing: bool = False

    @property
    def broker_urls(self) -> list[str]:
        return rules.split_urls(self.broker_url)

    @cached_property
    def in_memory(self) -> bool:
        """Whether the broker lives in this process's memory, where no other process can reach it."""
        return all(url.startswith("memory:") for url in self.broker_urls)

    @cached_property
    def in_database(self) -> bool:
        """Whether the queues are rows in the project's own database."""
        return set(self.broker_urls) == {DATABASE_URL}

    @property
    def has_server(self) -> bool:
        """Whether the broker is outside both the process and the database."""
        return not (self.in_memory or self.in_database)

    @property
    def is_sandboxed(self) -> bool:
        """Whether events must stay in the test's own process and database."""
        return self.is_testing and self.test_broker_url is None

    @property
    def keeps_history(self) -> bool:
        return self.history_days != 0

    def queue(self, name: str) -> QueueOptions:
        given = self.queues.get(name, {})
        # A first delay above the default cap is meant as it is written.
        cap = max(QueueOptions.max_retry_delay, given.get("retry_delay", 0))
        return QueueOptions(**{"max_retry_delay": cap, **given})


def get_settings() -> Settings:
    return _read_settings(is_testing())


def is_testing() -> bool:
    """Whether Django's test environment is set up, as its runner and pytest-django do it. No signal tells of that."""
    utils = sys.modules.get("django.test.utils")
    return utils is not None and "saved_data" in vars(getattr(utils, "_TestState", object))


@cache
def _read_settings(is_testing: bool) -> Settings:
    raw = getattr(django_settings, "FLU", {})
    for problem in rules.find_problems(raw):
        raise ConfigurationError(f"{problem.message} {problem.hint}")
    settings = Settings(**{key.lower(): value for key, value in raw.items()}, is_testing=is_testing)
    if is_testing and (settings.test_broker_url or not settings.in_memory):
        return replace(settings, broker_url=settings.test_broker_url or DATABASE_URL)
    return settings


def require_enabled() -> None:
    if not get_settings().enabled:
        raise ConfigurationError("FLU['ENABLED'] is False, so no event is sent or received. Set it to True.")


def resolve(function: Callable[..., Any] | str) -> Callable[..., Any]:
    """The callable behind a setting that may hold its dotted path."""
    return import_string(function) if isinstance(function, str) else function


_resets: list[Callable[[], object]] = [passwords.hide, _read_settings.cache_clear]


def on_change(reset: Callable[[], object]) -> None:
    """Have `reset` drop state that was derived from the settings, whenever a test overrides them."""
    _resets.append(reset)


@receiver(setting_changed)
def _reset(*, setting: str, **kwargs: object) -> None:
    if setting in {"FLU", "USE_TZ", "TIME_ZONE"}:
        for reset in _resets:
            reset()
