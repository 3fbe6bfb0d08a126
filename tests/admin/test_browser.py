"""The admin in headless Chromium. Set FLU_TEST_SCREENSHOTS to a folder to keep pictures of the pages."""

import os
import textwrap
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.db import connections
from django.db.models import F
from django.utils import timezone
from playwright.sync_api import expect, sync_playwright

import flu_django as flu
from flu_django.consumers.queue import pausing
from flu_django.models import AbandonedEvent, OutboxEvent, RecordedEvent
from flu_django.workers.registry import list_workers
from testproject.shop.models import Customer
from tests.app.models import Book
from tests.operations import rows
from tests.support import servers
from tests.support.browsers import launch_chromium
from tests.support.waiting import wait_until

# The badges, cells and buttons that reach past their card, their list or the window.
_OVERFLOWING = """[...document.querySelectorAll('#content :is(.flu-badge, td, button)')].filter((each) => {
    const box = each.closest('section, .results') ?? document.documentElement;
    return each.getBoundingClientRect().right > Math.min(box.getBoundingClientRect().right, innerWidth) + 1;
}).map((each) => each.outerHTML)"""


# A longer one may have no room on a phone.
_LONGEST_WORD = 24
# The words of these elements that are laid out on more than one line.
_BROKEN_WORDS = """(selector) => [...document.querySelectorAll(selector)].flatMap((element) => {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), broken = [];
    while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/\\w+/g)) {
        const range = new Range();
        range.setStart(walker.currentNode, word.index);
        range.setEnd(walker.currentNode, word.index + word[0].length);
        if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
    }
    return broken;
})"""


def log_in(page):
    page.fill("[name=username]", "operator")
    page.fill("[name=password]", "operator")
    page.click("[type=submit]")


@pytest.fixture
def open_admin(track, processes, monkeypatch):
    """Serves the site with the settings of the moment, and gives a page that is logged in."""
    User.objects.create_superuser("operator", password="operator")
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")  # Playwright runs an event loop on this thread.
    site, requested = f"http://127.0.0.1:{servers.free_port()}", []

    def open_admin(path, before=""):
        serve = f"call_command('runserver', '--noreload', '--insecure', {site.removeprefix('http://')!r})"
        imports = "import threading; from django.core.management import call_command"
        server = processes.script("\n".join([imports, textwrap.dedent(before), serve]))
        server.wait_for_output("Quit the server")
        page = browser.new_page(base_url=site, viewport={"width": 1280, "height": 800})
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: requested.append(str(error)))
        page.goto(f"/admin/flu_django/{path}")
        log_in(page)
        page.server = server
        return page

    with sync_playwright() as playwright:
        browser = launch_chromium(playwright)
        expect.set_options(timeout=30_000)
        yield open_admin
        browser.close()
        connections.close_all()
    assert all(url.startswith(site) for url in requested), requested


def photograph(page, name):
    """It also checks that the page fits a phone and a narrow window, with no ordinary word broken."""
    colours, size = set(), page.viewport_size
    for width, scheme in [
        (390, "dark"),
        (390, "light"),
        (800, "light"),
        (size["width"], "dark"),
        (size["width"], "light"),
    ]:
        page.set_viewport_size({**size, "width": width})
        page.emulate_media(color_scheme=scheme)
        colours.add(page.evaluate("getComputedStyle(document.querySelector('#content h1')).color"))
        if folder := os.environ.get("FLU_TEST_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}-{scheme}.png", full_page=True, animations="disabled")
        assert page.evaluate(_OVERFLOWING) == [], f"{name} at {width} px"
        assert page.evaluate("document.documentElement.scrollWidth") <= width, f"{name} at {width} px"
        broken = [word for word in page.evaluate(_BROKEN_WORDS, "#content") if len(word) <= _LONGEST_WORD]
        assert broken == [], f"{name} at {width} px"
    assert len(colours) == 2


def abandon_a_days_events():
    outage = "More than MAX_PENDING_EVENTS (1000) events waited out an outage."
    nack = "The broker nacked the event: a queue is full, or has failed."
    for number, hours in enumerate([19, 7, 7, 6, 6, 6, 6, 5, 0]):
        data = {"entityId": number, "actionName": "update", "changes": {"status": ["placed", "invoiced"]}}
        reason, error = ("overflow", outage) if 0 < hours < 10 else ("refused", nack)
        at = timezone.now() - timedelta(hours=hours)
        rows.abandoned("update order", data, f"order:{number + 1040}", "entity_change", reason, error, abandoned_at=at)


