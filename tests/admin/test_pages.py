"""Permissions, actions and history, through the test client."""

import re
import threading
from types import SimpleNamespace

import pytest
from django.contrib.admin.models import LogEntry
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from flu_django.admin import overview
from flu_django.consumers.queue import pausing
from flu_django.models import AbandonedEvent, ParkedEvent
from flu_django.models.deferred import DeferredEvent
from flu_django.models.workers import ActivityCount
from flu_django.operations import retrying
from tests.app.models import Book
from tests.operations import rows
from tests.support.waiting import run_in_threads, wait_until

ABANDONED, PARKED, OVERVIEW = (f"/admin/flu_django/{name}/" for name in ("abandonedevent", "parkedevent", "overview"))
DEFERRED = "/admin/flu_django/deferredevent/"


def act(client, url, action, selected, **more):
    return client.post(url, {"action": action, "_selected_action": [row.pk for row in selected], **more}, follow=True)


def answer(client, question, **more):
    """Submits the form of a page that asks first."""
    return client.post(question.context["list_url"], question.context["answer"] | more, follow=True)


def told(page):
    return [message.message for message in page.context["messages"]]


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
        act(client, ABANDONED, action, [row])
    assert (AbandonedEvent.objects.count(), ParkedEvent.objects.count(), pausing.paused_queues()) == (1, 1, {})
    assert events.take() == []


def test_button_that_met_the_login_page_changes_nothing_and_says_so(events, client, log_in):
    row = rows.abandoned()
    log_in("view_abandonedevent", "retry_abandonedevent", "view_overview", "pause_queue")
    urls = [f"{ABANDONED}{row.pk}/retry/", f"{OVERVIEW}pause/?queue=billing", f"{OVERVIEW}resume/?queue=billing"]
    assert all("Nothing was done" in client.get(url, follow=True).text for url in urls)
    assert (AbandonedEvent.objects.get(), pausing.paused_queues(), events.take()) == (row, {}, [])


def test_retry_of_all_that_match_is_confirmed_and_kept_in_the_history(rabbit, client, log_in):
    matching = [rows.abandoned(reason="overflow") for _ in range(3)]
    other = rows.abandoned(reason="refused")
    log_in("view_abandonedevent", "retry_abandonedevent")
    page = act(client, f"{ABANDONED}?reason__exact=overflow", "retry_selected", matching[:1], select_across="1")
    assert "Retried 3 abandoned events" in page.text
    assert [event.id for event in rabbit.take(3)] == [row.event_id for row in matching]
    assert (AbandonedEvent.objects.get(), LogEntry.objects.filter(change_message="Retried.").count()) == (other, 3)


def test_retry_in_an_outage_keeps_the_row(proxy, configure, client, log_in):
    configure(TIMEOUT=0.2)
    proxy.hang()
    row = rows.parked()
    log_in("view_parkedevent", "retry_parkedevent")
    assert "Kept 1 parked event" in client.post(f"{PARKED}{row.pk}/retry/", follow=True).text
    assert ParkedEvent.objects.get() == row
    assert LogEntry.objects.get(object_id=row.pk).change_message.startswith("Retry failed: ")


def test_delete_asks_first_and_spares_what_failed_since(client, log_in):
    first = rows.parked()
    log_in("view_parkedevent", "delete_parkedevent")
    question = act(client, PARKED, "delete_selected", [first], select_across="1")
    assert "Delete 1 parked event?" in question.text
    later = rows.parked()
    answer(client, question)
    assert (ParkedEvent.objects.get(), LogEntry.objects.get().is_deletion()) == (later, True)


def test_list_filters_and_searches_and_loads_no_bodies(track, client, log_in):
    wanted = rows.abandoned("order paid", key="order:7", reason="overflow")
    rows.abandoned("invoice sent", key="order:70")
    log_in("view_abandonedevent")
    for query in ({"q": " order:7 "}, {"q": wanted.event_id.upper()}, {"name": "order paid", "when": "hour"}):
        with CaptureQueriesContext(track.connection) as queries:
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
    assert [entry.object_repr.split(": ")[0] for entry in LogEntry.objects.order_by("pk")] == ["Run now", "Parked"]


