"""DEMI's cascade of a pushed project's or period's access to its descendants, of any source."""

from opslib.common.clock import Clock
from opslib.demi.store import Store
from opslib.model.access import Acl, is_sealed
from opslib.model.change import Change
from opslib.model.kinds import DOCUMENTS, NOTIFICATIONS, UPDATES, Kind
from opslib.model.values import Row, format_iso_timestamp
from opslib.rules.access import (
    compute_cascade_acl,
    get_parent_acl,
    replace_acl,
)
from opslib.sync.writer import ChangeWriter

MAX_ATTEMPTS = 3
"""DEMI stops writing a row after this many etag conflicts."""


def cascade_access(store: Store, clock: Clock, kind: Kind, parent: Row) -> bool:
    """Cascade from `parent`, and return whether every descendant was written."""
    if kind is NOTIFICATIONS:
        return True
    results = [_cascade_to_kind(store, clock, child, parent) for child in kind.children]
    return all(results)


def _cascade_to_kind(store: Store, clock: Clock, kind: Kind, parent: Row) -> bool:
    if kind.placement_fields:
        where = (kind.partition_field, [parent["id"]])
    elif store.get_rows(NOTIFICATIONS.container, [parent["eagleId"]]):
        return True  # the Updates that reference this id belong to the notification
    else:
        where = ("projectId", [parent["eagleId"]])
    is_complete = True
    for _ in range(MAX_ATTEMPTS):
        changes = [
            Change(kind, row["id"], (row,), (cascaded_row,))
            for row in store.scan_rows(kind.container, where=where)
            if (cascaded_row := _build_cascaded_row(kind, row, get_parent_acl(parent), clock))
        ]
        results = ChangeWriter(store, clock).apply_changes(changes)
        for change, result in zip(changes, results, strict=True):
            if result.is_complete:
                is_complete &= cascade_access(store, clock, kind, change.after[0])
        if all(result.is_complete for result in results):
            return is_complete
    return False


def _build_cascaded_row(kind: Kind, row: Row, parent_acl: Acl, clock: Clock) -> Row | None:
    """Return `row` under `parent_acl`, or None if it is unchanged."""
    acl = compute_cascade_acl(kind, row, parent_acl)
    if is_sealed(row) or acl == row.get("read"):
        return None
    timestamp = {} if kind is UPDATES else {"updatedAt": format_iso_timestamp(clock.now())}
    own_acl = {} if kind is not DOCUMENTS else {"ownRead": row.get("ownRead") or row.get("read")}
    return replace_acl(row | own_acl | timestamp, acl)
