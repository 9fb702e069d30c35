"""Durations as an operator types them."""

import re

_SECONDS_BY_UNIT = frozendict(y=365 * 86_400, w=7 * 86_400, d=86_400, h=3600, m=60, s=1)


def parse_duration_seconds(text: str) -> float | None:
    """Return the seconds in text such as "90s" or "1.5h", or None if it is no duration."""
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([ywdhms])", text.strip().lower())
    return float(match[1]) * _SECONDS_BY_UNIT[match[2]] if match else None
