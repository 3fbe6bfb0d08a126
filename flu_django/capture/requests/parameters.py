"""What a request event shows of the URL and the body. No input of the client's disturbs the view."""

import contextlib
import json
from collections.abc import Collection, Iterable
from typing import Any

from django.conf import settings
from django.core.files.uploadedfile import UploadedFile
from django.http import HttpRequest, QueryDict

from flu_django.capture.requests.urls import Masker, captured, mask_arguments
from flu_django.events.names import spell_keys
from flu_django.events.values import clean_text, to_json

MAX_BODY_BYTES = 1024 * 1024
_FORM = "application/x-www-form-urlencoded"


def keep_body(request: HttpRequest) -> None:
    """Have Django cache a small body, before the view reads it as a stream."""
    if (_is_json(request) or request.content_type == _FORM) and _is_small(request):
        with contextlib.suppress(Exception):
            _ = request.body


def read_params(request: HttpRequest, excluded: Collection[str]) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for source in (_query, _body, _url_arguments):
        with contextlib.suppress(Exception):  # A part that is malformed, or past a limit, is left out.
            given = {name: value for name, value in source(request).items() if name not in excluded}
            shown = to_json(_masker_of(request).params(given))
            params.update(zip(map(clean_text, given), shown.values(), strict=True))
    return spell_keys(params)  # Together, since a name in the query may be spelled like another in the body.


def read_path(request: HttpRequest, excluded: Collection[str]) -> str:
    masker = _masker_of(request)
    path = mask_arguments(request.path, request.resolver_match, lambda name: name in excluded or masker.is_hidden(name))
    return clean_text(path + masker.query(request.META.get("QUERY_STRING", ""), excluded))


def _masker_of(request: HttpRequest) -> Masker:
    sensitive = getattr(request, "sensitive_post_parameters", ())
    # A bare decorator is about what is submitted, and a GET only asks for the form.
    return Masker(() if sensitive == "__ALL__" and request.method in ("GET", "HEAD") else sensitive)


def _query(request: HttpRequest) -> dict[str, Any]:
    return _flatten(request.GET.lists())


def _url_arguments(request: HttpRequest) -> dict[str, Any]:
    arguments = captured(request.resolver_match)
    return {name: value if isinstance(value, int | None) else str(value) for name, value in arguments.items()}


def _body(request: HttpRequest) -> dict[str, Any]:
    if request.content_type == "multipart/form-data" and (hasattr(request, "_files") or _is_small(request)):
        uploads = [(name, [_describe(upload) for upload in files]) for name, files in request.FILES.lists()]
        return _flatten([*request.POST.lists(), *uploads])
    if not _is_small(request):
        return {}
    if request.content_type == _FORM:
        return _flatten(QueryDict(request.body, encoding=request.encoding).lists())
    if _is_json(request):
        document = json.loads(request.body)
        return document if isinstance(document, dict) else {"_json": document}
    return {}


def _describe(upload: "UploadedFile[Any]") -> dict[str, str | None]:
    return {"file_name": upload.name, "content_type": upload.content_type}


def _flatten(lists: Iterable[tuple[str, list[Any]]]) -> dict[str, Any]:
    return {name: values[0] if len(values) == 1 else values for name, values in lists}


def _is_json(request: HttpRequest) -> bool:
    return (request.content_type or "").endswith(("/json", "+json"))


def _is_small(request: HttpRequest) -> bool:
    length = str(request.META.get("CONTENT_LENGTH", ""))
    limit = min(MAX_BODY_BYTES, settings.DATA_UPLOAD_MAX_MEMORY_SIZE or MAX_BODY_BYTES)
    return length.isdecimal() and len(length) < 12 and int(length) <= limit
