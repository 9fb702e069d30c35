"""JSON as JavaScript reads and writes it, where a string can hold an unpaired surrogate.

orjson rejects such strings, so the rare document that has one goes through the `json` module.
"""

import json
from typing import Any

import orjson

from opslib.common.limits import MAX_JSON_DEPTH
from opslib.errors import LimitError

_BRACKET_TABLE = bytes.maketrans(b"{}", b"[]")
_OTHER_BYTES = bytes(set(range(256)) - set(b'[]{}"'))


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
    # Methods of bytes measure the depth several times faster than a walk over `value`.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(_BRACKET_TABLE, _OTHER_BYTES).replace(b'""', b"")
    brackets = b"".join(structure.split(b'"')[::2])  # those outside strings
    for _ in range(MAX_JSON_DEPTH):
        if not (brackets := brackets.replace(b"[]", b"")):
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


def _reject_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _build_depth_error() -> LimitError:
    return LimitError(f"The JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels.")
