"""The whole way from a write to its handlers, taken on the test's own thread."""

from flu_django.advice import command
from flu_django.conf import get_settings
from flu_django.consumers.handlers import subscriptions
from flu_django.exceptions import ConfigurationError, FluError
from flu_django.testing.capturing import take_unqueued

_MAX_ROUNDS = 100


def run_handlers() -> list[str]:
    """Run the handlers of all events so far, and of those that they cause. Returns an id for each call made.

    A handler's error is raised here, after its work is rolled back. Its event then waits for the next call.
    """
    from flu_django.testing import queues  # It needs the models, which a conftest.py may be ahead of.

    settings = get_settings()
    if not settings.is_testing:
        raise ConfigurationError(
            "run_handlers() is for tests under Django's test runner or pytest-django. "
            f"Elsewhere, run {command('consume', '--once')}."
        )
    called: list[str] = []
    for _ in range(_MAX_ROUNDS):
        captured = take_unqueued()
        if settings.is_sandboxed and settings.in_database:
            queues.send_outboxes()
        elif captured is None:
            key = "BROKER_URL" if settings.is_sandboxed else "TEST_BROKER_URL"
            raise ConfigurationError(
                f"run_handlers() cannot get at the events, since FLU[{key!r}] sends them elsewhere. "
                "Leave that key out of the tests' settings, or use capture() or the fixture flu_events."
            )
        queues.add(captured or [])
        if not (rounds := [jobs for queue in list(subscriptions.registry) if (jobs := queues.first_jobs(queue))]):
            return called
        latest = [handler for jobs in rounds for handler in queues.handle(jobs)]
        called += latest
    raise FluError(
        f"After {_MAX_ROUNDS} rounds, these handlers still had events: {', '.join(sorted(set(latest)))}. "
        "If one changes what it subscribes to, have it return early once there is nothing to change."
    )
