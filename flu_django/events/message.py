"""An encoded event on its way to the broker."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Reason = Literal["refused", "overflow", "oversized", "unbuildable"]

# The headers that the package's consumers read start with this.
HEADER_PREFIX = "flu-"
# On the retry of a parked event: the one handler that is to run. It is empty if none had seen the event.
HANDLER_HEADER = "flu-handler"
# The number of the parked row, which tells this retry from an earlier message with the same body.
PARKED_HEADER = "flu-parked"
# On a retry that is to run even if it is overtaken: the id of the event that has passed it, if one has.
OVERTAKEN_HEADER = "flu-overtaken"
# On an event that is sent again from the history: the id of that replay.
REPLAY_HEADER = "flu-replay"
# The same id, if handlers are to run although their inbox has the event.
AGAIN_HEADER = "flu-again"

# How many abandonments led to the running code. It stops a failure callback from feeding itself.
failure_depth: ContextVar[int] = ContextVar("flu_failure_depth", default=0)


class Fault(NamedTuple):
    """Why an event is abandoned."""

    reason: Reason
    error: Exception


@dataclass(slots=True, eq=False)
class Message:
    id: str
    routing_key: str
    body: bytes = field(repr=False)
    key: str | None = None
    # They travel beside the body, so they can be read, or differ in a repeat, while its bytes stay as they are.
    headers: dict[str, str] = field(default_factory=dict)
    # Goes to this queue alone, past the exchange.
    queue: str = ""
    # Set on an event that is abandoned without a try.
    fault: Fault | None = None
    failure_depth: int = 0
    # It has been on its way before, so its bytes are final.
    repeat: bool = False
    # The id of a later event of its key that is known to have been published first.
    overtaken_by: str = ""
    # Who wrote it to the outbox: see `delivery.origins`.
    origin: str = ""
