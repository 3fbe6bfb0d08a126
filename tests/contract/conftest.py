import io
import json

import pytest
from django.core.management import call_command


@pytest.fixture
def flu_schema():
    """Runs `flu schema`, and gives the document that it wrote."""

    def run():
        call_command("flu", "schema", stdout=(output := io.StringIO()))
        return json.loads(output.getvalue())

    return run


def without_limits(document):
    """As the releases before the limits wrote it."""
    limits = {"x-max-length", "x-whole-digits", "x-decimal-places", "x-bits", "x-signed"}
    return json.loads(
        json.dumps(document), object_hook=lambda found: {key: found[key] for key in found.keys() - limits}
    )
