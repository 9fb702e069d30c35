import pytest
from hypothesis import given
from hypothesis import strategies as st

from opslib.model.values import (
    get_or_default,
    get_reference_id,
    is_object_id,
    normalize_timestamp,
    parse_number,
)


@pytest.mark.parametrize("value", [None, "", 0, 0.0, False])
def test_get_or_default_falsy_value_returns_default(value):
    assert get_or_default(value, "default") == "default"


@pytest.mark.parametrize("value", [[], {}, "0", " "])
def test_get_or_default_truthy_value_returns_value(value):
    assert get_or_default(value, "default") == value


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("2026-03-01", "2026-03-01T00:00:00.000Z"),
        ("2026-03-01T08:00Z", "2026-03-01T08:00:00.000Z"),
        ("2026-03-01T23:30:00.1239-08:00", "2026-03-02T07:30:00.123Z"),
        (1772352000001, "2026-03-01T08:00:00.001Z"),
        *((value, None) for value in (None, "", "soon", "2026-13-01", True, [], 1e99)),
    ],
)
def test_normalize_timestamp_iso_or_epoch_returns_utc(value, expected):
    assert normalize_timestamp(value) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("2048", 2048),
        (" 1.5e3 ", 1500),
        (0, 0),
        ("0.5", 0.5),
        *((value, None) for value in (None, "", "2 MB", "1_000", "nan", "inf", [1])),
    ],
)
def test_parse_number_value_returns_finite_number(value, expected):
    assert repr(parse_number(value)) == repr(expected)


def test_get_reference_id_any_shape_returns_id_or_none():
    values = ["a", {"_id": "b", "name": "B"}, {}, {"_id": None}, "", None]
    assert list(map(get_reference_id, values)) == ["a", "b", None, None, None, None]


@pytest.mark.parametrize("value", ["a" * 23, "a" * 25, "g" * 24, "a" * 24 + "\n", 10**23, None])
def test_is_object_id_malformed_value_returns_false(value):
    assert not is_object_id(value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Sun Jan 22 2017 12:10:00 GMT-0800 (Pacific Standard Time)", "2017-01-22T20:10:00.000Z"),
        ("Sun Jan 22 2017 12:10:00 GMT+0530", "2017-01-22T06:40:00.000Z"),
        ("Sun, 22 Jan 2017 12:10:00 GMT", "2017-01-22T12:10:00.000Z"),
        ("22 Jan 2017 12:10 PST", "2017-01-22T20:10:00.000Z"),
        ("March 1, 2025", "2025-03-01T00:00:00.000Z"),
        ("March 2025", "2025-03-01T00:00:00.000Z"),
        ("2025/03/01", "2025-03-01T00:00:00.000Z"),
        ("3/1/2025, 4:05:06 PM", "2025-03-01T16:05:06.000Z"),
        ("3/1/50", "1950-03-01T00:00:00.000Z"),
        ("2025-3-1", "2025-03-01T00:00:00.000Z"),
        ("2024-02-29T00:00:00.000Z", "2024-02-29T00:00:00.000Z"),
        ("0000-01-01T00:00:00.000Z", "0000-01-01T00:00:00.000Z"),
        ("+020255-03-01T00:00:00.000Z", "+020255-03-01T00:00:00.000Z"),
        ("22 Jan 2017 12:10 XYZ", None),
        ("12:10", None),
        ("13/01/2025", None),
        ("20250301", None),
        ("Monday", None),
        ("1" * 100_000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_normalize_timestamp_javascript_spelling_matches_node(text, expected):
    """The expected values are the output of `new Date(text).toISOString()` in UTC."""
    assert normalize_timestamp(text) == expected


@given(st.text("0123456789-+/:., TZGMPAJane()e", max_size=30) | st.text(max_size=30))
def test_normalize_timestamp_any_text_is_idempotent(text):
    timestamp = normalize_timestamp(text)
    assert normalize_timestamp(timestamp) == timestamp
