"""Installed outside the checkout, the package works: the tutorial is followed, command by command."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.processes import ROOT, Process

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
# A shell block, or a Python block whose first line names the file that it goes at the end of.
STEPS = re.findall(r"```(sh|python)\n(.*?)```", TUTORIAL, re.DOTALL)
PACKAGING = ["flu_django", "setup.cfg", "pyproject.toml", "README.md"]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def install(tmp_path):
    """Installs into a new environment, which borrows this one's other packages. Gives its Python."""
    source, environment = tmp_path / "source", tmp_path / "environment"
    source.mkdir()
    for name in PACKAGING:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    run(sys.executable, "-m", "venv", "--without-pip", environment, cwd=tmp_path)
    python = environment / "bin/python"
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def install(how):
        if how == "wheel":
            run(python, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", source, cwd=tmp_path)
            (requirement,) = tmp_path.glob("*.whl")
        else:
            git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
            for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
                run(*git, *arguments, cwd=source)
            requirement = f"git+{source.as_uri()}"
        options = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
        run(python, "-m", "pip", "install", *options, requirement, cwd=tmp_path)
        shutil.rmtree(source)
        assert str(packages) in run(python, "-c", "import flu_django; print(flu_django.__file__)", cwd=tmp_path)
        for data in ("py.typed", "static/flu_django/admin.css", "templates/admin/flu_django/overview.html"):
            assert (packages / "flu_django" / data).exists()
        return python

    return install


@pytest.mark.soak
@pytest.mark.parametrize("how", ["wheel", "git"])
def test_tutorial_leads_from_the_install_to_a_handled_event(install, rabbit, tmp_path, monkeypatch, request, how):
    python, project, output = install(how), tmp_path / "project", ""
    project.mkdir()
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    ours = {
        '"amqp://guest:guest@localhost//"': f"{rabbit.url!r}, 'EXCHANGE': {rabbit.exchange!r}",
        '"announcements"': repr(rabbit.name("announcements")),
    }
    for language, text in STEPS:
        if language == "python":
            for theirs, mine in ours.items():
                text = text.replace(theirs, mine)
            with (project / text.split()[1]).open("a") as file:
                file.write(f"\n{text}")
            continue
        for program, *arguments in map(shlex.split, text.splitlines()):
            if program == "pip":
                continue  # Done above.
            assert program == "python"
            if "consume" not in arguments:
                output += run(python, *arguments, cwd=project)
                continue
            environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
            consumer = Process([python, *arguments], environment, tmp_path / "consumer.log", cwd=project)
            request.addfinalizer(consumer.kill)
            consumer.wait_for_output("Dune now costs 12.00")
            consumer.terminate()
            consumer.finish()
    assert rabbit.names() == ["create book", "update book"]
    assert "An event was confirmed and received" in output
