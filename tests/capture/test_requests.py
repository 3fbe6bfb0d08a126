import json
from unittest.mock import ANY

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.core.files.uploadedfile import SimpleUploadedFile
from django.http import HttpResponse
from django.test import AsyncClient, Client
from django.urls import URLPattern
from django.views.decorators.debug import sensitive_post_parameters
from rest_framework.authtoken.models import Token

import flu_django as flu
from flu_django.capture.requests.parameters import MAX_BODY_BYTES
from flu_django.models import AbandonedEvent
from tests.app.models import Author

pytestmark = pytest.mark.usefixtures("database")

TRACKED = ["/tracked/", "/tracked-async/", "/tracked-class/", "/tracked-async-class/"]


@pytest.fixture(params=["wsgi", "asgi"])
def get(request):
    if request.param == "wsgi":
        return Client(raise_request_exception=False).get

    async def get_async(*args, **kwargs):
        return await AsyncClient(raise_request_exception=False).get(*args, **kwargs)

    return async_to_sync(get_async)


@pytest.fixture
def every_view(configure):
    configure(TRACK_REQUESTS=True)


def request_event(events):
    (event,) = [event for event in events.take() if event.kind == "request"]
    return event


def test_request_event(every_view, events, get):
    get("/write/7/?title=a&tag=1&tag=2", headers={"User-Agent": "curl/8"})
    created, event = events.take()
    assert event.routing_key == "new.shop.request.request to get shelve"
    assert 0 < event.data.pop("duration") < 60
    assert event.data == {
        "requestId": created.request_id,
        "controllerName": "shelve",
        "actionName": "get",
        "path": "/write/7/?title=a&tag=1&tag=2",
        "responseCode": 200,
        "userAgent": "curl/8",
        "userMetadata": {},
        "params": {"title": "a", "tag": ["1", "2"], "shelf": 7},
    }


def test_views_are_not_tracked_unless_asked(events, get):
    get("/write/")
    get("/write-async/")
    first, second = events.take()
    assert first.name == second.name == "create book"
    assert None is not first.request_id != second.request_id


@pytest.mark.parametrize("path", TRACKED)
@pytest.mark.parametrize("setup", ["middleware", "every view", "no middleware"])
def test_decorated_view_is_reported_once(events, get, settings, configure, path, setup):
    configure(TRACK_REQUESTS=setup == "every view")
    if setup == "no middleware":
        settings.MIDDLEWARE = []
    assert get(path).status_code == 200
    created, event = events.take()
    assert event.name.startswith("request to get tests/app/views/")
    assert event.request_id == created.request_id is not None


def test_options_of_the_decorator(events, client):
    client.post("/tracked/?noise=1&kept=1", {"noise": 2, "csrfmiddlewaretoken": "t"})
    event = request_event(events)
    assert (event.emitter, event.data["userMetadata"]) == ("front", {"method": "POST"})
    assert (event.data["path"], event.data["params"]) == ("/tracked/?kept=1", {"kept": "1"})


@pytest.mark.parametrize(("query", "status"), [("missing", 404), ("fail", 500)])
@pytest.mark.parametrize("middleware", [True, False])
def test_view_that_raises_is_reported_and_its_rolled_back_write_is_not(
    events, get, settings, middleware, query, status
):
    if not middleware:
        settings.MIDDLEWARE = []
    assert get(f"/write-atomically/?{query}").status_code == status
    assert events.one().data["responseCode"] == status


def test_url_that_matches_no_view_is_no_event(every_view, events, get):
    assert get("/accounts/reset/MQ/secret-token/mistyped").status_code == 404
    assert events.take() == []


def test_rejected_user_agent_suppresses_the_request_event_alone(every_view, events, configure, get):
    configure(REJECTED_USER_AGENTS=["bot"])
    get("/write/", headers={"User-Agent": "a robot"})
    assert events.names() == ["create book"]


def test_metadata_sees_the_user_that_the_view_authenticated(events, configure, client):
    configure(REQUEST_METADATA="tests.app.views.describe_user")
    token = Token.objects.create(user=User.objects.create(username="ann"))
    body = {"title": "Dune", "card": {"cvv": "123"}}
    client.post("/api/books/", body, "application/json", headers={"Authorization": f"Token {token.key}"})
    created, event = events.take()
    assert created.request_metadata == event.request_metadata == {"user": "ann"}
    assert (event.data["responseCode"], event.data["params"]) == (201, {"title": "Dune", "card": {"cvv": "[FILTERED]"}})
    client.post("/api/books/")
    assert events.one().data["responseCode"] == 401


