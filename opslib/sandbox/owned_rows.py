"""Adds to a seeded mirror one of each sort of row that DEMI, its staff or ENGAGE have written."""

from uuid import NAMESPACE_OID, uuid5

from opslib.demi.store import Store, WriteOperation
from opslib.model.kinds import (
    CHUNKS,
    COMMENTS,
    DOCUMENTS,
    NOTIFICATIONS,
    ORGANIZATIONS,
    PERIODS,
    PROJECTS,
    UPDATES,
    Kind,
)
from opslib.model.rows import is_taken_over, strip_system_fields
from opslib.model.values import Row
from opslib.rules.access import compute_own_acl, get_owner_record, replace_acl
from opslib.rules.mappings import map_content
from opslib.sandbox.fake_cascade import get_move_marker
from opslib.sandbox.seed import build_chunk_rows, load_rows

NATIVE_PROJECT_ID, DELETED_PROJECT_ID = "9001", "9002"
ENGAGE_PERIOD_ID = "engage-1"
ENGAGE_URL = "https://engage.example/draft-conditions"
STAFF_USER = "staff.user"


_STAFF_EDITS: dict[Kind, Row] = {
    ORGANIZATIONS: {"city": "Edited in DEMI"},
    NOTIFICATIONS: {"description": "Edited in DEMI."},
    UPDATES: {"headline": "Edited in DEMI"},
    DOCUMENTS: {"description": "Edited in DEMI."},
    COMMENTS: {"isAnonymous": True, "eaoNotes": "Name withheld on request."},
}
_EXTRACTION_INTERVAL = 10
"""One document in this many has chunks."""

_PUBLIC = ["staff", "idir", "public"]
_TIMESTAMP = "2025-11-20T00:00:00.000Z"


def add_owned_rows(store: Store) -> None:
    """Add the rows, none of which is drift. The mirror needs a public project with an Eagle id.

    The first such project gets children from DEMI and ENGAGE. DEMI takes over the last one, and
    the last period that is under a project. Staff edit one row of each other kind.
    """
    projects = [row for row in store.scan_rows(PROJECTS.container) if row["isPublished"]]
    projects.sort(key=lambda row: (len(row["id"]), row["id"]))
    project_ids = [row["id"] for row in projects]
    _patch_row(store, PROJECTS, projects[-1], {"demiOwnedAt": _TIMESTAMP})
    periods = store.scan_rows(PERIODS.container, where=("projectId", project_ids))
    if period := max(periods, key=lambda row: row["id"], default=None):
        _patch_row(store, PERIODS, period, take_over_row(PERIODS, period, _TIMESTAMP))
    _add_chunks(store)
    _add_staff_edits(store)
    load_rows(store, ((kind.container, row) for kind, row in _build_owned_rows(projects[0])))


def _list_editable_rows(store: Store, kind: Kind) -> list[Row]:
    """Return the public mirrored rows, by id, outside the id collision and DEMI's projects."""
    projects = list(store.scan_rows(PROJECTS.container))
    notification_ids = {row["id"] for row in store.scan_rows(NOTIFICATIONS.container)}
    excluded_ids = notification_ids & {row["eagleId"] for row in projects}
    excluded_ids |= {row[f] for row in projects if is_taken_over(row) for f in ("id", "eagleId")}
    rows = (
        row
        for row in store.scan_rows(kind.container)
        if kind.constants.items() <= row.items()
        and row["isPublished"]
        and excluded_ids.isdisjoint((row["id"], row.get("projectId")))
    )
    return sorted(rows, key=lambda row: row["id"])


def _add_chunks(store: Store) -> None:
    for row in _list_editable_rows(store, DOCUMENTS)[::_EXTRACTION_INTERVAL]:
        if not row["contentExtracted"]:
            _patch_row(store, DOCUMENTS, row, {"contentExtracted": True, "contentPageCount": 2})
            load_rows(store, ((CHUNKS, chunk) for chunk in build_chunk_rows(DOCUMENTS, row, 2)))


