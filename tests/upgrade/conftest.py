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

RELEASE = "d9498cf"  # Version 0.1.0.
PROJECT = Path(__file__).parent / "project"
PAGE = Page("how-to/upgrade.md")
ROLES = ("relay_role", "consumer_role", "web_role")


@pytest.fixture(scope="session")
def release_folder(tmp_path_factory):
    try:
        archive = subprocess.run(["git", "archive", RELEASE, "flu_django"], cwd=ROOT, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        servers.unavailable(f"git cannot give the first release, {RELEASE}: that needs a clone with its history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        for file in filter(tarfile.TarInfo.isfile, files):
            (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / file.name).write_bytes(files.extractfile(file).read())
    return folder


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
                self.execute(f"REVOKE UPDATE ON flu_django_queuebinding FROM {name}")  # The release never needed it.

    def grant_as_the_page_says(self):
        if self.roles:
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

    def __init__(self, folder, processes, database, flu, *, is_mended):
        self._folder, self._processes, self._database = folder, processes, database
        self._flu, self._is_mended = flu, is_mended

    def start(self, *arguments, **flu):
        return self._processes.python(
            PROJECT / "manage.py",
            *arguments,
            env={"PYTHONPATH": str(self._folder), "DJANGO_SETTINGS_MODULE": "settings"},
            flu={**self._flu, **flu},
            DATABASES={"default": self._database.settings_for(arguments)},
            IS_MENDED=self._is_mended,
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

    def act(self, code, **flu):
        return self.run("shell", "--verbosity", "0", "--command", f"from shop.acts import *\n{code}", **flu)


@pytest.fixture
def shop(request, release_folder, rabbit, processes):
    """A project that the release has set up."""
    servers.require(kind := getattr(request, "param", "postgresql"))
    database, queue = Database(kind), rabbit.name("orders")
    flu = {"DELIVERY": "outbox", "MAX_ATTEMPTS": 1, "QUEUES": {queue: {"max_attempts": 1}}}
    release = Version(release_folder, processes, database, {**flu, "MAX_EVENT_BYTES": 2000}, is_mended=False)
    present = Version(ROOT, processes, database, flu, is_mended=True)
    try:
        release.run("migrate", "--run-syncdb")
        release.run("flu", "declare")
        database.grant_by_table()
        yield SimpleNamespace(release=release, present=present, database=database, broker=rabbit, queue=queue)
    finally:
        processes.end_all()
        database.remove()
