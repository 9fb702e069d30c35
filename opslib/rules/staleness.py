"""Decides whether a row's content is out of date, or the record is."""

from opslib.model.access import get_access_level
from opslib.model.kinds import DOCUMENTS, UPDATES, Kind
from opslib.model.rows import get_push_time
from opslib.model.values import ABSENT, Labels, Record, Row, get_raw_record, parse_timestamp
from opslib.rules.access import inherits_parent_acl
from opslib.rules.legacy import is_accepted_value
from opslib.rules.rows import build_content, compute_copied_update_acl, find_differing_fields

COPIED_READ = "sources.eagle.read"
_MAX_PUSH_DELAY_SECONDS = 60
"""If a row's `_ts` is this close to its `eaglePushedAt`, that push was its last write."""
_VERSION_FIELDS = ("dateUpdated", "_updatedDate")


def find_stale_fields(
    kind: Kind, record: Record, stored: Row, labels: Labels, *, content: Row | None = None
) -> list[str]:
    """Return the content fields whose stored value no version of DEMI would store for `record`.

    `content` is the result of `build_content` for these arguments, if the caller has it.
    """
    if content is None:
        content = build_content(kind, record, stored, labels)
    fields = (
        []
        if content.items() <= stored.items()
        else _find_rejected_fields(kind, record, stored, content)
    )
    if fields and kind is not DOCUMENTS and is_last_written_by_push(stored):
        # DEMI mapped this same record itself, and its mapping may be newer than opslib's.
        pushed_content = build_content(kind, get_raw_record(stored), stored, labels)
        pushed_row = {
            field: value for field, value in pushed_content.items() if value is not ABSENT
        }
        if not _find_rejected_fields(kind, record, pushed_row, content):
            fields = []
    if kind is UPDATES and _has_stale_acl_copy(record, stored):
        fields.append(COPIED_READ)
    return fields


def _find_rejected_fields(kind: Kind, record: Record, stored: Row, content: Row) -> list[str]:
    fields = find_differing_fields(stored, content)
    return [field for field in fields if not is_accepted_value(kind, field, stored, record)]


def _has_stale_acl_copy(update: Record, stored: Row) -> bool:
    """Return whether DEMI's next cascade would use the wrong `sources.eagle.read`."""
    actual, expected = get_raw_record(stored).get("read"), compute_copied_update_acl(update)
    if actual and expected:
        return get_access_level(actual) is not get_access_level(expected)
    if actual or expected:
        return True
    return inherits_parent_acl(update | {"read": actual}) != inherits_parent_acl(
        update | {"read": expected}
    )


def is_last_written_by_push(row: Row) -> bool:
    """Return whether the last write to this row was DEMI's handling of a push."""
    push_time = get_push_time(row)
    delay = abs(row.get("_ts", 0) - push_time)
    return bool(push_time and get_raw_record(row) and delay <= _MAX_PUSH_DELAY_SECONDS)


def is_older_than_stored(record: Record, stored: Row) -> bool:
    """Return whether `record` was last updated before the row's copy of it was."""
    raw_record = get_raw_record(stored)
    for field in _VERSION_FIELDS:
        version, stored_version = record.get(field), raw_record.get(field)
        if version != stored_version:
            timestamp, stored_timestamp = parse_timestamp(version), parse_timestamp(stored_version)
            if timestamp and stored_timestamp and timestamp < stored_timestamp:
                return True
    return False