def test_abandoned_event_is_found_read_and_retried(rabbit, open_admin):
    abandon_a_days_events()
    page = open_admin("abandonedevent/")
    expect(page.locator("#result_list tbody tr")).to_have_count(9)
    photograph(page, "abandoned")
    for number in range(50):
        rows.abandoned(f"step_{number}_" + "long" * 40)
    page.reload()
    photograph(page, "long-names")
    assert page.locator("td.field-summary").first.bounding_box()["width"] > 500
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator("#changelist-filter").bounding_box()["y"] < 500
    assert page.locator("#result_list").bounding_box()["y"] < 1200
    page.set_viewport_size({"width": 1280, "height": 800})
    AbandonedEvent.objects.filter(name__startswith="step").delete()
    page.fill("#searchbar", "order:1048")
    page.press("#searchbar", "Enter")
    expect(page.locator("#result_list tbody tr")).to_have_count(1)
    page.click("#result_list tbody a")
    expect(page.locator(".flu-changes ins")).to_have_text('"invoiced"')
    photograph(page, "event")
    page.context.clear_cookies(name="sessionid")
    page.click("[value=Retry]")
    log_in(page)
    expect(page.locator(".messagelist")).to_contain_text("Press Retry again")
    posts = []
    page.on("request", lambda request: posts.append(request.url) if request.method == "POST" else None)
    page.locator("[value=Retry]").evaluate("button => { button.click(); setTimeout(() => button.click(), 10) }")
    expect(page.locator(".messagelist")).to_contain_text("Retried 1 abandoned event")
    assert (rabbit.one().key, AbandonedEvent.objects.count(), len(posts)) == ("order:1048", 8, 1)


def test_long_and_right_to_left_names_fit_and_words_stay_whole(rabbit, open_admin):
    handler, key = "notifications.subscribers.send_order_confirmation", "purchase_order_line:1234567"
    long, hebrew = (rows.parked("notifications", name, key=key, handler=handler) for name in ("n" * 200, "שלום עולם"))
    rows.parked("notifications", "update purchase_order_line", key=key, handler=handler, overtaken_by="later")
    page = open_admin("parkedevent/")
    expect(page.locator("#result_list tbody tr")).to_have_count(3)
    page.wait_for_load_state()
    assert page.evaluate(_BROKEN_WORDS, ".field-entity, .field-recipient") == []
    photograph(page, "odd-names")
    page.click("#action-toggle")
    page.select_option("[name=action]", "delete_selected")
    page.click("[name=index]")
    photograph(page, "odd-names-question")
    for view in ("change", "delete"):
        page.goto(f"/admin/flu_django/parkedevent/{long.pk}/{view}/")
        photograph(page, f"long-name-{view}")
    page.goto(f"/admin/flu_django/parkedevent/{hebrew.pk}/delete/")
    pieces = """(id) => {
        const text = [...document.querySelector('#content p').childNodes].find((node) => node.data?.includes(id));
        const range = new Range();
        range.setStart(text, text.data.indexOf(id));
        range.setEnd(text, text.data.indexOf(id) + id.length);
        return range.getClientRects().length;
    }"""
    assert page.evaluate(pieces, hebrew.event_id) == 1


def test_button_works_again_after_its_request_was_stopped(rabbit, open_admin):
    row = rows.abandoned()
    page = open_admin(f"abandonedevent/{row.pk}/change/")
    page.route("**/retry/", lambda route: route.fulfill(status=204), times=1)  # The page stays, as after Esc.
    page.click("[value=Retry]", no_wait_after=True)
    page.evaluate("setTimeout(() => document.querySelector('[value=Retry]').click(), 2000)")
    expect(page.locator(".messagelist")).to_contain_text("Retried 1")
    assert rabbit.one().id == row.event_id


def test_markup_in_an_event_stays_text(rabbit, open_admin):
    data = {"changes": {rows.MARKUP: [rows.MARKUP, None]}}
    rows.abandoned(rows.MARKUP, data, rows.MARKUP, "entity_change", error=rows.MARKUP)
    rows.parked(rows.MARKUP, error=rows.MARKUP, handler=rows.MARKUP, body=rows.MARKUP.encode())
    pausing.pause(rows.MARKUP)
    page = open_admin("overview/")
    for path in ("overview", "abandonedevent", "parkedevent"):
        page.goto(f"/admin/flu_django/{path}/")
        for step in range(1 if path == "overview" else 2):
            if step:
                page.click("#result_list tbody a")
            expect(page.locator("#content")).to_contain_text("<img src=x")
            assert (page.locator("img[src=x]").count(), page.title() == "ran") == (0, False)


