"""Follows the exchange, through outages too."""

import itertools
import re
import time
from collections.abc import Callable, Generator
from fnmatch import fnmatchcase

from flu_django.advice import LEAVE_MEMORY, command
from flu_django.broker.errors import display_url
from flu_django.broker.families import broker_at
from flu_django.broker.protocol import Sighting
from flu_django.conf import get_settings, require_enabled
from flu_django.events.topics import topic_matches
from flu_django.events.wire import MAX_ROUTING_KEY_BYTES
from flu_django.exceptions import ConfigurationError, OutageError

_POLL_SECONDS = 1.0


def follow(pattern: str, note: Callable[[str], None]) -> Generator[Sighting, None, None]:
    """Every message that matches, from now on. Raises OutageError only if no broker answers at the start."""
    require_enabled()
    settings = get_settings()
    if settings.in_memory:
        raise ConfigurationError(f"memory:// carries nothing between processes. {LEAVE_MEMORY}")
    binding, matches = _parse(pattern.strip())
    urls, listened, listening = settings.broker_urls, False, False
    for tries, url in enumerate(itertools.cycle(urls), 1):
        try:
            with broker_at(url, settings).tap(binding) as tap:
                listened = listening = True
                note(f"Listening to {pattern.strip()!r} on exchange {settings.exchange!r} at {display_url(url)}")
                while True:
                    if (sighting := tap.receive(_POLL_SECONDS)) and matches(sighting.routing_key):
                        yield sighting
        except OutageError as outage:
            if not listened and tries == len(urls):
                raise OutageError(f"{outage} {command('doctor')} says how to fix it.") from None
            if listening:
                note(f"{outage} Reconnecting; events until then are not shown.")
            elif listened:
                time.sleep(_POLL_SECONDS)
            listening = False


def _parse(pattern: str) -> tuple[str, Callable[[str], bool]]:
    """What to bind, and the test of a routing key."""
    if len(pattern.encode(errors="replace")) > MAX_ROUTING_KEY_BYTES:
        raise ConfigurationError(f"A pattern has at most {MAX_ROUTING_KEY_BYTES} bytes.")
    if "." not in pattern:
        wanted = f"*{pattern.casefold().replace('#', '*')}*"
        return "#", lambda routing_key: fnmatchcase(routing_key.split(".", 3)[-1].casefold(), wanted)
    words = pattern.split(".")
    if any(len(word) > 1 and re.search(r"[*#]", word) for word in words) or ("#" not in words and len(words) < 4):
        raise ConfigurationError(
            f"{pattern!r} matches no routing key. Those are status.emitter.kind.name; * stands for one whole part and "
            "# for any number, as in 'new.shop.#'. A word without dots is looked for in the name."
        )
    return pattern, lambda routing_key: topic_matches(words, routing_key.split("."))
