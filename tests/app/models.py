"""Every shape of model and kind of field that capture must handle."""

import uuid
from dataclasses import dataclass

from django.contrib.contenttypes.fields import GenericForeignKey
from django.contrib.postgres import fields as postgres
from django.contrib.postgres.search import SearchVectorField
from django.db import models
from django.db.models import F
from django.db.models.functions import Lower

import flu_django as flu


class Label(models.Model):
    """Untracked, until a test names it in FLU["MODELS"]."""

    name = models.CharField(max_length=50, default="")


class Remark(models.Model):
    """Untracked too."""

    content_type = models.ForeignKey("contenttypes.ContentType", models.CASCADE, null=True, db_constraint=False)
    object_id = models.CharField(max_length=20, null=True)
    subject = GenericForeignKey()
    reply_to = models.ForeignKey("self", models.DO_NOTHING, null=True, db_constraint=False)
    text = models.TextField(default="")


class Effect(models.Model):
    """What a test's handler did, in the order that it did it."""

    handler = models.CharField(max_length=50)
    key = models.CharField(max_length=50)
    number = models.IntegerField()
    pid = models.IntegerField()


@flu.track
class Author(models.Model):
    name = models.CharField(max_length=50, default="")
    friends = models.ManyToManyField("self")


@flu.track
class Book(models.Model):
    title = models.CharField(max_length=50, default="")
    isbn = models.CharField(max_length=20, unique=True, null=True)
    pages = models.IntegerField(default=0)
    author = models.ForeignKey(Author, models.CASCADE, null=True, related_name="books")
    editor = models.ForeignKey(Author, models.SET_NULL, null=True, related_name="edited")
    translator = models.ForeignKey(Author, models.SET_DEFAULT, null=True, default=None, related_name="+")
    reviewer = models.ForeignKey(Author, models.SET(lambda: None), null=True, related_name="+")
    labels = models.ManyToManyField(Label, related_name="books")


class Novel(Book):
    class Meta:
        proxy = True


@flu.track
class Club(models.Model):
    members = models.ManyToManyField(Author, through="Membership", related_name="clubs")


class Membership(models.Model):
    club = models.ForeignKey(Club, models.CASCADE)
    author = models.ForeignKey(Author, models.CASCADE)
    role = models.CharField(max_length=20, default="")


@flu.track(exclude=["scratch"])
class Stamped(models.Model):
    updated_at = models.DateTimeField(auto_now=True)
    scratch = models.TextField(default="")

    class Meta:
        abstract = True


class Note(Stamped):
    text = models.TextField(default="")
    details = models.JSONField(null=True)
    password = models.CharField(max_length=50, null=True)


@flu.track
class Place(models.Model):
    name = models.CharField(max_length=50, default="")


class Restaurant(Place):
    stars = models.IntegerField(default=0)


class Bistro(Restaurant):
    terrace = models.BooleanField(default=False)


class Vehicle(models.Model):
    colour = models.CharField(max_length=20, default="")


@flu.track
class Truck(Vehicle):
    axles = models.IntegerField(default=2)


@flu.track
class Ticket(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    seat = models.IntegerField(default=0)


@flu.track
class Country(models.Model):
    code = models.CharField(primary_key=True, max_length=20)
    name = models.CharField(max_length=50, default="")


@flu.track
class Seat(models.Model):
    pk = models.CompositePrimaryKey("row", "letter")
    row = models.IntegerField()
    letter = models.CharField(max_length=1)
    taken = models.BooleanField(default=False)


@flu.track
class Mailbox(models.Model):
    address = models.CharField(max_length=50)
    folded = models.GeneratedField(
        expression=Lower("address"), output_field=models.CharField(max_length=50), db_persist=True, unique=True
    )
    unread = models.IntegerField(default=0)


@dataclass
class Point:
    x: int
    y: int


class PointField(models.CharField):
    def from_db_value(self, value, expression, connection):
        return value and Point(*map(int, value.split(",")))

    def get_prep_value(self, value):
        return f"{value.x},{value.y}" if isinstance(value, Point) else value


@flu.track
class Sample(models.Model):
    class Size(models.IntegerChoices):
        SMALL = 1
        LARGE = 2

    big = models.BigIntegerField(null=True)
    binary = models.BinaryField(null=True)
    boolean = models.BooleanField(null=True)
    char = models.CharField(max_length=50, null=True)
    date = models.DateField(null=True)
    decimal = models.DecimalField(max_digits=20, decimal_places=2, null=True)
    tiny_decimal = models.DecimalField(max_digits=12, decimal_places=10, null=True)
    duration = models.DurationField(null=True)
    email = models.EmailField(null=True)
    file = models.FileField(null=True)
    file_path = models.FilePathField(null=True)
    float = models.FloatField(null=True)
    image = models.ImageField(null=True)
    instant = models.DateTimeField(null=True)
    integer = models.IntegerField(null=True)
    ip = models.GenericIPAddressField(null=True)
    json = models.JSONField(null=True)
    point = PointField(max_length=20, null=True)
    size = models.PositiveSmallIntegerField(choices=Size.choices, null=True)
    slug = models.SlugField(null=True)
    text = models.TextField(null=True)
    ticket = models.ForeignKey(Ticket, models.CASCADE, null=True)
    time = models.TimeField(null=True)
    url = models.URLField(null=True)
    uuid = models.UUIDField(null=True)
    preset = models.IntegerField(db_default=42)
    doubled = models.GeneratedField(expression=F("integer") * 2, output_field=models.IntegerField(), db_persist=True)


@flu.track
class PostgresSample(models.Model):
    amounts = postgres.ArrayField(models.DecimalField(max_digits=6, decimal_places=2, null=True), null=True)
    grid = postgres.ArrayField(postgres.ArrayField(models.IntegerField()), null=True)
    spans = postgres.ArrayField(postgres.IntegerRangeField(), null=True)
    pairs = postgres.HStoreField(null=True)
    integers = postgres.IntegerRangeField(null=True)
    big_integers = postgres.BigIntegerRangeField(null=True)
    decimals = postgres.DecimalRangeField(null=True)
    dates = postgres.DateRangeField(null=True)
    instants = postgres.DateTimeRangeField(null=True)
    search = SearchVectorField(null=True)

    class Meta:
        required_db_vendor = "postgresql"
