from django.db import models
from pgvector.django import VectorField

import flu_django as flu


@flu.track
class Passage(models.Model):
    text = models.TextField(default="")
    embedding = VectorField(dimensions=3, null=True)
