from django.db import models
from django_tenants.models import DomainMixin, TenantMixin


class Customer(TenantMixin):
    plan = models.CharField(max_length=20, default="basic")


class Domain(DomainMixin):
    pass
