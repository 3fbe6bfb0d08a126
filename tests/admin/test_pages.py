"""Permissions, actions and history, through the test client."""

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.test.utils import CaptureQueriesContext

import flu_django as flu
from flu_django.consumers import pausing
from flu_django.models import AbandonedEvent, ParkedEvent
from flu_django.models.deferred import DeferredEvent
from tests.operations import rows

ABANDONED, PARKED, OVERVIEW = (f"/admin/flu_django/{name}/" for name in ("abandonedevent", "parkedevent", "overview"))
DEFERRED = "/admin/flu_django/deferredevent/"


@pytest.fixture
def log_in(database, client):
    flu.subscribe("billing", id="bill")(print)

    def log_in(*codenames):
        user = User.objects.create(username=f"user{User.objects.count()}", is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        client.force_login(user)

    return log_in


def act(client, url, action, selected, **more):
    return client.post(url, {"action": action, "_selected_action": [row.pk for row in selected], **more}, follow=True)


def test_staff_without_permission_sees_and_changes_nothing(events, client, log_in):
    row, parked = rows.abandoned(), rows.parked()
    log_in()
    pages = [ABANDONED, f"{ABANDONED}{row.pk}/change/", PARKED, f"{PARKED}{parked.pk}/change/", OVERVIEW]
    assert {client.get(page).status_code for page in [*pages, f"{OVERVIEW}?refresh"]} == {403}
    log_in("view_abandonedevent", "view_parkedevent", "view_overview")
    assert {client.get(page).status_code for page in pages} == {200}
    assert not any(word in client.get(page).text for page in pages for word in ('"Retry"', ">Pause<", "deletelink"))
    changes = [f"{ABANDONED}{row.pk}/retry/", f"{ABANDONED}{row.pk}/delete/", f"{PARKED}{parked.pk}/retry/"]
    for url in [*changes, f"{OVERVIEW}pause/", f"{OVERVIEW}resume/"]:
        assert client.post(url, {"post": "yes", "queue": "billing"}).status_code == 403
    for action in ("retry_selected", "delete_selected"):
        act(client, ABANDONED, action, [row], newest=row.pk)
    assert (AbandonedEvent.objects.count(), ParkedEvent.objects.count(), pausing.paused_queues()) == (1, 1, {})
    assert events.take() == []


def test_every_change_is_a_post(events, client, log_in):
    row = rows.abandoned()
    log_in("view_abandonedevent", "retry_abandonedevent", "pause_queue")
    urls = [f"{ABANDONED}{row.pk}/retry/", f"{OVERVIEW}pause/?queue=billing", f"{OVERVIEW}resume/?queue=billing"]
    assert {client.get(url).status_code for url in urls} == {405}


def test_retry_of_all_that_match_is_confirmed_and_kept_in_the_history(rabbit, client, log_in):
    matching = [rows.abandoned(reason="overflow") for _ in range(3)]
    other = rows.abandoned(reason="refused")
    log_in("view_abandonedevent", "retry_abandonedevent")
    page = act(client, f"{ABANDONED}?reason__exact=overflow", "retry_selected", matching[:1], select_across="1")
    assert "Retried 3 abandoned events" in page.text
    assert [event.id for event in rabbit.take()] == [row.event_id for row in matching]
    assert (AbandonedEvent.objects.get(), LogEntry.objects.filter(change_message="Retried.").count()) == (other, 3)


def test_retry_in_an_outage_keeps_the_row(proxy, configure, client, log_in):
    configure(TIMEOUT=0.2)
    proxy.hang()
    row = rows.abandoned()
    log_in("view_abandonedevent", "retry_abandonedevent")
    assert "Kept 1 abandoned event" in client.post(f"{ABANDONED}{row.pk}/retry/", follow=True).text
    assert AbandonedEvent.objects.get() == row


def test_delete_asks_first_and_spares_what_failed_since(client, log_in):
    first = rows.parked()
    log_in("view_parkedevent", "delete_parkedevent")
    question = act(client, PARKED, "delete_selected", [first], select_across="1")
    assert "Delete 1 parked event?" in question.text
    later = rows.parked()
    act(client, PARKED, "delete_selected", [first], select_across="1", newest=question.context["newest"])
    assert (ParkedEvent.objects.get(), LogEntry.objects.get().is_deletion()) == (later, True)


def test_list_filters_and_searches_and_loads_no_bodies(database, client, log_in):
    wanted = rows.abandoned("order paid", key="order:7", reason="overflow")
    rows.abandoned("invoice sent", key="order:70")
    log_in("view_abandonedevent")
    for query in ({"q": " order:7 "}, {"q": wanted.event_id.upper()}, {"name": "order paid", "when": "hour"}):
        with CaptureQueriesContext(database) as queries:
            assert list(client.get(ABANDONED, query).context["cl"].result_list) == [wanted]
        assert not any('."body"' in each["sql"] for each in queries)
    assert not client.get(ABANDONED, {"when": "before-week"}).context["cl"].result_list


def test_overview_opens_while_the_broker_hangs(proxy, configure, client, log_in):
    configure(TIMEOUT=600)
    proxy.hang()
    log_in("view_overview")
    assert all("No answer from" in client.get(OVERVIEW).text for _ in range(2))
    assert proxy.accepted == 1


def test_parked_list_names_the_handler(client, log_in):
    rows.parked(handler="billing.subscribers.refund")
    log_in("view_parkedevent")
    assert "billing.subscribers.refund" in client.get(PARKED).text


def test_overview_names_a_paused_queue_and_links_to_its_deferred_events(client, log_in):
    rows.deferred(wait=60)
    pausing.pause("billing")
    log_in("view_overview", "view_deferredevent")
    page = client.get(OVERVIEW).text
    assert "has been paused for" in page and "Nothing needs an operator" not in page
    assert f'href="{DEFERRED}?queue=billing">1<' in page


def test_deferred_events_are_shown_as_text_and_changed_only_with_permission(client, log_in):
    row = rows.deferred(name=rows.MARKUP.replace(".", ""), key=rows.MARKUP, wait=3 * 3600)
    pages, changes = [DEFERRED, f"{DEFERRED}{row.pk}/change/"], [f"{DEFERRED}{row.pk}/{to}/" for to in ("run", "park")]
    log_in()
    assert {client.get(page).status_code for page in pages} == {403}
    log_in("view_deferredevent")
    for page in map(client.get, pages):
        assert "in 2 h" in page.text and "<script>document" not in page.text and "Run now" not in page.text
    assert {client.post(url).status_code for url in [*changes, f"{DEFERRED}{row.pk}/delete/"]} == {403}
    act(client, DEFERRED, "park_selected", [row])
    assert DeferredEvent.objects.get().due == row.due


def test_deferred_event_is_run_now_or_parked_and_that_is_kept_in_the_history(client, log_in):
    first, second = rows.deferred(wait=3600), rows.deferred()
    log_in("view_deferredevent", "run_deferredevent")
    assert "due now" in client.post(f"{DEFERRED}{first.pk}/run/", follow=True).text
    assert "Parked 1 deferred event." in act(client, DEFERRED, "park_selected", [first]).text
    assert (ParkedEvent.objects.get().handler, DeferredEvent.objects.get(due__isnull=False)) == ("bill", second)
    assert "handled or parked already" in client.post(f"{DEFERRED}{first.pk}/park/", follow=True).text
    assert [entry.change_message for entry in LogEntry.objects.order_by("pk")] == ["Run now.", "Parked."]
