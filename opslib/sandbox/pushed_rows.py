"""What the newest DEMI keeps of a stored row in a push: of a project, an owned row or another."""

from opslib.model.access import Acl, is_sealed
from opslib.model.kinds import COMMENTS, DOCUMENTS, NOTIFICATIONS, PERIODS, PROJECTS, UPDATES, Kind
from opslib.model.rows import (
    CASCADE_PENDING_AT,
    HIDE_MARKER,
    PENDING,
    PENDING_AT,
    is_deleted_in_demi,
    is_project_owned_by_demi,
    is_taken_over,
)
from opslib.model.values import Record, Row, coerce_list, coerce_object, get_raw_record
from opslib.rules.access import compute_acl, compute_own_acl, constrain_acl, narrow_acl, replace_acl
from opslib.rules.mappings import ADDED_PERIOD_FIELDS, map_comment_period
from opslib.sandbox.eagle_responses import flatten_project

_COMMON_RETAINED_FIELDS = ("read", "sealedAt", "sources", "eaglePushedAt", "syncOut", "syncVersion")
_RETAINED_FIELDS = {
    NOTIFICATIONS: ("notificationReceivedDate",),
    UPDATES: (
        *("notifiedAt", "notifiedBy", "notifyClaimedAt", "notifySentAt", "notifyFailedAt"),
        *("notifyCancelledAt", "notifyAttempts"),
    ),
    DOCUMENTS: (
        *("contentExtracted", "contentExtractedAt", "contentPageCount", "contentExtractionError"),
        *("extraction", "extractionMethod", "extractionQueuedAt", "pageNumbered", "pageCount"),
        *("chunkIngestFailures", "chunkIngestFailedAt", "pdfTitle"),
        *("ownRead", "levelHeldAt", "levelHeldReason", "levelThreeReleasedAt"),
    ),
}
_MERGED_PROJECT_FIELDS = ("name", "description")
_COPIED_PROJECT_FIELD_PREFIXES = ("legislation", "currentLegislationYear")


def select_retained_fields(kind: Kind, stored: Row) -> Row:
    """Return the fields of a mirrored row that survive a push. DEMI drops every other."""
    fields = (*_COMMON_RETAINED_FIELDS, *_RETAINED_FIELDS.get(kind, ()))
    fields += (PENDING, PENDING_AT) if stored.get(PENDING) is True else ()
    row = {field: stored[field] for field in fields if field in stored}
    if "sources" in row:
        row["sources"] = coerce_object(row["sources"]) | {"eagle": {}}
    return row


def limit_to_staff_restriction(acl: Acl, stored: Row) -> Acl:
    """Return `acl`, unless a seal or `levelHeldAt` on `stored` narrows it."""
    if is_sealed(stored):
        return coerce_list(stored["read"])
    return constrain_acl(acl, stored["read"]) if stored.get("levelHeldAt") else acl


def build_project_row(record: Record, stored: Row) -> Row:
    """Return the project's row after a push, without the content that DEMI derives."""
    is_deleted = record.get("isDeleted") is True
    raw_record = flatten_project(record) | record
    row = {k: v for k, v in stored.items() if k not in (HIDE_MARKER, CASCADE_PENDING_AT)} or {
        "id": f"eagle-{record['_id']}",
        "eagleId": record["_id"],
        "trackProjectId": None,
        **PROJECTS.constants,
    }
    if stored and is_deleted_in_demi(stored):
        raw_record.pop("isDeleted", None)  # so that it stays DEMI's delete
    row = row | {
        "sources": {"track": None, **coerce_object(row.get("sources")), "eagle": raw_record}
    }
    if not is_taken_over(stored):
        row |= _merge_project_content(raw_record, coerce_object(row["sources"]["track"]))
    if stored and is_project_owned_by_demi(stored):
        return row
    row.pop("isDeleted", None)
    acl = limit_to_staff_restriction(compute_acl(PROJECTS, record, None), stored)
    return replace_acl(row | ({"isDeleted": True} if is_deleted else {}), acl)


def _merge_project_content(raw_record: Record, track_record: Record) -> Row:
    """Track's values take precedence, and Eagle's fill the gaps."""
    content = {k: v for k, v in raw_record.items() if k.startswith(_COPIED_PROJECT_FIELD_PREFIXES)}
    for field in _MERGED_PROJECT_FIELDS:
        if value := track_record.get(field) or raw_record.get(field):
            content[field] = value
    return content


def build_echo_row(kind: Kind, record: Record, stored: Row, parent_acl: Acl | None) -> Row:
    """Return a row that DEMI or ENGAGE owns, after a push of the record that is linked to it."""
    sources = coerce_object(stored.get("sources")) | {"eagle": record}
    row = stored | {"eagleId": record["_id"], "sources": sources}
    if kind is COMMENTS and type(record.get("commentId")) is int:
        row["commentId"] = record["commentId"]
    elif kind is DOCUMENTS:
        sync_state = _get_sync_state(stored)
        if record.get("isDeleted") is True:
            row["syncOut"] = {"eagle": sync_state | {"eagleDeleted": True}}
        elif "eagleDeleted" in sync_state:
            row["syncOut"] = {"eagle": {k: v for k, v in sync_state.items() if k != "eagleDeleted"}}
    elif kind is PERIODS:
        row |= _get_echoed_period_fields(record, stored)
        sync_state = _get_sync_state(stored)
        is_sent = type(sync_state.get("sentVersion")) is int or (
            sync_state.get("mintedId") == record["_id"]
        )
        if stored["sourceSystem"] == "demi" and not is_sent:
            return _follow_eagle_access(row, record, stored, parent_acl)
    return row


def _get_sync_state(row: Row) -> Row:
    return coerce_object(coerce_object(row.get("syncOut")).get("eagle"))


def _get_echoed_period_fields(record: Record, stored: Row) -> Row:
    content = map_comment_period(record, {})
    kept_fields = {"metURLAdmin"}
    if stored["sourceSystem"] == "demi":
        kept_fields |= {"milestone", "dateUpdated"}
        counts = (content["commentIdCount"], stored.get("commentIdCount"))
        content["commentIdCount"] = max((n for n in counts if type(n) is int), default=None)
    return {field: content[field] for field in ADDED_PERIOD_FIELDS if field not in kept_fields}


def _follow_eagle_access(row: Row, record: Record, stored: Row, parent_acl: Acl | None) -> Row:
    """A period that DEMI never sent to Eagle follows a change of its access in Eagle."""
    is_deleted = record.get("isDeleted") is True
    was_public = "public" in coerce_list(get_raw_record(stored).get("read"))
    is_public = "public" in coerce_list(record.get("read"))
    acl = compute_acl(PERIODS, record, parent_acl)
    if is_deleted or (was_public and not is_public):
        acl = narrow_acl(acl, coerce_list(stored.get("read")))
    elif was_public or not is_public or stored.get("isDeleted") is True:
        return row
    return replace_acl(row, acl) | {
        **({"isDeleted": True} if is_deleted else {}),
        "sources": row["sources"] | {"demi": {"read": compute_own_acl(record.get("read"))}},
        "syncVersion": stored.get("syncVersion", 0) + 1,
    }
