"""Request events, and the scope that a request runs in."""

import functools
import inspect
import logging
import re
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.core.exceptions import BadRequest, PermissionDenied, SuspiciousOperation
from django.db import DEFAULT_DB_ALIAS, connections
from django.http import Http404, HttpRequest

from flu_django.capture.build.draft import Draft, as_metadata
from flu_django.capture.build.options import EMITTER, FUNCTION, Emitter, MetadataFunction
from flu_django.capture.muting import is_muted, muted
from flu_django.capture.requests import parameters
from flu_django.conf import get_settings, resolve
from flu_django.conf.rules import STRINGS, apply_rules
from flu_django.db.guard import call_guarded
from flu_django.delivery.flushing import open_scope
from flu_django.delivery.pending import enqueue
from flu_django.events.scopes import activated, active_scope
from flu_django.events.values import clean_text
from flu_django.exceptions import ConfigurationError

logger = logging.getLogger("flu_django")

View = TypeVar("View", bound=Callable[..., Any])

_STATUS_OF_ERROR = {Http404: 404, PermissionDenied: 403, BadRequest: 400, SuspiciousOperation: 400}


@dataclass(frozen=True)
class RequestOptions:
    metadata: MetadataFunction | None = None
    exclude: Collection[str] = ()
    emitter: Emitter = None


class Visit:
    """One request on its way through the application."""

    def __init__(self, request: HttpRequest) -> None:
        self._request = request
        self._started = time.monotonic()
        self._view_name = ""
        self._asking = False
        self.options: RequestOptions | None = None
        self.scope = open_scope(late_metadata=self._ask_metadata if get_settings().request_metadata else None)
        vars(request)["flu_visit"] = self

    def track(self, options: RequestOptions, view_name: str = "") -> None:
        """Ask for a request event. Call it before the view runs."""
        settings, agent = get_settings(), self._request.META.get("HTTP_USER_AGENT", "")
        if settings.enabled and not any(re.search(pattern, agent) for pattern in settings.rejected_user_agents):
            self.options, self._view_name = options, view_name
            parameters.keep_body(self._request)

    def report(self, status: int) -> None:
        request, options = self._request, self.options
        # A URL that matches no view makes no event: nothing says which parts of it are secret.
        view_name = request.resolver_match.view_name if request.resolver_match else self._view_name
        if not options or not view_name or is_muted():
            return
        duration = round(time.monotonic() - self._started, 6)
        action = re.sub(r"[^a-z-]", "", (request.method or "").lower())[:20]
        controller = re.sub("[*#]", "", view_name.replace(".", "/"))
        excluded = {*get_settings().excluded_request_params, *options.exclude}
        draft = Draft()
        draft.ask_metadata(options.metadata, request)
        draft.ask_emitter(options.emitter, request)
        data = {
            "requestId": draft.context.get("requestId"),
            "controllerName": controller,
            "actionName": action,
            "path": draft.attempt(parameters.read_path, request, excluded),
            "responseCode": int(status),
            "userAgent": clean_text(request.META.get("HTTP_USER_AGENT", "")) or None,
            "duration": duration,
            "userMetadata": draft.user_metadata,
            "params": parameters.read_params(request, excluded),
        }
        message = draft.encode(f"request to {action} {controller}", "request", data, None)
        try:
            enqueue(connections[DEFAULT_DB_ALIAS], [message])
        except Exception:  # The outbox's database is down; the view has done its work, and its response stands.
            logger.exception("Cannot store request event %s; it is lost.", message.id)

    def _ask_metadata(self) -> Mapping[str, Any]:
        function = get_settings().request_metadata
        if self._asking or not function:  # It may itself ask for the scope's metadata.
            return {}
        self._asking = True
        try:
            with muted():
                return as_metadata(call_guarded(resolve(function), self._request))
        finally:
            self._asking = False


@overload
def track_requests(view: View, **options: Any) -> View: ...


@overload
def track_requests(
    view: None = None,
    *,
    metadata: MetadataFunction | None = None,
    exclude: Collection[str] = (),
    emitter: Emitter = None,
) -> Callable[[View], View]: ...


def track_requests(view: Any = None, **given: Any) -> Any:
    """Publish a request event for each request to this view: a function or a class, sync or async.

    `metadata` and `emitter` may be functions of the request. `exclude` names parameters to leave out.
    """
    for problem in apply_rules(
        "track_requests()", given, {"metadata": FUNCTION, "exclude": STRINGS, "emitter": EMITTER}
    ):
        raise ConfigurationError(f"{problem.message} {problem.hint}")
    if view is None:
        return functools.partial(track_requests, **given)
    options = RequestOptions(**given)
    named = getattr(view, "view_class", view)
    name = f"{named.__module__}.{getattr(named, '__name__', type(named).__name__)}"
    if not isinstance(view, type):
        return _wrap(view, options, name)
    view.dispatch = _wrap(view.dispatch, options, name)  # type: ignore[attr-defined]
    return view


def _wrap(view: Callable[..., Any], options: RequestOptions, name: str) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        # After `self` in a method. Django REST framework hands its handlers a wrapper.
        request = next(inner for arg in args[:2] if isinstance(inner := getattr(arg, "_request", arg), HttpRequest))
        if visit := vars(request).get("flu_visit"):
            visit.track(options, name)  # The middleware reports it, with the final status.
            return view(*args, **kwargs)
        visit = Visit(request)
        visit.track(options, name)
        visit.scope.work.is_over |= active_scope.get() is None  # No middleware will end this scope.
        with activated(visit.scope):
            try:
                response = view(*args, **kwargs)
            except Exception as error:
                visit.report(_status_of(error))
                raise
            if inspect.isawaitable(response):
                return _report_later(visit, response)
            visit.report(response.status_code)
            return response

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        return await run(*args, **kwargs)

    return functools.wraps(view)(run_async if iscoroutinefunction(view) else run)


async def _report_later(visit: Visit, pending: Awaitable[Any]) -> Any:
    with activated(visit.scope):
        try:
            response = await pending
        except Exception as error:
            await sync_to_async(visit.report)(_status_of(error))
            raise
        await sync_to_async(visit.report)(response.status_code)
        return response


def _status_of(error: Exception) -> int:
    return next((status for kind, status in _STATUS_OF_ERROR.items() if isinstance(error, kind)), 500)
