from django.db import models
from mptt.models import MPTTModel, TreeForeignKey
from psqlextra.models import PostgresModel

import flu_django as flu


@flu.track
class Category(MPTTModel):
    name = models.TextField()
    parent = TreeForeignKey("self", models.CASCADE, null=True, related_name="children")


@flu.track
class Price(PostgresModel):
    article = models.TextField(unique=True)
    cents = models.IntegerField()
