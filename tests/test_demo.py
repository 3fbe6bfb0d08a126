"""What `make demo` and `make serve` run."""

import contextlib
import functools
import html
import re
import shlex
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import sync_playwright

from tests.support import servers
from tests.support.browsers import launch_chromium
from tests.support.marks import first_only
from tests.support.waiting import wait_until


@pytest.fixture
def shop(database, processes, tmp_path):
    def run(*arguments, **env):
        env = {"DJANGO_SETTINGS_MODULE": "testproject.settings", "SHOP_DATA_DIR": str(tmp_path / "shop"), **env}
        return processes.manage(*arguments, env={"FLU_BROKER_URL": "", **env})

    return run


def assert_shows_everything(output):
    changes, order, rollback, abandoned, retried, outbox, consumer, *replica = output.split("\n== ")[1:]
    assert "new.shop.entity_change.update product" in changes and '"9.50" -> "12.00"' in changes
    assert "[FILTERED]" in order and "GB33" not in output
    assert "Nothing was published" in rollback
    assert "oversized" in abandoned and "Nothing was published" in abandoned
    assert "new.shop.manual.newsletter sent" in retried
    assert "5 events wait" in outbox and outbox.count("new.shop.") == 5
    assert "3 sold for 36.00" in consumer
    assert_shows_a_repair(*replica)


def assert_shows_a_repair(kept, damaged, repaired):
    listings = re.findall(r"Listing (\d+): (.*)", kept)
    (beans, _), (kettle, _) = listings
    assert [text for _, text in listings] == [
        "Espresso beans at 12.00, tagged organic",
        "Kettle at 40.00, tagged steel",
    ]
    assert "1 missing, 1 left over, 1 different" in damaged and "Add --repair" in damaged
    for problem in (f"{beans} +different +price", f"{kettle} +missing +-", "999999 +left over +-"):
        assert re.search(f"^{problem}$", damaged, re.MULTILINE)
        assert re.search(f"^{problem} +yes$", repaired, re.MULTILINE)
    assert "all equal" in repaired.partition("Repaired 3 rows")[2]
    assert re.findall(r"Listing (\d+): (.*)", repaired) == listings


@pytest.mark.parametrize("runs", first_only(1, 2))
def test_demo_needs_no_server_and_can_be_run_again(shop, runs):
    for _ in range(runs):
        assert_shows_everything(output := shop("demo").finish())
        assert output.startswith("There is no broker") and 'FLU["BROKER_URL"] = "amqp://' in output


@pytest.mark.soak
def test_demo_uses_a_real_broker(shop, rabbit):
    rabbit.name("sales")
    rabbit.name("storefront")
    assert_shows_everything(shop("demo", FLU_BROKER_URL=rabbit.url, FLU_EXCHANGE=rabbit.exchange).finish())
    assert rabbit.names()[0] == "create product"


@pytest.mark.soak
def test_demo_says_when_the_broker_is_not_there(shop):
    output = shop("demo", FLU_BROKER_URL=f"amqp://127.0.0.1:{servers.free_port()}//").finish(1)
    assert "Check FLU_BROKER_URL" in output and "Traceback" not in output


def serve(shop, **env):
    shop("open_shop", **env).finish()
    port = servers.free_port()
    server = shop("serve", port, **env)
    server.wait_for_output("Quit the server")
    return server, httpx.Client(base_url=f"http://127.0.0.1:{port}", follow_redirects=True, trust_env=False, timeout=30)


def post(browser, page, url, **fields):
    browser.get(page)
    return browser.post(url, data={"csrfmiddlewaretoken": browser.cookies["csrftoken"], **fields})


def order_form(browser):
    """The address and the fields of the first product's."""
    page = browser.get("/").text
    fields = dict(re.findall(r'name="(\w+)" value="([^"]*)"', page)[:3])
    return re.search('action="(.*?)"', page)[1], fields


def buy(browser):
    url, fields = order_form(browser)
    return browser.post(url, data=fields).text


def overview(browser):
    return browser.get("/admin/flu_django/overview/").text


