"""The manual's recipes, as they are printed, in an app of their own."""

import hmac
import json
import re
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from flu_django.models import ParkedEvent
from flu_django.models.deferred import DeferredEvent
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

RECIPES = (ROOT / "docs/how-to/call-a-webhook.md").read_text()
SECRET = "shared with the partner"


class Partner(BaseHTTPRequestHandler):
    """Gives the answers that are lined up for an article, and then takes its events."""

    def do_POST(self):
        body, headers = self.rfile.read(int(self.headers["Content-Length"])), self.headers
        signed = f"{headers['X-Event-Id']}.{headers['X-Sent-At']}.".encode() + body
        is_genuine = hmac.new(SECRET.encode(), signed, "sha256").hexdigest() == headers["X-Signature"]
        told = json.loads(body)
        answers = self.server.answers[told["article"]]
        status, wait = (401, None) if not is_genuine else answers.pop(0) if answers else (200, None)
        if status == 200:
            self.server.taken.append((told["article"], told["type"], int(headers["X-Attempt"])))
        self.send_response(status)
        if wait:
            self.send_header("Retry-After", wait)
        self.end_headers()


@pytest.fixture
def partner():
    with ThreadingHTTPServer(("127.0.0.1", 0), Partner) as server:
        server.answers, server.taken = defaultdict(list), []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def blog(postgresql, rabbit, processes, partner, tmp_path):
    """Runs `manage.py` in a project that has the recipes."""
    text, files = RECIPES, defaultdict(str)
    for queue in ("webhooks", "search"):
        text = text.replace(f'"{queue}"', repr(rabbit.name(queue)))
    for path, code in re.findall(r"```python\n# (\S+)\n(.*?)```", text, re.S):
        files[path] += code
    (tmp_path / "blog").mkdir()
    files["settings.py"] = (
        f"import os\nfrom tests.settings import *\nINSTALLED_APPS += ['blog']\n{files['settings.py']}"
    )
    for path, code in files.items():
        (tmp_path / path).write_text(code)
    env = {"PYTHONPATH": str(tmp_path), "DJANGO_SETTINGS_MODULE": "settings", "NO_PROXY": "127.0.0.1"}
    env |= {"PARTNER_URL": f"http://127.0.0.1:{partner.server_port}", "PARTNER_SECRET": SECRET}

    def manage(*arguments):
        return processes.manage(*arguments, env=env)

    manage("migrate", "--run-syncdb").finish()
    yield manage
    processes.end_all()
    postgresql.cursor().execute("DROP TABLE blog_article, blog_searchentry")


def write(blog, code):
    blog("shell", "--command", f"from blog.models import Article\n{code}").finish()


def test_webhook_is_signed_waits_as_long_as_it_is_told_and_keeps_each_articles_order(blog, partner, rabbit):
    queue = f"{rabbit.exchange}.webhooks"
    partner.answers.update({1: [(500, None), (429, "7200")], 2: [(410, None)]})
    blog("flu", "declare").finish()
    write(blog, "for pk in (1, 2, 3): Article.objects.create(pk=pk)\nArticle.objects.update(title='Dune')")
    for attempts, wait in enumerate([30, 7200], 1):
        consumer = blog("flu", "consume", queue)
        row = wait_until(DeferredEvent.objects.filter(attempts=attempts, holder="").first)
        assert wait - 25 < row.due - time.time() <= wait
        wait_until(lambda: len(partner.taken) == 3)
        consumer.terminate()
        consumer.finish()
        blog("flu", "deferred", "run", "--queue", queue).finish()
    blog("flu", "consume", queue)
    wait_until(lambda: len(partner.taken) == 5)
    assert partner.taken[3:] == [(1, "create article", 3), (1, "update article", 1)]
    assert "rejects this event with status 410" in ParkedEvent.objects.get(key="article:2").error


def test_search_index_is_filled_by_an_export_and_follows_the_table(blog, postgresql, rabbit):
    def found(word):
        with postgresql.cursor() as cursor:
            cursor.execute("SELECT count(*) FROM blog_searchentry WHERE words @@ to_tsquery('english', %s)", [word])
            return cursor.fetchone()[0]

    queue = f"{rabbit.exchange}.search"
    write(blog, "Article.objects.bulk_create(Article(pk=pk, text='Spices flow') for pk in range(1, 501))")
    blog("flu", "declare").finish()
    blog("flu", "export", "blog.Article", "--queue", queue).finish()
    blog("flu", "consume", queue)
    wait_until(lambda: found("spice") == 500)
    write(blog, "Article.objects.filter(pk__lte=100).update(text='Worms')\nArticle.objects.filter(pk__gt=450).delete()")
    wait_until(lambda: (found("spice"), found("worm")) == (350, 100))