def test_metadata_function_is_muted(events, configure, client):
    configure(REQUEST_METADATA=lambda request: {"author": Author.objects.create().pk})
    client.get("/write/")
    assert events.one().request_metadata == {"author": Author.objects.get().pk}


def test_failing_metadata_abandons_the_event_and_spares_the_request(events, configure, client):
    configure(REQUEST_METADATA=lambda request: request.missing)
    assert client.get("/write-atomically/").status_code == 200
    assert list(AbandonedEvent.objects.values_list("reason", flat=True)) == ["unbuildable"] * 2


def test_password_reset_url_leaks_no_token(every_view, events, client):
    client.get("/accounts/reset/MQ/s3cret-1/?access_token=s3cret-2&api%5Fkey=s3cret-3&page=2")
    client.get("/write/", {"next": "/accounts/reset/MQ/s3cret-4/?token=s3cret-5"})
    client.post("/admin/login/", {"username": "ann", "password": "s3cret-6"})
    reset, *_, login = events.take()
    assert reset.data["path"] == "/accounts/reset/MQ/[FILTERED]/?access_token=[FILTERED]&api%5Fkey=[FILTERED]&page=2"
    assert login.data["params"] == {"username": "[FILTERED]", "password": "[FILTERED]"}
    assert not any(b"s3cret" in message.body for message in events.messages)


def test_links_are_tried_only_against_routes_that_hold_a_secret(every_view, events, client, monkeypatch):
    tried, resolve = [], URLPattern.resolve
    monkeypatch.setattr(URLPattern, "resolve", lambda route, path: tried.append(route.name) or resolve(route, path))
    links = {f"link{number}": f"/accounts/{number}" for number in range(100)}
    client.post("/write/", {}, content_type="application/json")
    for_the_view = len(tried)
    client.post("/write/", {**links, "next": "/accounts/reset/MQ/s3cret/"}, content_type="application/json")
    assert tried[2 * for_the_view :] == ["password_reset_confirm"] * 101
    assert events.take()[-1].data["params"] == {**links, "next": "/accounts/reset/MQ/[FILTERED]/"}


def test_secret_route_follows_the_masked_names(every_view, events, client, configure):
    client.get("/tracked/", {"next": "/write/7/"})
    configure(MASKED_NAMES=["shelf"])
    client.get("/tracked/", {"next": "/write/7/"})
    links = [event.data["params"]["next"] for event in events.take() if event.kind == "request"]
    assert links == ["/write/7/", "/write/[FILTERED]/"]


@pytest.mark.parametrize("start", ["https://shop.example", "HTTP://shop.example:8000", "//shop.example", ""])
@pytest.mark.parametrize("rest", ["", "&pad=" + "x" * 3000], ids=["short", "long"])
def test_link_is_masked_with_its_host_and_at_any_length(every_view, events, client, start, rest):
    client.get("/write/", {"next": f"{start}/accounts/reset/MQ/s3cret-1/?token=s3cret-2{rest}", "b": f"{start}/?a=1"})
    assert request_event(events).data["params"] == {
        "next": f"{start}/accounts/reset/MQ/[FILTERED]/?token=[FILTERED]{rest}",
        "b": f"{start}/?a=1",
    }
    assert not any(b"s3cret" in message.body for message in events.messages)


def test_links_within_links_are_hidden_past_a_depth(every_view, events, client):
    client.get("/write/", {"near": "/?a=/?token=s3cret", "far": "/?a=" * 400 + "/?token=s3cret"})
    assert request_event(events).data["params"] == {"near": "/?a=/%3Ftoken%3D[FILTERED]", "far": ANY}
    assert not any(b"s3cret" in message.body for message in events.messages)


@pytest.mark.parametrize(("names", "shown"), [((), "[FILTERED]"), (("number",), "ann")])
@pytest.mark.parametrize("content_type", [None, "application/json"])
def test_parameters_that_django_calls_sensitive_are_masked(events, rf, names, shown, content_type):
    view = flu.track_requests(sensitive_post_parameters(*names)(lambda request: HttpResponse()))
    view(rf.post("/?number=4111", {"number": "4111", "holder": "ann"}, *filter(None, [content_type])))
    data = events.one().data
    assert (data["params"], data["path"]) == ({"number": "[FILTERED]", "holder": shown}, "/?number=[FILTERED]")


def test_customer_that_is_saved_in_the_admin_leaks_no_iban(every_view, events, client):
    client.force_login(User.objects.create(is_staff=True, is_superuser=True))
    client.post("/admin/shop/customer/add/", {"email": "a@example.com", "iban": "DE89"})
    assert request_event(events).data["params"] == {"email": "a@example.com", "iban": "[FILTERED]"}


