import html
import json
import re

import pytest

from tests.manual.pages import Page
from tests.support.waiting import wait_until

PAGE = Page("how-to/answer-a-support-question.md")
ADMIN_SETTINGS = """
INSTALLED_APPS += ["django.contrib.admin", "django.contrib.sessions", "django.contrib.messages"]
MIDDLEWARE += [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
processors = ["django.template.context_processors.request", "django.contrib.auth.context_processors.auth"]
processors += ["django.contrib.messages.context_processors.messages"]
backend = "django.template.backends.django.DjangoTemplates"
TEMPLATES = [{"BACKEND": backend, "APP_DIRS": True, "OPTIONS": {"context_processors": processors}}]
ROOT_URLCONF, STATIC_URL = "urls", "static/"
"""
URLS = """
from django.contrib import admin
from django.urls import path
urlpatterns = [path("admin/", admin.site.urls)]
"""
LOG_IN = """
from django.test import Client
client = Client()
client.force_login(User.objects.get_or_create(username="accounts", is_staff=True, is_superuser=True)[0])
"""
CHANGE = """
Invoice.objects.create(pk=17, total=120)
assert client.post("/admin/shop/invoice/17/change/", {"total": "95"}).status_code == 302
"""
BROWSE = """
import json, re
timeline = client.get("/admin/shop/invoice/17/history/").text
event = client.get(re.search(r'href="([^"]*)">update invoice', timeline)[1]).text
found = client.get("/admin/flu_django/recordedevent/?q=invoice:17").text
Invoice.objects.all().delete()
print(json.dumps([timeline, event, found, client.get("/admin/shop/invoice/17/change/").url]))
"""


def without_ids_and_times(output):
    return re.sub(r"[0-9a-f-]{32,36}|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "*", output)


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


@pytest.mark.soak
def test_terminal_and_admin_show_who_changed_the_invoice_and_that_billing_handled_it(make_project):
    files = PAGE.files()
    files |= {"settings.py": ADMIN_SETTINGS + files["settings.py"], "urls.py": URLS}
    shop = make_project(PAGE, files=files, queues=["billing"])
    queue = shop.queues["billing"]
    shop.migrate()
    shop.manage("flu", "consume").wait_for_output(queue)
    shop.python(LOG_IN, CHANGE)
    wait_until(lambda: shop.sql("SELECT 1 FROM flu_django_handledevent"))

    story = shop.run("flu history invoice:17").finish().replace(queue, "billing")
    assert without_ids_and_times(story) == without_ids_and_times(PAGE.output("flu history invoice:17"))
    assert json.loads(shop.run("--json").finish())["data"]["changes"] == {"total": ["120.00", "95.00"]}

    _, update, pages = shop.python(PAGE.block("RecordedEvent.objects.of"), LOG_IN, BROWSE).splitlines()
    assert "'120.00', '95.00'" in update
    assert update.endswith("{'user': 'accounts'}")
    timeline, event, found, address_of_deleted = map(text_of, json.loads(pages))
    assert re.search(f'update invoice .* by accounts.*"120.00" → "95.00" handled {queue} .*create invoice', timeline)
    assert re.search(f"Queues of this project {queue}.* handled", event)
    assert "2 recorded events" in found
    assert address_of_deleted == "/admin/shop/invoice/17/history/"
