from django.db import connection
from django_tenants.utils import schema_context

import flu_django as flu
from tests.ecosystem.tenants.conftest import TENANTS


def test_each_tenants_migrate_installs_its_own_triggers_and_spares_the_others(deploy, rabbit, configure, manage):
    configure(DELIVERY="outbox", MODELS={"tenants.Order": {"capture": "triggers"}})
    deploy()
    manage("migrate_schemas", "--shared").finish()
    for tenant in TENANTS:
        with schema_context(tenant), flu.scope({"tenant": tenant}), connection.cursor() as cursor:
            cursor.execute("INSERT INTO tenants_order (total) VALUES (1)")
    manage("flu", "relay", "--once").finish()
    assert [event.request_metadata["tenant"] for event in rabbit.take(2)] == TENANTS
    assert "are current" in manage("flu", "triggers", "check").finish()
