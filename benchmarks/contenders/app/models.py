from django.conf import settings
from django.db import models

from benchmarks.contenders.app import publishing

if settings.CONTENDER == "django-cqrs":
    from dj_cqrs.mixins import MasterMixin as Base
else:
    Base = models.Model


class Item(Base):
    CQRS_ID = "item"

    name = models.CharField(max_length=100, default="Espresso beans")
    description = models.TextField(default="A dark roast from three farms, ground to order.")
    price = models.DecimalField(max_digits=8, decimal_places=2, default="9.50")
    stock = models.IntegerField(default=0)
    is_listed = models.BooleanField(default=True)
    updated_at = models.DateTimeField(auto_now=True)

    def __str__(self) -> str:
        return self.name

    if publishing.announce:

        def save(self, **options: object) -> None:
            with publishing.transaction_for_save():
                super().save(**options)
                publishing.announce({field.attname: getattr(self, field.attname) for field in self._meta.fields})


if settings.CONTENDER == "django-pghistory":
    import pghistory

    pghistory.track()(Item)
elif settings.CONTENDER == "django-simple-history":
    import simple_history

    simple_history.register(Item)
elif settings.CONTENDER == "django-auditlog":
    from auditlog.registry import auditlog

    auditlog.register(Item)
