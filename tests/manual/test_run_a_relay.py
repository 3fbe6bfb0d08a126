import pytest

from tests.manual.pages import Page

PAGE = Page("how-to/run-a-relay.md")


def waiting(project):
    return project.sql("SELECT count(*) FROM flu_django_outboxevent")[0][0]


@pytest.mark.soak
def test_events_wait_for_the_relay_once_only_it_may_send(make_project, broker):
    shop = make_project(PAGE)
    shop.migrate()
    shop.python("flu.publish('first', {})")
    assert waiting(shop) == 1
    assert "No relay serves" in shop.manage("flu", "status").finish(1)
    shop.run("manage.py flu relay")
    assert broker.names(1) == ["first"]


@pytest.mark.soak
def test_single_drain_sends_what_was_left_for_the_old_exchange(make_project, broker):
    shop = make_project(PAGE, flu={"EXCHANGE": broker.name("old")})
    shop.migrate()
    shop.python("flu.publish('old', {})")
    shop.flu |= {"EXCHANGE": broker.exchange, "DELIVERY": "direct"}
    shop.write({})
    shop.python("flu.publish('new', {})")
    assert waiting(shop) == 1
    shop.run("--once").finish()
    assert (waiting(shop), broker.names(2)) == (0, ["new", "old"])
