"""`flu schema --against`, in a project that consumes what another one publishes."""

import io
import json

import pytest
from django.contrib.postgres import fields as postgres
from django.core.management import CommandError, call_command
from django.db import models
from django.test.utils import isolate_apps

import flu_django as flu
from tests.app.models import PointField
from tests.contract.support import decimal, integer, text, without_limits


@pytest.fixture
def source(release, commit):
    """Writes the producer's file. After that, this project tracks only `ledger`."""

    def publish(**fields):
        release(**fields)
        commit()
        release("Ledger")

    return publish


@pytest.fixture
def against(contract):
    """Gives the lines before the summary, having held the exit code to them."""

    def run():
        output, code = io.StringIO(), 0
        try:
            call_command("flu", "schema", "--against", str(contract), stdout=output)
        except CommandError as error:
            code = error.returncode
        *lines, summary = output.getvalue().splitlines()
        assert summary.startswith("Checked ")
        assert code == any(not line.startswith("Warning: ") for line in lines)
        return lines

    return run


def copy(options=None, tag_key=None, **fields):
    with isolate_apps("tests.app"):
        type("Tag", (models.Model,), {"__module__": "tests.app.models", "id": tag_key or big(primary_key=True)})
        key = {} if "pk" in fields else {"id": big(primary_key=True)}
        model = type("Copy", (models.Model,), {"__module__": "tests.app.models", **key, **fields})
    flu.replica("copies", **{"emitter": "shop", "entity": "invoice"} | (options or {}))(model)


def subscribe(**filters):
    flu.subscribe("billing", id="bill", **filters)(print)


def big(**options):
    return models.BigIntegerField(**options)


def tag():
    return models.ForeignKey("Tag", models.DO_NOTHING, db_constraint=False, related_name="+")


def tags():
    return models.ManyToManyField("Tag", db_constraint=False, related_name="+")


@pytest.mark.parametrize(
    ("sent", "held"),
    [
        (text(5), text(5)),
        (text(5), models.TextField(null=True)),
        (integer(), big()),
        (integer(), text(11)),
        (integer(), decimal(12, 2)),
        (decimal(9, 0), integer()),
        (decimal(), models.FloatField()),
        (decimal(), text(7)),
        (models.FloatField(), models.FloatField()),
        (models.UUIDField(), text(36)),
        (models.DateTimeField(), models.DateField()),
        (models.DateField(), models.DateTimeField()),
        (postgres.ArrayField(integer(), null=True), models.JSONField()),
        (postgres.ArrayField(integer(null=True)), postgres.ArrayField(big())),
        (PointField(max_length=9), PointField(max_length=9)),
    ],
)
def test_field_that_fits_passes(source, against, sent, held):
    source(total=sent)
    copy(total=held)
    assert against() == []


@pytest.mark.parametrize(
    ("sent", "held", "words"),
    [
        (integer(null=True), integer(), "may be null. Add null=True."),
        (text(6), text(5), "may have 6 characters, and the field holds 5. Raise max_length."),
        (models.TextField(), text(5), "any number of characters, and the field holds 5. Use a TextField."),
        (models.UUIDField(), text(32), "may have 36 characters, and the field holds 32."),
        (models.DateTimeField(), text(26), "may have 27 characters, and the field holds 26."),
        (integer(), text(10), "may have 11 characters, and the field holds 10."),
        (decimal(), text(6), "may have 7 characters, and the field holds 6."),
        (decimal(6, 2), decimal(), "4 digits before the point, and the field holds 3. Raise max_digits."),
        (integer(), decimal(), "10 digits before the point, and the field holds 3. Raise max_digits."),
        (decimal(10, 0), integer(), "10 digits before the point, and the field holds 9. Use a wider integer field."),
        (big(), integer(), "may have 64 bits, and the field holds 32. Use a wider integer field."),
        (decimal(), integer(), "may have a fraction. Use a DecimalField."),
        (models.FloatField(), integer(), "sends number, which a field for integer cannot take."),
        (models.DateField(), integer(), "sends date, which a field for integer cannot take."),
        (postgres.ArrayField(integer()), models.TextField(), "sends list, which a field for string cannot take."),
        (postgres.ArrayField(text(6)), postgres.ArrayField(text(5)), "[]: the source's value may have 6 characters"),
    ],
)
def test_field_that_does_not_fit_fails(source, against, sent, held, words):
    source(total=sent)
    copy(total=held)
    (line,) = against()
    assert line.startswith("app.Copy.total")
    assert words in line


