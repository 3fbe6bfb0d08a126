"""`check` refuses each layout that hides events, and its advice brings them back."""

import re
import shlex

import pytest
from django.core.management import call_command
from django.core.management.base import SystemCheckError
from django.db import connection
from django.utils import timezone
from django_tenants.utils import schema_context

from flu_django.checks import check_everything
from flu_django.models import AbandonedEvent, OutboxEvent, ParkedEvent
from flu_django.models.consumers import HandledEvent
from flu_django.operations.tenants import examine_tenants
from tests.ecosystem.tenants.conftest import TENANTS
from tests.ecosystem.tenants.models import Order
from tests.ecosystem.tenants.settings import SHARED_APPS, TENANT_APPS
from tests.support.processes import ROOT

pytestmark = pytest.mark.usefixtures("postgresql")

(MOVE_ROWS,) = re.findall(r"```sql\n(DO .*?)```", (ROOT / "docs/how-to/use-django-tenants.md").read_text(), re.DOTALL)
OTHER_SHARED_APPS = [app for app in SHARED_APPS if app != "flu_django"]
NAME, CONFIG = ["flu_django"], ["flu_django.apps.FluConfig"]


@pytest.fixture
def lay_out(settings):
    """Takes what the public schema's list and the tenants' list say of flu_django."""

    def run(shared, tenant, *, types=False):
        shared, tenant = [*OTHER_SHARED_APPS, *shared], [*TENANT_APPS, *tenant]
        if types:
            settings.HAS_MULTI_TYPE_TENANTS, settings.MULTI_TYPE_DATABASE_FIELD = True, "plan"
            settings.TENANT_TYPES = {
                "free": {"APPS": TENANT_APPS},
                "public": {"APPS": shared},
                "basic": {"APPS": tenant},
            }
        else:
            settings.SHARED_APPS, settings.TENANT_APPS = shared, tenant

    return run


def follow_commands_in(hint, manage):
    for command in re.findall(r"`python manage\.py (.*?)`", hint):
        manage(*shlex.split(command)).finish()


@pytest.mark.parametrize("types", [False, True])
@pytest.mark.parametrize(("shared", "tenant"), [(NAME, NAME), ([], NAME), (NAME, CONFIG), ([], CONFIG), ([], [])])
def test_wrong_layout_is_refused(lay_out, check, shared, tenant, types):
    lay_out(shared, tenant, types=types)
    (problem,) = check_everything()
    names = (
        ["TENANT_TYPES['public']['APPS']", "TENANT_TYPES['basic']['APPS']"] if types else ["SHARED_APPS", "TENANT_APPS"]
    )
    assert names[bool(tenant)] in problem.msg
    assert names[0] in problem.hint
    with pytest.raises(SystemCheckError, match=r"flu_django\.E010"):
        check()


@pytest.mark.parametrize("schema_name", ["public", "acme"])
@pytest.mark.parametrize("types", [False, True])
@pytest.mark.parametrize("shared", [NAME, CONFIG])
def test_right_layout_passes_in_any_schema(lay_out, configure, shared, types, schema_name):
    configure(DELIVERY="outbox")
    lay_out(shared, [], types=types)
    connection.set_schema(schema_name, include_public=False, tenant_type="basic")
    tenant = connection.tenant
    assert check_everything() == []
    assert (connection.tenant, connection.include_public_schema) == (tenant, False)


def test_another_router_that_forbids_the_outbox_is_still_found(configure, settings):
    class Router:
        def allow_migrate(self, db, app_label, **hints):
            return app_label != "flu_django"

    settings.DATABASE_ROUTERS = [*settings.DATABASE_ROUTERS, Router()]
    configure(DELIVERY="outbox")
    assert [problem.id for problem in check_everything()] == ["flu_django.E008"]


@pytest.mark.parametrize("shared", [NAME, []], ids=["in both lists", "in TENANT_APPS alone"])
def test_advice_brings_hidden_events_back(lay_out, deploy, configure, rabbit, manage, shared):
    lay_out(shared, NAME)
    configure(DELIVERY="outbox", ENABLED=False)  # As before there was a check.
    deploy()
    configure(ENABLED=True)
    for tenant in TENANTS:
        with schema_context(tenant):
            Order.objects.create(total=1)
            Order.objects.update(total=2)
            # An update moves the row to the table's end, so that only its id says that it is the first.
            OutboxEvent.objects.filter(id=1).update(attempts=1)
            AbandonedEvent.objects.create(event_id=tenant, body=b"{}", reason="refused")
            ParkedEvent.objects.create(event_id=tenant, body=b"{}", reason="failed")
            HandledEvent.objects.create(digest=tenant, event_id=tenant, handled_at=timezone.now())
    (problem,) = check_everything()

    lay_out(NAME, [])
    follow_commands_in(problem.hint, manage)
    assert not OutboxEvent.objects.exists()
    assert f"no sender reads: {', '.join(TENANTS)}." in manage("flu", "doctor").finish(1)
    with connection.cursor() as cursor:
        cursor.execute(MOVE_ROWS)
    assert list(examine_tenants()) == []
    call_command("migrate_schemas", verbosity=0)  # The next deploy must not make the tables again.

    for tenant in TENANTS:
        with schema_context(tenant):
            assert [name for name in connection.introspection.table_names() if "flu_django" in name] == []
            Order.objects.update(total=3)
    manage("flu", "relay", "--once").finish()
    events = rabbit.take(6)
    for tenant in TENANTS:
        assert [event.after("total") for event in events if event.emitter == f"shop-{tenant}"] == [1, 2, 3]
    for model in (AbandonedEvent, ParkedEvent, HandledEvent):
        assert sorted(model.objects.values_list("event_id", flat=True)) == TENANTS


def test_advice_makes_the_tables_that_no_list_asked_for(lay_out, deploy, configure, manage):
    lay_out([], [])
    configure(ENABLED=False)
    deploy()
    configure(ENABLED=True)
    (problem,) = check_everything()
    follow_commands_in(problem.hint, manage)
    assert OutboxEvent.objects.count() == 0
