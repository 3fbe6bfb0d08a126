from django.conf import settings
from django.db import models

import flu_django as flu

QUEUE = f"{settings.FLU['EXCHANGE']}.storefront"


@flu.replica(QUEUE, emitter="shop")
class Tag(models.Model):
    label = models.CharField(max_length=40)

    def __str__(self) -> str:
        return self.label


@flu.replica(QUEUE, emitter="shop", entity="product", fields={"title": "name"})
class Listing(models.Model):
    """It takes only the fields that it needs, and so has no stock."""

    title = models.CharField(max_length=100)
    price = models.DecimalField(max_digits=8, decimal_places=2)
    # With no constraint, since a link may arrive before its tag.
    tags = models.ManyToManyField(Tag, db_constraint=False)

    def __str__(self) -> str:
        return f"{self.title} at {self.price}"