@pytest.mark.soak
@pytest.mark.parametrize("delivery", ["direct", "outbox"])
def test_shop_is_healthy_shows_an_orders_story_and_stops_on_ctrl_c(shop, delivery):
    server, browser = serve(shop, FLU_DELIVERY=delivery)
    with browser:
        post(browser, "/admin/login/", "/admin/login/", username="admin", password="admin")
        assert "Order 1 is placed" in buy(browser)
        wait_until(lambda: "order booked" in browser.get("/admin/shop/order/1/history/").text)
        story = browser.get("/admin/shop/order/1/history/").text
        assert 'flu-actor">admin<' in story and "flu-handled" in story
        wait_until(lambda: "Paper filters" in browser.get("/admin/storefront/listing/").text)
        wait_until(lambda: [overview(browser).count(state) for state in ("flu-flowing", "flu-equal")] == [2, 2])
        assert all(text in overview(browser) for text in ("Nothing needs an operator", "The queues are rows in SQLite"))
    server.send_signal(signal.SIGINT)
    assert "Traceback" not in server.finish() and "The shop is closed" in server.output


@pytest.mark.soak
def test_shop_opens_with_the_broker_down_and_shows_the_outage(shop):
    server, browser = serve(shop, FLU_BROKER_URL=f"amqp://127.0.0.1:{servers.free_port()}//")
    with browser:
        post(browser, "/admin/login/", "/admin/login/", username="admin", password="admin")
        assert "Order 1 is placed" in buy(browser)
        wait_until(lambda: all(state in overview(browser) for state in ("flu-down", "flu-disconnected")))
        assert "flu-running" not in overview(browser)
    server.send_signal(signal.SIGINT)
    assert "Traceback" not in server.finish()


@pytest.mark.soak
def test_shop_takes_a_double_click_once_and_shows_damage_with_a_command_that_mends_it(shop, tmp_path):
    def execute(database, statement):
        with contextlib.closing(sqlite3.connect(tmp_path / f"shop/{database}.sqlite3", timeout=20)) as link, link:
            return link.execute(statement).fetchall()

    _, browser = serve(shop)
    with browser, ThreadPoolExecutor() as clicks:
        post(browser, "/admin/login/", "/admin/login/", username="admin", password="admin")
        url, fields = order_form(browser)
        assert [each.status_code for each in clicks.map(lambda _: browser.post(url, data=fields), range(2))] == [
            200
        ] * 2
        assert "Order 2 is placed" in buy(browser)
        assert execute("shop", "SELECT stock FROM shop_product WHERE id = 1") == [(18,)]

        wait_until(lambda: execute("storefront", "SELECT COUNT(*) FROM storefront_listing") == [(3,)])
        execute("storefront", "UPDATE storefront_listing SET price = 1 WHERE id = 2")
        wait_until(lambda: "flu-different" in overview(browser))
        (alarm,) = re.findall('<p class="flu-concern".*', overview(browser))
        program, script, *arguments = shlex.split(html.unescape(re.search("<code>(.*?)</code>", alarm)[1]))
        assert (program, script) == ("python", "manage.py") and "Repaired 1 row" in shop(*arguments).finish()
        wait_until(lambda: "Nothing needs an operator" in overview(browser))

    execute("shop", "UPDATE shop_product SET name = 'Tea' WHERE id = 1")
    assert 'FLU["BROKER_URL"]' in shop("open_shop").finish()
    assert execute("shop", "SELECT name FROM shop_product ORDER BY id") == [("Tea",), ("Milk jug",), ("Paper filters",)]


@pytest.mark.soak
def test_shop_fits_a_phone_and_takes_a_slow_double_click_once(shop):
    _, site = serve(shop)
    with site, sync_playwright() as playwright:
        page = launch_chromium(playwright).new_page(viewport={"width": 320, "height": 700})
        page.goto(str(site.base_url))
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        page.locator("button").first.click()
        page.wait_for_selector("[role=status]")
        # The second click lands on the page that the first has loaded, which has a new form.
        page.locator("button").first.hover()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        page.locator("button").last.click()
        page.get_by_text("3.20 19 in stock").wait_for()
        assert page.inner_text("[role=status]") == "Order 2 is placed."


@pytest.mark.soak
def test_shop_that_ran_with_no_broker_goes_on_with_rabbitmq(shop, rabbit):
    rabbit.name("sales")
    rabbit.name("storefront")
    for number, url in enumerate(["", rabbit.url], 1):
        server, browser = serve(shop, FLU_BROKER_URL=url, FLU_EXCHANGE=rabbit.exchange)
        with browser:
            post(browser, "/admin/login/", "/admin/login/", username="admin", password="admin")
            buy(browser)
            story = functools.partial(browser.get, f"/admin/shop/order/{number}/history/")
            wait_until(lambda story=story: "order booked" in story().text)
            assert "Nothing needs an operator" in (page := overview(browser)) and ("RabbitMQ" in page) == bool(url)
        server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.finish()
