"""eagle-api's rules, as of October 2026, for which stored records the public can read.

A record that passes is permission to widen its row, so an unexpected type never passes.
"""

from datetime import datetime

from bson import DatetimeMS

from opslib.model.kinds import COMMENTS, LISTS, UPDATES, Kind
from opslib.model.values import Record

VISIBILITY_FIELDS = ("read", "isDeleted", "status", "active", "publishDate", "project", "period")
"""The stored fields on which publication depends."""


def is_published(kind: Kind, document: Record, now: datetime) -> bool:
    """Return whether the BSON `document`'s own fields publish it, regardless of its parent."""
    acl = document.get("read")
    if kind is COMMENTS:
        return _has_public_role(acl)
    if kind is LISTS:
        return "read" not in document or acl == [] or _has_public_role(acl)
    if is_deleted(kind, document) or not (acl is None or _has_public_role(acl)):
        return False
    return kind is not UPDATES or _is_update_live(document, now)


def is_deleted(kind: Kind, document: Record) -> bool:
    """The comment and List routes ignore `isDeleted`. Search requires it absent or false."""
    return kind not in (COMMENTS, LISTS) and document.get("isDeleted", False) is not False


def hides_children(parent: Record) -> bool:
    """Return whether search hides the records under this project or notification."""
    acl = parent.get("read")
    return not (acl is None or acl == [] or _has_public_role(acl))


def _has_public_role(acl: object) -> bool:
    roles = acl if isinstance(acl, list) else [acl]
    return "public" in roles or any(
        isinstance(role, str) and role.lower() == "public" for role in roles
    )


def _is_update_live(update: Record, now: datetime) -> bool:
    if update.get("status") is None:
        return update.get("active") is True
    publish_date = update.get("publishDate")
    # MongoDB compares a date only with dates, so one stored as text is never reached.
    if not isinstance(publish_date, datetime | DatetimeMS) or update["status"] != "published":
        return False
    return int(publish_date) < 0 if isinstance(publish_date, DatetimeMS) else publish_date <= now
