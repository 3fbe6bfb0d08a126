from django.conf import settings
from django.db import models

if settings.CONTENDER != "django-cqrs":
    Base = models.Model
elif settings.IS_SOURCE:
    from dj_cqrs.mixins import MasterMixin as Base
else:
    from dj_cqrs.mixins import ReplicaMixin as Base


class Brand(models.Model):
    name = models.CharField(max_length=100)

    def __str__(self) -> str:
        return self.name


class Product(Base):
    CQRS_ID = "product"

    name = models.CharField(max_length=100)
    description = models.TextField()
    price = models.DecimalField(max_digits=8, decimal_places=2)
    stock = models.IntegerField()
    is_listed = models.BooleanField()
    checked_at = models.DateTimeField()
    brand = models.ForeignKey(Brand, models.DO_NOTHING, db_constraint=False)

    def __str__(self) -> str:
        return self.name

    if settings.CONTENDER == "django-cqrs" and not settings.IS_SOURCE:

        @classmethod
        def cqrs_save(cls, master_data: dict, **options: object) -> object:
            # django-cqrs assigns a foreign key's number to the relation itself. An unsaved brand spares it a query.
            return super().cqrs_save(master_data | {"brand": Brand(pk=master_data["brand"])}, **options)


if settings.CONTENDER == "flu" and not settings.IS_SOURCE:
    import flu_django as flu

    flu.replica(settings.QUEUE, emitter="shop")(Product)
