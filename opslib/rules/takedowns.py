"""Narrows a row without Eagle's record, and tells opslib's hide from a staff takedown."""

from datetime import datetime

from opslib.model.access import (
    PUBLIC_ACL,
    AccessLevel,
    Acl,
    get_access_level,
    get_level_acl,
    is_restricted_by_staff,
    is_sealed,
)
from opslib.model.kinds import DOCUMENTS, UPDATES, Kind
from opslib.model.parents import ParentEntry
from opslib.model.rows import HIDE_MARKER, HOLD_MARKER, OWNER_SOURCES, is_externally_owned
from opslib.model.values import (
    Record,
    Row,
    coerce_list,
    coerce_object,
    format_iso_timestamp,
    get_raw_record,
)
from opslib.rules.access import (
    AccessChange,
    compare_access,
    compute_acl,
    compute_cascade_acl,
    compute_own_acl,
    constrain_acl,
    get_owner_record,
    narrow_acl,
    replace_acl,
)
from opslib.rules.legacy import exceeds_parent, is_accepted_acl

HIDE_MARKER_VERSION = 1
HOLD_MARKER_VERSION = 1


def cap_row_access(kind: Kind, row: Row, parent_acl: Acl | None) -> Row:
    """Return `row` with no reader that `parent_acl` lacks. A later cascade can reverse this."""
    acl = coerce_list(row.get("read"))
    if not exceeds_parent(acl, parent_acl):
        return row
    own_acl = {"ownRead": row.get("ownRead") or acl} if kind is DOCUMENTS else {}
    return replace_acl(row | own_acl, constrain_acl(acl, parent_acl))


def hide_row(kind: Kind, row: Row) -> Row:
    """Return `row` with its ACL and its own uncapped one at most staff: no cascade reopens it."""
    staff_acl = get_level_acl(AccessLevel.STAFF)
    row = cap_row_access(kind, row, staff_acl)
    if kind is DOCUMENTS:
        is_wider = get_access_level(row.get("ownRead")) > AccessLevel.STAFF
        return row | {"ownRead": staff_acl} if is_wider else row
    raw_record = get_owner_record(row)
    copied_acl = raw_record.get("read")
    # An Update with a null or empty ACL would inherit its parent's again.
    inherits = copied_acl is None or (kind is UPDATES and not copied_acl)
    if raw_record and (inherits or get_access_level(copied_acl) > AccessLevel.STAFF):
        source = row["sourceSystem"] if row.get("sourceSystem") in OWNER_SOURCES else "eagle"
        return row | {"sources": row["sources"] | {source: raw_record | {"read": staff_acl}}}
    return row


def hold_row(kind: Kind, row: Row, now: datetime) -> Row:
    """Return `row` hidden, and marked so that no repair publishes it."""
    hidden_row = hide_row(kind, row)
    if kind.staff_can_take_down:
        return hidden_row | {"levelHeldAt": row.get("levelHeldAt") or format_iso_timestamp(now)}
    if not is_externally_owned(row) and "public" in compute_cascade_acl(kind, row, PUBLIC_ACL):
        hidden_row = add_hide_marker(hidden_row, with_ancestor=False)
    return hidden_row | {HOLD_MARKER: {"version": HOLD_MARKER_VERSION}}


def add_hide_marker(hidden_row: Row, *, with_ancestor: bool) -> Row:
    """Return `hidden_row` with a record of the access that opslib wrote."""
    marker = {
        "version": HIDE_MARKER_VERSION,
        "read": hidden_row["read"],
        "eaglePushedAt": hidden_row.get("eaglePushedAt"),
        "withAncestor": with_ancestor,
    }
    return hidden_row | {HIDE_MARKER: marker}


def remove_hide_marker(row: Row) -> Row:
    if HIDE_MARKER not in row:
        return row
    return {field: value for field, value in row.items() if field != HIDE_MARKER}


def unhide_row(kind: Kind, row: Row, own_acl: Acl) -> Row:
    """Return `row` without its hide marker, and with `own_acl` where `hide_row` narrowed it."""
    row = remove_hide_marker(row)
    if kind is DOCUMENTS:
        return row | {"ownRead": own_acl}
    if raw_record := get_raw_record(row):
        return row | {"sources": row["sources"] | {"eagle": raw_record | {"read": own_acl}}}
    return row


def is_hidden_by_opslib(row: Row, parent_acl: Acl | None) -> bool:
    """Return whether opslib hid the row, and only a cascade has changed its access since."""
    marker = coerce_object(row.get(HIDE_MARKER))
    if marker.get("version") != HIDE_MARKER_VERSION or is_restricted_by_staff(row):
        return False
    if marker.get("eaglePushedAt") != row.get("eaglePushedAt"):
        return False
    written_level = get_access_level(narrow_acl(coerce_list(marker.get("read")), parent_acl))
    has_own_acl_unchanged = get_access_level(row.get("ownRead", ["staff"])) is AccessLevel.STAFF
    level = get_access_level(row.get("read"))
    return has_own_acl_unchanged and written_level <= level <= AccessLevel.STAFF


def was_hidden_with_ancestor(row: Row) -> bool:
    """Return whether opslib hid the row because an ancestor was unpublished."""
    return coerce_object(row.get(HIDE_MARKER)).get("withAncestor") is True


def is_possible_takedown(
    kind: Kind, row: Row, record: Record, stored_parent: ParentEntry | None
) -> bool:
    """Return whether `row` is narrower than Eagle's ACL and its stored parent's explain.

    Staff can take down a project or a document in DEMI, which may leave no marker.
    """
    level = get_access_level(row.get("read"))
    if not kind.staff_can_take_down or (level is AccessLevel.COMPLIANCE and not is_sealed(row)):
        return False
    parent_acl = stored_parent.get_acl_for(kind) if stored_parent else None
    if is_hidden_by_opslib(row, parent_acl):
        return False
    # A private parent explains `read`, but not `ownRead`.
    own_acl = row.get("ownRead")
    if own_acl and get_access_level(own_acl) < get_access_level(
        compute_own_acl(record.get("read"))
    ):
        return True
    access_change = compare_access(row.get("read"), compute_acl(kind, record, parent_acl))
    return access_change is AccessChange.WIDER and not is_accepted_acl(
        kind, row.get("read"), record, parent_acl
    )
