"""A project of its own goes through real deploys, as a role that owns its two databases and is no superuser."""

import contextlib
import json
import textwrap
import uuid

import psycopg
import pytest

from tests.transparency.twins import run

pytestmark = pytest.mark.soak

HEADER = "from django.db import migrations, models\nimport flu_django as flu\n"


class Project:
    def __init__(self, folder, processes, databases):
        self._app, self._processes, self._databases = folder / "depot", processes, databases
        (self._app / "migrations").mkdir(parents=True)
        (self._app / "migrations/__init__.py").touch()
        self._migrations = [("depot", "0001_step")]
        self.apps = ["django.contrib.contenttypes", "django.contrib.auth", "flu_django", "depot"]

    def models(self, source):
        (self._app / "models.py").write_text(HEADER + textwrap.dedent(source))

    def migration(self, operations, atomic=True):
        name = f"{len(self._migrations) + 1:04}_step"
        (self._app / f"migrations/{name}.py").write_text(
            f"{HEADER}class Migration(migrations.Migration):\n    atomic = {atomic}\n"
            f"    dependencies = [{self._migrations[-1]}]\n    operations = [{operations}]\n"
        )
        self._migrations.append(("depot", name))

    def manage(self, *arguments, code=0, **keys):
        return self._processes.manage(
            *arguments,
            flu={"DELIVERY": "outbox", "CAPTURE": "triggers", **keys},
            env={"PYTHONPATH": str(self._app.parent), "PYTHONDONTWRITEBYTECODE": "1"},
            DATABASES=self._databases,
            DATABASE_ROUTERS=[],
            INSTALLED_APPS=self.apps,
            MIDDLEWARE=[],
            ROOT_URLCONF=None,
        ).finish(code)

    def sql(self, statement, alias="default"):
        database = self._databases[alias]
        address = {"host": database["HOST"], "port": database["PORT"], "dbname": database["NAME"]}
        with psycopg.connect(**address, user=database["USER"], password=database["PASSWORD"]) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()


@pytest.fixture
def project(postgresql, rabbit, processes, tmp_path):
    name = f"flu_test_{uuid.uuid4().hex[:12]}"
    with contextlib.ExitStack() as stack:
        run(postgresql, f"CREATE ROLE {name} LOGIN PASSWORD 'only-for-tests'")
        stack.callback(run, postgresql, f"DROP ROLE {name}")
        databases = {}
        for alias in ("default", "second"):
            run(postgresql, f"CREATE DATABASE {name}_{alias} OWNER {name}")
            stack.callback(run, postgresql, f"DROP DATABASE {name}_{alias} WITH (FORCE)")
            own = {"NAME": f"{name}_{alias}", "USER": name, "PASSWORD": "only-for-tests"}
            databases[alias] = {**postgresql.settings_dict, **own}
        project = Project(tmp_path, processes, databases)
        project.models("""
            @flu.track
            class Crate(models.Model):
                label = models.TextField()
                size = models.TextField(null=True)
                colour = models.TextField(null=True)
                groups = models.ManyToManyField("auth.Group")
        """)
        project.manage("makemigrations", "depot", "--name", "step")
        yield project


def in_python(statement):
    """A data migration on the historical model."""
    return f"migrations.RunPython(lambda apps, editor: apps.get_model('depot', {statement}), migrations.RunPython.noop)"


