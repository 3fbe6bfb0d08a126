"""Each side shows the last result of `flu verify`, and its age."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.db.models import F

from flu_django.contrib.prometheus import StatusCollector
from flu_django.models.replicas import Verification
from flu_django.replicas.verification import results
from tests.app.models import Book
from tests.operations.test_advice import commands_in


def gauge(name):
    (family,) = (each for each in StatusCollector().collect() if each.name == name)
    return {(each.labels["side"], each.labels["model"]): each.value for each in family.samples}


@pytest.mark.soak
def test_status_overview_and_metrics_follow_the_last_result(link, copies, status, client):
    def states():
        return [(each["side"], each["model"], each["state"]) for each in status("--json")["replicas"]]

    def concerns():
        return [each["code"] for each in status("--json")["problems"]]

    book = copies.replica("Book")
    assert states() == [("replica", "copies.Book", "unverified")]
    assert gauge("flu_replica_differences") == {}
    client.force_login(User.objects.create(is_staff=True, is_superuser=True))
    for shown in (status(), client.get("/admin/flu_django/overview/").text):
        assert f"python manage.py flu verify app.Book --queue {link.queue}" in shown

    link.start()
    book.objects.create(pk=7)
    link.verify(Book)
    Verification.objects.update(finished_at=F("finished_at") - timedelta(hours=3))
    sides = [("replica", "copies.Book")]
    assert states() == [(*side, "different") for side in sides]
    assert concerns() == ["replica_differs"]
    assert gauge("flu_replica_differences") == dict.fromkeys(sides, 1)
    assert [age // 3600 for age in gauge("flu_replica_verified_age_seconds").values()] == [3]
    page = client.get("/admin/flu_django/overview/").text
    assert page.count('flu-different">different') == 1
    assert "3 h ago" in page

    link.verify(Book, "--repair")
    assert states() == [(*side, "repaired") for side in sides]
    assert "replica_differs" not in concerns()
    assert gauge("flu_replica_differences") == dict.fromkeys(sides, 0)
    link.verify(Book)
    assert "equal" in status()


@pytest.mark.parametrize("project", ["both", "source", "replica"])
def test_each_project_advises_a_repair_that_works(link, copies, status, flu_command, monkeypatch, project):
    book = copies.replica("Book")
    link.start()
    book.objects.create(pk=7)
    link.verify(Book)
    with monkeypatch.context() as patch:
        if project == "source":
            patch.setattr(results, "replicas", {})
        elif project == "replica":
            patch.setattr(results, "tracked_entities", list)
        (problem,) = status("--json")["problems"]
    assert ("In the project 'shop'" in problem["advice"]) == (project == "replica")
    (command,) = commands_in(problem["advice"])
    assert "Repaired 1 row" in flu_command(*command)
    assert status("--json")["ok"] and not book.objects.exists()
