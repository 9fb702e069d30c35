"""The text transforms that DEMI applies to what it stores."""

import re
import sys
import unicodedata
from html.entities import name2codepoint
from typing import Any

from opslib.model.values import coerce_text

_BLOCK_TAG_NAMES = "br|p|div|li|ul|ol|h[1-6]|blockquote|tr|td|th|table|section|article"

_BLOCK_TAG = re.compile(rf"</?(?:{_BLOCK_TAG_NAMES})\b[^>]*>", re.IGNORECASE | re.ASCII)
_TAG = re.compile(r"<[^>]*>")
_ENTITY = re.compile(r"&(?:#([0-9]{1,16})|#[xX]([0-9a-fA-F]{1,16})|([a-zA-Z]{1,8}));")
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u180e\u202a-\u202e\u2060\u2066-\u2069\ufff9-\ufffb"
    "\U000e0000-\U000e007f]"
)
_JAVASCRIPT_WHITESPACE = re.compile(
    "[\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff]+"
)
_LEADING_PUNCTUATION = re.compile(r"[\W_]*")
_DIGIT_RUN = re.compile(r"([0-9]+)")
_SORT_KEY_DIGITS = 12

_SYMBOL_ENTITIES = frozendict(
    {"apos": "'"}
    | {
        name: chr(name2codepoint[name])
        for name in (
            *("amp", "lt", "gt", "quot", "nbsp", "mdash", "ndash", "lsquo", "rsquo", "ldquo"),
            *("rdquo", "hellip", "bull", "middot", "copy", "reg", "trade", "deg"),
        )
    }
)
"""Matched in any letter case."""
_LETTER_ENTITIES = frozendict(
    (spelling, chr(name2codepoint[spelling]))
    for name in (
        *(vowel + accent for vowel in "aeiou" for accent in ("grave", "acute", "circ", "uml")),
        *("atilde", "otilde", "ntilde", "aring", "ccedil"),
    )
    for spelling in (name, name.capitalize())
)


def remove_control_characters(value: Any) -> Any:
    """Return text without control and bidirectional characters, or None if it had only those."""
    if not value or not isinstance(value, str):
        return value
    return _CONTROL_CHARACTERS.sub("", value) or None


def strip_markup(value: object, *, keep_controls: bool = False) -> str:
    """Return HTML as one line of text. Before October 2026, DEMI kept control characters."""
    # No tag starts after the last ">", and skipping that tail keeps the patterns linear.
    markup, bracket, tail = coerce_text(value or "").rpartition(">")
    markup, bracket, inner_tail = _BLOCK_TAG.sub(" ", markup + bracket).rpartition(">")
    text = _TAG.sub("", markup + bracket) + inner_tail + tail
    text = _ENTITY.sub(lambda entity: _decode_entity(entity, keep_controls), text)
    if not keep_controls:
        text = _CONTROL_CHARACTERS.sub("", text)
    return _collapse_whitespace(text.replace("<", "").replace(">", ""))


def _decode_entity(entity: re.Match[str], keep_controls: bool) -> str:
    decimal, hexadecimal, name = entity.groups()
    if name:
        return _LETTER_ENTITIES.get(name) or _SYMBOL_ENTITIES.get(name.lower()) or entity[0]
    code_point = int(decimal) if decimal else int(hexadecimal, 16)
    if code_point > sys.maxunicode:
        return entity[0]
    character = chr(code_point)
    is_control = unicodedata.category(character) in ("Cc", "Cs") and character not in "\t\n\r"
    is_noncharacter = 0xFDD0 <= code_point <= 0xFDEF or code_point & 0xFFFE == 0xFFFE
    return entity[0] if (is_control or is_noncharacter) and not keep_controls else character


def truncate_utf16(text: str, unit_count: int) -> str:
    """Return `text.slice(0, unit_count)` as JavaScript does, which can split a surrogate pair."""
    encoded = text[:unit_count].encode("utf-16-le", "surrogatepass")
    return encoded[: 2 * unit_count].decode("utf-16-le", "surrogatepass")


def build_sort_key(name: object) -> str:
    """Return a document name in a form that sorts naturally: `Item 2` before `Item 10`."""
    text = name if isinstance(name, str) else coerce_text(name)
    if not text.isascii():
        decomposed = unicodedata.normalize("NFKD", text)
        text = "".join(c for c in decomposed if not unicodedata.category(c).startswith("M"))
    text = _collapse_whitespace(text.lower())
    if not text[:1].isalnum():
        text = _LEADING_PUNCTUATION.sub("", text, count=1)
    parts = _DIGIT_RUN.split(text)
    for index in range(1, len(parts), 2):
        parts[index] = parts[index].zfill(_SORT_KEY_DIGITS)
    return "".join(parts)


def _collapse_whitespace(text: str) -> str:
    # In printable text the only whitespace is the space, in Python and in JavaScript.
    if text.isprintable():
        return " ".join(text.split())
    return _JAVASCRIPT_WHITESPACE.sub(" ", text).strip(" ")
