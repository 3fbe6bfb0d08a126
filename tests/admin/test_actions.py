"""An action touches only what was shown, and accounts for each event."""

import re
from datetime import timedelta
from itertools import product

import pytest
from django.contrib.auth.models import User
from django.db.models import F
from django.utils import timezone

from flu_django.admin import actions
from flu_django.models import AbandonedEvent
from flu_django.models.deferred import DeferredEvent
from flu_django.operations import deferred, failures
from tests.admin.test_history import RECORDED, text_of
from tests.admin.test_pages import ABANDONED, DEFERRED, PARKED, act, answer, told
from tests.history import rows as history
from tests.operations import rows


@pytest.fixture(autouse=True)
def operator(log_in):
    log_in()
    User.objects.update(is_superuser=True)


def listed(client, url, **query):
    return list(client.get(url, query).context["cl"].result_list)


@pytest.mark.parametrize("meanwhile", ["somebody removes them", "the answer is sent twice"])
def test_confirmed_delete_of_a_search_takes_no_other_events(client, meanwhile):
    orders, lines = ([rows.abandoned(name) for _ in range(3)] for name in ("create order", "create order_line"))
    question = act(client, f"{ABANDONED}?q=create+order", "delete_selected", orders[:1], select_across="1")
    assert "Delete 3 abandoned events?" in question.text
    AbandonedEvent.objects.filter(name="create order").delete() if "somebody" in meanwhile else answer(client, question)
    page = answer(client, question)
    assert (told(page)[0][:16], page.context["cl"].result_count) == ("Nothing was done", 0)
    assert list(AbandonedEvent.objects.order_by("pk")) == lines


def test_confirmed_delete_spares_what_has_grown_old_since(client):
    young, old = (rows.abandoned(abandoned_at=timezone.now() - timedelta(days=days)) for days in (6, 8))
    question = act(client, f"{ABANDONED}?when=before-week", "delete_selected", [old], select_across="1")
    AbandonedEvent.objects.update(abandoned_at=F("abandoned_at") - timedelta(days=2))
    assert (told(answer(client, question)), AbandonedEvent.objects.get()) == (["Deleted 1 abandoned event."], young)


def test_select_all_takes_no_event_that_has_come_since_the_list_was_shown(client):
    shown = rows.deferred(wait=60)
    newest = re.search(r'name="flu_newest" value="(\d+)"', client.get(DEFERRED).text)[1]
    later = rows.deferred()
    page = act(client, DEFERRED, "park_selected", [shown], select_across="1", flu_newest=newest)
    assert (told(page), DeferredEvent.objects.get()) == (["Parked 1 deferred event."], later)


def test_several_keys_are_found_together(client):
    wanted = {rows.abandoned(key=key) for key in ("order:1", "order:2")}
    rows.abandoned(key="order:3")
    assert set(listed(client, ABANDONED, q="order:1, order:2")) == wanted


def test_answer_holds_only_for_its_own_question(events, client):
    question = act(client, ABANDONED, "delete_selected", [rows.abandoned(overtaken_by="later")])
    answer(client, question, action="retry_selected")
    assert (AbandonedEvent.objects.count(), events.take()) == (1, [])


@pytest.mark.parametrize("url", [ABANDONED, PARKED, DEFERRED, RECORDED])
def test_search_means_the_same_whichever_events_there_are(client, url):
    make = {ABANDONED: rows.abandoned, PARKED: rows.parked, DEFERRED: rows.deferred}.get(url, history.recorded)
    line = make(name="create order_line", key="tag:a\nb\u202e")
    for _ in ("before", "after"):
        assert [line in listed(client, url, q=typed) for typed in ("order", "create order")] == [True, False]
        other = make(name="create order", key="order")
    assert listed(client, url, q=r"tag:a\nb\u202e") == [line]
    assert set(listed(client, url, q=f"{line.event_id}, {other.event_id};")) == {line, other}


def test_retry_accounts_for_every_event(events, configure, client):
    selected = [rows.abandoned(data={"text": "x" * (2000 + size)}) for size in range(10)] + [rows.abandoned()]
    configure(MAX_EVENT_BYTES=1000)
    counts = [message.split()[:2] for message in told(act(client, ABANDONED, "retry_selected", selected))]
    assert counts == [["Retried", "1"], *[["Kept", "1"]] * 3, ["Kept", "7"]]


def test_event_that_is_handled_while_it_is_being_parked_is_accounted_for(client, monkeypatch):
    handled, waiting = rows.deferred(), rows.deferred()
    monkeypatch.setattr(deferred, "healthy_records", lambda real=deferred.healthy_records: finish() or real())

    def finish():
        DeferredEvent.objects.filter(pk=handled.pk).delete()

    parked, gone = told(act(client, DEFERRED, "park_selected", [handled, waiting]))
    assert parked == "Parked 1 deferred event." and gone.startswith("1 of the 2 selected had gone")


def test_action_that_runs_out_of_time_says_how_many_are_left(client, monkeypatch):
    monkeypatch.setattr(actions, "WORKING_SECONDS", 0)
    monkeypatch.setattr(failures, "_DELETED_TOGETHER", 2)
    deleted, stopped = told(answer(client, act(client, PARKED, "delete_selected", [rows.parked() for _ in range(5)])))
    assert (deleted, "with 3 to go" in stopped) == ("Deleted 2 parked events.", True)


@pytest.mark.parametrize("from_its_page", [False, True])
def test_overtaken_event_is_retried_only_after_a_question(events, client, from_its_page):
    late, plain = rows.abandoned(key="order:1", overtaken_by="the-later-id"), rows.abandoned()
    assert (
        "overtaken" in text_of(client.get(ABANDONED))
        and "the-later-id" in client.get(f"{ABANDONED}{late.pk}/change/").text
    )
    question = (
        client.post(f"{ABANDONED}{late.pk}/retry/")
        if from_its_page
        else act(client, ABANDONED, "retry_selected", [late, plain])
    )
    assert "Retry 1 abandoned event all the same?" in question.text and "later event" in told(question)[-1]
    assert [event.id for event in events.take()] == ([] if from_its_page else [plain.event_id])
    answer(client, question)
    assert events.one().id == late.event_id


@pytest.mark.parametrize(("url", "action"), [(ABANDONED, "retry"), (PARKED, "delete"), (RECORDED, "replay")])
def test_action_that_met_the_login_page_says_so(client, url, action):
    client.logout()
    login = client.post(f"{url}?when=day", {"action": f"{action}_selected", "_selected_action": 1}, follow=True)
    client.force_login(User.objects.get())
    page = client.get(login.context["next"], follow=True)
    assert told(page)[0].startswith("Nothing was done") and page.request["QUERY_STRING"] == "when=day"


def test_event_that_is_behind_names_what_holds_it_up(client):
    first, second = rows.deferred(name="order paid", wait=60), rows.deferred()
    assert "after order paid" in text_of(client.get(DEFERRED))
    assert f'{first.pk}/change/">order paid, id {first.event_id}' in client.get(f"{DEFERRED}{second.pk}/change/").text


def test_odd_address_gets_an_explanation(client, settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    for url, query in product(
        [ABANDONED, DEFERRED, RECORDED], ["body=x", "body__contains=x", "key__regex=(", "key=%00", "name=%00"]
    ):
        assert "does not know" in told(client.get(f"{url}?{query}", follow=True))[0]
    for query in ("since=0001-01-01", "before=9999-12-31T23:59-12:00"):
        assert "That is no time" in client.get(f"{RECORDED}?{query}").text
