"""Which consumer holds which message of a queue on Redis. Each step is one script, so no death can split it.

A message moves from the queue's list to a hash, under its holder's name and a rising number. The holders are in a
sorted set, each with the time until which it counts as alive. What any other name holds goes back to the queue's front.
"""

import uuid
from collections.abc import Collection
from typing import Any

from flu_django.exceptions import OutageError

# A holder that is silent for this long loses its messages. A worker's lease lasts as long.
SILENCE_SECONDS = 10.0
# This key is added to the JSON of a message that goes back.
REDELIVERED = "flu_redelivered"

_PREAMBLE = f"""
local holders, held, front, me, silence = KEYS[1], KEYS[2], KEYS[3], ARGV[1], tonumber(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local mark = '{{"{REDELIVERED}":true,'

local function put_back(field)
    local message = redis.call('HGET', held, field)
    if not message then return end
    if message:sub(1, 2) == '{{"' and message:sub(1, #mark) ~= mark then message = mark .. message:sub(2) end
    redis.call('RPUSH', front, message)
    redis.call('HDEL', held, field)
end

local function restore()
    local fields = redis.call('HKEYS', held)
    table.sort(fields)
    for place = #fields, 1, -1 do
        if not redis.call('ZSCORE', holders, fields[place]:match('^%x+')) then put_back(fields[place]) end
    end
end

local function renew()
    redis.call('ZADD', holders, now + silence, me)
    redis.call('PEXPIRE', holders, silence)
end

-- A Redis whose memory is full refuses a script only if its first write adds something. This one does not.
if redis.call('ZREMRANGEBYSCORE', holders, '-inf', now) > 0 then restore() end
"""

_TAKE = """
local alive_until = redis.call('ZSCORE', holders, me)
if not alive_until then return false end
if alive_until - now < 0.9 * silence then renew() end
local taken, list = {}, 3
while #taken < tonumber(ARGV[4]) and list <= #KEYS do
    local field = string.format('%s:%016d', me, ARGV[3] + #taken)
    -- It is there already if the client sends a call again whose answer was lost.
    local message = redis.call('HGET', held, field) or redis.call('RPOP', KEYS[list])
    if message then
        redis.call('HSET', held, field, message)
        table.insert(taken, {field, message})
    else
        list = list + 1
    end
end
return taken
"""

_SCRIPTS = {
    "join": "renew() restore()",
    "evict": "redis.call('DEL', holders) restore()",
    "leave": "redis.call('ZREM', holders, me) restore()",
    "restore": "restore()",
    "give_back": "for place = #ARGV, 3, -1 do put_back(ARGV[place]) end",
    "take": _TAKE,
}


class Holder:
    """One link's part in one queue. `lists` are the queue's keys, in the order in which they are read."""

    def __init__(self, client: Any, prefix: str, queue: str, lists: list[str]) -> None:
        self._client = client
        self._queue = queue
        self._name = uuid.uuid4().hex
        self._held = f"{prefix}flu_held.{queue}"
        self._keys = [f"{prefix}flu_holders.{queue}", self._held, *lists]
        self._scripts = {name: client.register_script(_PREAMBLE + body) for name, body in _SCRIPTS.items()}
        self._taken = 0

    def join(self) -> None:
        self._run("join")

    def evict_all(self) -> None:
        """Every held message goes back. A holder that still lives can then neither take nor ack."""
        self._run("evict")

    def leave(self) -> None:
        self._run("leave")

    def restore(self) -> None:
        """What dead holders have left goes back."""
        self._run("restore")

    def take(self, count: int) -> list[tuple[bytes, bytes]]:
        """Up to so many messages, each after its receipt. Even with 0, it is a sign of life."""
        if (taken := self._run("take", self._taken, count)) is None:
            raise OutageError(f"Redis no longer counts this worker among the consumers of {self._queue!r}.")
        self._taken += len(taken)
        return list(map(tuple, taken))

    def ack(self, receipts: Collection[bytes]) -> None:
        if receipts:
            self._client.hdel(self._held, *receipts)

    def give_back(self, receipts: Collection[bytes]) -> None:
        if receipts:
            self._run("give_back", *receipts)

    def _run(self, script: str, *arguments: object) -> Any:
        return self._scripts[script](self._keys, [self._name, round(SILENCE_SECONDS * 1000), *arguments])
