import contextlib
import functools
import io
import re
import shlex
import subprocess
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.utils import ConnectionHandler

from tests.manual.pages import Page
from tests.support import servers
from tests.support.processes import ROOT
from tests.support.scratch import ScratchDatabase

PROJECT = Path(__file__).parent / "project"
PAGE = Page("how-to/upgrade.md")
ROLES = ("relay_role", "consumer_role", "web_role")


# What only a relay needed. The test takes it from the other roles, so that they have it from the page or not at all.
SENDING_RIGHTS = {
    "ALL ON flu_django_outboxevent, flu_django_highestsequence": ("web_role", "consumer_role"),
    "ALL ON flu_django_triggerlayout, flu_django_recordedevent": ("web_role", "consumer_role"),
    "INSERT, UPDATE ON flu_django_abandonedevent": ("web_role", "consumer_role"),
    "ALL ON flu_django_leaserecord, flu_django_queuebinding, flu_django_activitycount": ("web_role",),
    "UPDATE ON flu_django_queuebinding": ("relay_role", "consumer_role"),
}


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives a folder with the package as it was at a commit."""

    @functools.cache
    def extract(commit):
        try:
            archive = subprocess.check_output(["git", "archive", commit, "flu_django"], cwd=ROOT)
        except (OSError, subprocess.CalledProcessError):
            servers.unavailable(f"git cannot give the release {commit}: that needs a clone with its history")
        folder = tmp_path_factory.mktemp("release")
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            for file in filter(tarfile.TarInfo.isfile, files):
                (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / file.name).write_bytes(files.extractfile(file).read())
        return folder

    return extract


class Database(ScratchDatabase):
    """Read through SQL alone, since the test's own models are those of the present code."""

    def __init__(self, kind):
        super().__init__(kind)
        self.connection = ConnectionHandler({"default": dict(self.settings)})["default"]
        self.connection.alias = NO_DB_ALIAS  # Or django.contrib.postgres would open the suite's own database.
        self.roles = {}

    def execute(self, statement):
        with self.connection.cursor() as cursor:
            cursor.execute(statement)
            names = [column[0] for column in cursor.description or ()]
            return [SimpleNamespace(**dict(zip(names, row, strict=True))) for row in cursor.fetchall()] if names else []

    def rows(self, table):
        return self.execute(f"SELECT * FROM {table if '_' in table else f'flu_django_{table}'} ORDER BY 1")

    def dump(self):
        return {table: self.rows(table) for table in self.connection.introspection.table_names()}

    def grant_by_table(self):
        """On PostgreSQL, processes run from here on with rights on the tables that exist now, and on no later one."""
        if self.connection.vendor == "postgresql":
            for role in ROLES:
                self.execute(f"CREATE ROLE {self.name}_{role} LOGIN PASSWORD 'only-for-tests'")
                self.roles[role] = name = f"{self.name}_{role}"
                self.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {name}")

    def grant_as_the_page_says(self):
        if self.roles:
            for rights, roles in SENDING_RIGHTS.items():
                self.execute(f"REVOKE {rights} FROM {', '.join(map(self.roles.get, roles))}")
            self.execute(re.sub("|".join(ROLES), lambda role: self.roles[role[0]], PAGE.block("GRANT", "sql")))

    def settings_for(self, arguments):
        if not self.roles or arguments[0] == "migrate":
            return self.settings
        role = "relay_role" if "relay" in arguments else "consumer_role" if "consume" in arguments else "web_role"
        return {**self.settings, "USER": self.roles[role], "PASSWORD": "only-for-tests"}

    def remove(self):
        self.connection.close()
        super().remove()
        for role in self.roles.values():
            self.on_server(f"DROP ROLE {role}")


class Version:
    """Runs the project's `manage.py` on the package in a folder. Keywords change keys of FLU."""

    def __init__(self, folder, processes, database, flu, **settings):
        self._folder, self._processes, self._database = folder, processes, database
        self._flu, self._settings = flu, settings

    def start(self, *arguments, **flu):
        return self._processes.python(
            PROJECT / "manage.py",
            *arguments,
            env={"PYTHONPATH": str(self._folder), "DJANGO_SETTINGS_MODULE": "settings"},
            flu={**self._flu, **flu},
            DATABASES={"default": self._database.settings_for(arguments)},
            **self._settings,
        )

    def start_step(self, text):
        """The command of the upgrade page that is or holds this text."""
        program, *arguments = shlex.split(PAGE.command(text).replace("ALIAS", "default"))
        assert program == "manage.py"
        return self.start(*arguments)

    def finish(self, process, code=0):
        """Its output, once that has shown that it ran this version's code and no other."""
        output, _, origin = process.finish(code).partition("Imported from ")
        assert origin.startswith(f"{[str(self._folder)]}\n"), process.output
        return output

    def stop(self, process):
        process.terminate()
        return self.finish(process)

    def run(self, *arguments, code=0, **flu):
        return self.finish(self.start(*arguments, **flu), code)

    def start_act(self, code, **flu):
        return self.start("shell", "--verbosity", "0", "--command", f"from shop.acts import *\n{code}", **flu)

    def act(self, code, **flu):
        return self.finish(self.start_act(code, **flu))


@pytest.fixture
def open_shop(folder_of, rabbit, processes):
    """Gives a project that a release has set up. The release has a relay, and the present code only if asked."""
    with contextlib.ExitStack() as stack:

        def set_up(commit, kind, *, has_relay=False, has_replica=False, max_attempts=1, **flu):
            servers.require(kind)
            database, queue = Database(kind), rabbit.name("orders")
            stack.callback(database.remove)
            stack.callback(processes.end_all)
            flu |= {"MAX_ATTEMPTS": 1, "QUEUES": {queue: {"max_attempts": max_attempts}}}
            relayed, copies = {**flu, "DELIVERY": "outbox"}, has_replica and rabbit.name("copies")
            version = functools.partial(Version, processes=processes, database=database, REPLICA_QUEUE=copies)
            release = version(folder_of(commit), flu={**relayed, "MAX_EVENT_BYTES": 2000}, IS_MENDED=False)
            present = version(ROOT, flu=relayed if has_relay else flu, IS_MENDED=True)
            release.run("migrate", "--run-syncdb")
            release.run("flu", "declare")
            database.grant_by_table()
            parts = {"database": database, "broker": rabbit, "queue": queue, "replica_queue": copies}
            return SimpleNamespace(release=release, present=present, has_relay=has_relay, **parts)

        yield set_up
