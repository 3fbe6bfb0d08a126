import django
import pytest
from django.core.management import call_command
from django.db import models

import flu_django as flu
from flu_django.capture.build import entities
from flu_django.capture.orm.hooks import TESTED_DJANGO
from flu_django.checks import check_everything
from tests.app.models import Book


def problems():
    return [(message.id.removeprefix("flu_django."), f"{message.msg} {message.hint}") for message in check_everything()]


def test_sound_project_has_no_problem():
    assert problems() == []


@pytest.mark.parametrize(
    ("keys", "check_id", "text"),
    [
        ({"timeout ": 1}, "E002", "Did you mean 'TIMEOUT'?"),
        ({"QUEUES": {"billing": {"prefetsh": 1}}}, "E002", "Did you mean 'prefetch'?"),
        ({"MODELS": {"auth.User": {"exlude": []}}}, "E002", "Did you mean 'exclude'?"),
        ({"QUEUES": {"billing": {"timeout": 0}}}, "E003", "seconds above 0, or None"),
        ({"QUEUES": {"billing": {"max_retry_delay": "1d"}}}, "E003", "a number of seconds"),
        ({"TIMEOUT": "2"}, "E003", "a number above 0"),
        ({"MAX_ATTEMPTS": True}, "E003", "a whole number"),
        ({"ENABLED": "False"}, "E003", "True or False"),
        ({"DELIVERY": "Outbox"}, "E003", "'direct' or 'outbox'"),
        ({"EXCLUDED_FIELDS": "notes"}, "E003", "a list of strings"),
        ({"MASKED_NAMES": ["("]}, "E003", "regular expressions"),
        ({"APPLICATION_NAME": "shop#1"}, "E003", "without * or #"),
        ({"BROKER_URL": "user:s3cret@localhost"}, "E003", "a URL such as"),
        ({"BROKER_URL": ["amqp://user:s3cret/x@localhost//"]}, "E003", "percent-encoded"),
        ({"BROKER_URL": "amqp://user:12#s3cret@localhost//"}, "E003", "percent-encoded"),
        *(
            ({"BROKER_URL": url}, "E003", "amqp, amqps")
            for url in ("sqla+postgresql://u:s3cret@h/db", "sqs://", "confluentkafka://h", "postgresql://u:s3cret@h/db")
        ),
        ({"BROKER_URL": "amqp://localhost;mongodb://localhost"}, "E003", "amqp, amqps"),
        ({"BROKER_URL": ["amqp://localhost", "memory://"]}, "E003", "memory:// with other"),
        ({"BROKER_OPTIONS": {"transport": "sqs"}}, "E003", "without 'transport'"),
        ({"ON_PUBLICATION_FAILURE": "tests.missing"}, "E004", "does not define"),
        ({"REQUEST_METADATA": "tests.settings.FLU"}, "E004", "not callable"),
        ({"MODELS": {"auth.Users": {}}}, "E005", "Did you mean 'auth.User'?"),
        ({"MODELS": {"auth.User": {"mask": ["emial"]}}}, "E006", "Did you mean 'email'?"),
        ({"MODELS": {"auth.User": {"entity": "author"}}}, "E007", "auth.User and app.Author"),
        ({"MODELS": {"auth.User": {"unmask": ["pasword"]}}}, "E006", "Did you mean 'password'?"),
        ({"MODELS": {"auth.User": {"unmask": ["email"]}}}, "E009", "neither its name nor its type"),
        ({"MODELS": {"auth.User": {"unmask": ["password"], "mask": ["password"]}}}, "E009", "mask names"),
        ({"MODELS": {"auth.User": {"unmask": ["password"], "fields": ["email"]}}}, "E009", "leave that field out"),
        ({"MODELS": {"auth.User": {"fields": ["email"], "exclude": ["email"]}}}, "W007", "it is excluded"),
        ({"MODELS": {"app.Novel": {"mask": ["title"]}}}, "W007", "only for writes through this proxy"),
        ({"MODELS": {"auth.User": {"when": "tests.missing"}}}, "E004", "option when of auth.User"),
        ({"MODELS": {"auth.User": {"metadata": "tests.settings.FLU"}}}, "E004", "not callable"),
        ({"MODELS": {"auth.User": {"metadata": {"update": "missing.describe"}}}}, "E004", "No module named"),
        ({"MODELS": {"auth.User": {"when": lambda user: True}}}, "E009", "when(instance, action)"),
        ({"MODELS": {"auth.User": {"metadata": lambda user, action: {}}}}, "E009", "metadata(instance)"),
        ({"MODELS": {"auth.User": {"emitter": "shop.eu"}}}, "W008", "'shopeu'"),
    ],
)
def test_mistake_in_the_settings(configure, keys, check_id, text):
    configure(**keys)
    ((found_id, message),) = problems()
    assert (found_id, text in message, "s3cret" in message) == (check_id, True, False), message


