"""Builds a DEMI row from an Eagle record, keeping the values that the record cannot supply."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from opslib.model.access import AccessLevel, Acl, get_access_level, is_sealed, is_update_published
from opslib.model.kinds import DOCUMENTS, NOTIFICATIONS, PERIODS, UPDATES, Kind
from opslib.model.rows import BOOKKEEPING_FIELDS, HIDE_MARKER, get_push_time
from opslib.model.values import (
    ABSENT,
    Labels,
    Record,
    Row,
    coerce_list,
    coerce_object,
    coerce_text,
    format_iso_timestamp,
    get_raw_record,
    normalize_timestamp,
    parse_number,
)
from opslib.rules.access import (
    AccessChange,
    compare_access,
    compute_own_acl,
    compute_own_update_acl,
    constrain_acl,
    replace_acl,
)
from opslib.rules.mappings import LABEL_ID_FIELDS, get_mapped_fields, map_content

_EXTRACTION_DEFAULTS = {
    "contentExtracted": False,
    "contentExtractedAt": None,
    "contentPageCount": 0,
    "contentExtractionError": None,
}
_NOTIFICATION_DEFAULTS = {
    **dict.fromkeys(("notifiedAt", "notifiedBy", "notifyClaimedAt", "notifySentAt")),
    **dict.fromkeys(("notifyFailedAt", "notifyCancelledAt")),
    "notifyAttempts": 0,
}


def build_content(kind: Kind, record: Record, stored: Row | None, labels: Labels) -> Row:
    """Return the mapped content of `record`, with the withheld values taken from `stored`."""
    if stored is None:
        return map_content(kind, record, labels)
    withheld_values = _get_withheld_values(kind, record, stored)
    content = map_content(kind, record | withheld_values if withheld_values else record, labels)
    _keep_stored_values(kind, content, record, stored, labels)
    return content


def _keep_stored_values(
    kind: Kind, content: Row, record: Record, stored: Row, labels: Labels
) -> None:
    """Update `content` with the mapped fields whose stored value takes precedence."""
    if kind is DOCUMENTS:
        for field in ("datePosted", "dateUploaded"):
            if content[field] is None and record.get(field):  # an unparsable date erases nothing
                content[field] = stored.get(field)
        for field, id_field in LABEL_ID_FIELDS:
            # Eagle's push can name a List item that its public search does not return.
            item_id = content[id_field]
            if item_id and item_id not in labels and stored.get(id_field) == item_id:
                content[field] = stored.get(field) or item_id
    elif kind is PERIODS:
        content["userCan"] = stored.get("userCan", content["userCan"])  # it depends on the caller
        if has_raised_counter(stored, content):
            content["commentIdCount"] = stored["commentIdCount"]
    elif kind is NOTIFICATIONS:
        field = "notificationReceivedDate"
        if not record.get(field) and stored.get(field):
            content[field] = stored[field]
    elif kind is UPDATES:
        date = record.get("publishDate") or record.get("dateAdded")
        if date and stored.get("publishDate") and normalize_timestamp(date) is None:
            content["publishDate"] = stored["publishDate"]


def has_raised_counter(period_row: Row, record: Record) -> bool:
    """Return whether DEMI has issued a comment number that Eagle's period does not count."""
    stored_count, count = (
        parse_number(side.get("commentIdCount")) for side in (period_row, record)
    )
    return (stored_count or 0) > (count or 0)


def _get_withheld_values(kind: Kind, record: Record, stored: Row) -> Record:
    raw_record = get_raw_record(stored) if kind is not DOCUMENTS else {}
    values = {
        field: value
        for field, row_field in kind.withheld_fields.items()
        if field not in record
        # A stored 0 or "" is a value too, but the copy's truthy one takes precedence.
        and (
            value := (stored_value := stored.get(row_field))
            or raw_record.get(field)
            or stored_value
        )
        is not None
    }
    if record.get("isAnonymous") is False:
        values.pop("author", None)  # Eagle would have returned it, so there is none
    return values


def build_row(
    kind: Kind,
    record: Record,
    *,
    read: Acl,
    placement: Row,
    stored: Row | None = None,
    labels: Labels,
    now: datetime,
    content: Row | None = None,
) -> Row:
    """Return the row to store. Every key of `stored` that the mapping does not produce is kept.

    `content` is the result of `build_content` for these arguments, if the caller has it.
    """
    if content is None:
        content = build_content(kind, record, stored, labels)
    row = {
        **(stored or {}),
        "id": record["_id"],
        "eagleId": record["_id"],
        **kind.constants,
        **content,
        **placement,
        "read": read,
        "isPublished": "public" in read,
    }
    if kind is DOCUMENTS:  # the only kind that stores no copy of its record
        return _add_document_fields(row, record, now)
    retained = _get_retained_fields(kind, record, get_raw_record(row), labels)
    row["sources"] = {**coerce_object(row.get("sources")), "eagle": retained | record}
    if kind is not UPDATES:
        return row
    row = _add_update_fields({k: v for k, v in row.items() if v is not ABSENT}, record)
    return claim_notification(row, now) if get_access_level(read) is AccessLevel.PUBLIC else row


def _get_retained_fields(kind: Kind, record: Record, raw_record: Record, labels: Labels) -> Record:
    """Return the fields of the stored `raw_record` that `record` omits and does not contradict."""
    if raw_record.keys() <= record.keys():
        return {}
    omitted = {
        field: value
        for field, value in raw_record.items()
        if field not in record and field != "read" and field != kind.parent_field
    }
    if not omitted:
        return {}
    withheld = {field: omitted[field] for field in kind.withheld_fields if field in omitted}
    if record.get("isAnonymous") is False:
        withheld.pop("author", None)
    known = record | withheld
    content = map_content(kind, known, labels)

    def is_consistent(fields: Record) -> bool:
        return not find_differing_fields(map_content(kind, fields | known, labels), content)

    if is_consistent(omitted):
        return omitted
    return {field: value for field, value in omitted.items() if is_consistent({field: value})}


