"""Installed outside the checkout, the package works: the README and the tutorial are followed, step by step."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import uuid

import pytest

from tests.support.processes import ROOT, Process

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
# A shell block, or a Python block whose first line names the file that it goes at the end of.
STEPS = re.findall(r"```(sh|python)\n(.*?)```", TUTORIAL, re.DOTALL)
PACKAGING = ["flu_django", "setup.cfg", "pyproject.toml", "README.md"]
# What the README takes a project to have already.
HOST_SETTINGS = """
INSTALLED_APPS += ["customers"]
if "MAILERS" not in globals():
    EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
"""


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


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def append(path, text):
    with path.open("a") as file:
        file.write(f"\n{text}")


def consume(command, project, until):
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    consumer = Process(command, environment, project.parent / f"{uuid.uuid4()}.log", cwd=project)
    try:
        consumer.wait_for_output(until)
        consumer.terminate()
        return consumer.finish()
    finally:
        consumer.kill()


def test_readme_sends_a_welcome_mail_with_no_broker(project):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    manage = [sys.executable, "manage.py"]
    run(sys.executable, "-m", "django", "startproject", "shop", ".", cwd=project)
    run(*manage, "startapp", "customers", cwd=project)
    append(project / "shop/settings.py", HOST_SETTINGS)
    for name, text in re.findall(r"^# (\S+)\n(.*?)(?=^# |\Z)", example, re.DOTALL | re.MULTILINE):
        append(project / (name if "/" in name else f"shop/{name}"), text)
    run(*manage, "makemigrations", "customers", cwd=project)
    run(*manage, "migrate", cwd=project)
    run(*manage, "shell", "-c", "Customer.objects.create(email='ada@example.com')", cwd=project)
    output = consume([*manage, "flu", "consume"], project, until="Thank you")
    assert output.count("To: ada@example.com") == 1 and "Traceback" not in output


@pytest.mark.soak
@pytest.mark.parametrize("how", ["wheel", "git"])
def test_tutorial_leads_from_the_install_to_a_mail_and_then_to_rabbitmq(install, rabbit, project, how):
    python, output, mails = install(how), "", []
    ours = {
        '"amqp://guest:guest@localhost//"': f"{rabbit.url!r}; FLU['EXCHANGE'] = {rabbit.exchange!r}",
        '"mail"': repr(rabbit.name("mail")),
    }
    promised = re.findall("`((?:We now|To:) .*?)`", TUTORIAL)
    for language, text in STEPS:
        if language == "python":
            for theirs, mine in ours.items():
                text = text.replace(theirs, mine)
            append(project / text.split()[1], text)
            continue
        for program, *arguments in map(shlex.split, text.splitlines()):
            if program == "pip":
                continue  # Done above.
            assert program == "python"
            if "consume" in arguments:
                mails.append(re.findall("Subject: (.*)", consume([python, *arguments], project, promised.pop(0))))
            else:
                output += run(python, *arguments, cwd=project)
    assert mails == [["Welcome", "New address"], ["Welcome"]]
    assert rabbit.names() == ["create customer"]
    assert "An event was confirmed and received" in output and output.count("warning") == 1
