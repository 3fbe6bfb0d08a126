import pytest
from django.contrib.auth.models import Permission, User

import flu_django as flu
from testproject.shop.models import Customer, Product
from tests.support.marks import first_only


@pytest.fixture(params=first_only("postgresql-orm", "postgresql-triggers", "mariadb-orm"))
def track(request, use_database, configure, flu_command):
    """Opens a database. It is called to give the shop's products and customers options, under either capture."""
    kind, capture = request.param.split("-")
    connection = use_database(kind)
    if capture == "triggers":
        request.getfixturevalue("use_triggers")

    def track(product=None, customer=None):
        options = {Product: product or {}, Customer: {"mask": ["iban"]} if customer is None else customer}
        configure(MODELS={model._meta.label: {"capture": capture, **given} for model, given in options.items()})
        if capture == "triggers":
            flu_command("triggers", "install", "--database", connection.alias)

    track.connection = connection
    track()
    return track


@pytest.fixture
def log_in(request, track, client):
    # A sender makes the queue, which on a real broker must be the test's own.
    queue = request.getfixturevalue("rabbit").name("billing") if "rabbit" in request.fixturenames else "billing"
    flu.subscribe(queue, id="bill", using=track.connection.alias)(print)

    def log_in(*codenames):
        user = User.objects.create(username=f"user{User.objects.count()}", is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        client.force_login(user)

    return log_in
