"""Each side shows the last result of `flu verify`, and its age."""

from datetime import timedelta

from django.contrib.auth.models import User
from django.db.models import F

from flu_django.contrib.prometheus import StatusCollector
from flu_django.models.replicas import Verification
from tests.app.models import Book


def gauge(name):
    (family,) = (each for each in StatusCollector().collect() if each.name == name)
    return {(each.labels["side"], each.labels["model"]): each.value for each in family.samples}


def test_status_overview_and_metrics_follow_the_last_result(link, copies, status, client):
    def states():
        return [(each["side"], each["model"], each["state"]) for each in status("--json")["replicas"]]

    def concerns():
        return [each["code"] for each in status("--json")["problems"]]

    book = copies.replica("Book")
    assert states() == [("replica", "copies.Book", "unverified")]
    assert gauge("flu_replica_differences") == {}

    link.start()
    book.objects.create(pk=7)
    link.verify(Book)
    Verification.objects.update(finished_at=F("finished_at") - timedelta(hours=3))
    sides = [("replica", "copies.Book"), ("source", "app.Book")]
    assert states() == [(*side, "different") for side in sides]
    assert concerns().count("replica_differs") == 2
    assert gauge("flu_replica_differences") == dict.fromkeys(sides, 1)
    assert {side: age // 3600 for side, age in gauge("flu_replica_verified_age_seconds").items()} == dict.fromkeys(
        sides, 3
    )
    client.force_login(User.objects.create(is_staff=True, is_superuser=True))
    page = client.get("/admin/flu_django/overview/").text
    assert page.count('flu-different">different') == 2
    assert "3 h ago" in page

    link.verify(Book, "--repair")
    assert states() == [(*side, "repaired") for side in sides]
    assert "replica_differs" not in concerns()
    assert gauge("flu_replica_differences") == dict.fromkeys(sides, 0)
    link.verify(Book)
    assert "equal" in status()
