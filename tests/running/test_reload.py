"""`flu consume --reload`."""

import os
import signal

import pytest

from flu_django.models.consumers import UnfinishedAttempt
from flu_django.models.deferred import DeferredEvent
from flu_django.models.workers import LeaseRecord
from flu_django.workers.registry import list_workers
from tests.running.conftest import SUBSCRIBERS
from tests.support.waiting import wait_until

WAITING = "It starts again when you change a file."
ACTIVE = "is now active"


def start(project):
    return project.manage("flu", "consume", "--reload")


def has_left_nothing(watcher):
    with pytest.raises(ProcessLookupError):
        os.killpg(watcher.pid, 0)
    return not list_workers() and not LeaseRecord.objects.exclude(holder="").exists()


@pytest.mark.soak
def test_edit_lets_the_running_handler_finish_and_the_new_code_takes_over(project, each_broker):
    watcher = start(project)
    project.publish("hold")
    watcher.wait_for_output("Holding")
    project.write("notes/subscribers.py", SUBSCRIBERS.replace("Handled", "Newly handled"))
    watcher.wait_for_output("Stopping within")
    project.write("notes/go", "")
    watcher.wait_for_output("The consumer gives up")  # So the next one need not wait for the lease to run out.
    project.publish("greet")
    watcher.wait_for_output("Newly handled greet")
    assert (watcher.output.count("andled hold"), watcher.output.count("reloading")) == (1, 1)
    assert not (UnfinishedAttempt.objects.exists() or DeferredEvent.objects.filter(attempts__gt=0).exists())
    watcher.terminate()
    assert "Traceback" not in watcher.finish() and has_left_nothing(watcher)


@pytest.mark.soak
def test_syntax_error_at_the_start_waits_for_an_edit(project):
    project.write("notes/subscribers.py", "def broken(:")
    watcher = start(project)
    watcher.wait_for_output(WAITING)
    assert watcher.output.count("SyntaxError") == 1
    project.write("notes/subscribers.py", SUBSCRIBERS)
    watcher.wait_for_output(ACTIVE)


@pytest.mark.soak
@pytest.mark.parametrize("path", ["notes/subscribers.py", "notes/models.py", "settings.py"])
def test_syntax_error_in_an_edit_waits_for_the_next(project, path):
    watcher, code = start(project), (project.folder / path).read_text()
    watcher.wait_for_output(ACTIVE)
    project.write(path, "def broken(:")
    watcher.wait_for_output(WAITING)
    assert "SyntaxError" in watcher.output
    project.write(path, code)
    wait_until(lambda: watcher.output.count(ACTIVE) == 2)


@pytest.mark.soak
def test_new_subscribers_file_is_noticed(project):
    (project.folder / "notes/subscribers.py").unlink()
    watcher = start(project)
    watcher.wait_for_output(WAITING)
    assert "No queue has a handler" in watcher.output
    project.write("notes/subscribers.py", SUBSCRIBERS)
    watcher.wait_for_output(ACTIVE)


@pytest.mark.soak
def test_module_that_only_the_consumer_has_imported_is_watched(project):
    for path in ("mail/__init__.py", "mail/texts/__init__.py", "mail/texts/welcome.py"):
        project.write(path, "")
    watcher = start(project)
    watcher.wait_for_output(ACTIVE)
    project.write("mail/texts/welcome.py", "TEXT = 1")
    watcher.wait_for_output("welcome.py changed")


@pytest.mark.soak
def test_template_counts_as_code_but_a_log_or_a_swap_file_does_not(project):
    templates = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
    templates[0]["DIRS"] = [str(project.folder)]
    project.append("settings.py", f"TEMPLATES = {templates!r}")
    project.write("notes/templates/mail/welcome.txt", "Hello")
    watcher = start(project)
    watcher.wait_for_output(ACTIVE)
    for noise in ("debug.log", "notes/.#subscribers.py", "notes/templates/mail/.welcome.txt.swp"):
        (project.folder / noise).touch()
    (project.folder / "notes/templates/mail/welcome.txt").write_text("Welcome")
    watcher.wait_for_output("changed, reloading")
    assert "welcome.txt changed" in watcher.output


@pytest.mark.soak
def test_consumer_does_not_outlive_a_killed_watcher(project):
    watcher = start(project)
    watcher.wait_for_output(ACTIVE)
    watcher.kill()
    wait_until(lambda: "The consumer gives up" in watcher.output and not list_workers())


@pytest.mark.soak
def test_ctrl_c_reaches_both_processes_and_still_counts_as_one_signal(project):
    watcher = start(project)
    project.publish("hold")
    watcher.wait_for_output("Holding")
    os.killpg(watcher.pid, signal.SIGINT)
    watcher.wait_for_output("Stopping within")
    project.write("notes/go", "")
    assert "Handled hold" in watcher.finish() and has_left_nothing(watcher)


@pytest.mark.soak
def test_second_signal_ends_both_at_once(project):
    watcher = start(project)
    project.publish("hold")
    watcher.wait_for_output("Holding")
    watcher.terminate()
    watcher.wait_for_output("Stopping within")
    watcher.terminate()
    watcher.finish(128 + signal.SIGKILL, timeout=10)
    with pytest.raises(ProcessLookupError):
        os.killpg(watcher.pid, 0)


@pytest.mark.soak
def test_signal_ends_the_wait_for_an_edit(project):
    project.write("notes/subscribers.py", "def broken(:")
    watcher = start(project)
    watcher.wait_for_output(WAITING)
    watcher.terminate()
    watcher.finish()


@pytest.mark.soak
def test_without_the_flag_a_syntax_error_ends_the_command(project):
    project.write("notes/subscribers.py", "def broken(:")
    assert "SyntaxError" in project.manage("flu", "consume").finish(1)
