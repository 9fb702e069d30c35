"""Converts decoded BSON to the JSON that a JavaScript server would send for it."""

import base64
import math
from datetime import UTC, datetime, timedelta
from typing import Any

from bson import Binary, Code, DatetimeMS, ObjectId, json_util
from bson.binary import UUID_SUBTYPE
from bson.tz_util import utc

MAX_EPOCH_MILLISECONDS = 8_640_000_000_000_000
"""The range of a JavaScript date, in both directions."""
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_CYCLE_YEARS, _CYCLE_MILLISECONDS = 400, 146_097 * 86_400_000
"""The Gregorian calendar repeats with this period, weekdays included."""
_JSON_TYPES = frozenset({str, int, bool, type(None)})


def convert_to_json(value: Any) -> Any:
    """Convert a value of any BSON type. A type that JSON lacks becomes Extended JSON."""
    # Exact types first: this runs for every field of every record.
    value_type = type(value)
    if value_type is ObjectId:
        return value.binary.hex()
    if value_type is datetime:
        # The driver's UTC is a Python class, so dropping it is much faster than converting.
        timestamp = value if value.tzinfo is utc else value.astimezone(UTC)
        return datetime.combine(timestamp, timestamp.time()).isoformat("T", "milliseconds") + "Z"
    if value_type is list:
        if _JSON_TYPES.issuperset(map(type, value)):
            return value
        return [item if type(item) in _JSON_TYPES else convert_to_json(item) for item in value]
    if isinstance(value, dict):
        result = value.copy()
        for key, item in value.items():
            if type(item) not in _JSON_TYPES:
                result[key] = convert_to_json(item)
        return result
    return value if value_type in _JSON_TYPES else _convert_scalar(value)


def format_epoch_milliseconds(milliseconds: int) -> str | None:
    """Return JavaScript's `toJSON` of a date in any year, which is null outside its range."""
    if abs(milliseconds) > MAX_EPOCH_MILLISECONDS:
        return None
    year, timestamp = split_year(milliseconds)
    year_text = f"{year:04d}" if 0 <= year <= 9999 else f"{year:+07d}"
    return f"{year_text}{convert_to_json(timestamp)[4:]}"


def split_year(milliseconds: int) -> tuple[int, datetime]:
    """Return the year of an epoch time, and a `datetime` that equals it except in the year."""
    cycle_count, remainder = divmod(milliseconds, _CYCLE_MILLISECONDS)
    timestamp = EPOCH + timedelta(milliseconds=remainder)
    return timestamp.year + cycle_count * _CYCLE_YEARS, timestamp


def _convert_scalar(value: Any) -> Any:
    match value:
        case float():
            if not math.isfinite(value):
                return None
            return int(value) if value.is_integer() and abs(value) <= 2**53 else value
        case int():
            return int(value)
        case DatetimeMS():
            return format_epoch_milliseconds(int(value))
        case Binary() if value.subtype == UUID_SUBTYPE and len(value) == 16:
            return str(value.as_uuid())
        case bytes():
            return base64.b64encode(value).decode()
        case Code():
            return convert_to_json({"code": value[:], "scope": value.scope})
        case _:
            return convert_to_json(json_util.default(value, json_util.RELAXED_JSON_OPTIONS))
