"""Hides the secrets in a request's parameters, and in a URL: its credentials, its path's arguments and its query."""

import contextlib
import re
from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import quote, unquote_plus

from django.conf import settings
from django.urls import Resolver404, ResolverMatch, URLPattern, URLResolver, get_resolver, get_urlconf

from flu_django.capture.build.registry import derived
from flu_django.capture.requests.secrets import is_secret
from flu_django.events.names import FILTERED, mask_keys

# What comes before a link's path: its scheme, credentials and host, or nothing.
_LINK_START = re.compile(r"\s*+(([a-z][a-z\d+.-]*+:)?//(?P<credentials>[^/?#]*@)?[^/?#]*|(?=/))", re.IGNORECASE)
_QUERY_START = re.compile(r"\??[\w.%\[\]-]++=")
# A route's own pattern may be slow on a long text.
_MAX_PATH_LENGTH = 2048
# Links in the queries of links. Each level reads the rest of the text again.
_MAX_LINK_DEPTH = 4


def captured(match: ResolverMatch | None) -> dict[str, Any]:
    """The arguments from the URL itself, of every level of `include`, without those that the URLconf adds."""
    if match is None:
        return {}
    return {name: value for name, value in match.kwargs.items() if name not in match.extra_kwargs}  # type: ignore[attr-defined]


def mask_arguments(path: str, match: ResolverMatch | None, is_hidden: Callable[[str], bool]) -> str:
    for name, value in captured(match).items():
        if match and value not in (None, "") and is_hidden(name):
            # A converter may have changed the text past finding.
            path = path.replace(str(value), FILTERED) if str(value) in path else f"/{match.route}"
    return path


class Masker:
    """For the values of one request. A parameter such as `next` may hold one of the site's own URLs, with its token."""

    def __init__(self, sensitive: Collection[str] = ()) -> None:
        """`sensitive` is what Django's `sensitive_post_parameters` has left on the request."""
        urlconf = get_urlconf() or getattr(settings, "ROOT_URLCONF", None)  # A project of workers may have none.
        self._resolver = urlconf and _secret_routes(get_resolver(urlconf))
        self._sensitive = sensitive

    def is_hidden(self, name: str) -> bool:
        return self._is_sensitive(name) or is_secret(name)

    def params(self, given: dict[str, Any]) -> Any:
        return mask_keys(given, self._hides, self.link)

    def _is_sensitive(self, name: str) -> bool:
        return self._sensitive == "__ALL__" or name in self._sensitive

    def _hides(self, name: str, value: object) -> bool:
        return value is not None and (self._is_sensitive(name) or is_secret(name, value))

    def link(self, value: str, depth: int = 0) -> str:
        if not (found := _LINK_START.match(value)):
            return self._bare_query(value, depth)
        if depth > _MAX_LINK_DEPTH:
            return FILTERED
        start = found[0].replace(found["credentials"], f"{FILTERED}@", 1) if found["credentials"] else found[0]
        rest, mark, fragment = value[found.end() :].partition("#")
        path, _, query = rest.partition("?")
        if self._resolver and len(path) <= _MAX_PATH_LENGTH:
            with contextlib.suppress(Resolver404):
                path = mask_arguments(path, self._resolver.resolve(path), is_secret)
        fragment = self.query(fragment, (), depth + 1)[1:] if "=" in fragment else fragment  # As OAuth fills it.
        return start + path + self.query(query, (), depth + 1) + mark + fragment

    def _bare_query(self, value: str, depth: int) -> str:
        """As the admin passes on a list's filters. Any other text stays as it is."""
        if depth >= _MAX_LINK_DEPTH or not _QUERY_START.match(value):
            return value
        masked = self.query(value.removeprefix("?"), (), depth + 1)[not value.startswith("?") :]
        return masked if FILTERED in masked else value

    def query(self, query: str, excluded: Collection[str], depth: int = 0) -> str:
        kept = []
        for pair in filter(None, query.split("&")):
            raw_name, _, raw_value = pair.partition("=")
            name, value = unquote_plus(raw_name), unquote_plus(raw_value)
            if name in excluded:
                continue
            if self.is_hidden(name):
                pair = f"{raw_name}={FILTERED}"
            elif (masked := self.link(value, depth)) != value:
                pair = f"{raw_name}={quote(masked, safe='/[]')}"
            kept.append(pair)
        return f"?{'&'.join(kept)}" if kept else ""


@derived
def _secret_routes(resolver: URLResolver) -> URLResolver | None:
    """The URLconf without the routes that capture no secret. A client may send 100,000 values to try against it."""
    pruned: URLResolver | None = _pruned(resolver)
    return pruned


def _pruned(route: Any) -> Any:
    if type(route) not in (URLResolver, URLPattern) or any(map(is_secret, route.pattern.regex.groupindex)):
        return route  # Nothing tells what another class of route captures.
    kept = list(filter(None, map(_pruned, getattr(route, "url_patterns", ()))))
    return URLResolver(route.pattern, kept, route.default_kwargs) if kept else None
