"""What `make demo` and `make serve` run."""

import pytest

from tests.support import servers
from tests.support.web import fetch


@pytest.fixture
def shop(database, processes, tmp_path):
    def run(*arguments, **env):
        env = {"DJANGO_SETTINGS_MODULE": "testproject.settings", "SHOP_DATA_DIR": str(tmp_path / "shop"), **env}
        return processes.manage(*arguments, env={"FLU_BROKER_URL": "", **env})

    return run


def assert_shows_everything(output):
    changes, order, rollback, abandoned, retried, outbox, consumer = output.split("\n== ")[1:]
    assert "new.shop.entity_change.update product" in changes and '"9.50" -> "12.00"' in changes
    assert "[FILTERED]" in order and "GB33" not in output
    assert "Nothing was published" in rollback
    assert "oversized" in abandoned and "Nothing was published" in abandoned
    assert "new.shop.manual.newsletter sent" in retried
    assert "5 events wait" in outbox and outbox.count("new.shop.") == 5
    assert "3 sold for 36.00" in consumer


def test_demo_needs_no_server_and_can_be_run_again(shop):
    for _ in range(2):
        assert_shows_everything(shop("demo").finish())


def test_demo_uses_a_real_broker(shop, rabbit):
    rabbit.name("sales")
    assert_shows_everything(shop("demo", FLU_BROKER_URL=rabbit.url, FLU_EXCHANGE=rabbit.exchange).finish())
    assert rabbit.names()[0] == "create product"


def test_demo_says_when_the_broker_is_not_there(shop):
    output = shop("demo", FLU_BROKER_URL=f"amqp://127.0.0.1:{servers.free_port()}//").finish(1)
    assert "Check FLU_BROKER_URL" in output and "Traceback" not in output


def test_shop_opens(shop):
    shop("open_shop").finish()
    port = servers.free_port()
    shop("runserver", "--noreload", port).wait_for_output("Quit the server")
    assert "Coffee beans" in fetch(port, "/")
