import subprocess
import sys

import pytest

from tests.support.processes import ROOT


@pytest.mark.parametrize("module", ["contenders.work", "contenders.catalogue.work", "contenders.jobs.work"])
def test_what_runs_in_a_peers_environment_needs_no_package_that_it_lacks(module):
    """The packages that we are compared with have environments of their own, without ours or a driver for MariaDB."""
    code = f"import sys; sys.modules.update(flu_django=None, pymysql=None); import benchmarks.{module}"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
