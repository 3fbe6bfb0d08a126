import datetime as dt
import enum
import json
from decimal import Decimal

import orjson
import pytest
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flu_django import FluError
from flu_django.events.names import camelize, is_masked, snake_case
from flu_django.events.values import to_json


class Colour(enum.StrEnum):
    RED = "red"


def written(value):
    return json.loads(orjson.dumps(to_json(value)), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Decimal("1E+3"), "1000"),
        (Decimal("1E+999999"), "1E+999999"),
        (Decimal("NaN"), None),
        (float("-inf"), None),
        (2**70, 2**70),
        ("a\x00b\ud800", "a\ufffdb\ufffd"),
        (dt.datetime(2026, 3, 1, 10, tzinfo=dt.timezone(dt.timedelta(hours=1))), "2026-03-01T09:00:00.000000Z"),
        (dt.time(9, tzinfo=dt.UTC), "09:00:00.000000+00:00"),
        (memoryview(b"hi"), "aGk="),
        ({3, 1}, [1, 3]),
        (gettext_lazy("lazy"), "lazy"),
        ({mark_safe("a"): mark_safe("b")}, {"a": "b"}),
        ({Colour.RED: Colour.RED, 1: 2, None: 3}, {"red": "red", "1": 2, "null": 3}),
        (
            {"password": None, "a": [{"client_secret": {"deep": 1}}]},
            {"password": None, "a": [{"client_secret": "[FILTERED]"}]},
        ),
    ],
)
def test_json_form(value, expected):
    assert written(value) == expected


@pytest.mark.soak
def test_structure_that_shares_its_parts_is_refused_before_it_is_spelled_out():
    value = [0]
    for _ in range(22):
        value = [value, value]
    with pytest.raises(FluError, match="over 1,000,000 values"):
        to_json(value)


@pytest.mark.parametrize(
    ("value", "message"),
    [({1: "a", "1": "b"}, "Two keys"), ({(1, 2): 3}, "cannot be a key")],
    ids=["clash", "tuple"],
)
def test_value_that_would_not_survive_is_refused(value, message):
    with pytest.raises(FluError, match=message):
        to_json(value)


_text = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\x00"))
_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | _text,
    lambda inner: st.lists(inner) | st.dictionaries(_text.filter(lambda name: not is_masked(name)), inner),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(_json)
def test_json_survives_the_round_trip(value):
    assert written(value) == value


@pytest.mark.parametrize(
    "name", ["password1", "client_secret", "access_token", "apiKey", "API-KEY", "user[password]", "SECRET_KEY", "token"]
)
def test_masked_name(name):
    assert is_masked(name)


@pytest.mark.parametrize(
    "name", ["token_count", "secretary", "key", "passenger", "author", "max_tokens", "api_keyword"]
)
def test_ordinary_name(name):
    assert not is_masked(name)


@pytest.mark.parametrize(
    "name",
    [
        *("pin", "card_pin", "pinCode", "PIN2", "jwt", "user_jwt", "otp_code", "totp", "otp_0", "recovery_codes"),
        *("backup_code", "mfa_code", "2fa_code", "verification_code", "passcode", "session_id", "sessionId", "cookie"),
    ],
)
def test_short_codes_and_sessions_are_masked(name):
    assert to_json({name: "1234"}) == {name: "[FILTERED]"}


@pytest.mark.parametrize("name", ["pinned_at", "spin", "pin_count", "zip_code", "session_title", "cookie_consent"])
def test_names_that_resemble_those_are_not(name):
    assert not is_masked(name)


def test_boolean_is_masked_only_on_request(configure):
    configure(MASKED_NAMES=["is_ill"])
    given = {"is_secret": True, "requires_password": False, "is_ill": False, "secret": 1}
    assert to_json(given) == given | {"is_ill": "[FILTERED]", "secret": "[FILTERED]"}


def test_masked_names_add_to_the_built_in_ones(configure):
    configure(MASKED_NAMES=["^birth_date$"])
    assert [is_masked(name) for name in ("birthDate", "BIRTH_DATE", "password", "date")] == [True, True, True, False]


def test_spellings():
    assert [snake_case(name) for name in ("OrderLine", "HTTPRequest", "Book_labels")] == [
        "order_line",
        "http_request",
        "book_labels",
    ]
    assert [camelize(name) for name in ("order_id", "orderId", "_json", "")] == ["orderId", "orderId", "_json", ""]
