"""Replicas of the test app's models. They are in an app registry of their own, as if in another project."""

import sys

from django.apps import AppConfig
from django.apps.registry import Apps
from django.db import connections, models

import flu_django as flu


class Config(AppConfig):
    label = "copies"


class Project:
    """Defines models, and has their tables made and removed."""

    def __init__(self, using="default", queue="copies", *, makes_tables=True):
        self.using = using
        self.queue = queue
        self._apps = Apps([Config(__package__, sys.modules[__package__])])
        self._makes_tables = makes_tables
        self._tables = []

    def define(self, title, /, meta=None, **fields):
        if "pk" not in fields and not any(field.primary_key for field in fields.values()):
            fields["id"] = models.BigIntegerField(primary_key=True)
        options = type("Meta", (), {"app_label": "copies", "apps": self._apps, **(meta or {})})
        return type(title, (models.Model,), {"__module__": __name__, "Meta": options, **fields})

    def model(self, title, /, **fields):
        return self._with_table(self.define(title, **fields))

    def replica(self, title, options=None, /, **fields):
        return self.adopt(self.define(title, **fields), options)

    def adopt(self, model, options=None):
        options = {"emitter": "shop", "using": self.using, **(options or {})}
        return flu.replica(self.queue, **options)(self._with_table(model))

    def library(self):
        """Books have other types, another name for a field, and only some of the source's fields."""
        label = self.model("Label")
        author = self.replica(
            "Author", name=models.TextField(), friends=models.ManyToManyField("self", db_constraint=False)
        )
        book = self.replica(
            "Book",
            {"fields": {"name": "title"}},
            name=models.CharField(max_length=60),
            isbn=models.CharField(max_length=20, null=True),
            pages=models.DecimalField(max_digits=9, decimal_places=1),
            author=loose_key(author),
            editor=loose_key(author),
            labels=models.ManyToManyField(label, db_constraint=False),
        )
        return author, book

    def remove(self):
        connections[self.using].close()
        for model in reversed(self._tables):
            with connections[self.using].schema_editor() as editor:
                editor.delete_model(model)

    def _with_table(self, model):
        if self._makes_tables:
            with connections[self.using].schema_editor() as editor:
                editor.create_model(model)
            self._tables.append(model)
        return model


def loose_key(model, on_delete=models.DO_NOTHING):
    return models.ForeignKey(model, on_delete, db_constraint=False, null=True, related_name="+")


def contents(author, book, using):
    """Of the source's library or a copy, read without any code of the package's."""
    title = "title" if hasattr(book, "title") else "name"
    friends, labels = author.friends.through, book.labels.through
    return {
        "authors": set(author.objects.using(using).values_list("pk", "name")),
        "books": set(book.objects.using(using).values_list("pk", title, "isbn", "pages", "author", "editor")),
        "friends": set(friends.objects.using(using).values_list("from_author", "to_author")),
        "labels": set(labels.objects.using(using).values_list("book", "label")),
    }
