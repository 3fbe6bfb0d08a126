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
