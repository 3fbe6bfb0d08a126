"""A small project whose files a test can edit, and which it runs as a developer or a web server would."""

import os
import socket
import sys
from pathlib import Path

import pytest
from django.db import connections

from tests.support import servers
from tests.support.databases import Router
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

SUBSCRIBERS = """
import asyncio, os, pathlib, threading, time
from asgiref.sync import sync_to_async
from django.db import connection
import flu_django as flu

def say(text):
    os.write(1, f"{text} in {os.getpid()}\\n".encode())

def hold():
    say("Holding")
    while not pathlib.Path(__file__).with_name("go").exists():
        time.sleep(0.01)

@flu.subscribe("work", name=["greet", "hold", "stick"])
def handle(event):
    if event.name == "hold":
        hold()
    if event.name == "stick" and flu.current_attempt() == 1:
        threading.Event().wait()
    say(f"Handled {event.name}")

@flu.subscribe("work", name="await")
async def handle_async(event):
    await asyncio.to_thread(hold)
    say("Handled await")
"""
URLS = """
import os, sys, threading
from django.http import HttpResponse
from django.urls import path
import flu_django as flu

def publish(request, name):
    flu.publish(name, {})
    return HttpResponse("published")

def fork(request):
    if not (child := os.fork()):
        names = [thread.name for thread in threading.enumerate()]
        threading._shutdown()  # As the child of `multiprocessing` does.
        os._exit(len(names) - 1)
    return HttpResponse(str(os.waitpid(child, 0)[1]))

urlpatterns = [path("", lambda request: HttpResponse("home")), path("fork", fork), path("<name>", publish)]
"""
FILES = {
    "manage.py": "from django.core.management import execute_from_command_line\nexecute_from_command_line()",
    "wsgi.py": "from django.core.wsgi import get_wsgi_application\napplication = get_wsgi_application()\n",
    "asgi.py": "from django.core.asgi import get_asgi_application\napplication = get_asgi_application()\n",
    "urls.py": URLS,
    "notes/__init__.py": "",
    "notes/models.py": "",
    "notes/subscribers.py": SUBSCRIBERS,
}
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "loggers": {"flu_django": {"handlers": ["console"], "level": "INFO"}},
}
SERVERS = {
    "runserver": "{folder}/manage.py runserver 127.0.0.1:{port}",
    "gunicorn": "-m gunicorn wsgi --no-control-socket --bind 127.0.0.1:{port}",
    "uvicorn": "-m uvicorn asgi:application --port {port}",
    "uwsgi": "--module=wsgi --http-socket=127.0.0.1:{port} --die-on-term --need-app --virtualenv={prefix}",
    "wsgiref": "{folder}/serve.py {port}",
}
FILES["serve.py"] = """
import signal, sys, wsgi, wsgiref.simple_server
signal.signal(signal.SIGTERM, lambda *args: sys.exit())
wsgiref.simple_server.make_server("127.0.0.1", int(sys.argv[1]), wsgi.application).serve_forever()
"""


class Project:
    def __init__(self, folder, processes, broker):
        self.folder, self._processes = folder, processes
        self.queue = broker.name("work")
        self._flu = {"APPLICATION_NAME": "notes"}
        if broker.url != "database://":
            self._flu |= {"BROKER_URL": broker.url, "EXCHANGE": broker.exchange}
        for path, code in FILES.items():
            self.write(path, code)
        self.configure()

    def write(self, path, code):
        (file := self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".new").write_text(code.replace('"work"', repr(self.queue)))
        file.with_suffix(".new").replace(file)

    def append(self, path, code):
        self.write(path, f"{(self.folder / path).read_text()}\n{code}")

    def configure(self, database=None, **flu):
        settings = {
            "SECRET_KEY": "test",
            "ALLOWED_HOSTS": ["*"],
            "ROOT_URLCONF": "urls",
            "INSTALLED_APPS": ["flu_django", "notes"],
            "DATABASES": {"default": {**connections[Router.alias].settings_dict, **(database or {})}},
            "LOGGING": LOGGING,
            "FLU": {**self._flu, **flu},
        }
        code = "".join(f"{name} = {value!r}\n" for name, value in settings.items())
        self.write("settings.py", f"import pymysql\npymysql.install_as_MySQLdb()\n{code}")

    def python(self, *arguments):
        env = {"DJANGO_SETTINGS_MODULE": "settings", "PYTHONPATH": os.pathsep.join(map(str, [self.folder, ROOT]))}
        return self._processes.python(*arguments, env=env)

    def manage(self, *arguments):
        return self.python(self.folder / "manage.py", *arguments)

    def publish(self, name):
        self.python("-c", f"import django, flu_django; django.setup(); flu_django.publish({name!r}, {{}})").finish()

    def serve(self, command):
        """`command` is the name of a server, and further flags. It waits for the port, and makes no request."""
        (server, *flags), port = command.split(), servers.free_port()
        arguments = [word.format(folder=self.folder, port=port, prefix=sys.prefix) for word in SERVERS[server].split()]
        if server == "uwsgi":
            become = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
            arguments[:0] = ["-c", become, Path(sys.executable).with_name("uwsgi")]
        process = self.python(*arguments, *flags)

        def listens():
            assert process.poll() is None, process.output
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        wait_until(listens)
        return process, port


@pytest.fixture
def project(request, database, processes, tmp_path):
    """It has no broker and the default database, unless the test asks for `each_broker` or `each_database`."""
    if "each_database" in request.fixturenames:
        request.getfixturevalue("each_database")
    broker = request.getfixturevalue("each_broker" if "each_broker" in request.fixturenames else "no_broker")
    return Project(tmp_path / "project", processes, broker)
