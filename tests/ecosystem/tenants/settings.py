from tests.ecosystem.settings import *  # noqa: F403
from tests.ecosystem.settings import DATABASES, INSTALLED_APPS

SHARED_APPS = ["django_tenants", "tests.ecosystem.tenants.customers", "django.contrib.admin", *INSTALLED_APPS]
SILENCED_SYSTEM_CHECKS = [f"admin.E{number}" for number in range(400, 411)]  # No page is served.
TENANT_APPS = ["tests.ecosystem.tenants"]
INSTALLED_APPS = [*SHARED_APPS, *TENANT_APPS]
TENANT_MODEL = "customers.Customer"
TENANT_DOMAIN_MODEL = "customers.Domain"
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
DATABASES = {"default": {**DATABASES["default"], "ENGINE": "django_tenants.postgresql_backend"}}
