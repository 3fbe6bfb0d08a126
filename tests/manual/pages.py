"""The manual's pages, and Django projects that are built from their code."""

import os
import re
import sys
import textwrap

import psycopg

from tests.support import servers
from tests.support.processes import ROOT, Process
from tests.support.scratch import ScratchDatabase

MANAGE = f"""#!{sys.executable}
from django.core.management import execute_from_command_line
execute_from_command_line()
"""
SETTINGS = """import os
SECRET_KEY = "test"
ALLOWED_HOSTS = ["*"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.postgres"]
MIDDLEWARE = []
DATABASES = {{"default": {database!r}}}
FLU = {{"APPLICATION_NAME": {name!r}}}
"""
AFTER_SETTINGS = """
INSTALLED_APPS += [app for app in {apps!r} if app not in INSTALLED_APPS]
FLU.update({flu!r})
"""


def _only(candidates, text):
    found = {candidate for candidate in candidates if text in candidate}
    found = found & {text} or found
    assert len(found) == 1, f"{text!r} must pick out one, but is in {sorted(found)}"
    return found.pop()


class Page:
    def __init__(self, path):
        self.text = (ROOT / "docs" / path).read_text()

    def blocks(self, language):
        found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", self.text, re.DOTALL | re.MULTILINE)
        return [textwrap.dedent(code) for _, code in found]

    def block(self, text, language="python"):
        """The one block that holds this text."""
        return _only(self.blocks(language), text)

    def command(self, text):
        """The one command of a shell or console block that is or holds this text, without its comment."""
        lines = "".join(self.blocks("sh")).replace("\\\n", "").splitlines()
        lines += re.findall(r"^\$ (.*)", "".join(self.blocks("console")), re.MULTILINE)
        return _only([re.sub(r"(^|\s+)#.*", "", line) for line in lines], text)

    def output(self, text):
        """What a console block prints after the `$ command` that is or holds this text."""
        prompt = f"$ {self.command(text)}\n"
        return self.block(prompt, "console").partition(prompt)[2]

    def files(self, *prefixes):
        """The blocks that start with `# path/of/file.py`, joined by path. Prefixes choose among the paths."""
        files = {}
        for code in self.blocks("python"):
            if (named := re.match(r"# (\S+\.py)\b", code)) and named[1].startswith(prefixes or ""):
                files[named[1]] = files.get(named[1], "") + code
        return files


class Project:
    """A project with a PostgreSQL database of its own. Each folder that has a Python file is an installed app.

    `files` are the page's unless given. Their `settings.py` follows a few basic settings, and `flu` then changes keys
    of FLU. `queues` names the page's queues, which get names of the test's own in all code and commands.
    """

    def __init__(self, folder, broker, page, *, files=None, queues=(), flu=None, env=None):
        self.folder, self.page = folder, page
        self.queues = {queue: broker.name(queue) for queue in queues}
        self.flu = {"BROKER_URL": broker.url, "EXCHANGE": broker.exchange, **(flu or {})}
        self.env = {"DJANGO_SETTINGS_MODULE": "settings", "PYTHONUNBUFFERED": "1", "NO_PROXY": "127.0.0.1"}
        self.env |= {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT), **(env or {})}
        self._files, self._started = {"settings.py": "", "manage.py": MANAGE}, []
        self.database = ScratchDatabase("postgresql")
        self.write(page.files() if files is None else files)
        (folder / "manage.py").chmod(0o755)

    def write(self, files):
        """Add files, or replace them."""
        self._files |= files
        for compiled in list(self.folder.rglob("*.pyc")):  # Python misses a change within a second that keeps the size.
            compiled.unlink()
        apps = sorted({path.partition("/")[0] for path in self._files if "/" in path and path.endswith(".py")})
        packages = {f"{app}/{package}__init__.py": "" for app in apps for package in ("", "migrations/")}
        for path, code in (packages | self._files).items():
            before = after = ""
            if path == "settings.py":
                before = SETTINGS.format(database=self.database.settings, name=self.folder.name)
                after = AFTER_SETTINGS.format(apps=["flu_django", *apps], flu=self.flu)
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).write_text(before + self._with_own_queues(code) + after)

    def migrate(self):
        """`makemigrations` and `migrate`, in one process."""
        self.python("from django.core.management import call_command as run\nrun('makemigrations')\nrun('migrate')")

    def manage(self, *arguments):
        """Start a command that the page does not print."""
        return self._start([sys.executable, "manage.py", *(self.queues.get(word, word) for word in arguments)])

    def run(self, text, **placeholders):
        """Start the page's command that holds this text. Keywords fill in words such as EVENT_ID."""
        line = self.page.command(text)
        for word, value in {**(self.queues if " flu " in line else {}), **placeholders}.items():
            line = re.sub(rf"(?<!\S){re.escape(word)}(?!\S)", str(value), line)
        return self._start(["bash", "-c", line])

    def report(self, text, code=0):
        """What the page's command prints, without the lines of progress that it adds if it takes a few seconds."""
        return re.sub(r"(?m)^.* so far\..*\n", "", self.run(text).finish(code))

    def python(self, *blocks):
        """Run code in `manage.py shell`, which imports the models, with `flu` imported. Returns what it printed."""
        code = "\n".join(["import flu_django as flu", *map(textwrap.dedent, blocks)])
        return self.manage("shell", "--verbosity", "0", "--command", self._with_own_queues(code)).finish()

    def sql(self, statement, *parameters):
        """The rows of a statement on the project's database."""
        with psycopg.connect(servers.URLS["postgresql"], dbname=self.database.name, autocommit=True) as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else None

    def remove(self):
        for process in self._started:
            process.end()
        self.database.remove()

    def _with_own_queues(self, code):
        for queue, name in self.queues.items():
            code = re.sub(rf'(subscribe\(\s*|replica\(\s*|queue=|QUEUES"\]\[)"{queue}"', rf'\1"{name}"', code)
            code = code.replace(f'"{queue}": {{', f'"{name}": {{')
        return code

    def _start(self, arguments):
        log = self.folder / f"process-{len(self._started)}.log"
        self._started.append(Process(arguments, {**os.environ, **self.env}, log, cwd=self.folder))
        return self._started[-1]
