"""Makes each request a scope, whose end flushes its events after the client has its response."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.http import HttpRequest
from django.http.response import HttpResponseBase, StreamingHttpResponse

from flu_django.capture.requests.visits import RequestOptions, Visit
from flu_django.conf import get_settings
from flu_django.delivery.flushing import end_scope
from flu_django.events.scopes import Scope, activated, active_scope, open_work

_EVERY_VIEW = RequestOptions()


class FluMiddleware:
    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> Any:
        if self._is_async:
            return self._call_async(request)
        visit = _begin(request)
        with activated(visit.scope):
            response = self.get_response(request)
            if visit.options:
                visit.report(response.status_code)
        return _extend(visit.scope, response)

    async def _call_async(self, request: HttpRequest) -> HttpResponseBase:
        visit = _begin(request)
        with activated(visit.scope):
            response = await self.get_response(request)
            if visit.options:
                await sync_to_async(visit.report)(response.status_code)
        return _extend(visit.scope, response)


def _begin(request: HttpRequest) -> Visit:
    visit = Visit(request)
    if get_settings().track_requests:
        visit.track(_EVERY_VIEW)
    if open_work() is None:
        _end_on_close(request, visit.scope)
    return visit


def _end_on_close(request: HttpRequest, scope: Scope) -> None:
    """Django closes the request when the server closes the response. A hook on the response could be cached with it."""
    close = request.close

    def close_and_end() -> None:
        try:
            close()
        finally:
            end_scope(scope.work)

    vars(request)["close"] = close_and_end


def _extend(scope: Scope, response: HttpResponseBase) -> HttpResponseBase:
    """Have a streaming body run in the scope too."""
    # A file is left as it is, so that the server can still hand it to the kernel.
    if isinstance(response, StreamingHttpResponse) and getattr(response, "file_to_stream", None) is None:
        stream: Callable[[Scope, Any], Any] = _stream_async if response.is_async else _stream
        response.streaming_content = stream(scope, response.streaming_content)
    return response


def _stream(scope: Scope | None, content: Iterator[bytes]) -> Iterator[bytes]:
    while True:
        with activated(scope):
            chunk = next(content, None)
            scope = active_scope.get()  # The body may yield from inside a scope of its own.
        if chunk is None:
            return
        yield chunk


async def _stream_async(scope: Scope | None, content: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    while True:
        with activated(scope):
            chunk = await anext(content, None)
            scope = active_scope.get()
        if chunk is None:
            return
        yield chunk
