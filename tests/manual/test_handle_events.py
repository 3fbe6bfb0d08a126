import pytest

from tests.manual.pages import Page
from tests.support.waiting import wait_until

PAGE = Page("how-to/handle-events.md")
MODELS = """
from django.db import models
import flu_django as flu

@flu.track
class Invoice(models.Model):
    total = models.IntegerField()

class Account(models.Model):
    invoice_id = models.IntegerField()
    total = models.PositiveIntegerField()
"""


@pytest.mark.soak
def test_failing_event_holds_up_the_queue_until_it_is_parked(make_project):
    files = {"accounts/models.py": MODELS, "settings.py": 'FLU["QUEUES"] = {"billing": {"retry_delay": 600}}'}
    shop = make_project(PAGE, files=PAGE.files() | files, queues=["billing"])

    def deferred(*expected):
        rows = "SELECT reason, attempts FROM flu_django_deferredevent WHERE holder = '' ORDER BY id"
        wait_until(lambda: shop.sql(rows) == list(expected))

    shop.migrate()
    shop.python("Invoice.objects.create(pk=7, total=-1)", "Invoice.objects.create(pk=8, total=12)")
    shop.run("flu consume")
    deferred(("retry", 1), ("behind", 0))
    [(event_id,)] = shop.sql("SELECT event_id FROM flu_django_deferredevent WHERE key = 'invoice:7'")
    assert event_id in shop.run("flu deferred list").finish()
    shop.run("flu deferred run").finish()
    deferred(("retry", 2), ("behind", 0))
    shop.run("flu deferred park", EVENT_ID=event_id).finish()
    assert wait_until(lambda: shop.sql("SELECT invoice_id, total FROM accounts_account")) == [(8, 12)]
