import json

from django.db import models


def integer(**options):
    return models.IntegerField(**options)


def decimal(digits=5, places=2):
    return models.DecimalField(max_digits=digits, decimal_places=places)


def text(length):
    return models.CharField(max_length=length)


def without_limits(document):
    """As the releases before the limits wrote it."""
    limits = {"x-max-length", "x-whole-digits", "x-decimal-places", "x-bits", "x-signed"}
    return json.loads(
        json.dumps(document), object_hook=lambda found: {key: found[key] for key in found.keys() - limits}
    )
