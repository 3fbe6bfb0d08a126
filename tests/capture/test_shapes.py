import uuid

import pytest
from django.apps import apps
from django.contrib.auth.models import Group, User
from django.db import transaction
from django.db.migrations.state import ProjectState
from rest_framework.authtoken.models import Token

import flu_django as flu
from tests.app.models import Bistro, Book, Country, Novel, Place, Restaurant, Seat, Ticket, Truck, Vehicle

pytestmark = pytest.mark.usefixtures("each_path")


def test_proxy_shares_its_entity(events):
    novel = Novel.objects.create()
    Novel.objects.update(pages=1)
    novel.delete()
    assert events.names() == ["create book", "update book", "destroy book"]


def test_child_has_its_own_entity_with_inherited_fields_and_the_key_of_its_root(events):
    bistro = Bistro.objects.create(name="Chez", stars=1)
    key = f"place:{bistro.pk}"
    bistro.name, bistro.terrace = "Nous", True
    bistro.save()
    Bistro.objects.filter(name="Nous").update(name="Vous", stars=2)
    bistro.delete()
    created, saved, updated, destroyed = events.take()
    assert (created.name, created.after("name"), created.after("stars")) == ("create bistro", "Chez", 1)
    assert saved.changes == {"name": ["Chez", "Nous"], "terrace": [False, True]}
    assert updated.changes == {"name": ["Nous", "Vous"], "stars": [1, 2]}
    assert destroyed.name == "destroy bistro"
    assert {event.key for event in (created, saved, updated, destroyed)} == {key}


def test_child_that_holds_its_key_under_the_parents_name(events):
    pk = Restaurant.objects.create(name="Old").pk
    Restaurant(id=pk, name="New").save()
    assert events.take()[1].changes == {"name": ["Old", "New"]}


def test_delete_that_keeps_parents_destroys_the_child_alone(events):
    Restaurant.objects.create().delete(keep_parents=True)
    Place.objects.get().delete()
    assert events.names() == ["create restaurant", "destroy restaurant", "destroy place"]


def test_delete_of_a_parent_reports_each_row_once(events):
    with flu.muted():
        Place.objects.create()
        Bistro.objects.create()
    Place.objects.all().delete()
    assert events.names() == ["destroy bistro", "destroy place"]


def test_write_through_an_untracked_parent_is_a_change_of_the_child(events):
    with flu.muted():
        truck = Truck.objects.create(colour="red")
    Vehicle.objects.create(colour="red")
    Vehicle.objects.update(colour="blue")
    Vehicle(pk=truck.pk, colour="green").save()
    Vehicle.objects.all().delete()
    assert [(event.name, event.after("colour", None)) for event in events.take()] == [
        ("update truck", "blue"),
        ("update truck", "green"),
        ("destroy truck", None),
    ]


def test_chosen_entity_name_reaches_proxies_and_the_keys_of_children(events, configure):
    configure(MODELS={"app.Book": {"entity": "v1.volume"}, "app.Place": {"entity": "venue"}})
    Novel.objects.create()
    pk = Restaurant.objects.create().pk
    novel, restaurant = events.take()
    assert (novel.name, restaurant.name, restaurant.key) == ("create v1volume", "create restaurant", f"venue:{pk}")


@pytest.mark.parametrize(
    ("model", "values", "change", "entity_id", "key"),
    [
        (Ticket, {"id": uuid.UUID(int=5)}, {"seat": 1}, str(uuid.UUID(int=5)), f"ticket:{uuid.UUID(int=5)}"),
        (Country, {"code": "a.b c"}, {"name": "x"}, "a.b c", "country:a.b c"),
        (Seat, {"row": 7, "letter": "C"}, {"taken": True}, [7, "C"], "seat:7,C"),
    ],
    ids=["uuid", "text", "composite"],
)
def test_kinds_of_primary_key(events, model, values, change, entity_id, key):
    instance = model.objects.create(**values)
    model.objects.update(**change)
    instance.save()
    flu.publish("about it", {}, key=instance)
    instance.delete()
    created, updated, saved, manual, destroyed = events.take()
    assert {event.key for event in (created, updated, saved, manual, destroyed)} == {key}
    assert [event.entity_id for event in (created, updated, saved, destroyed)] == [entity_id] * 4
    assert destroyed.changes == {model._meta.pk.attname: [entity_id, None]}


def test_model_named_in_the_settings(events, configure):
    configure(MODELS={"auth.user ": {"exclude": ["last_login"]}})
    user = User.objects.create_user("ann", password="hunter2")
    user.groups.add(group := Group.objects.create(name="staff"))
    created, linked = events.take()
    assert (created.after("username"), created.after("password")) == ("ann", "[FILTERED]")
    assert linked.data["relations"] == {"groups": {"added": [group.pk], "removed": []}}


def test_masked_primary_key_reaches_neither_the_id_nor_the_key(events, configure):
    configure(MODELS={"authtoken.Token": {"mask": ["key"]}})
    token = Token.objects.create(user=User.objects.create())
    secret = token.key
    token.delete()
    created, destroyed = events.take()
    assert created.key == destroyed.key
    assert not any(secret.encode() in message.body for message in events.messages)


def test_models_of_a_migration_are_not_tracked(events, configure):
    configure(MODELS={"auth.Group": {}})
    historical = ProjectState.from_apps(apps).apps
    historical.get_model("auth", "Group").objects.create(name="staff")
    historical.get_model("app", "Book").objects.create()
    assert events.take() == []


def test_rows_are_read_where_they_are_written(each_path, events, settings):
    class Replicated:
        def db_for_read(self, model, **hints):
            return "default" if each_path.alias == "sqlite" else "sqlite"  # It never gets the rows.

        def db_for_write(self, model, **hints):
            return each_path.alias

    settings.DATABASE_ROUTERS = [Replicated()]
    with transaction.atomic(each_path.alias):
        book = Book.objects.create()
        Book.objects.update(pages=1)
        Book.objects.bulk_create([Book()])
        book.save()
        book.delete()
    assert events.names() == ["create book", "update book", "create book", "update book", "destroy book"]