def test_two_retries_that_meet_send_once(proxy, rabbit, configure, client, log_in, monkeypatch):
    configure(TIMEOUT=30)
    row, pages = rows.parked(rabbit.queue), []
    log_in("view_parkedevent", "retry_parkedevent")
    proxy.delay_logins(until := threading.Event())

    def retry():
        pages.append(client.post(f"{PARKED}{row.pk}/retry/", follow=True).text)

    def retry_meanwhile():
        wait_until(lambda: proxy.accepted)
        monkeypatch.setattr(
            retrying, "time", SimpleNamespace(sleep=lambda seconds: until.set())
        )  # Once it waits for the first.
        retry()

    run_in_threads(retry, retry_meanwhile)
    assert all(any(text in page for page in pages) for text in ("retried or deleted already", "Retried 1 parked event"))
    assert not any("Kept" in page for page in pages)
    assert (rabbit.one().id, len(rabbit.messages)) == (row.event_id, 1)


def test_retry_of_a_parked_event_says_what_happens_next(rabbit, client, log_in):
    row = rows.parked(rabbit.queue)
    log_in("view_parkedevent", "retry_parkedevent")
    (message,) = client.post(f"{PARKED}{row.pk}/retry/", follow=True).context["messages"]
    assert message.level_tag == "info" and "fails again is deferred" in message.message


def test_retry_to_a_missing_queue_keeps_the_row_on_a_broker_without_confirms(configure, tmp_path, client, log_in):
    configure(BROKER_URL=f"filesystem://{tmp_path}")
    row = rows.parked("nowhere")
    log_in("view_parkedevent", "retry_parkedevent")
    assert "The broker has no queue" in client.post(f"{PARKED}{row.pk}/retry/", follow=True).text
    assert ParkedEvent.objects.get() == row


def test_name_past_the_filters_end_is_found_by_search(client, log_in):
    *_, last = [rows.abandoned(f"Step {number:02}") for number in range(52)]
    deferred = rows.deferred(name="Step 51")
    log_in("view_abandonedevent", "view_deferredevent")
    assert "These are the first 50. Search for any other name." in client.get(ABANDONED).text
    for typed in ("Step 51", "step 51 ", "51"):
        assert list(client.get(ABANDONED, {"q": typed}).context["cl"].result_list) == [last]
        assert list(client.get(DEFERRED, {"q": typed}).context["cl"].result_list) == [deferred]


def test_list_keeps_its_filter_when_its_last_page_goes(events, client, log_in):
    oldest, *_ = [rows.abandoned(reason="overflow") for _ in range(101)]
    rows.abandoned(reason="refused")
    log_in("view_abandonedevent", "retry_abandonedevent")
    listed = act(client, f"{ABANDONED}?reason__exact=overflow&p=3", "retry_selected", [oldest]).context["cl"]
    assert (listed.result_count, listed.page_num) == (100, 2)


def test_delete_from_an_events_page_leads_to_its_list(client, log_in):
    row = rows.parked()
    log_in("view_parkedevent", "delete_parkedevent")
    url = f"{PARKED}{row.pk}/delete/?_changelist_filters=queue%3Dbilling"
    assert [client.post(url, {"post": "yes"}).url for _ in range(2)] == [f"{PARKED}?queue=billing"] * 2
    assert "has been retried or deleted already" in client.get(PARKED).text