@pytest.mark.parametrize("atomic", [True, False])
def test_rows_that_wait_across_migrations_are_sent_as_they_were_written(project, rabbit, atomic):
    project.manage("migrate", "flu_django")  # A tracked table that is yet to be made is no error.
    project.manage("migrate")
    project.sql("INSERT INTO auth_group VALUES (1, 'a'); INSERT INTO depot_crate VALUES (1, 'a', '1', 'red')")
    project.models("""
        @flu.track
        class Box(models.Model):
            title = models.TextField()
            size = models.IntegerField(null=True)
            weight = models.IntegerField(null=True)
            password = models.TextField(null=True)
            groups = models.ManyToManyField("auth.Group")
    """)
    for operations in (
        in_python("'Crate').objects.update(label='b', colour='blue'"),
        "migrations.RenameModel('Crate', 'Box')",
        in_python("'Box').objects.update(label='c'"),
        "migrations.RenameField('Box', 'label', 'title'), migrations.RemoveField('Box', 'colour'),"
        "migrations.AlterField('Box', 'size', models.IntegerField(null=True)),"
        "migrations.AddField('Box', 'weight', models.IntegerField(null=True)),"
        "migrations.AddField('Box', 'password', models.TextField(null=True)),"
        + in_python("'Box').objects.update(title='d', size=2, weight=3, password='hunter'"),
        in_python("'Box').objects.get().groups.add(1"),
    ):
        project.migration(operations, atomic)
    project.manage("migrate")
    assert "are current on database 'default'" in project.manage("flu", "triggers", "check", "--database", "default")
    project.models("")
    project.migration("migrations.DeleteModel('Box')")
    project.manage("migrate")
    assert project.sql("SELECT proname FROM pg_proc WHERE starts_with(proname, 'flu_django')") == []
    project.manage("flu", "relay", "--once")
    assert [(event.name, event.changes or event.relations) for event in rabbit.take(5)] == [
        ("create crate", {"id": [None, 1], "label": [None, "a"], "size": [None, "1"], "colour": [None, "red"]}),
        ("update crate", {"label": ["a", "b"], "colour": ["red", "blue"]}),
        ("update box", {"label": ["b", "c"]}),
        ("update box", {"title": ["c", "d"], "size": [1, 2], "weight": [None, 3], "password": [None, "[FILTERED]"]}),
        ("update box", {"groups": {"added": [1], "removed": []}}),
    ]


def test_hidden_column_stays_hidden_while_a_new_field_takes_its_name(project, rabbit):
    project.manage("migrate", MODELS={"depot.Crate": {"mask": ["size"], "exclude": ["colour"]}})
    project.models("""
        @flu.track(mask=["bulk"], exclude=["paint"])
        class Crate(models.Model):
            title = models.TextField()
            bulk, paint, size, colour = (models.TextField(null=True) for _ in range(4))
            groups = models.ManyToManyField("auth.Group")
    """)
    write = "INSERT INTO depot_crate (label, size, colour) VALUES ('seen', 'hunter', 'hunter')"
    project.migration(f"migrations.RunSQL({write!r}, '')")
    project.migration(
        "migrations.RenameField('Crate', 'label', 'title'),"
        "migrations.RenameField('Crate', 'size', 'bulk'), migrations.RenameField('Crate', 'colour', 'paint'),"
        "*(migrations.AddField('Crate', name, models.TextField(null=True)) for name in ('size', 'colour'))"
    )
    project.manage("migrate")
    project.sql("INSERT INTO depot_crate (title, bulk, paint, size, colour) VALUES ('seen', 'hunter', 'hunter', 1, 2)")
    project.manage("migrate", "depot", "0002")
    project.manage("flu", "triggers", "install", "--database", "default")
    project.sql(write)
    project.manage("flu", "relay", "--once")
    assert [{name: after for name, (_, after) in event.changes.items()} for event in rabbit.take(3)] == [
        {"id": 1, "label": "seen", "size": "[FILTERED]"},
        {"id": 2, "title": "seen", "bulk": "[FILTERED]", "size": "1", "colour": "2"},
        {"id": 3, "label": "seen", "size": "[FILTERED]"},
    ]


