import random

import pytest
from mptt.exceptions import InvalidMove
from psqlextra.types import ConflictAction

import flu_django as flu
from tests.ecosystem.copies import Copy
from tests.ecosystem.raw_sql.models import Category, Price

pytestmark = pytest.mark.usefixtures("postgresql")


def test_events_follow_every_move_in_a_tree(events, check):
    chance, copy = random.Random(1), Copy({"category": Category.objects.all()})

    def some():
        return chance.choice(Category.objects.order_by("pk"))

    for number in range(15):
        Category.objects.create(name=str(number), parent=some() if number > 1 else None)
    copy.follow(events)
    others = 0
    for _ in range(30):
        node = some()
        with flu.scope({"moved": node.pk}):
            try:
                node.move_to(chance.choice([some(), some(), None]), chance.choice(["first-child", "left", "right"]))
            except InvalidMove:
                continue
        moves = copy.follow(events)
        assert all(event.request_metadata == {"moved": node.pk} for event in moves)
        others += sum(event.entity_id != node.pk for event in moves)
    assert others > 30
    some().delete()
    Category.objects.rebuild()
    assert copy.follow(events)
    assert check() == []


def test_upsert_is_a_create_or_an_update_or_nothing(events):
    Price.objects.upsert(conflict_target=["article"], fields={"article": "tea", "cents": 1})
    for _ in range(2):
        rows = [{"article": "tea", "cents": 2}, {"article": "coffee", "cents": 3}]
        Price.objects.on_conflict(["article"], ConflictAction.UPDATE).bulk_insert(rows)
    assert [(event.action, event.changes["cents"]) for event in events.take()] == [
        ("create", [None, 1]),
        ("update", [1, 2]),
        ("create", [None, 3]),
    ]
