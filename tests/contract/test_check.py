"""`flu schema --check`, as the models change from one release to the next."""

import io
import json

import pytest
from django.contrib.postgres import fields as postgres
from django.core.management import CommandError, call_command
from django.db import models

from tests.app.models import PointField
from tests.contract.support import decimal, integer, text, without_limits
from tests.support import servers


def breaks(path, *flags):
    output = io.StringIO()
    try:
        call_command("flu", "schema", "--check", str(path), *flags, stdout=output)
    except CommandError as error:
        assert error.returncode == 1, error
        return output.getvalue().splitlines() or [str(error)]
    return []


@pytest.mark.parametrize(
    ("before", "after", "sentence"),
    [
        (integer(), models.TextField(), ": the type changed from integer to string"),
        (integer(), models.FloatField(), ": the type changed from integer to number"),
        (models.FloatField(), decimal(), ": the type changed from number to decimal"),
        (models.DateField(), models.DateTimeField(), ": the type changed from date to date-time"),
        (models.TextField(), models.JSONField(), ": the type changed from string to JSON"),
        (models.TextField(), PointField(max_length=9), ": the type changed from string to custom CharField"),
        (integer(), postgres.ArrayField(integer()), ": the type changed from integer to list"),
        (integer(), integer(null=True), ": the value may now be null"),
        (models.FloatField(), models.FloatField(null=True), ": the value may now be null"),
        (models.JSONField(), models.JSONField(null=True), ": the value may now be null"),
        (postgres.ArrayField(integer()), postgres.ArrayField(integer(null=True)), "[]: the value may now be null"),
        (postgres.IntegerRangeField(), postgres.DateRangeField(), "[]: the type changed from integer to date"),
    ],
)
def test_changed_field_breaks(release, commit, contract, before, after, sentence):
    release(total=before)
    commit()
    release(total=after)
    assert breaks(contract) == [f"invoice.total{sentence} (in changes)"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (integer(null=True), integer()),
        (integer(), models.BigIntegerField()),
        (models.CharField(max_length=5), models.TextField(help_text="Longer.")),
        (integer(choices=[(1, "one")]), integer(choices=[(1, "one"), (2, "two")])),
    ],
)
def test_harmless_change_passes(release, commit, contract, before, after):
    release(total=before)
    commit()
    release(total=after)
    assert breaks(contract) == []


@pytest.mark.parametrize(
    ("before", "after", "sentences"),
    [
        (text(5), text(6), [": the value may now have 6 characters, up from 5"]),
        (text(5), models.TextField(max_length=5), [": the value may now have any number of characters, up from 5"]),
        (decimal(), decimal(6, 2), [": the value may now have 4 digits before the point, up from 3"]),
        (decimal(), decimal(5, 1), [": the value may now have 4 digits before the point, up from 3"]),
        (decimal(5, 0), decimal(5, 1), [": the value may now have 1 decimal place, up from 0"]),
        (integer(), models.BigIntegerField(), [": the value may now have 64 bits, up from 32"]),
        (
            models.PositiveSmallIntegerField(),
            integer(),
            [": the value may now have 32 bits, up from 16", ": the value may now be negative"],
        ),
        (
            postgres.ArrayField(text(5)),
            postgres.ArrayField(text(6)),
            ["[]: the value may now have 6 characters, up from 5"],
        ),
        (text(5), text(4), []),
        (models.TextField(), text(4), []),
        (decimal(), decimal(3, 1), []),
        (integer(), models.PositiveSmallIntegerField(), []),
    ],
)
def test_wider_field_is_warned_of_once_and_passes(release, commit, contract, capsys, before, after, sentences):
    release(track={"snapshot": True}, total=before)
    commit()
    release(track={"snapshot": True}, total=after)
    call_command("flu", "schema", "--check", str(contract))
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if "Warning" in line] == [f"Warning: invoice.total{each}" for each in sentences]
    assert ("wider columns" in lines[-1]) == bool(sentences)


def test_warnings_stand_beside_breaks(release, commit, contract):
    release(total=integer(), note=text(5))
    commit()
    release(note=text(6))
    assert breaks(contract) == [
        "invoice.total: the field was removed (in changes)",
        "Warning: invoice.note: the value may now have 6 characters, up from 5",
    ]


def test_file_without_limits_gives_no_warning(release, flu_schema, contract, capsys):
    release(total=decimal(), note=text(5))
    contract.write_text(json.dumps(without_limits(flu_schema())))
    call_command("flu", "schema", "--check", str(contract))
    assert capsys.readouterr().out.splitlines() == [
        f"No change would break a consumer of {contract}.",
        f"The file has no lengths or digits. To have them guarded too, run `python manage.py flu schema > {contract}`.",
    ]
    release(total=decimal(9, 4), remark=text(6))
    assert breaks(contract) == ["invoice.note: the field was removed, or renamed to remark (in changes)"]


@pytest.mark.parametrize(
    "change",
    [
        {"note": text(6)},
        {"note": text(4)},
        {"total": integer()},
        {"note": models.CharField(max_length=5, help_text="!")},
    ],
)
def test_exact_fails_on_a_file_that_is_out_of_date(release, commit, contract, change):
    release(note=text(5))
    commit()
    release(**{"note": text(5)} | change)
    assert breaks(contract) == []
    with pytest.raises(CommandError) as raised:
        call_command("flu", "schema", "--check", str(contract), "--exact")
    assert str(raised.value) == f"{contract} is out of date. Run `python manage.py flu schema > {contract}`."
    assert raised.value.returncode == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--exact"], "--exact goes with --check"),
        (["--against", "a", "--exact"], "--exact goes with --check"),
        (["--check", "a", "--against", "b"], "Run one at a time"),
    ],
)
def test_flags_that_do_not_go_together(flags, message):
    with pytest.raises(CommandError, match=message) as raised:
        call_command("flu", "schema", *flags)
    assert raised.value.returncode == 2


