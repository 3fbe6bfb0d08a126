from django.db import models

import flu_django as flu


class Tag(models.Model):
    def __str__(self) -> str:
        return f"tag {self.pk}"


@flu.track
class Counter(models.Model):
    """Each update raises `version` by one, and sets `stamp` to one that no other write has."""

    version = models.IntegerField(default=0)
    stamp = models.CharField(max_length=32, default="")
    # Only some updates set it, so a row's last event is not enough to rebuild the row.
    mark = models.CharField(max_length=32, default="")
    tags = models.ManyToManyField(Tag, related_name="counters")

    def __str__(self) -> str:
        return f"counter {self.pk} at {self.version}"


@flu.track
class Memo(models.Model):
    """Only its writer changes it. No handler takes its events: it is there for the replica."""

    writer = models.CharField(max_length=20)
    title = models.CharField(max_length=32)
    text = models.CharField(max_length=32)
    tags = models.ManyToManyField(Tag, related_name="memos")

    def __str__(self) -> str:
        return f"memo {self.pk}"


class Entry(models.Model):
    """Not tracked. A writer adds one in each change's transaction, and the handler one in its own.

    A writer does so after the change, which holds its row or link until the commit. So the ids of one row's entries,
    or one link's, rise in commit order.
    """

    # "committed" or "handled".
    kind = models.CharField(max_length=10)
    # These four are a `Change`.
    counter = models.IntegerField()
    tag = models.IntegerField(null=True)
    value = models.IntegerField()
    stamp = models.CharField(max_length=32)
    process = models.CharField(max_length=20)

    def __str__(self) -> str:
        return f"{self.kind} {self.stamp}"
