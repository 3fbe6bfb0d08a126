"""Django's debug page and its mail to ADMINS list the settings."""

import django
import pytest
from django.core import mail
from django.test import Client
from django.views.debug import ExceptionReporter, SafeExceptionReporterFilter

import flu_django as flu
from flu_django.conf import get_settings

SECRET = "hunter" + "2"  # The debug page also shows the source of this test.
ADMIN = "admin@example.com"
URL = f"amqp://shop:{SECRET}@127.0.0.1:1//"


class CandidFilter(SafeExceptionReporterFilter):
    def cleanse_setting(self, key, value):
        return value


@pytest.mark.parametrize("debug", [False, True], ids=["mail", "page"])
@pytest.mark.parametrize(
    "keys",
    [
        {"BROKER_URL": URL},
        {"BROKER_URL": [URL, URL]},
        {"TEST_BROKER_URL": URL},
        {"BROKER_URL": f"{URL};{URL}"},
        {"BROKER_URL": f"redis://127.0.0.1:1/0?password={SECRET}"},
        {"BROKER_OPTIONS": {"password": SECRET, "transport_options": {"sentinel_kwargs": {"password": SECRET}}}},
    ],
    ids=["url", "list", "test", "joined", "query", "options"],
)
@pytest.mark.parametrize("own_filter", [False, True])
def test_report_shows_no_password_of_the_broker(database, settings, configure, monkeypatch, keys, debug, own_filter):
    if own_filter:
        monkeypatch.setattr("django.views.debug.get_default_exception_reporter_filter", CandidFilter)
    settings.DEBUG, settings.ADMINS = debug, [ADMIN if django.VERSION >= (6, 0) else ("", ADMIN)]
    configure(DELIVERY="outbox", **keys)
    response = Client(raise_request_exception=False).get("/write/?fail")
    report = response.text if debug else mail.outbox[-1].body
    assert "APPLICATION_NAME" in report and SECRET not in report


@pytest.mark.parametrize("url", [f"amqp://shop:{SECRET}/?{SECRET}@127.0.0.1:1//", f"shop:{SECRET}@127.0.0.1"])
@pytest.mark.parametrize("key", ["BROKER_URL", "broker_url"])
def test_report_of_a_malformed_setting_shows_none_either(settings, key, url):
    settings.DEBUG, settings.FLU = True, {key: url}
    with pytest.raises(flu.FluError) as raised:
        get_settings()
    page = ExceptionReporter(None, raised.type, raised.value, raised.tb.tb_next).get_traceback_html()
    assert "127.0.0.1" in page and SECRET not in page


def test_password_is_hidden_from_the_start_and_still_used(processes):
    script = """
from django.conf import settings
from flu_django.conf import get_settings
print(settings.FLU, get_settings().broker_urls[0].count("hunter"))
"""
    printed = processes.script(script, flu={"BROKER_URL": URL}).finish()
    assert SECRET not in printed and "@127.0.0.1:1//" in printed and printed.endswith(" 1\n")


def test_settings_still_hold_what_was_given(configure, settings):
    configure(BROKER_URL=(URL,), BROKER_OPTIONS={"password": SECRET})
    assert (settings.FLU["BROKER_URL"], get_settings().broker_options) == ((URL,), {"password": SECRET})
