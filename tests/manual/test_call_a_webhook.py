import hmac
import json
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.manual.pages import Page
from tests.support.waiting import wait_until

PAGE = Page("how-to/call-a-webhook.md")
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


@pytest.mark.soak
def test_webhook_is_signed_waits_as_long_as_it_is_told_and_keeps_each_articles_order(make_project, partner):
    env = {"PARTNER_URL": f"http://127.0.0.1:{partner.server_port}", "PARTNER_SECRET": SECRET}
    blog = make_project(PAGE, queues=["webhooks"], env=env)
    partner.answers.update({1: [(500, None), (429, "7200")], 2: [(410, None)]})

    def due(attempts):
        return blog.sql("SELECT due FROM flu_django_deferredevent WHERE attempts = %s AND holder = ''", attempts)

    blog.migrate()
    blog.run("flu declare").finish()
    blog.python("for pk in (1, 2, 3): Article.objects.create(pk=pk)", "Article.objects.update(title='Dune')")
    blog.run("flu consume")
    assert 5 < wait_until(lambda: due(1))[0][0] - time.time() <= 30
    wait_until(lambda: len(partner.taken) == 3)
    blog.run("flu deferred run").finish()
    assert 7175 < wait_until(lambda: due(2))[0][0] - time.time() <= 7200
    blog.run("flu deferred run").finish()
    wait_until(lambda: len(partner.taken) == 5)
    assert partner.taken[3:] == [(1, "create article", 3), (1, "update article", 1)]
    [(key, error)] = blog.sql("SELECT key, error FROM flu_django_parkedevent")
    assert key == "article:2"
    assert "rejects this event with status 410" in error
