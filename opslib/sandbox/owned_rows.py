"""Adds one of each sort of row that DEMI or ENGAGE owns to a seeded mirror."""

from uuid import NAMESPACE_OID, uuid5

from opslib.demi.store import Store, WriteOperation
from opslib.model.kinds import (
    COMMENTS,
    DOCUMENTS,
    NOTIFICATIONS,
    ORGANIZATIONS,
    PERIODS,
    PROJECTS,
    UPDATES,
    Kind,
)
from opslib.model.rows import strip_system_fields
from opslib.model.values import Row
from opslib.rules.access import compute_own_acl, get_owner_record, replace_acl
from opslib.rules.mappings import map_content
from opslib.sandbox.seed import load_rows

NATIVE_PROJECT_ID, DELETED_PROJECT_ID = "9001", "9002"
ENGAGE_PERIOD_ID = "engage-1"
ENGAGE_URL = "https://engage.example/draft-conditions"
STAFF_USER = "staff.user"

_PUBLIC = ["staff", "idir", "public"]
_TIMESTAMP = "2025-11-20T00:00:00.000Z"


def add_owned_rows(store: Store) -> None:
    """Add the rows, none of which is drift. The mirror needs a public project with an Eagle id.

    The first such project gets children from DEMI and ENGAGE. DEMI takes over the last one, and
    the last period that is under a project.
    """
    projects = [row for row in store.scan_rows(PROJECTS.container) if row["isPublished"]]
    projects.sort(key=lambda row: (len(row["id"]), row["id"]))
    project_ids = [row["id"] for row in projects]
    _patch_row(store, PROJECTS, projects[-1], {"demiOwnedAt": _TIMESTAMP})
    periods = store.scan_rows(PERIODS.container, where=("projectId", project_ids))
    if period := max(periods, key=lambda row: row["id"], default=None):
        sources = period["sources"] | {"demi": {"read": _PUBLIC}}
        fields = {"sourceSystem": "demi", "syncVersion": 1, "sources": sources}
        _patch_row(store, PERIODS, period, fields)
    load_rows(store, ((kind.container, row) for kind, row in _build_owned_rows(projects[0])))


def take_over_row(kind: Kind, row: Row, timestamp: str) -> Row:
    """Return `row` with the fields that every staff write in DEMI sets."""
    row = row | {"syncVersion": row.get("syncVersion", 0) + 1}
    if kind is PROJECTS:
        return {"demiOwnedAt": timestamp, **row, "updatedAt": timestamp}
    if kind is DOCUMENTS:
        return {"levelThreeReleasedAt": None, **row, "sourceSystem": "demi", "updatedAt": timestamp}
    if kind.parents:
        owner_record = {"read": compute_own_acl(get_owner_record(row).get("read") or row["read"])}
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
