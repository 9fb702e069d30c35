"""eagle-api's rules, as of December 2026, for which stored records the public can read.

A record that passes is permission to widen its row, so an unexpected type never passes.
"""

from datetime import datetime

from bson import DatetimeMS

from opslib.eagle.source import is_update_image
from opslib.model.kinds import COMMENTS, DOCUMENTS, LISTS, UPDATES, Kind
from opslib.model.values import Record, coerce_list

VISIBILITY_FIELDS = (
    "read",
    "isDeleted",
    "status",
    "active",
    "publishDate",
    "project",
    "period",
    "documentSource",
)
"""The stored fields on which publication depends."""


def is_published(kind: Kind, document: Record, now: datetime) -> bool:
    """Return whether the BSON `document`'s own fields publish it, regardless of its parent."""
    acl = document.get("read")
    if kind is DOCUMENTS and is_update_image(document):
        # A lookup by id ignores `isDeleted`, and does not ignore case.
        return "public" in coerce_list(acl)
    if is_deleted(kind, document):
        return False
    if kind in (COMMENTS, DOCUMENTS):
        return _has_public_role(acl)
    if kind is LISTS:
        return "read" not in document or acl == [] or _has_public_role(acl)
    return is_readable(document) and (kind is not UPDATES or _is_update_published(document, now))


def is_readable(document: Record) -> bool:
    """Return whether search keeps this record or nested object, by its `read`."""
    return document.get("read") is None or _has_public_role(document["read"])


def is_deleted(kind: Kind, document: Record) -> bool:
    """The comment route ignores `isDeleted`, and List only true. Others need it absent or false."""
    if kind is LISTS:
        return document.get("isDeleted") is True
    return kind is not COMMENTS and document.get("isDeleted", False) is not False


def hides_children(parent: Record) -> bool:
    """Return whether eagle-api hides the records under this project, notification or period."""
    return parent.get("read") != [] and not is_readable(parent)


def _has_public_role(acl: object) -> bool:
    roles = acl if isinstance(acl, list) else [acl]
    return "public" in roles or any(
        isinstance(role, str) and role.lower() == "public" for role in roles
    )


def _is_update_published(update: Record, now: datetime) -> bool:
    if update.get("status") is None:
        return update.get("active") is True
    publish_date = update.get("publishDate")
    if str(update["status"]).lower() != "published":
        return False
    # MongoDB compares a date only with dates, so one stored as text is never reached.
    if not isinstance(publish_date, datetime | DatetimeMS):
        return False
    return int(publish_date) < 0 if isinstance(publish_date, DatetimeMS) else publish_date <= now
