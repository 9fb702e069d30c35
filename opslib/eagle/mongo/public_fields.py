"""eagle-api's rules, as of December 2026, for which fields of a record the public can read."""

from typing import Any

from opslib.eagle.mongo.bson_json import convert_to_json
from opslib.eagle.mongo.repository import Projection
from opslib.eagle.mongo.schemas import LEGISLATION_BLOCKS, PUSH_BOOKKEEPING, hydrate_list_item
from opslib.eagle.mongo.visibility import is_readable
from opslib.eagle.source import COMMENT_FIELDS, is_update_image, remove_anonymous_author
from opslib.model.kinds import COMMENTS, DOCUMENTS, LISTS, ORGANIZATIONS, UPDATES, Kind
from opslib.model.values import Record, coerce_object

PROJECT_REFERENCES = (
    *("proponent", "currentPhaseName", "eacDecision", "CEAAInvolvement"),
    "applicableRegulation",
)
"""The fields of a project that search replaces with the referenced record."""

_WITHHELD_FIELDS = frozendict(
    {
        ORGANIZATIONS: ("address1", "address2", "description", "postal"),
        UPDATES: ("_addedBy", "_updatedBy", "_deletedBy", "notifiedAt"),
    }
)
_PROJECT_ROOT_FIELDS = frozenset(
    {"_id", "read", "pins", "pinsRead", "hasMetCommentPeriods"}
    | {"projectCAC", "projectCACPublished", "cacEmail"}
)
_OMITTED_BLOCK_FIELDS = _PROJECT_ROOT_FIELDS.union(
    PUSH_BOOKKEEPING, ("cacMembers", "pinsHistory", "updatedBy", "write", "delete")
)
_DEFAULT_BLOCK = "legislation_2002"


def get_projection(kind: Kind) -> Projection:
    """Staff notes and withheld fields never leave the server."""
    if kind is COMMENTS:
        return ("read", *COMMENT_FIELDS)
    return dict.fromkeys((*PUSH_BOOKKEEPING, *_WITHHELD_FIELDS.get(kind, ())), False)


def build_record(kind: Kind, document: Record) -> Record:
    """Return the public JSON of a published `document` that was read with `get_projection`."""
    if kind is LISTS:
        return hydrate_list_item(document)
    record: Record = convert_to_json(_remove_private_objects(document))
    if kind is COMMENTS:
        remove_anonymous_author(record)
    elif kind is DOCUMENTS and not is_update_image(record):
        record["status"] = "published"
    return record


def flatten_project(document: Record) -> Record:
    """Return the public fields of a project's root and current legislation block, as BSON."""
    document = _remove_private_objects(document)
    name = document.get("currentLegislationYear")
    block = coerce_object(document.get(name if name in LEGISLATION_BLOCKS else _DEFAULT_BLOCK))
    project = {key: value for key, value in block.items() if key not in _OMITTED_BLOCK_FIELDS}
    project |= {key: value for key, value in document.items() if key in _PROJECT_ROOT_FIELDS}
    if project.get("projectCACPublished") is not True:
        project.pop("cacEmail", None)
    return project


def _remove_private_objects(value: Any) -> Any:
    """Search descends only into an object without a `read`, and keeps a public one whole."""
    if isinstance(value, dict) and value.get("read") is None:
        items = ((key, item) for key, item in value.items() if not _is_private_object(item))
        return {key: _remove_private_objects(item) for key, item in items}
    if isinstance(value, list):
        return [_remove_private_objects(item) for item in value if not _is_private_object(item)]
    return value


def _is_private_object(value: object) -> bool:
    return isinstance(value, dict) and not is_readable(value)