def test_options_that_take_effect_are_no_problem(configure):
    options = {"unmask": ["password"], "when": "operator.eq", "emitter": "builtins.str", "inherit": False}
    configure(MODELS={"auth.User": options})
    assert problems() == []


@pytest.mark.parametrize(
    ("options", "expected"), [({}, ["W006"]), ({"fields": ["groups"]}, ["E009"]), ({"exclude": ["groups"]}, [])]
)
def test_links_that_cannot_be_observed(configure, monkeypatch, options, expected):
    known = entities.relation_of
    monkeypatch.setattr(entities, "relation_of", lambda field: None if field.name == "groups" else known(field))
    configure(MODELS={"auth.User": options})
    assert [check_id for check_id, _ in problems()] == expected


def test_django_newer_than_the_tested_ones(monkeypatch):
    monkeypatch.setattr(django, "VERSION", (*TESTED_DJANGO, 99, "final", 0))
    assert problems() == []
    monkeypatch.setattr(django, "VERSION", (TESTED_DJANGO[0], TESTED_DJANGO[1] + 1, 0, "final", 0))
    assert [check_id for check_id, _ in problems()] == ["W009"]


def test_required_keys_unless_disabled(settings):
    del settings.FLU
    assert [check_id for check_id, _ in problems()] == ["E001"]
    settings.FLU = {"ENABLED": False}
    assert problems() == []


def test_wrong_setting_is_named_where_no_check_has_run(configure):
    configure(TIMEOUT=0)
    with pytest.raises(flu.FluError, match="wrong value for 'TIMEOUT'"):
        flu.publish("a", {})


def test_router_that_forbids_the_outbox(settings):
    class Router:
        def allow_migrate(self, db, app_label, **hints):
            return app_label != "flu_django"

    settings.DATABASE_ROUTERS = [Router()]
    assert [check_id for check_id, _ in problems()] == ["E008"]


def test_request_tracking_without_the_middleware(configure, settings):
    settings.MIDDLEWARE = []
    configure(TRACK_REQUESTS=True)
    assert [check_id for check_id, _ in problems()] == ["W001"]


def test_middleware_that_is_listed_twice(settings):
    settings.MIDDLEWARE = ["flu_django.middleware.FluMiddleware"] * 2
    assert [check_id for check_id, _ in problems()] == ["W011"]


def test_sqlite_with_deferred_transactions(use_database, monkeypatch):
    monkeypatch.setitem(use_database("sqlite").settings_dict["OPTIONS"], "transaction_mode", "deferred")
    assert [check_id for check_id, _ in problems()] == ["W002"]


@pytest.mark.skipif(django.VERSION < (6, 1), reason="DB_CASCADE is new in Django 6.1")
def test_database_level_on_delete(monkeypatch):
    monkeypatch.setattr(Book._meta.get_field("author").remote_field, "on_delete", models.DB_CASCADE)
    assert {check_id for check_id, _ in problems()} == {"W003"}


def test_migrations_are_up_to_date(database):
    call_command("makemigrations", "--check", "--dry-run", verbosity=0)


def test_settings_named_like_those_of_django_tenants_are_no_problem_without_it(settings):
    settings.TENANT_APPS = ["flu_django"]  # tests/ecosystem/tenants has the cases with it.
    assert problems() == []


def test_handler_that_spells_an_entity_as_its_class_is_told():
    flu.subscribe("search", entity=["Book", "AnotherServicesThing"], id="index")(print)
    ((found_id, message),) = problems()
    assert (found_id, "Did you mean 'book'?" in message) == ("W010", True)
