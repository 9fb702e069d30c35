"""Access levels, and the row fields that restrict access."""

from collections.abc import Iterable
from datetime import datetime
from enum import IntEnum

from opslib.model.rows import HOLD_MARKER
from opslib.model.values import Row, parse_timestamp

Acl = list[str]


class AccessLevel(IntEnum):
    COMPLIANCE = 0
    """The level of a sealed row. Without `sealedAt` it is not a seal: see `is_sealed`."""
    TEAM = 1
    STAFF = 2
    IDIR = 3
    PUBLIC = 4

    def __str__(self) -> str:
        return self.name.lower()


_COMPLIANCE, _TEAM, _STAFF, _IDIR, _PUBLIC = AccessLevel
_ACLS = (["compliance"], ["team"], ["staff"], ["staff", "idir"], ["staff", "idir", "public"])


def get_access_level(acl: object) -> AccessLevel:
    if not isinstance(acl, list):
        return _TEAM
    if "compliance" in acl:
        return _COMPLIANCE
    if "public" in acl:
        return _PUBLIC
    if "idir" in acl:
        return _IDIR
    return _STAFF if "staff" in acl else _TEAM


def get_level_acl(level: int) -> Acl:
    """Return DEMI's canonical ACL for `level`. Raises ValueError if there is no such level."""
    return list(_ACLS[AccessLevel(level)])


def get_widest_level(rows: Iterable[Row]) -> AccessLevel | None:
    """Return the highest level among `rows`, or None without a row."""
    return max((get_access_level(row.get("read")) for row in rows), default=None)


def is_sealed(row: Row) -> bool:
    """Return whether DEMI's staff sealed the row.

    The compliance level without `sealedAt` is an artifact of an old push, and any write resets it.
    """
    return bool(row.get("sealedAt")) and get_access_level(row.get("read")) is _COMPLIANCE


def has_hold_marker(row: Row) -> bool:
    """Return whether opslib's takedown marked the row. Staff void that by publishing it."""
    return HOLD_MARKER in row and get_access_level(row.get("read")) is not _PUBLIC


def is_restricted_by_staff(row: Row) -> bool:
    """Return whether staff sealed the row, or a takedown, DEMI's or opslib's, holds it."""
    return bool(row.get("levelHeldAt")) or is_sealed(row) or has_hold_marker(row)


def is_update_published(update: Row, now: datetime) -> bool:
    """Return whether an Update has no status, or is published and past its `publishDate`."""
    if update.get("status") is None:
        return True
    publish_date = parse_timestamp(update.get("publishDate"))
    return update["status"] == "published" and publish_date is not None and publish_date <= now


PUBLIC_ACL = get_level_acl(AccessLevel.PUBLIC)
"""Shared: never modify it."""
