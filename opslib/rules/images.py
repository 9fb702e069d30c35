"""An Update's images: documents that Eagle's search omits, and that DEMI publishes with it."""

from opslib.model.access import AccessLevel, get_access_level
from opslib.model.kinds import UPDATES
from opslib.model.values import Record, Row

SHOWING_FIELDS = ("read", "status", "active", *UPDATES.attachment_fields)
"""The fields of an Update's row that `get_shown_ids` reads."""


def is_update_image(document: Record) -> bool:
    """Return whether search omits this document as an Update's image. Search ignores case."""
    return str(document.get("documentSource")).upper() == "UPDATE"


def get_shown_ids(update: Row) -> set[str]:
    """Return the ids of the documents that DEMI publishes for the sake of this row."""
    status = update.get("status")
    is_published = update.get("active") is True if status is None else status == "published"
    if not is_published or get_access_level(update.get("read")) is not AccessLevel.PUBLIC:
        return set()
    return set(UPDATES.iterate_attachment_ids(update))
