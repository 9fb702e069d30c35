"""JSON values, interpreted as DEMI's JavaScript interprets them."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

lazy from opslib.model.date_text import parse_date_text

Labels = Mapping[str, str]
"""List item id to its name."""

Record = dict[str, Any]
"""An Eagle record, as JSON."""

Row = dict[str, Any]
"""A DEMI row, as JSON."""


ABSENT = sentinel("ABSENT")
"""A missing key, which Cosmos distinguishes from null."""

_OBJECT_ID = re.compile(r"[0-9a-fA-F]{24}")
_CANONICAL_TIMESTAMP = re.compile(
    r"\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])T(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d\.\d{3}Z", re.A
)
"""`toISOString()` output that is valid in every month, so that it needs no parsing."""
_OUT_OF_RANGE_TIMESTAMP = re.compile(
    r"(?:0000|-\d{6}|\+(?!00)\d{6})-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", re.A
)
"""`toISOString()` output for a year that `datetime` cannot represent."""


def is_object_id(value: object) -> bool:
    return isinstance(value, str) and _OBJECT_ID.fullmatch(value) is not None


def get_or_default(value: Any, default: Any) -> Any:
    """Return `value || default`: an empty list or object is truthy."""
    return value if value or isinstance(value, list | dict) else default


def coerce_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def coerce_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def coerce_text(value: object) -> str:
    """Return `String(value)` for a scalar."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def get_reference_id(value: object) -> str | None:
    """Return the id in a reference, which is a bare id or a populated `{_id, ...}`."""
    if type(value) is str:
        return value or None
    if isinstance(value, dict):
        value = value.get("_id")
    return str(value) if value else None


def parse_timestamp(value: object) -> datetime | None:
    """Return `new Date(value)` in UTC, or None if `value` is empty or not a date.

    Text without an offset is UTC. A year outside 1 to 9999 is clamped to that range.
    """
    try:
        if value and isinstance(value, str):
            return _parse_timestamp_text(value.strip())
        if value and isinstance(value, int | float) and not isinstance(value, bool):
            return datetime.fromtimestamp(value / 1000, UTC)
    except ValueError, OverflowError, OSError:
        pass
    return None


def _parse_timestamp_text(text: str) -> datetime:
    try:
        # Python also reads ISO 8601's basic format, without hyphens. JavaScript does not.
        parsed = datetime.fromisoformat(text) if text[4:5] == "-" else parse_date_text(text)
    except ValueError:
        if _OUT_OF_RANGE_TIMESTAMP.fullmatch(text):
            return (
                datetime.max.replace(tzinfo=UTC)
                if text[0] == "+"
                else datetime.min.replace(tzinfo=UTC)
            )
        parsed = parse_date_text(text)
    return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)


@lru_cache(1)  # a batch formats one `now` for each of its rows
def format_iso_timestamp(timestamp: datetime) -> str:
    """Return `YYYY-MM-DDTHH:MM:SS.mmmZ`."""
    return timestamp.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def normalize_timestamp(value: object) -> str | None:
    """Return `new Date(value).toISOString()`, or None if `value` is empty or not a date."""
    if isinstance(value, str) and (
        _CANONICAL_TIMESTAMP.fullmatch(value) or _OUT_OF_RANGE_TIMESTAMP.fullmatch(value)
    ):
        return value
    timestamp = parse_timestamp(value)
    return format_iso_timestamp(timestamp) if timestamp else None


def parse_number(value: object) -> float | None:
    """Return the finite number in a number or numeric text, as an int if it is integral."""
    if value is None or isinstance(value, bool) or not isinstance(value, (str, int, float)):
        return None
    try:
        parsed = float(value)
    except ValueError, OverflowError:
        return None
    if not math.isfinite(parsed) or (isinstance(value, str) and "_" in value):
        return None
    return int(parsed) if parsed.is_integer() and abs(parsed) <= 2**53 else parsed


def get_raw_record(row: Row) -> Record:
    """Return the row's copy of Eagle's record, `sources.eagle`, or `{}`."""
    return coerce_object(coerce_object(row.get("sources")).get("eagle"))
