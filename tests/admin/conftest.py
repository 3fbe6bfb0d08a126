import pytest
from django.contrib.auth.models import Permission, User

import flu_django as flu


@pytest.fixture
def log_in(request, database, client):
    # A sender makes the queue, which on a real broker must be the test's own.
    queue = request.getfixturevalue("rabbit").name("billing") if "rabbit" in request.fixturenames else "billing"
    flu.subscribe(queue, id="bill")(print)

    def log_in(*codenames):
        user = User.objects.create(username=f"user{User.objects.count()}", is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        client.force_login(user)

    return log_in
