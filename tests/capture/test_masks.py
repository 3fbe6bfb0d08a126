"""Which fields are masked without being named."""

import pytest
from django.db import models
from django.test.utils import isolate_apps

import flu_django as flu
from flu_django.capture.build.registry import entity_of
from flu_django.checks.options import check_options
from tests.app.models import Author, Book, Label


@pytest.fixture
def masked():
    """Tracks a model with these fields, and gives the names of those that its events mask."""

    def track(options=None, **fields):
        model = type("Vault", (models.Model,), {"__module__": "tests.app.models", **fields})
        entity = entity_of(flu.track(model, **options or {}))
        assert not list(check_options(entity))
        return {field.name for field in (*model._meta.fields, *model._meta.many_to_many) if entity.masks(field)}

    with isolate_apps("tests.app"):
        yield track


def test_boolean_holds_no_secret(masked):
    assert masked(is_secret=models.BooleanField(), password=models.TextField()) == {"password"}


def test_boolean_is_masked_on_request(masked, configure):
    configure(MASKED_NAMES=["is_ill"])
    fields = {name: models.BooleanField() for name in ("is_secret", "is_ill", "requires_password")}
    assert masked({"mask": ["is_secret"]}, **fields) == {"is_secret", "is_ill"}


def test_boolean_may_still_be_named_in_unmask(masked):
    assert masked({"unmask": ["has_password"]}, has_password=models.BooleanField()) == set()


def test_session_id_is_masked_unless_it_is_only_a_rows_number(masked):
    assert masked(session_id=models.TextField(), pin=models.IntegerField()) == {"session_id", "pin"}


def test_key_or_foreign_key_that_is_named_like_that_is_not(masked):
    keys = {name: models.ForeignKey("self", models.CASCADE) for name in ("session", "pin", "api_key")}
    assert masked(talk_session_id=models.AutoField(primary_key=True), **keys) == {"api_key"}


def test_key_that_is_masked_is_also_masked_where_rows_point_at_it(database, events, configure):
    configure(MODELS={"app.Author": {"mask": ["id"]}, "app.Label": {"mask": ["id"]}})
    Book.objects.create(author=Author.objects.create(pk=987654)).labels.add(Label.objects.create(pk=987654))
    *_, book, _, link = events.take()
    assert book.associations["author_id"] == link.relations["labels"]["added"][0] == "[FILTERED]"
