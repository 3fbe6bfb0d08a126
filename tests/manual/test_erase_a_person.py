import pytest

from tests.manual.pages import Page
from tests.support.waiting import wait_until

PAGE = Page("how-to/erase-a-person.md")
ORDERS = """
Product.objects.create(pk=1, title="Dune")
for pk in (7, 8):
    customer = Customer.objects.create(pk=pk, email=f"customer{pk}@example.com")
    for _ in range(2):
        order = Order.objects.create(customer=customer, address=f"{pk} High Street")
        OrderLine.objects.create(order=order, product_id=1)
with flu.scope({"user": "customer7@example.com"}):
    Product.objects.update(title="Dune Messiah")
"""


@pytest.mark.soak
def test_customers_events_and_those_of_their_orders_go_and_all_others_stay(make_project):
    shop = make_project(PAGE, flu={"HISTORY_DAYS": 90})

    def keys(holding=""):
        rows = shop.sql("SELECT key FROM flu_django_recordedevent WHERE position(%s IN body) > 0", holding.encode())
        return [key for (key,) in rows]

    shop.migrate()
    shop.python(ORDERS, PAGE.block(".delete()"))
    wait_until(lambda: len(keys()) == 17)
    assert shop.report("--dry-run") == PAGE.output("--dry-run")
    assert len(keys()) == 17
    report = shop.report("manage.py flu forget customer:7 --related")
    assert report == PAGE.output("--dry-run").replace("Would erase", "Erased")
    assert shop.run("flu history").finish() == PAGE.output("flu history")
    assert set(keys()) == {"product:1", "customer:8", "order:3", "order:4", "order_line:3", "order_line:4"}
    assert keys("7 High Street") == []
    assert keys("customer7@example.com") == ["product:1"]  # As the page warns: it names the person as its user.
