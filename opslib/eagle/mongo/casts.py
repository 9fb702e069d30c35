"""Stored BSON values cast to JSON as eagle-api's Mongoose models cast them.

Each cast takes a value that is not null, and raises `CastError` if the model would drop it.
"""

import math
from datetime import MAXYEAR, MINYEAR, UTC, datetime, timedelta
from typing import Any

from bson import Binary, DatetimeMS, Decimal128, ObjectId
from bson.binary import UUID_SUBTYPE

from opslib.eagle.mongo.bson_json import (
    EPOCH,
    MAX_EPOCH_MILLISECONDS,
    convert_to_json,
    format_epoch_milliseconds,
    split_year,
)
from opslib.model import values

_MAX_YEAR = 275_760
"""JavaScript's maximum. Numeric text above it is read as epoch milliseconds."""


class CastError(ValueError):
    """The value cannot be cast to the field's declared type."""


def convert_bson(value: Any) -> Any:
    """Convert a value of no declared type. Keys that hold `{}` are removed, at any depth."""
    return _remove_empty_objects(convert_to_json(value))


def _remove_empty_objects(value: Any) -> Any:
    if isinstance(value, dict):
        items = ((key, _remove_empty_objects(item)) for key, item in value.items())
        return {key: item for key, item in items if item != {}}
    return list(map(_remove_empty_objects, value)) if isinstance(value, list) else value


def cast_string(value: Any) -> str:
    match value:
        case bool():
            return str(value).lower()
        case float() if math.isfinite(value):
            return str(values.parse_number(value))
        case str() | int() | ObjectId():
            return f"{convert_to_json(value)}"
        case Decimal128():
            return str(value.to_decimal())
        case Binary() if value.subtype == UUID_SUBTYPE:
            return f"{convert_to_json(value)}"
        case bytes():
            return value.decode(errors="replace")
        case datetime():
            return _format_long_date(int(DatetimeMS(value)))
        case DatetimeMS():
            return _format_long_date(int(value))
        case {"_id": str(inner)}:
            return inner
    raise CastError


def _format_long_date(milliseconds: int) -> str:
    """Return JavaScript's `Date.toString()` in UTC."""
    if abs(milliseconds) > MAX_EPOCH_MILLISECONDS:
        return "Invalid Date"
    year, timestamp = split_year(milliseconds)
    year_text = f"{year:04d}" if year >= 0 else f"{year:07d}"
    return f"{timestamp:%a %b %d} {year_text} {timestamp:%T} GMT+0000 (Coordinated Universal Time)"


def cast_number(value: Any) -> float | None:
    if value == "":
        return None
    if isinstance(value, bool):
        return int(value)
    parsed = values.parse_number(str(value) if isinstance(value, Decimal128) else value)
    if parsed is None:
        raise CastError
    return parsed


def cast_boolean(value: Any) -> bool:
    if value in (True, "true", "yes", "1"):
        return True
    if value in (False, "false", "no", "0"):
        return False
    raise CastError


def cast_date(value: Any) -> str | None:
    if value == "":
        return None
    if (milliseconds := _parse_epoch_milliseconds(value)) is not None:
        text = format_epoch_milliseconds(milliseconds)
    else:
        text = values.normalize_timestamp(value)
    if text is None:
        raise CastError
    return text


def parse_bson_date(value: Any) -> datetime | None:
    """Return the time of a stored value, clamped to the years 1 to 9999, or None."""
    if (milliseconds := _parse_epoch_milliseconds(value)) is None:
        return values.parse_timestamp(value)
    try:
        return EPOCH + timedelta(milliseconds=milliseconds)
    except OverflowError:
        return datetime(MAXYEAR if milliseconds > 0 else MINYEAR, 1, 1, tzinfo=UTC)


def _parse_epoch_milliseconds(value: Any) -> int | None:
    """Return None for a value that is neither a BSON date nor a number."""
    if isinstance(value, datetime | DatetimeMS):
        return int(DatetimeMS(value) if isinstance(value, datetime) else value)
    number = values.parse_number(value)
    if number is not None and (not isinstance(value, str) or abs(number) > _MAX_YEAR):
        return int(number)
    return None


def cast_object_id(value: Any) -> str:
    record_id = values.get_reference_id(value)
    if record_id is None or not values.is_object_id(record_id):
        raise CastError
    return record_id.lower()