def test_overview_follows_the_system_from_health_into_an_outage_and_pauses_a_queue(
    rabbit, proxy, configure, processes, open_admin
):
    queue = rabbit.name("billing")
    configure(DELIVERY="outbox")
    processes.manage("flu", "relay", "--priority", "1")
    processes.manage("flu", "relay")
    processes.script(f"""
        from django.core.management import call_command
        flu.subscribe({queue!r}, id="bill")(lambda event: None)
        call_command("flu", "consume")
    """)
    wait_until(lambda: sorted(worker.state for worker in list_workers()) == ["active", "active", "standby"])
    page = open_admin("overview/")
    expect(page.locator(".flu-fine")).to_be_visible()
    photograph(page, "healthy")

    page.click("button[name=queue]")
    expect(page.locator(".flu-paused")).to_be_visible()
    assert list(pausing.paused_queues()) == [queue]
    wait_until(lambda: rabbit.channel.queue_declare(queue, passive=True).consumer_count == 0)
    page.locator("button[name=queue]").focus()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('.flu-cards code'))")
    abandon_a_days_events()
    rows.parked(queue)
    Book.objects.bulk_create(Book() for _ in range(40))
    paused = page.locator("tr", has=page.locator(".flu-paused"))
    expect(paused.get_by_role("cell", name="40", exact=True)).to_be_visible()  # With no reload.
    expect(page.locator("button[name=queue]")).to_be_focused()
    assert page.evaluate("getSelection().toString()").startswith("amqp://")
    expect(page.locator("#flu-published dd").first).to_have_text("40")
    photograph(page, "backlog")

    wait_until(lambda: not OutboxEvent.objects.exists())  # The broker counts an event before the relay deletes it.
    proxy.refuse()
    Book.objects.bulk_create(Book() for _ in range(1200))
    OutboxEvent.objects.update(created_at=F("created_at") - timedelta(minutes=4))
    expect(page.locator("#flu-status")).to_contain_text("holds 1,200 events, the oldest for 4 min")
    expect(page.locator(".flu-down")).to_be_visible()
    photograph(page, "outage")

    page.server.kill()
    expect(page.locator("#flu-stale")).to_be_visible()


def test_deferred_event_is_found_from_the_overview_and_parked(rabbit, open_admin):
    flu.subscribe(queue := "webhooks", id="partners.subscribers.notify_partner")(print)
    rows.deferred(queue, "update order", "order:7", wait=5 * 3600)
    rows.deferred(queue, "destroy order", "order:7")
    pausing.pause(queue)
    page = open_admin("overview/")
    expect(page.locator(".flu-notice", has_text="has been paused for")).to_be_visible()  # A slow broker adds another.
    photograph(page, "paused")
    page.get_by_role("link", name="2", exact=True).click()
    expect(page.locator("#result_list tbody tr")).to_have_count(2)
    photograph(page, "deferred")
    page.get_by_role("link", name="update order").first.click()
    expect(page.locator(".flu-facts")).to_contain_text("due in 4 h")
    photograph(page, "deferred-event")
    page.get_by_role("button", name="Park").click()
    expect(page.locator(".messagelist")).to_contain_text("Parked 1 deferred event.")
    page.goto("/admin/flu_django/parkedevent/")
    expect(page.locator("#result_list")).to_contain_text("notify_partner")
    photograph(page, "parked-list")


def test_from_an_orders_page_to_who_changed_it_and_whether_its_handler_ran(rabbit, configure, open_admin):
    queue = rabbit.name("billing")
    configure(HISTORY_DAYS=30, REQUEST_METADATA="testproject.shop.views.describe_visitor")
    order = Customer.objects.create(email="customer@example.com").orders.create()
    consuming = f"""
        flu.subscribe({queue!r}, name="update order", id="billing.book")(lambda event: flu.publish("booked", {{}}))
        threading.Thread(target=call_command, args=["flu", "consume"], daemon=True).start()
    """
    page = open_admin("overview/", consuming)
    wait_until(lambda: [worker for worker in list_workers() if worker.report.get("lag")])
    page.goto(f"/admin/shop/order/{order.pk}/change/")
    page.select_option("[name=status]", "invoiced")
    page.click("[name=_continue]")
    wait_until(RecordedEvent.objects.filter(name="booked").exists)
    page.get_by_role("link", name="History").click()
    latest = page.locator(".flu-timeline > li").first
    expect(latest.locator(".flu-actor")).to_have_text("operator")
    expect(latest.locator(".flu-changes")).to_contain_text('"placed" → "invoiced"')
    expect(latest.locator(".flu-handled")).to_be_visible()
    photograph(page, "timeline")
    latest.get_by_role("link", name="update order").click()
    expect(page.locator("#flu-fates")).to_contain_text("handled")
    expect(page.locator("#flu-effects")).to_contain_text("booked")
    photograph(page, "recorded-event")
    page.get_by_role("button", name="Replay").click()
    page.get_by_label("Handle them again").check()
    photograph(page, "replay")
    page.get_by_role("button", name="Yes, replay").click()
    expect(page.locator(".messagelist")).to_contain_text("Sent 1 event")
    wait_until(lambda: RecordedEvent.objects.filter(name="booked").count() == 2)
    page.goto("/admin/flu_django/recordedevent/")
    photograph(page, "recorded")
    page.goto(f"/admin/shop/order/{order.pk}/delete/")
    page.click("#content [type=submit]")
    wait_until(RecordedEvent.objects.filter(name="destroy order").exists)
    page.goto(f"/admin/shop/order/{order.pk}/change/")
    expect(page.locator(".flu-timeline > li")).to_have_count(3)
    photograph(page, "deleted")
