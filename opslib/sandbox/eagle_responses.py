"""Which records the eagle-api of December 2026 returns to the public, and in what shape."""

from collections.abc import Container
from typing import Any

from opslib.eagle.mongo.schemas import hydrate_list_item
from opslib.model.values import Record, coerce_list, coerce_object
from opslib.sandbox.mongod import convert_to_bson
from opslib.sandbox.record_collection import RecordCollection

CHILD_DATASETS = ("Document", "CommentPeriod", "RecentActivity")
LEGISLATION_BLOCKS = tuple(f"legislation_{year}" for year in (1996, 2002, 2018, 2025))
PROJECT_ROOT_FIELDS = (
    *("_id", "read", "pins", "pinsRead", "projectCAC", "projectCACPublished", "cacEmail"),
    "hasMetCommentPeriods",
)
PROJECT_REFERENCES = (
    *("proponent", "currentPhaseName", "eacDecision", "CEAAInvolvement"),
    "applicableRegulation",
)
PUSH_FIELDS = ("demiPushPending", "demiPushFailedAt", "demiPushError")
WITHHELD_FIELDS = {
    "Project": ("cacMembers", "pinsHistory", "updatedBy", "write", "delete"),
    "Organization": ("description", "postal", "address1", "address2"),
    "RecentActivity": ("notifiedAt", "_addedBy", "_updatedBy", "_deletedBy"),
}
COMMENT_FIELDS = frozenset(
    {
        *("author", "comment", "commentId", "dateAdded", "datePosted", "dateUpdated", "documents"),
        *("submittedCAC", "isAnonymous", "location", "period", "proponentStatus", "publishedNotes"),
        "valuedComponents",
    }
)


def is_public(record: Record) -> bool:
    """Return whether the record's `read` and `isDeleted` let a listing include it."""
    acl = record.get("read")
    is_deleted = record.get("isDeleted", False) is not False
    match record["_schemaName"]:
        case "Comment":
            return has_public_role(acl)
        case "List":
            is_readable = has_public_role(acl) or record.get("read", []) == []
            return is_readable and record.get("isDeleted") is not True
        case "Document":
            return has_public_role(acl) and not is_deleted
        case _:
            return (has_public_role(acl) or acl is None) and not is_deleted


def is_update_image(record: Record) -> bool:
    source = str(record.get("documentSource"))
    return record["_schemaName"] == "Document" and source.upper() == "UPDATE"


def has_public_role(acl: object) -> bool:
    """MongoDB matches a scalar as it does an array element, and the collation ignores case."""
    return any(str(role).lower() == "public" for role in (acl if type(acl) is list else [acl]))


def passes_parent_gate(collection: RecordCollection, record: Record) -> bool:
    """A comment needs a readable period. Another child is hidden only by a private parent."""
    if record["_schemaName"] == "Comment":
        period_ids = collection.get_view("periods", lambda: _find_readable_period_ids(collection))
        return type(period_id := record.get("period")) is str and period_id in period_ids
    if record["_schemaName"] not in CHILD_DATASETS:
        return True
    private_ids = collection.get_view("parents", lambda: _find_private_parent_ids(collection))
    parent_ids = coerce_list(record.get("project")) or [record.get("project")]
    return not any(type(parent_id) is str and parent_id in private_ids for parent_id in parent_ids)


def _find_private_parent_ids(collection: RecordCollection) -> set[str]:
    parents = collection.list_records("Project") + collection.list_records("ProjectNotification")
    return {parent["_id"] for parent in parents if _hides_children(parent)}


def _find_readable_period_ids(collection: RecordCollection) -> set[str]:
    return {
        period["_id"]
        for period in collection.list_records("CommentPeriod")
        if not _hides_children(period) and passes_parent_gate(collection, period)
    }


def _hides_children(parent: Record) -> bool:
    return parent.get("read") not in (None, []) and not has_public_role(parent["read"])


def is_update_published(update: Record, now: str) -> bool:
    """Return whether an Update passes the status gate. `now` is an ISO timestamp."""
    if update.get("status") is None:
        return update.get("active") is True
    publish_date = update.get("publishDate")
    is_due = type(publish_date) is str and publish_date <= now
    return is_due and str(update["status"]).lower() == "published"


def flatten_project(project: Record) -> Record:
    """Return the current legislation block, with the root fields in place of its own."""
    block = omit_fields(get_current_block(project), PROJECT_ROOT_FIELDS)
    return _omit_withheld_fields("Project", block | select_fields(project, PROJECT_ROOT_FIELDS))


def build_search_result(collection: RecordCollection, record: Record, *, total: int) -> Record:
    """Return a record as search lists it."""
    schema = record["_schemaName"]
    if schema == "List":
        return hydrate_list_item(convert_to_bson(build_item_result(record)))
    record = _prune_private_objects(record)
    if schema == "Project":
        return populate_references(collection, flatten_project(record), PROJECT_REFERENCES)
    added_fields = {"status": "published", "totalCount": total} if schema == "Document" else {}
    return build_item_result(record) | added_fields


def build_item_result(record: Record) -> Record:
    """Return a record as `dataset=Item` does."""
    if record["_schemaName"] == "Comment":
        return build_comment_result(record, COMMENT_FIELDS)
    return _omit_withheld_fields(record["_schemaName"], record)


def build_comment_result(comment: Record, fields: Container[str]) -> Record:
    result = select_requested_fields(comment, fields)
    return result if comment.get("isAnonymous") is False else omit_fields(result, ("author",))


def get_current_block(project: Record) -> Record:
    name = project.get("currentLegislationYear")
    return coerce_object(project.get(name if name in LEGISLATION_BLOCKS else "legislation_2002"))


def populate_references(
    collection: RecordCollection, record: Record, references: tuple[str, ...]
) -> Record:
    """Replace each of `references` with its target, published or not. Omit one without a target."""
    return omit_fields(record, references) | {
        field: omit_fields(target, PUSH_FIELDS)
        for field in references
        if type(record.get(field)) is str and (target := collection.get_record(record[field]))
    }


def _omit_withheld_fields(schema: str, record: Record) -> Record:
    fields = {*PUSH_FIELDS, *WITHHELD_FIELDS.get(schema, ())}
    if schema == "Project" and record.get("projectCACPublished") is not True:
        fields.add("cacEmail")
    return omit_fields(record, fields)


def _prune_private_objects(value: Any) -> Any:
    """As MongoDB's `$redact`: an object with a `read` is kept whole, or removed."""

    def is_kept(item: Any) -> bool:
        acl = coerce_object(item).get("read")
        return acl is None or has_public_role(acl)

    if isinstance(value, list):
        return [_prune_private_objects(item) for item in value if is_kept(item)]
    if isinstance(value, dict) and value.get("read") is None:
        return {key: _prune_private_objects(item) for key, item in value.items() if is_kept(item)}
    return value


def select_requested_fields(record: Record, fields: Container[str]) -> Record:
    """Return what a route with a `fields` parameter does, which always has `_id` and `read`."""
    return {key: value for key, value in record.items() if key in fields or key in ("_id", "read")}


def select_fields(record: Record, fields: Container[str]) -> Record:
    return {field: value for field, value in record.items() if field in fields}


def omit_fields(record: Record, fields: Container[str]) -> Record:
    return {field: value for field, value in record.items() if field not in fields}
