"""Which records eagle-api returns to the public, and in what shape, in each of its versions."""

from collections.abc import Container
from typing import Any, Literal

from opslib.model.values import Record
from opslib.sandbox.record_collection import RecordCollection

ApiVersion = Literal["january", "october"]

CHILD_DATASETS = ("Document", "CommentPeriod", "RecentActivity")
LEGISLATION_BLOCKS = tuple(f"legislation_{year}" for year in (1996, 2002, 2018, 2025))
PROJECT_FIELDS = ("_id", "read", "pins", "pinsRead", "projectCAC")
PROJECT_REFERENCES = ("proponent", "currentPhaseName", "eacDecision", "CEAAInvolvement")
ORGANIZATION_WITHHELD = ("description", "postal", "address1", "address2")
UPDATE_WITHHELD = ("notifiedAt", "_addedBy", "_updatedBy")
LIST_DEFAULTS: Record = {
    **dict.fromkeys(("name", "type", "item", "guid")),
    **dict.fromkeys(("_updatedBy", "_addedBy", "_deletedBy"), "system"),
    "legislation": 0,
    "read": [],
    "write": [],
}
COMMENT_FIELDS = frozenset(
    {
        *("author", "comment", "commentId", "dateAdded", "datePosted", "dateUpdated", "documents"),
        *("submittedCAC", "isAnonymous", "location", "period", "proponentStatus", "publishedNotes"),
        *("valuedComponents", "eaoNotes", "eaoStatus", "proponentNotes", "rejectedNotes"),
        *("rejectedReason", "write", "delete"),
    }
)


def is_public(record: Record, api_version: ApiVersion) -> bool:
    """Return whether the record's own fields let an anonymous caller read it."""
    schema, acl = record["_schemaName"], record.get("read")
    has_public_role = _has_public_role(acl)
    is_deleted = record.get("isDeleted", False) is not False
    if api_version == "january":
        if schema == "Document":
            return has_public_role and not is_deleted
        return has_public_role or acl is None
    if schema == "Comment":
        return has_public_role
    if schema == "List":
        return has_public_role or record.get("read", []) == []
    return (has_public_role or acl is None) and not is_deleted


def _has_public_role(acl: object) -> bool:
    """MongoDB matches a scalar as it does an array element, and the collation ignores case."""
    return any(str(role).lower() == "public" for role in (acl if type(acl) is list else [acl]))


def find_private_parent_ids(collection: RecordCollection) -> frozenset[str]:
    """Return the projects and notifications whose children October's search omits."""
    parents = collection.list_records("Project") + collection.list_records("ProjectNotification")
    return frozenset(
        parent["_id"]
        for parent in parents
        if parent.get("read") not in (None, []) and not _has_public_role(parent["read"])
    )


def is_live(update: Record, now: str) -> bool:
    """Return whether an Update passes October's status gate. `now` is an ISO timestamp."""
    if update.get("status") is None:
        return update.get("active") is True
    publish_date = update.get("publishDate")
    return update["status"] == "published" and isinstance(publish_date, str) and publish_date <= now


def flatten_project(project: Record) -> Record:
    """Return the current legislation block, with the top-level fields that search keeps."""
    return _get_current_block(project) | _select_fields(project, PROJECT_FIELDS)


def build_search_result(
    collection: RecordCollection, record: Record, api_version: ApiVersion, *, total: int
) -> Record:
    """Return a record as search returns it by default."""
    match record["_schemaName"], api_version:
        case "Project", _:
            return _populate_references(collection, flatten_project(record), PROJECT_REFERENCES)
        case "Document", _:
            return record | {"status": "published", "totalCount": total}
        case "Organization", _:
            return _omit_fields(record, ORGANIZATION_WITHHELD)
        case "RecentActivity", "october":
            return _omit_fields(record, UPDATE_WITHHELD)
        case "List", "october":
            return LIST_DEFAULTS | record
        case _:
            return record


def build_nested_project(
    collection: RecordCollection, project: Record, api_version: ApiVersion
) -> Record:
    """Return a project as `projectLegislation=all` returns it."""
    blocks = LEGISLATION_BLOCKS if api_version == "october" else LEGISLATION_BLOCKS[:-1]
    return project | {
        name: _populate_references(collection, project.get(name) or {}, PROJECT_REFERENCES)
        for name in blocks
    }


def populate_parent(collection: RecordCollection, result: Record) -> Record:
    """Return a result as `populate=true` does: a missing parent becomes `{}`, without its id."""
    parent = collection.get_record(result.get("project") or "") or {}
    if parent.get("_schemaName") == "Project":
        parent |= _populate_references(
            collection, _get_current_block(parent), ("currentPhaseName",)
        )
    return result | {"project": parent}


def build_comment_result(comment: Record, fields: Container[str]) -> Record:
    """Return the requested fields. An anonymous author is removed only if the flag is requested."""
    result = {
        field: value
        for field, value in comment.items()
        if field in fields or field in ("_id", "read")
    }
    return _omit_fields(result, ("author",)) if result.get("isAnonymous") is True else result


def _get_current_block(project: Record) -> Record:
    block = project.get(str(project.get("currentLegislationYear") or "legislation_2002"))
    return block if isinstance(block, dict) else {}


def _populate_references(
    collection: RecordCollection, record: Record, references: Container[str]
) -> Record:
    def resolve_value(field: str, value: Any) -> Any:
        is_reference = field in references and isinstance(value, str)
        return collection.get_record(value) if is_reference else value

    return {field: resolve_value(field, value) for field, value in record.items()}


def _select_fields(record: Record, fields: Container[str]) -> Record:
    return {field: value for field, value in record.items() if field in fields}


def _omit_fields(record: Record, fields: Container[str]) -> Record:
    return {field: value for field, value in record.items() if field not in fields}
