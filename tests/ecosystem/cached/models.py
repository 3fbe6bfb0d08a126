from django.db import models

import flu_django as flu


class Shelf(models.Model):
    pass


@flu.track
class Item(models.Model):
    stock = models.IntegerField(default=0)
    shelves = models.ManyToManyField(Shelf)