@pytest.mark.parametrize("atomic", [True, False])
@pytest.mark.parametrize("end", ["renamed", "deleted"])
def test_each_write_is_captured_as_the_model_of_its_moment_says(project, rabbit, atomic, end):
    project.manage("migrate", MODELS={"depot.Crate": {"mask": ["size"], "snapshot": True}})
    project.sql("INSERT INTO auth_group VALUES (1, 'a'); INSERT INTO depot_crate VALUES (1, 'a', 'hunter1', 'red')")
    box = """
        @flu.track(mask=["bulk", "paint"], snapshot=True)
        class Box(models.Model):
            title = models.TextField()
            bulk, paint, weight = (models.TextField(null=True) for _ in range(3))
            teams = models.ManyToManyField("auth.Group")
    """
    project.models(box if end == "renamed" else "")
    project.migration(
        "migrations.RemoveField('Crate', 'colour'), migrations.RenameField('Crate', 'size', 'colour'),"
        "migrations.RenameField('Crate', 'label', 'caption'),"
        "*(migrations.AddField('Crate', name, models.TextField(null=True)) for name in ('title', 'weight', 'spare')),"
        + in_python(
            "'Crate').objects.update(caption='b', colour='hunter2', title='hunter3', weight=4, spare='hunter5'"
        ),
        atomic,
    )
    project.migration(in_python("'Crate').objects.get().groups.add(1"), atomic)
    renames = [("colour", "bulk"), ("title", "paint"), ("caption", "title"), ("groups", "teams")]
    last = "".join(f"migrations.RenameField('Crate', *{pair})," for pair in renames)
    last += "migrations.RemoveField('Crate', 'spare'), migrations.RenameModel('Crate', 'Box')"
    project.migration(last if end == "renamed" else "migrations.DeleteModel('Crate')", atomic)
    project.manage("migrate")
    project.manage("flu", "triggers", "check", "--database", "default")
    project.manage("flu", "relay", "--once")
    _, update, link = rabbit.take(3)
    added = {"title": [None, "[FILTERED]"], "weight": [None, "4"]} if end == "renamed" else {}
    assert (update.name, update.key, link.relations["groups"]["added"]) == ("update crate", "crate:1", [1])
    assert update.changes == {"caption": ["a", "b"], "colour": ["[FILTERED]", "[FILTERED]"], **added}
    assert link.state == {"id": 1, **{name: after for name, (_, after) in update.changes.items()}}
    assert not any(b"hunter" in message.body for message in rabbit.messages)


def test_write_after_a_rename_is_unapplied_has_the_former_name(project, rabbit):
    project.manage("migrate")
    project.sql("INSERT INTO depot_crate VALUES (1, 'a')")
    project.models("""
        @flu.track
        class Box(models.Model):
            label, size, colour = (models.TextField(null=True) for _ in range(3))
            groups = models.ManyToManyField("auth.Group")
    """)
    project.migration("""migrations.RunSQL("SELECT 1", "UPDATE depot_crate SET label = 'b'")""")
    project.migration("migrations.RenameModel('Crate', 'Box')")
    project.manage("migrate")
    project.manage("migrate", "depot", "0001")
    project.manage("flu", "relay", "--once")
    assert [event.name for event in rabbit.take(2)] == ["create crate", "update crate"]


def test_table_becomes_a_partition_of_its_successor(project, rabbit):
    project.manage("migrate")
    statements = [
        "ALTER TABLE depot_crate RENAME TO depot_first",
        "ALTER TABLE depot_first ALTER id DROP IDENTITY",
        "CREATE TABLE depot_crate (LIKE depot_first) PARTITION BY RANGE (id)",
        "ALTER TABLE depot_crate ATTACH PARTITION depot_first FOR VALUES FROM (0) TO (1000)",
        "INSERT INTO depot_crate VALUES (1, 'a')",
    ]
    project.migration(f"migrations.RunSQL({statements})")
    project.manage("migrate")
    project.sql("INSERT INTO depot_first VALUES (2, 'b')")
    project.manage("flu", "triggers", "check", "--database", "default")
    project.manage("flu", "relay", "--once")
    assert [event.entity_id for event in rabbit.take(2)] == [1, 2]


def test_several_databases_another_apps_model_and_leaving(project, rabbit):
    keys = {"MODELS": {"auth.Group": {}}}
    for alias in ("default", "second"):
        project.manage("migrate", "--database", alias, **keys)
        project.sql(f"INSERT INTO auth_group VALUES (1, '{alias}')", alias)
    project.manage("flu", "relay", "--once", **keys)
    assert sorted(event.after("name") for event in rabbit.take(2)) == ["default", "second"]

    report = json.loads(project.manage("flu", "status", "--json", code=1).rpartition("}")[0] + "}")
    assert sum("auth_group is not wanted" in problem["text"] for problem in report["problems"]) == 2
    assert project.manage("flu", "doctor", code=1).count("auth_group is not wanted") == 2
    assert "Removed the trigger of public.auth_group." in project.manage("migrate")

    project.manage("migrate", "flu_django", "zero")
    project.sql("INSERT INTO depot_crate VALUES (1, 'a')")
    project.manage("flu", "triggers", "remove")
    for alias in ("default", "second"):
        assert project.sql("SELECT proname FROM pg_proc WHERE starts_with(proname, 'flu_django')", alias) == []
