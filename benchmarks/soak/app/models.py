from django.db import models

import flu_django as flu


@flu.track
class Counter(models.Model):
    """Each commit raises `version` by one, and sets `stamp` to one that no other write has."""

    version = models.IntegerField(default=0)
    stamp = models.CharField(max_length=32, default="")

    def __str__(self) -> str:
        return f"counter {self.pk} at {self.version}"


class Entry(models.Model):
    """Not tracked. A writer adds one in each change's transaction, and the handler one in its own."""

    # "committed" or "handled".
    kind = models.CharField(max_length=10)
    counter = models.IntegerField()
    version = models.IntegerField()
    stamp = models.CharField(max_length=32)
    process = models.CharField(max_length=20)

    def __str__(self) -> str:
        return f"{self.kind} {self.stamp}"
