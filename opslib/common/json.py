"""JSON as JavaScript reads and writes it, where a string can hold an unpaired surrogate.

orjson rejects such strings, so the rare document that has one goes through the `json` module.
"""

import json
from typing import Any

import orjson

from opslib.common.limits import MAX_JSON_DEPTH
from opslib.errors import LimitError


def decode_json(data: bytes | str) -> Any:
    """Raises ValueError if `data` is not JSON, and LimitError if it is too deep to parse."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        try:
            return json.loads(data, parse_constant=_reject_constant)
        except RecursionError:
            raise _build_depth_error() from None


def decode_response(body: bytes) -> Any:
    """Like `decode_json`, and raises LimitError above MAX_JSON_DEPTH levels of nesting."""
    value = decode_json(body)
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        containers = [
            child
            for container in containers
            for child in (container.values() if type(container) is dict else container)
            if type(child) in _CONTAINER_TYPES
        ]
        if not containers:
            return value
    raise _build_depth_error()


def encode_json(value: Any, *, sort_keys: bool = False) -> bytes:
    """Return compact UTF-8 JSON, with NaN as null. Raises TypeError for a non-JSON value."""
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS if sort_keys else None)
    except orjson.JSONEncodeError:
        finite_value = json.loads(json.dumps(value), parse_constant=lambda _: None)
        text = json.dumps(
            finite_value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys
        )
        return text.encode(errors="backslashreplace")


_CONTAINER_TYPES = frozenset({dict, list})


def _reject_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _build_depth_error() -> LimitError:
    return LimitError(f"The JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels.")