@pytest.mark.parametrize(
    ("sent", "held", "words"),
    [
        (decimal(6, 3), decimal(), "3 decimal places, and the field holds 2, so it would be rounded."),
        (integer(), models.PositiveIntegerField(), "may be negative."),
        (text(5), integer(), "sends string, which a field for integer may not always take."),
        (models.FloatField(), decimal(), "sends number, which a field for decimal may not always take."),
        (models.JSONField(), models.TextField(), "sends JSON, which a field for string may not always take."),
        (PointField(max_length=9), text(9), "sends custom CharField, which"),
    ],
)
def test_field_that_may_fit_is_warned_of(source, against, sent, held, words):
    source(total=sent)
    copy(total=held)
    (line,) = against()
    assert line.startswith("Warning: app.Copy.total: ")
    assert words in line


@pytest.mark.parametrize("camelize", [False, True])
def test_names_are_matched_as_a_replica_matches_them(source, against, configure, camelize):
    configure(CAMELIZE_KEYS=camelize)
    source(unit_price=integer(), title=text(5), main_tag=tag(), other_tags=tags())
    configure(CAMELIZE_KEYS=False)
    fields = {"name": ["title", "heading"], "seen": None}
    copy(
        {"fields": fields},
        unit_price=integer(),
        name=text(5),
        seen=integer(default=0),
        main_tag=tag(),
        other_tags=tags(),
    )
    assert against() == []


def test_what_is_not_sent_or_is_masked_fails(source, against):
    source(track={"mask": ["iban", "tags"]}, total=integer(), iban=text(5), tags=tags())
    copy(totals=integer(), iban=text(5), tags=tags(), tag=tags())
    assert against() == [
        "app.Copy.totals: the source sends no field 'totals'. Did you mean 'total'? "
        "If it is your own, say fields={'totals': None}.",
        "app.Copy.iban: the source masks 'iban'. Unmask it there, or drop the field here.",
        "app.Copy.tags: the source masks 'tags'. Unmask it there, or drop the field here.",
        "app.Copy.tag: the source sends no link 'tag'. Did you mean 'tags'? "
        "If it is your own, say fields={'tag': None}.",
    ]


def test_field_outside_changes_does_not_count(source, against, contract):
    source(track={"snapshot": True}, tag=tag())
    document = json.loads(contract.read_text())
    payload = document["channels"]["invoice.update"]["messages"]["invoice.update"]["payload"]
    del payload["properties"]["data"]["properties"]["changes"]["properties"]["tag_id"]
    contract.write_text(json.dumps(document))
    copy(tag=tag())
    (line,) = against()
    assert line.startswith("app.Copy.tag: the source sends no field 'tag'.")


def test_targets_of_relations_must_fit(source, against):
    source(tag=tag(), tags=tags())
    copy(tag_key=models.SmallIntegerField(primary_key=True), tag=tag(), tags=tags())
    assert [line.split(": ")[0] for line in against() if "the field holds 16" in line] == [
        "app.Copy.tag",
        "app.Copy.tags",
    ]


def seat(letters=1):
    return {"pk": models.CompositePrimaryKey("row", "letter"), "row": integer(), "letter": text(letters)}


@pytest.mark.parametrize(
    ("sent", "held", "starts"),
    [
        (seat(), seat(), []),
        (seat(2), seat(), ["app.Copy.letter: the source's value may have 2 characters, and the field holds 1."]),
        (seat(), {}, ["app.Copy: the source's key has 2 parts, and this model's has 1."]),
        ({}, seat(), ["app.Copy: the source's key has 1 part, and this model's has 2."]),
        ({"code": models.UUIDField(primary_key=True)}, {}, ["app.Copy.id: the source sends uuid, which"]),
        (seat() | {"track": {"mask": ["row"]}}, seat(), ["app.Copy.row: the source masks its key."]),
    ],
)
def test_key_must_fit(source, against, sent, held, starts):
    source(**sent)
    copy(**held)
    assert [line[: len(start)] for line, start in zip(against(), starts, strict=True)] == starts


