"""What mypy says of a user's handlers."""

import os
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

HANDLERS = """
from collections.abc import Sequence
import flu_django as flu

@flu.subscribe("q", entity="book")
def one(event: flu.Event) -> int: return 1
@flu.subscribe("q", name="a", batch=None)
@flu.subscribe("q", name=["b"], atomic=False)
async def stacked(event: flu.Event, extra: int = 0) -> None: ...
@flu.subscribe("q", batch=10)
def many(events: list[flu.Event]) -> None: ...
@flu.subscribe("q", batch=10, using="other")
async def any_sequence(events: Sequence[flu.Event]) -> None: ...
@flu.subscribe("q", batch=10)
def untyped(events): ...

@flu.subscribe("q", batch=10)  # refused
def one_in_batches(event: flu.Event) -> None: ...
@flu.subscribe("q", batch=10)  # refused
async def async_one_in_batches(event: flu.Event) -> None: ...
@flu.subscribe("q")  # refused
def many_without_batch(events: list[flu.Event]) -> None: ...
@flu.subscribe("q", batch=None)  # refused
def many_with_none(events: list[flu.Event]) -> None: ...
@flu.subscribe("q")  # refused
def no_event(event: dict[str, int]) -> None: ...
flu.subscribe("q", entiy="book")  # refused

def use(event: flu.Event) -> str:
    return one(event=event)  # refused
"""


def test_mypy_refuses_a_handler_that_does_not_fit_its_batch(tmp_path):
    pytest.importorskip("mypy")
    (path := tmp_path / "handlers.py").write_text(HANDLERS)
    # Reading only the modules that matter spares it Django's stubs, which take most of a minute.
    modules = [f"flu_django/{name}.py" for name in ("__init__", "events/event", "consumers/handlers/subscriptions")]
    options = ["--config-file=", "--follow-imports=skip", "--no-site-packages", f"--cache-dir={os.devnull}"]
    result = subprocess.run(
        [sys.executable, "-m", "mypy", *options, *modules, path], cwd=ROOT, capture_output=True, text=True
    )
    errors = [line.split(":") for line in result.stdout.splitlines() if ": error:" in line]
    refused = {number for number, line in enumerate(HANDLERS.splitlines(), 1) if line.endswith("# refused")}
    assert {int(number) for file, number, *_ in errors if file.endswith(path.name)} == refused, result