def test_additions_pass_and_are_pointed_out(release, commit, contract, capsys):
    release(track={"mask": ["total"]}, total=integer())
    commit()
    release(track={"snapshot": True}, total=integer(), note=integer(null=True), tags=models.ManyToManyField("Tag"))
    call_command("flu", "schema", "--check", str(contract))
    assert "harmless changes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "sentences"),
    [
        ({"name": "Bill"}, ["invoice: the entity was removed, or renamed to bill"]),
        ({"name": "Bill", "total": None}, ["invoice: the entity was removed"]),
        ({"name": "Bill", "track": {"entity": "invoice"}}, []),
        ({"total": None}, ["invoice.total: the field was removed (in changes)"]),
        ({"total": None, "sum": integer()}, ["invoice.total: the field was removed, or renamed to sum (in changes)"]),
        ({"track": {"exclude": ["tag"]}}, ["invoice.tag_id: the field was removed (in associations, changes)"]),
        ({"track": {"exclude": ["tags"]}}, ["invoice.tags: the field was removed (in relations)"]),
        (
            {"track": {"mask": ["total", "tags"]}},
            [
                "invoice.total: the value is now masked (in changes)",
                "invoice.tags: the value is now masked (in relations)",
            ],
        ),
        ({"track": {"emitter": "billing"}}, ["invoice: the emitter changed from shop to billing"]),
        ({"track": {"emitter": str}}, ["invoice: the emitter changed from shop to a function's choice"]),
        (
            {"id": models.UUIDField(primary_key=True)},
            [
                "invoice.entityId: the type changed from integer to uuid",
                "invoice.id: the type changed from integer to uuid (in a destroy's changes, changes)",
            ],
        ),
    ],
)
def test_each_break_is_named_once(release, commit, contract, change, sentences):
    def fields():
        tags = models.ManyToManyField("Tag", related_name="+")
        return {"total": integer(), "tag": models.ForeignKey("Tag", models.CASCADE), "tags": tags}

    release(**fields())
    commit()
    release(**fields() | change)
    assert breaks(contract) == sentences


@pytest.mark.parametrize(
    ("keys", "sentence"),
    [
        ({"CAMELIZE_KEYS": True}, "order_line.unit_price: the field was removed, or renamed to unitPrice (in changes)"),
        ({"MASKED_NAMES": ["^email$"]}, "customer.email: the value is now masked (in changes)"),
        ({"EXCLUDED_FIELDS": ["stock"]}, "product.stock: the field was removed (in changes)"),
        ({"EXCHANGE": "other"}, "book: the exchange changed from events to other"),
        ({"APPLICATION_NAME": "store"}, "book: the emitter changed from shop to store"),
        ({"MODELS": {"app.Novel": {"mask": ["pages"]}}}, "book.pages: the value is now masked (in changes)"),
        ({"MODELS": {"app.Seat": {"mask": ["row"]}}}, "seat.entityId[0]: the value is now masked"),
    ],
)
def test_settings_break_too(commit, contract, configure, keys, sentence):
    commit()
    configure(**keys)
    assert sentence in breaks(contract)


def test_dropped_snapshot_breaks(release, commit, contract):
    release(track={"snapshot": True})
    commit()
    release()
    assert breaks(contract) == ["invoice.id: the field was removed (in state)"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_from_windows_is_read(flu_schema, contract, encoding):
    contract.write_text(json.dumps(flu_schema(), indent=2, sort_keys=True), encoding, newline="\r\n")
    assert breaks(contract, "--exact") == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "not JSON"),
        (b"asyncapi: 3.0.0", "not JSON"),
        (b"\xff\x00\xfe", "not JSON"),
        (b"[]", "not as `flu schema` writes it"),
        (b"[" * 1_000_000, "not as `flu schema` writes it"),
        (b'{"asyncapi": "3.0.0", "channels": {}}', "not as `flu schema` writes it"),
        (b'{"x-generator": "flu schema", "channels": {"a": {}}}', "not as `flu schema` writes it"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unusable_file_is_no_pass_and_no_break(contract, content, cause):
    if content is not None:
        contract.write_bytes(content)
    with pytest.raises(CommandError, match=cause) as raised:
        call_command("flu", "schema", "--check", str(contract))
    assert raised.value.returncode == 2


def test_names_in_the_file_cannot_steer_the_terminal(flu_schema, contract):
    contract.write_text(json.dumps(flu_schema()).replace('"stock"', '"\\u001b[2J"'))
    assert breaks(contract)[0].startswith("product.\\u001b[2J: the field was removed")


def test_command_needs_no_server_and_writes_the_same_bytes_each_time(processes, contract):
    nowhere = {"DATABASES": {}, "flu": {"BROKER_URL": f"amqp://127.0.0.1:{servers.free_port()}//"}}
    runs = [processes.manage("flu", "schema", env={"PYTHONHASHSEED": seed}, **nowhere) for seed in "12"]
    first, second = (run.finish() for run in runs)
    assert first == second
    contract.write_text(first)
    unchanged = processes.manage("flu", "schema", "--check", contract, **nowhere)
    changed = processes.manage("flu", "schema", "--check", contract, DATABASES={}, flu={"EXCLUDED_FIELDS": ["stock"]})
    assert unchanged.finish() == f"No change would break a consumer of {contract}.\n"
    assert "1 change would break a consumer" in changed.finish(1)