def test_unknown_entity_and_other_exchange_fail(source, against, configure):
    source()
    configure(EXCHANGE="other")
    copy({"entity": "invoices"})
    subscribe(emitter="shop")
    assert against() == [
        "The source sends to the exchange 'events', and this project listens to 'other'. Give both the same EXCHANGE.",
        "app.Copy: the source has no entity 'invoices'. Did you mean 'invoice'?",
    ]


def test_entity_of_another_of_the_producers_emitters_fails(commit, against, configure):
    configure(MODELS={"app.Country": {"emitter": "atlas"}})
    commit()
    copy({"entity": "country"})
    assert against() == ["app.Copy: the source sends 'country' as the emitter atlas. Change emitter=."]


def test_emitter_that_a_function_chooses_may_be_any(source, against):
    source(track={"emitter": str}, total=big())
    copy({"emitter": "north"}, total=integer())
    subscribe(emitter="south", entity="invoice")
    (line,) = against()
    assert "64 bits" in line


UNKNOWN = "bill on queue 'billing': the source has no entity 'invoices'. Did you mean 'invoice'?"
PERHAPS = f"Warning: {UNKNOWN} If another service sends it, name only that one in emitter=."


@pytest.mark.parametrize(
    ("filters", "lines"),
    [
        ({}, []),
        ({"entity": "invoice"}, []),
        ({"entity": ["invoice", "ledger"]}, []),
        ({"emitter": "shop", "name": ["update invoice", "invoice paid"]}, []),
        ({"emitter": "shop", "name": "create account", "kind": "manual"}, []),
        ({"emitter": "shop", "entity": "invoices"}, [UNKNOWN]),
        ({"emitter": "shop", "name": "destroy invoices"}, [UNKNOWN]),
        ({"entity": "invoices"}, [PERHAPS]),
        ({"emitter": ["shop", "bank"], "entity": "invoices"}, [PERHAPS]),
    ],
)
def test_subscription_must_name_what_is_sent(source, against, filters, lines):
    source()
    subscribe(**filters)
    assert against() == lines


def test_summary_counts_what_was_checked(source, contract, capsys):
    source()
    copy()
    copy({"emitter": "bank"}, unknown=integer())
    subscribe(entity="invoice")
    subscribe(emitter="post", entity="parcel")
    subscribe(entity="ledger")
    call_command("flu", "schema", "--against", str(contract))
    assert capsys.readouterr().out == (
        f"Checked 1 replica and 1 subscription against {contract}. "
        "Those of other emitters were passed over: bank, post.\n"
    )


def test_checking_nothing_is_no_pass(source, contract):
    source()
    copy({"emitter": "shpo"})
    with pytest.raises(CommandError, match=r"Nothing was checked.* emitter is shop\..* passed over: shpo\.") as raised:
        call_command("flu", "schema", "--against", str(contract))
    assert raised.value.returncode == 1


def test_file_without_entities_is_no_pass(contract):
    contract.write_text('{"x-generator": "flu schema", "channels": {}}')
    subscribe()
    with pytest.raises(CommandError, match=r"Nothing was checked.*has no entity") as raised:
        call_command("flu", "schema", "--against", str(contract))
    assert raised.value.returncode == 1


def test_file_without_limits_passes_and_says_so(source, contract, capsys):
    source(note=text(6), total=decimal(9, 4), count=big())
    contract.write_text(json.dumps(without_limits(json.loads(contract.read_text()))))
    copy(note=text(5), total=decimal(), count=text(2))
    call_command("flu", "schema", "--against", str(contract))
    assert capsys.readouterr().out.splitlines()[1:] == [
        "The file has no lengths or digits. To have them checked, ask for a newer one."
    ]


def test_missing_file_is_to_come_from_the_producer(contract):
    with pytest.raises(CommandError, match=r"No such file.*Copy it from the producer") as raised:
        call_command("flu", "schema", "--against", str(contract))
    assert raised.value.returncode == 2
