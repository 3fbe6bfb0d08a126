"""The comment at the end of a statement, which tells triggers of the writer, the scope, the trace and what is muted.

It is a part of the statement, so it takes no round trip and leaves nothing in the session. Its characters can end
neither a comment nor a string, and no value that a statement holds can pass for it, since a quote would follow.
"""

import base64
import hashlib
import json
from typing import Any, NamedTuple

import orjson
from django.db.models import Model

from flu_django.capture.build.draft import Draft
from flu_django.capture.muting import is_muted, muted_by_application, mutes_anything
from flu_django.conf import get_settings
from flu_django.events import wire
from flu_django.events.message import failure_depth
from flu_django.events.values import to_json
from flu_django.exceptions import InvalidEventError

# After it come the context in base64, any marks, and the comment's end.
OPENING = "\n/*flu:"
REST_PATTERN = "^[A-Za-z0-9_=!-]*[*]/$"
# Every mark starts with this.
MARK = "!"
ALL_MUTED = "!all"
# After it comes the origin of the rows that the statement writes to the outbox.
ORIGIN = "!by"


class Context(NamedTuple):
    # Further keys of an event's `meta`.
    meta: dict[str, Any]
    failure_depth: int = 0
    error: Exception | None = None


def write_comment(mark: str) -> str:
    if is_muted() or not get_settings().enabled:
        return f"{OPENING}{ALL_MUTED}*/"
    if mutes_anything():
        mark += "".join(map(_mute_mark, muted_by_application()))
    draft = Draft()
    for contribute in wire.meta_contributors:
        contribute(draft.context)
    told: list[Any] = [draft.context]
    if draft.error or failure_depth.get():
        # Only the error's type, since the server may log the statement.
        told += [failure_depth.get(), draft.error and type(draft.error).__name__]
    return f"{OPENING}{base64.urlsafe_b64encode(orjson.dumps(told)).decode()}{mark}*/"


def read_comment(rest: str) -> Context:
    """Raises for one that `write_comment` did not write."""
    if not rest:
        return Context({})
    told = base64.urlsafe_b64decode(rest.removesuffix("*/").partition(MARK)[0])
    meta, *more = json.loads(told, parse_int=lambda digits: to_json(int(digits)))  # orjson alone stops at 64 bits.
    depth, error = more or (0, None)
    meta = {name: value for name, value in meta.items() if name not in wire.OWN_META}
    return Context(meta, int(depth), error and InvalidEventError(f"Collecting the scope's metadata raised {error}."))


def mute_marks(*models: type[Model]) -> list[str]:
    """Those of the `muted()` blocks that silence any of these models."""
    bases = [base for model in models for base in model.__mro__ if issubclass(base, Model) and base is not Model]
    return [ALL_MUTED, *dict.fromkeys(map(_mute_mark, bases))]


def _mute_mark(model: type[Model]) -> str:
    """By its table, which a migration's historical model shares."""
    name = model._meta.label if model._meta.abstract else model._meta.db_table
    return MARK + hashlib.blake2b(name.encode(), digest_size=4).hexdigest()
