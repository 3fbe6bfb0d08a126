import io

import pytest
from django.core.management import call_command


@pytest.fixture
def flu_command():
    """Runs `manage.py flu ...` in this process, and returns what it printed."""

    def run(*arguments):
        run.out, run.err = io.StringIO(), io.StringIO()
        call_command("flu", *arguments, stdout=run.out, stderr=run.err)
        return run.out.getvalue()

    return run
