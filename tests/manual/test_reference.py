"""The reference is the released contract, so it must have all that the code offers, and nothing else."""

import argparse
import ast
import dataclasses
import inspect
import re
import typing

import pytest

import flu_django
from flu_django import testing
from flu_django.conf import QueueOptions, Settings
from flu_django.management.commands.flu import Command
from tests.support.processes import ROOT


def page(name):
    return (ROOT / f"docs/reference/{name}.md").read_text()


def source(path):
    return "".join(file.read_text() for file in (ROOT / "flu_django").glob(path))


def section(text, heading):
    """The text under the heading that has this in backticks, up to the next one of its level or above."""
    found = re.search(rf"^(#+) .*`{re.escape(heading)}`.*$", text, re.MULTILINE)
    assert found, f"No heading has `{heading}`."
    return re.split(rf"^#{{1,{len(found[1])}}} ", text[found.end() :], flags=re.MULTILINE)[0]


def rows(text):
    """The second cell of each table row that starts with one name."""
    return dict(re.findall(r"^\| `([\w-]+)[^`]*` \|(.*?)\|", text, re.MULTILINE))


def subparsers(parser):
    choosers = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    return {name: each for chooser in choosers for name, each in chooser.choices.items()}


def words_of(parser):
    """Its flags and its actions, with those of each action."""
    words = set()
    for action in parser._actions:
        if action.help != argparse.SUPPRESS and action.dest != "help":
            words.update(action.option_strings or action.choices or ())
    return words.union(*map(words_of, subparsers(parser).values()))


SUBCOMMANDS = subparsers(Command().create_parser("manage.py", "flu"))
NAMES = {name: getattr(module, name) for module in (flu_django, testing) for name in module.__all__}
WITHOUT_SIGNATURE = {"CapturedEvents", "Event", "FluError"}


@pytest.mark.parametrize("name", sorted(WITHOUT_SIGNATURE))
def test_class_is_named(name):
    assert f"`{name}`" in page("python")


@pytest.mark.parametrize("name", sorted(NAMES.keys() - WITHOUT_SIGNATURE))
def test_function_has_its_arguments_and_their_defaults(name):
    shown = re.search(r"```python\n(.*?)\n```", section(page("python"), name), re.DOTALL)[1]
    namespace = {}
    exec(f"def stub{shown[shown.index('(') :]}: ...", namespace)
    function = NAMES[name]
    if name in {"track", "track_requests"}:  # Only their last overload spells the options out.
        function = typing.get_overloads(function)[-1]

    def arguments(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert arguments(namespace["stub"]) == arguments(function)


def test_event_has_its_attributes_and_methods():
    text = section(page("python"), "Event")
    assert [name for name in dir(flu_django.Event) if name[0] != "_" and not re.search(rf"`{name}[`(]", text)] == []


def test_settings_and_queue_options_have_their_defaults():
    defaults = {key.upper(): value for key, value in dataclasses.asdict(Settings()).items()}
    defaults |= dataclasses.asdict(QueueOptions()) | {"APPLICATION_NAME": "required"}
    del defaults["IS_TESTING"]
    shown = {
        key: ast.literal_eval(cell.split("`")[1]) if "`" in cell else cell.strip()
        for key, cell in rows(page("settings")).items()
    }
    assert shown == {key: list(value) if isinstance(value, tuple) else value for key, value in defaults.items()}


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_subcommand_has_its_flags_and_actions(name):
    text = section(page("commands"), f"flu {name}")
    assert words_of(SUBCOMMANDS[name]) - set(re.findall(r"`([\w-]+)[` ]", text)) == set()


def test_no_flag_is_invented():
    known = {"--help", "--settings"}.union(*map(words_of, SUBCOMMANDS.values()))
    assert set(re.findall(r"`(--[\w-]+)", page("commands"))) - known == set()


def test_every_problem_of_the_status_is_listed():
    problems = page("commands").partition("### Problems")[2].partition("###")[0]
    codes = set(re.findall(r'Concern\(\s*"(\w+)"', source("operations/concerns.py")))
    assert rows(problems).keys() - {"code"} == codes | {"abandoned", "parked"}


def test_every_check_is_listed():
    assert rows(page("checks")).keys() == set(re.findall(r'[".]([EW]\d{3})"', source("**/*.py")))


def test_every_metric_is_listed():
    code = source("contrib/prometheus/*.py")
    names = {f"{name}_total" for name in re.findall(r'Counter\(\s*"(\w+)"', code)}
    names |= set(re.findall(r'(?:Gauge|Histogram)\(\s*"(\w+)"', code))
    names |= {f"flu_{name}" for name in re.findall(r'_gauge\(\s*"(\w+)"', code)}
    assert rows(page("metrics")).keys() == names
