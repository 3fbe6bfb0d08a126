"""Has `flu verify` look at the replica, so that the overview shows any damage."""

import contextlib
import io
import time

from django.core.management import CommandError, call_command
from django.db import Error

from testproject.storefront.models import QUEUE, Listing, Tag

_VERIFY = ["verify", "shop.Tag", "shop.Product", "--queue", QUEUE]
_POLL_SECONDS = 1.0


def verify_after_each_change() -> None:
    """A real project would verify from cron. This copy is small enough to watch, so that nobody has to wait."""
    verified = None
    while True:
        # A difference or an outage makes the command fail, and the overview shows either.
        with contextlib.suppress(CommandError, Error):
            rows = {*Listing.objects.values_list("pk", "title", "price", "tags"), *Tag.objects.values_list()}
            if rows != verified:
                verified = rows
                call_command("flu", *_VERIFY, stdout=io.StringIO(), stderr=io.StringIO())
        time.sleep(_POLL_SECONDS)
