"""A value for every kind of field, and a replica that has all of a model's fields."""

import datetime
import uuid
from decimal import Decimal

from tests.app.models import Point

SAMPLE = {
    "big": 2**63 - 1,
    "binary": b"\x00\xff",
    "boolean": True,
    "char": "naïve 😀 %s",
    "date": datetime.date(2024, 2, 29),
    "decimal": Decimal("-12345678.90"),
    "tiny_decimal": Decimal("0.0000000001"),
    "duration": datetime.timedelta(days=-1, microseconds=5),
    "email": "a@example.com",
    "file": "papers/a.txt",
    "file_path": "/srv/a",
    "float": 0.1 + 0.2,
    "image": "pictures/a.png",
    "instant": datetime.datetime(2024, 2, 29, 23, 59, 59, 999999, tzinfo=datetime.UTC),
    "integer": -7,
    "ip": "2001:db8::1",
    "json": {"b": [1, 2.5, None, {"c": "é"}], "a": True},
    "point": Point(1, 2),
    "size": 2,
    "slug": "a-slug",
    "text": "two\r\nlines ",
    "time": datetime.time(1, 2, 3, 4),
    "url": "https://example.com/?a=b",
    "uuid": uuid.UUID(int=7),
}


def copy_of(model, project):
    fields = [field for field in model._meta.concrete_fields if not (field.is_relation or field.primary_key)]
    return project.replica(model.__name__, **{field.name: field.clone() for field in fields if field.name != "search"})
