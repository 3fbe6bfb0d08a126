from django.db import models

import flu_django as flu


class Tag(models.Model):
    """It stays empty. Only the links are copied."""

    def __str__(self) -> str:
        return f"tag {self.pk}"


@flu.replica("replica", emitter="soak", fields={"revision": "version"})
class Counter(models.Model):
    revision = models.BigIntegerField()
    stamp = models.CharField(max_length=32)
    mark = models.CharField(max_length=32)
    tags = models.ManyToManyField(Tag, db_constraint=False)

    def __str__(self) -> str:
        return f"counter {self.pk} at {self.revision}"


@flu.replica("replica", emitter="soak")
class Memo(models.Model):
    writer = models.CharField(max_length=20)
    title = models.CharField(max_length=32)
    text = models.CharField(max_length=32)
    tags = models.ManyToManyField(Tag, db_constraint=False)

    def __str__(self) -> str:
        return f"memo {self.pk}"