@pytest.mark.parametrize("action", ["retry_selected", "delete_selected", "run_selected", "park_selected"])
def test_acting_on_rows_that_are_gone_says_so(events, client, log_in, action):
    url, make = (DEFERRED, rows.deferred) if action.startswith(("run", "park")) else (ABANDONED, rows.abandoned)
    gone, there = make(), make()
    type(gone).objects.filter(pk=gone.pk).delete()
    log_in("view_deferredevent", "run_deferredevent", *(f"{to}_abandonedevent" for to in ("view", "retry", "delete")))
    page = act(client, url, action, [gone]).text
    assert "Nothing was done" in page and "Delete 0" not in page
    assert "1 of the 2 selected had gone already" in act(client, url, action, [gone, there]).text


def test_nothing_in_an_event_reverses_a_page(client, log_in):
    text = "gnp\u202e.exe"
    row = rows.parked(text, text, key=text, handler=text, event_id=text, error=text)
    pausing.pause(text)
    log_in("view_parkedevent", "delete_parkedevent", "view_overview")
    pages = [client.get(url) for url in (PARKED, f"{PARKED}{row.pk}/change/", f"{PARKED}{row.pk}/delete/", OVERVIEW)]
    for page in [*pages, act(client, PARKED, "delete_selected", [row])]:
        shown = re.sub("<[^>]*>", "", page.text)
        assert "\\u202e" in shown and "\u202e" not in shown


def test_start_of_a_large_body_is_laid_out(client, log_in):
    row = rows.abandoned(data={"lines": list(range(100_000))})
    log_in("view_abandonedevent")
    context = client.get(f"{ABANDONED}{row.pk}/change/").context
    assert context["body"].startswith('{\n  "meta": {\n') and context["body_is_cut"]
    assert len(context["body"]) == 200_000


def test_alarms_link_to_their_lists_and_advice_can_be_pasted(client, log_in):
    rows.abandoned()
    rows.parked(reason="unmatched")
    log_in("view_overview", "view_abandonedevent")
    page = client.get(OVERVIEW).text
    assert f'<a href="{ABANDONED}">1 event could not be published' in page and f'href="{PARKED}' not in page
    assert "<code>python manage.py flu parked list" in page and "<code>flu " not in page


def test_recent_actions_tell_a_pause_from_a_resume(client, log_in):
    log_in("view_overview", "pause_queue")
    client.post(f"{OVERVIEW}pause/", {"queue": "billing"})
    assert re.search(r">for \d+ s<", client.get(OVERVIEW).text)
    client.post(f"{OVERVIEW}resume/", {"queue": "billing"})
    assert re.findall(r"(\w+): queue billing", client.get("/admin/").text) == ["Resumed", "Paused"]


def test_broker_that_is_slow_to_log_in_is_not_called_down(proxy, configure, client, log_in, monkeypatch):
    monkeypatch.setattr(overview, "BROKER_PATIENCE_SECONDS", 0.05)
    configure(TIMEOUT=30)
    log_in("view_overview")

    def state():
        return client.get(OVERVIEW).context["status"].brokers[0].up

    proxy.delay_logins(until := threading.Event())
    assert state() is None
    wait_until(lambda: proxy.accepted)
    proxy.delay_logins(next_time := threading.Event())
    until.set()
    wait_until(lambda: state() is not None)
    assert (state(), state()) == (True, True)
    next_time.set()


def test_overview_tells_idle_from_flowing_with_history_off(rabbit, client, log_in):
    log_in("view_overview")

    def published():
        flow = client.get(OVERVIEW).context["flows"][0]
        return flow["state"], flow["activity"].past_hour, flow["chart"]["peak"] > 0

    assert published() == ("idle", 0, False)
    Book.objects.bulk_create(Book() for _ in range(3))
    wait_until(lambda: sum(ActivityCount.objects.values_list("events", flat=True)) == 3)
    assert published() == ("flowing", 3, True)
    ActivityCount.objects.update(minute=F("minute") - 3 * 1440, last_at=F("last_at") - 3 * 86400)
    assert published() == ("idle", 0, False) and "3 days ago" in client.get(OVERVIEW).text