def _add_document_fields(row: Row, record: Record, now: datetime) -> Row:
    own_acl = compute_own_acl(record.get("read"))
    if row.get("levelHeldAt"):
        own_acl = constrain_acl(own_acl, row.get("ownRead") or row["read"])
    return {
        **_EXTRACTION_DEFAULTS,
        **row,
        "ownRead": own_acl,
        "updatedAt": format_iso_timestamp(now),
    }


def _add_update_fields(row: Row, record: Record) -> Row:
    raw_record = {**get_raw_record(row), "read": compute_copied_update_acl(record)}
    row = {**_NOTIFICATION_DEFAULTS, **row, "sources": {**row["sources"], "eagle": raw_record}}
    if not row["notifiedAt"] and (notified_at := normalize_timestamp(record.get("notifiedAt"))):
        return {**row, "notifiedAt": notified_at, "notifiedBy": "eagle"}
    return row


def compute_copied_update_acl(record: Record) -> Acl | None:
    """Return an Update's `sources.eagle.read`. Null marks a legacy Update, and is not `[]`."""
    return None if record.get("read") is None else compute_own_update_acl(record)


def claim_notification(row: Row, now: datetime) -> Row:
    """Mark a live Update as notified, so that DEMI sends no email about this write.

    A scheduled Update stays unclaimed, and DEMI notifies at its `publishDate`. `notifiedBy` must
    not be "demi": withdrawing the Update would then email a cancellation.
    """
    if row.get("notifiedAt") or not is_update_published(row, now):
        return row
    return {**row, "notifiedAt": format_iso_timestamp(now), "notifiedBy": "backfill"}


def merge_duplicates(kind: Kind, copies: Sequence[Row]) -> Row:
    """Return one row for `copies`, with the narrowest ACL. A sealed copy keeps its partition."""
    if len(copies) == 1:
        return copies[0]
    row = merge_copies(copies, mapped_fields=[*get_mapped_fields(kind), *kind.placement_fields])
    narrowest = min(
        copies, key=lambda copy: (not is_sealed(copy), get_access_level(copy.get("read")))
    )
    if is_sealed(narrowest):
        row |= {field: narrowest[field] for field in kind.placement_fields if field in narrowest}
    elif compare_access(row.get("read"), narrowest.get("read")) is not AccessChange.NARROWER:
        return row
    return replace_acl(row, coerce_list(narrowest.get("read")))


def merge_copies(copies: Sequence[Row], *, mapped_fields: Iterable[str]) -> Row:
    """Return the newest of `copies`, with the values that only the older ones have.

    An empty value in `mapped_fields` comes from Eagle, and is not filled in.
    """
    newest, *older_copies = sorted(
        copies, key=lambda row: (get_push_time(row), row.get("_ts", 0)), reverse=True
    )
    merged = dict(newest)
    # One copy's hide marker says nothing about why another copy is not public.
    merged.pop(HIDE_MARKER, None)
    skipped_fields = {*mapped_fields, *_EXTRACTION_DEFAULTS, "read", "isPublished", HIDE_MARKER}
    skipped_fields.discard("isDeleted")
    for copy in older_copies:
        for field, value in copy.items():
            if (
                field not in skipped_fields
                and not merged.get(field)
                and (value or field not in merged)
            ):
                merged[field] = value
        if isinstance(copy.get("sources"), dict):
            merged["sources"] = {**copy["sources"], **coerce_object(merged["sources"])}
        # The extraction fields describe one attempt, so they are copied together.
        if _get_extraction_progress(copy) > _get_extraction_progress(merged):
            merged |= {
                field: copy.get(field, empty) for field, empty in _EXTRACTION_DEFAULTS.items()
            }
    return merged


def _get_extraction_progress(row: Row) -> tuple[bool, bool]:
    return bool(row.get("contentExtracted")), bool(row.get("contentExtractionError"))


def find_differing_fields(stored: Row, expected: Row) -> list[str]:
    """Return the fields of `expected` whose value in `stored` is not equivalent."""
    return [
        field
        for field, value in expected.items()
        if (actual := stored.get(field)) != value and not _are_equivalent(field, actual, value)
    ]


def _are_equivalent(field: str, actual: object, expected: object) -> bool:
    if expected is ABSENT:
        return not actual
    if actual is None:
        return expected is False or expected in ("", [])
    # Eagle's push casts a value to its declared type, and its search returns it as stored.
    if (type(actual) is str) != (type(expected) is str):
        is_scalar = isinstance(actual, str | int | float) and isinstance(
            expected, str | int | float
        )
        if is_scalar and coerce_text(actual) == coerce_text(expected):
            return True
    if "date" not in field.lower():
        return False
    timestamp = normalize_timestamp(actual)
    return timestamp is not None and timestamp == normalize_timestamp(expected)


def find_changed_fields(before: Row, after: Row) -> list[str]:
    """Return the fields that differ between two whole rows, except the bookkeeping ones.

    Pass `{}` for a row that does not exist.
    """
    if not before.keys() <= after.keys():
        after = after | {field: ABSENT for field in before if field not in after}
    return [
        field
        for field, value in after.items()
        if (actual := before.get(field)) is not value
        and actual != value
        and field not in BOOKKEEPING_FIELDS
        and not _are_equivalent(field, actual, value)
    ]
