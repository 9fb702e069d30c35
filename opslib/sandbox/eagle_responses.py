"""Which records eagle-api returns to the public, and in what shape."""

from collections.abc import Container
from typing import Any

from opslib.model.values import Record
from opslib.sandbox.record_collection import RecordCollection

CHILD_DATASETS = ("Document", "CommentPeriod", "RecentActivity")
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


def is_public(record: Record) -> bool:
    """Return whether the record's own fields let an anonymous caller read it."""
    schema, acl = record["_schemaName"], record.get("read")
    is_deleted = record.get("isDeleted", False) is not False
    if schema == "Comment":
        return has_public_role(acl)
    if schema == "List":
        return has_public_role(acl) or record.get("read", []) == []
    return (has_public_role(acl) or acl is None) and not is_deleted


def has_public_role(acl: object) -> bool:
    """MongoDB matches a scalar as it does an array element, and the collation ignores case."""
    return any(str(role).lower() == "public" for role in (acl if type(acl) is list else [acl]))


def has_private_parent(collection: RecordCollection, record: Record) -> bool:
    """Return whether search omits the record because of its project or notification."""

    def find_private_ids() -> frozenset[str]:
        parents = collection.list_records("Project") + collection.list_records(
            "ProjectNotification"
        )
        return frozenset(
            parent["_id"]
            for parent in parents
            if parent.get("read") not in (None, []) and not has_public_role(parent["read"])
        )

    private_ids = collection.get_view("private parents", find_private_ids)
    return (
        record["_schemaName"] in CHILD_DATASETS
        and str(record.get("project")).lower() in private_ids
    )


def is_update_published(update: Record, now: str) -> bool:
    """Return whether an Update passes the status gate. `now` is an ISO timestamp."""
    if update.get("status") is None:
        return update.get("active") is True
    publish_date = update.get("publishDate")
    return update["status"] == "published" and isinstance(publish_date, str) and publish_date <= now


def flatten_project(project: Record) -> Record:
    """Return the current legislation block, with the top-level fields that search keeps."""
    return get_current_block(project) | _select_fields(project, PROJECT_FIELDS)


def build_search_result(collection: RecordCollection, record: Record, *, total: int) -> Record:
    """Return a record as search returns it by default."""
    match record["_schemaName"]:
        case "Project":
            return populate_references(collection, flatten_project(record), PROJECT_REFERENCES)
        case "Document":
            return record | {"status": "published", "totalCount": total}
        case "Organization":
            return omit_fields(record, ORGANIZATION_WITHHELD)
        case "RecentActivity":
            return omit_fields(record, UPDATE_WITHHELD)
        case "List":
            return LIST_DEFAULTS | record
        case _:
            return record


def build_comment_result(comment: Record, fields: Container[str]) -> Record:
    """Return the requested fields. An anonymous author is removed only if the flag is requested."""
    result = {
        field: value
        for field, value in comment.items()
        if field in fields or field in ("_id", "read")
    }
    return omit_fields(result, ("author",)) if result.get("isAnonymous") is True else result


def get_current_block(project: Record) -> Record:
    block = project.get(str(project.get("currentLegislationYear") or "legislation_2002"))
    return block if isinstance(block, dict) else {}


def populate_references(
    collection: RecordCollection, record: Record, references: Container[str]
) -> Record:
    def resolve_value(field: str, value: Any) -> Any:
        is_reference = field in references and isinstance(value, str)
        return collection.get_record(value) if is_reference else value

    return {field: resolve_value(field, value) for field, value in record.items()}


def _select_fields(record: Record, fields: Container[str]) -> Record:
    return {field: value for field, value in record.items() if field in fields}


def omit_fields(record: Record, fields: Container[str]) -> Record:
    return {field: value for field, value in record.items() if field not in fields}
