"""Parses the non-ISO date spellings that JavaScript accepts, by configuring dateutil."""

import re
from datetime import datetime

from dateutil import parser

MAX_DATE_LENGTH = 100
"""Longer text is not a date."""

_ZONE_HOURS = frozendict(EST=-5, EDT=-4, CST=-6, CDT=-5, MST=-7, MDT=-6, PST=-8, PDT=-7, UT=0)
"""The zone abbreviations that JavaScript knows, besides UTC and GMT."""
# dateutil rejects the zone's long name, and reads GMT-0800 with POSIX's inverted sign.
_ZONE_DECORATION = re.compile(r"\([^()]*\)|(?:GMT|UTC)(?=[+-]\d)")
# dateutil reads 20250301 and 13/01/2025, which are not dates in JavaScript.
_REJECTED_PREFIX = re.compile(r"\d{5}|(?:1[3-9]|2\d|3[01])[-/.]\d")
_DEFAULT_DATE = datetime.min  # noqa: DTZ901


class _JavaScriptParserInfo(parser.parserinfo):  # type: ignore[misc, unused-ignore]
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        if century_specified or year >= 100:
            return year
        return year + (2000 if year < 50 else 1900)


_PARSER = parser.parser(_JavaScriptParserInfo())


def parse_date_text(text: str) -> datetime:
    """Return the date in `text`. Raises ValueError if there is none, or if it has no year."""
    if len(text) > MAX_DATE_LENGTH:
        raise ValueError(f"a date has at most {MAX_DATE_LENGTH} characters, not {len(text)}")
    if _REJECTED_PREFIX.match(text):
        raise ValueError("the date starts with neither a year nor a month")
    try:
        parsed: datetime = _PARSER.parse(
            _ZONE_DECORATION.sub(" ", text), default=_DEFAULT_DATE, tzinfos=_get_zone_offset
        )
    except ArithmeticError as error:
        raise ValueError("the date is out of range") from error
    if parsed.year == _DEFAULT_DATE.year:
        raise ValueError("the date has no year")
    return parsed


def _get_zone_offset(name: str | None, offset_seconds: int | None) -> int:
    if offset_seconds is not None or name is None:
        return offset_seconds or 0
    if name not in _ZONE_HOURS:
        raise ValueError("the time zone is unknown")
    return _ZONE_HOURS[name] * 3600
