"""Models that come in pairs, alike but for tracking.

Each pair is new, in a registry of its own, so no other test sees it and nothing that capture has learned of one table
carries over to the next.
"""

import contextlib
import uuid
from collections import namedtuple
from types import SimpleNamespace

from django.apps.registry import Apps
from django.db import models

import flu_django as flu
from flu_django.capture.build.methods import has_triggers
from flu_django.capture.build.registry import entity_of
from flu_django.capture.triggers import cursors, installing

Twins = namedtuple("Twins", ["untracked", "tracked"])


def _definer():
    apps = Apps([__package__])
    prefix = f"twin_{uuid.uuid4().hex[:8]}"

    def define(name, members, bases=(), **options):
        meta = type("Meta", (), {"apps": apps, "app_label": "transparency", "db_table": f"{prefix}_{name.lower()}"})
        for option, value in options.items():
            setattr(meta, option, value)
        key = {} if bases else {"id": models.AutoField(primary_key=True)}
        return type(name, bases or (models.Model,), {"__module__": __name__, "Meta": meta, **key, **members})

    define.prefix = prefix
    return define


def rows(members=dict, **options):
    """A pair of one-table models. `members` gives further fields or methods, and `options` go to `track`."""

    def row():
        fields = {
            "name": models.CharField(max_length=20, default=""),
            "status": models.CharField(max_length=20, default="draft"),
            "n": models.IntegerField(default=0),
        }
        return _definer()("Row", {**fields, **members()})

    return Twins(row(), flu.track(row(), **options))


def own_key():
    """A key that the database does not assign, so that Django asks for nothing back from an insert."""
    return {"id": models.IntegerField(primary_key=True)}


def diamond():
    """A tracked model, two children of it, and a child of both."""
    define = _definer()
    root = flu.track(define("Root", {"n": models.IntegerField(default=0)}))
    sides = tuple(
        define(name, {f"{name.lower()}_root": models.OneToOneField(root, models.CASCADE, parent_link=True)}, (root,))
        for name in ("Left", "Right")
    )
    return [root, *sides, define("Both", {}, sides)]


def libraries(members=dict, link_constraint=True):
    """A pair of sets of related models."""

    def library():
        define = _definer()
        tag = define("Tag", {})
        folder = define("Folder", {"name": models.CharField(max_length=20, default="")})
        fields = {
            "title": models.CharField(max_length=20, default=""),
            "code": models.IntegerField(unique=True, null=True),
            "status": models.CharField(max_length=20, default="draft"),
            "n": models.IntegerField(default=0),
            "folder": models.ForeignKey(folder, models.CASCADE, null=True, related_name="papers"),
            "origin": models.ForeignKey(folder, models.SET_NULL, null=True, related_name="sent"),
            "tags": models.ManyToManyField(tag, related_name="papers", db_constraint=link_constraint),
        }
        check = models.CheckConstraint(condition=models.Q(n__gte=0), name=f"{define.prefix}_natural")
        paper = define("Paper", {**fields, **members()}, constraints=[check])
        return SimpleNamespace(Tag=tag, Folder=folder, Paper=paper)

    twins = Twins(library(), library())
    flu.track(twins.tracked.Folder)
    flu.track(twins.tracked.Paper)
    return twins


def run(connection, *statements):
    """Runs SQL past the ORM, and returns the rows of the last statement."""
    with connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)
        return [tuple(row) for row in cursor.fetchall()] if cursor.description else None


def install_triggers(connection, *defined):
    """For those that are to have any. `migrate` does not know these models, which may be newer than the connection."""
    entities = [entity for entity in map(entity_of, defined) if entity and has_triggers(entity, connection.alias)]
    for difference in installing.compare(connection, entities) if entities else ():
        installing.mend(connection, difference)
    cursors.extend_cursors(connection)


def stored(connection, model, columns="id, status, n"):
    return run(connection, f"SELECT {columns} FROM {model._meta.db_table} ORDER BY id")


def fill(connection, model, columns, values):
    """Stores rows with no event, and without capture meeting the table."""
    listed = ", ".join(f"({', '.join(map(repr, row))})" for row in values)
    run(connection, f"INSERT INTO {model._meta.db_table} ({columns}) VALUES {listed}")


def fill_with(connection, model, count):
    fill(connection, model, "id, name, status, n", [(pk, "", "draft", 0) for pk in range(1, count + 1)])


@contextlib.contextmanager
def tables(connection, *defined):
    """Makes the models' tables. Afterwards it drops them, with whatever was named after them."""
    try:
        with connection.schema_editor() as editor:
            for model in defined:
                editor.create_model(model)
        yield
    finally:
        connection.close()
        prefixes = tuple({model._meta.db_table.rpartition("_")[0] for model in defined})
        with connection.cursor() as cursor:
            found = [each for each in connection.introspection.get_table_list(cursor) if each.name.startswith(prefixes)]
        cascade = "CASCADE" if connection.vendor == "postgresql" else ""
        with connection.constraint_checks_disabled():
            for each in found:
                run(connection, f"DROP {'VIEW' if each.type == 'v' else 'TABLE'} IF EXISTS {each.name} {cascade}")
        if connection.vendor == "postgresql":
            for (function,) in run(connection, "SELECT proname FROM pg_proc WHERE starts_with(proname, 'twin_')"):
                if function.startswith(prefixes):
                    run(connection, f"DROP FUNCTION {function}")
