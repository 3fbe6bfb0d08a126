"""Hides the secrets in a URL of this site: arguments of its path, and values of its query."""

import contextlib
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote_plus

from django.urls import Resolver404, ResolverMatch, URLPattern, URLResolver, get_resolver, get_urlconf

from flu_django import conf
from flu_django.events.names import FILTERED, is_masked

# What comes before a link's path: its scheme and host, or nothing.
_LINK_START = re.compile(r"(https?:)?//[^/?#]*|(?=/)", re.IGNORECASE)
# A route's own pattern may be slow on a long text.
_MAX_PATH_LENGTH = 2048
# Links in the queries of links. Each level reads the rest of the text again.
_MAX_LINK_DEPTH = 4


def captured(match: ResolverMatch | None) -> dict[str, Any]:
    """The arguments from the URL itself, of every level of `include`, without those that the URLconf adds."""
    if match is None:
        return {}
    return {name: value for name, value in match.kwargs.items() if name not in match.extra_kwargs}  # type: ignore[attr-defined]


def mask_arguments(path: str, match: ResolverMatch | None, excluded: Collection[str]) -> str:
    for name, value in captured(match).items():
        if match and value not in (None, "") and (name in excluded or is_masked(name)):
            # A converter may have changed the text past finding.
            path = path.replace(str(value), FILTERED) if str(value) in path else f"/{match.route}"
    return path


class Masker:
    """For the values of one request. A parameter such as `next` may hold one of the site's own URLs, with its token."""

    def __init__(self) -> None:
        self._resolver = _secret_routes(get_resolver(get_urlconf()))

    def link(self, value: str, depth: int = 0) -> str:
        if not (start := _LINK_START.match(value)):
            return value
        if depth > _MAX_LINK_DEPTH:
            return FILTERED
        path, _, query = value[start.end() :].partition("?")
        if self._resolver and len(path) <= _MAX_PATH_LENGTH:
            with contextlib.suppress(Resolver404):
                path = mask_arguments(path, self._resolver.resolve(path), ())
        return start[0] + path + self.query(query, (), depth + 1)

    def query(self, query: str, excluded: Collection[str], depth: int = 0) -> str:
        kept = []
        for pair in filter(None, query.split("&")):
            raw_name, _, raw_value = pair.partition("=")
            name, value = unquote_plus(raw_name), unquote_plus(raw_value)
            if name in excluded:
                continue
            if is_masked(name):
                pair = f"{raw_name}={FILTERED}"
            elif (masked := self.link(value, depth)) != value:
                pair = f"{raw_name}={quote(masked, safe='/[]')}"
            kept.append(pair)
        return f"?{'&'.join(kept)}" if kept else ""


@lru_cache(maxsize=64)
def _secret_routes(resolver: URLResolver) -> URLResolver | None:
    """The URLconf without the routes that capture no secret. A client may send 100,000 values to try against it."""
    pruned: URLResolver | None = _pruned(resolver)
    return pruned


def _pruned(route: Any) -> Any:
    if type(route) not in (URLResolver, URLPattern) or any(map(is_masked, route.pattern.regex.groupindex)):
        return route  # Nothing tells what another class of route captures.
    kept = list(filter(None, map(_pruned, getattr(route, "url_patterns", ()))))
    return URLResolver(route.pattern, kept, route.default_kwargs) if kept else None


conf.on_change(_secret_routes.cache_clear)