@pytest.mark.parametrize(
    "name", ["IBAN", "customer_set-0-iban", "initial-iban", "iban_0", "iban__exact", "customer[iban]", "ssn__in"]
)
def test_name_that_a_model_masks_is_masked_wherever_a_form_puts_it(every_view, events, client, name):
    body = {"rows": [{name: "DE89", "caribana": "shown"}], "next": f"/?{name}=DE89"}
    client.post(f"/echo/?{name}=DE89", body, "application/json")
    assert events.one().data["params"]["rows"] == [{name: "[FILTERED]", "caribana": "shown"}]
    assert b"DE89" not in events.messages[0].body


@pytest.mark.parametrize(
    ("link", "shown"),
    [
        ("https://ann:s3cret@example.com/", "https://[FILTERED]@example.com/"),
        (" https://ann:s3@cret@example.com?a=b@c", " https://[FILTERED]@example.com?a=b@c"),
        ("postgres://ann:s3cret@db/shop", "postgres://[FILTERED]@db/shop"),
        ("//s3cret@example.com/@ann", "//[FILTERED]@example.com/@ann"),
        ("https://example.com/#access_token=s3cret&a=1", "https://example.com/#access_token=[FILTERED]&a=1"),
        ("q=a&token__exact=s3cret", "q=a&token__exact=[FILTERED]"),
        ("x=1 && y=====", "x=1 && y====="),
        ("/accounts/reset/MQ/s3cret/#top", "/accounts/reset/MQ/[FILTERED]/#top"),
    ],
)
def test_credentials_in_a_link_are_masked(every_view, events, client, link, shown):
    client.get("/echo/", {"next": link, "also": [link, link]})
    assert events.one().data["params"] == {"next": shown, "also": [shown, shown]}
    assert b"cret" not in events.messages[0].body


def describe(request):
    return {"method": request.method}


def name_emitter(request):
    return request.method.lower()


def test_functions_by_their_dotted_paths(events, rf):
    track = flu.track_requests(metadata=f"{__name__}.describe", emitter=f"{__name__}.name_emitter")
    track(lambda request: HttpResponse())(rf.get("/"))
    event = events.one()
    assert (event.emitter, event.data["userMetadata"]) == ("get", {"method": "GET"})


def test_upload_is_named_and_not_read(every_view, events, client):
    response = client.post("/upload/", {"cv": SimpleUploadedFile("cv.txt", b"private", "text/plain"), "note": "hi"})
    assert response.json() == {"cv": "private"}
    assert events.one().data["params"] == {"note": "hi", "cv": {"file_name": "cv.txt", "content_type": "text/plain"}}


@pytest.mark.parametrize(
    ("body", "content_type", "params"),
    [
        ('{"a": 1}', "application/json; charset=utf-8", {"a": 1}),
        ("[1]", "application/vnd.api+json", {"_json": [1]}),
        ("a=1", "application/x-www-form-urlencoded", {"a": "1"}),
        ('{"a": ', "application/json", {}),
        (b"\xff\x00", "application/json", {}),
        ("[" * 200 + "]" * 200, "application/json", {}),
        ("[" * 100_000, "application/json", {}),
        (json.dumps({"a": "x" * 4 * MAX_BODY_BYTES}), "application/json", {}),
        ("--x\r\nbroken", "multipart/form-data; boundary=x", {}),
    ],
    ids=["json", "list", "form", "malformed", "binary", "deep", "deeper", "huge", "consumed"],
)
def test_body_changes_nothing_for_the_view(every_view, events, client, body, content_type, params):
    assert client.put("/echo/?q=1", body, content_type).content == str(len(body)).encode()
    assert events.one().data["params"] == {"q": "1", **params}


def test_odd_method_stays_inside_its_segment(every_view, events, client):
    client.generic("A.*#" * 200, "/echo/")
    assert events.one().routing_key.count(".") == 3


def test_streamed_body_is_still_in_the_requests_scope(events, client):
    assert b"".join(client.get("/stream/").streaming_content) == b"firstsecond"
    before, during = events.take()
    assert before.request_id == during.request_id is not None


def test_body_streamed_asynchronously_is_too(events):
    async def read():
        response = await AsyncClient().get("/stream/?async")
        return [chunk async for chunk in response.streaming_content]

    assert async_to_sync(read)() == [b"first", b"second"]
    before, during = events.take()
    assert before.request_id == during.request_id is not None