def _add_staff_edits(store: Store) -> None:
    """Edit the middle row of each kind, because the demo's drift is in the first and last ones."""

    def select_rows(kind: Kind, count: int = 1) -> list[Row]:
        rows = _list_editable_rows(store, kind)
        return rows[len(rows) // 2 :][:count]

    for kind, fields in _STAFF_EDITS.items():
        for row in select_rows(kind):
            _patch_row(store, kind, row, take_over_row(kind, row, _TIMESTAMP) | fields)
    for comment in select_rows(COMMENTS, 2)[1:]:
        _patch_row(store, COMMENTS, comment, {get_move_marker(COMMENTS): None})
    for period in select_rows(PERIODS):
        count = (period["commentIdCount"] or 0) + 1
        fields = {"commentIdCount": count, get_move_marker(PERIODS): None}
        _patch_row(store, PERIODS, period, fields)


def take_over_row(kind: Kind, row: Row, timestamp: str) -> Row:
    """Return `row` with the fields that every staff write in DEMI sets."""
    row = row | {"syncVersion": row.get("syncVersion", 0) + 1}
    if kind is PROJECTS:
        return {"demiOwnedAt": timestamp, **row, "updatedAt": timestamp}
    if kind is DOCUMENTS:
        return {"levelThreeReleasedAt": None, **row, "sourceSystem": "demi", "updatedAt": timestamp}
    if kind.parents:
        owner_record: Row = {
            "read": compute_own_acl(get_owner_record(row).get("read") or row["read"])
        }
        owner_record |= {"status": row.get("status")} if kind is UPDATES else {}
        row["sources"] = {"demi": owner_record, **row["sources"]}
    return row | {"sourceSystem": "demi", "updatedBy": STAFF_USER, "dateUpdated": timestamp}


def _build_owned_rows(project: Row) -> list[tuple[Kind, Row]]:
    placement = {"projectId": project["id"]}
    period = _build_row(PERIODS, "demi", instructions="Opened in DEMI", **placement)
    comment_placement = {"periodId": period["id"], **placement}
    native_project: Row = {"sourceSystem": "track", "eagleId": None, "sources": {}}
    deleted_project = native_project | {"id": DELETED_PROJECT_ID, "isDeleted": True}
    return [
        (
            PROJECTS,
            replace_acl(
                native_project | {"id": NATIVE_PROJECT_ID, "name": "Created in DEMI"}, _PUBLIC
            ),
        ),
        (PROJECTS, replace_acl(deleted_project | {"name": "Deleted in DEMI"}, ["staff"])),
        (ORGANIZATIONS, _build_row(ORGANIZATIONS, "demi", name="Added in DEMI Ltd.")),
        (NOTIFICATIONS, _build_row(NOTIFICATIONS, "demi", name="Received in DEMI")),
        (
            UPDATES,
            _build_row(UPDATES, "demi", headline="Posted in DEMI", projectId=project["eagleId"]),
        ),
        (DOCUMENTS, _build_row(DOCUMENTS, "demi", displayName="Uploaded in DEMI", **placement)),
        (
            DOCUMENTS,
            _build_row(DOCUMENTS, "engage", "engage-2", displayName="From ENGAGE", **placement),
        ),
        (PERIODS, period),
        (PERIODS, _build_row(PERIODS, "engage", ENGAGE_PERIOD_ID, metURL=ENGAGE_URL, **placement)),
        (COMMENTS, _build_row(COMMENTS, "demi", comment="Submitted in DEMI", **comment_placement)),
    ]


def _build_row(kind: Kind, owner: str, row_id: str | None = None, **fields: object) -> Row:
    dates = dict.fromkeys(("dateAdded", "dateUpdated"), _TIMESTAMP)
    row = {
        **kind.constants,
        **map_content(kind, {"content": "", **dates, **fields}, {}),
        **fields,
        "id": row_id or str(uuid5(NAMESPACE_OID, kind.name)),
        "eagleId": None,
        "sourceSystem": owner,
    }
    own_acl = (
        {"sources": {owner: {"read": _PUBLIC}}} if kind is not DOCUMENTS else {"ownRead": _PUBLIC}
    )
    return replace_acl(row | own_acl, _PUBLIC)


def _patch_row(store: Store, kind: Kind, row: Row, fields: Row) -> None:
    write = WriteOperation("replace", row["id"], strip_system_fields(row) | fields, row["_etag"])
    store.write_batch(kind.container, kind.get_partition_key(row), [write])
