"""CI's proof that it runs on the lowest versions can fail."""

import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.version import Version

from tests.support.processes import ROOT

DJANGO = Version(metadata.version("django"))


@pytest.fixture
def floors(tmp_path):
    """Runs the script beside a setup.cfg with this extra."""
    (tmp_path / ".ci").mkdir()
    script = shutil.copy(ROOT / ".ci/floors.py", tmp_path / ".ci")

    def run(action, extra):
        extras = f"[options.extras_require]\ntest = pytest\nnew = {extra}"
        (tmp_path / "setup.cfg").write_text(f"[options]\ninstall_requires =\n    django>={DJANGO}\n{extras}")
        return subprocess.run([sys.executable, script, action], capture_output=True, text=True)

    return run


def test_pins_cover_every_extra_for_users(floors):
    assert floors("pins", "kombu[redis]>=1.2,<9").stdout.split() == [f"django=={DJANGO}", "kombu==1.2"]


@pytest.mark.parametrize("extra", ["django[argon2]", "absent>=1; python_version < '3'"])
def test_environment_at_the_floors_passes(floors, extra):
    assert floors("check", extra).returncode == 0


@pytest.mark.parametrize(
    ("extra", "complaint"),
    [
        ("kombu>=1", "but its floor is 1."),
        ("absent>=1", "absent is not installed"),
        ("kombu", "exactly one floor"),
        ("django>=1", "exactly one floor"),
    ],
)
def test_any_other_fails(floors, extra, complaint):
    done = floors("check", extra)
    assert (done.returncode, complaint in done.stderr) == (1, True), done.stderr
