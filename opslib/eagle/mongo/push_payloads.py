"""Push bodies, as eagle-api's controllers send them. Nothing is withheld, so never log one."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from opslib.eagle.mongo.schemas import LEGISLATION_BLOCKS, MODELS, PUSH_BOOKKEEPING, apply_schema
from opslib.model.rows import LABEL_FIELDS
from opslib.model.values import Record, coerce_list, get_reference_id

RecordsById = Mapping[str, Record]

_LIST_REFS = ("eacDecision", "currentPhaseName", "CEAAInvolvement")

ENRICHED_FIELDS = {
    "project": {
        "applicableRegulation": "the regulation's name and link, in each legislation block",
        "proponentId": "the proponent's id, in each block",
        "proponentName": "the proponent's name, in each block",
        **dict.fromkeys((*_LIST_REFS, "phaseHistory"), "the List item, in place of its id"),
        "pins": "each pinned organization's name and province",
        "featuredDocuments": "the ids as text",
    },
    "document": {f"labels.{field}": "the List item's name" for field in LABEL_FIELDS},
}
"""By push kind: the fields that a body has beyond what MongoDB stores."""


class ReferenceResolver(Protocol):
    """The records that a body names, as JSON by id, whether or not they are published."""

    def list_items(self) -> RecordsById: ...

    def get_organizations(self, ids: Collection[str]) -> RecordsById: ...


def build_payload(
    push_kind: str, stored: Record, references: ReferenceResolver, pushed_at: int
) -> Record:
    """The body for a stored record. `pushed_at` is epoch milliseconds from before it was read."""
    fields = {key: value for key, value in stored.items() if key not in PUSH_BOOKKEEPING}
    doc = apply_schema(MODELS[push_kind].schema, fields)
    doc["id"] = doc["_id"]
    body: Record = {"doc": doc, "pushedAt": pushed_at}
    if push_kind == "project":
        _enrich_project(doc, references)
    elif push_kind == "document":
        items = references.list_items()
        label_fields = (field for field in LABEL_FIELDS if doc.get(field))
        body["labels"] = {
            field: _select_fields(items, doc[field], "name")["name"] for field in label_fields
        }
    return body


def _enrich_project(doc: Record, references: ReferenceResolver) -> None:
    blocks = [doc[name] for name in LEGISLATION_BLOCKS if doc.get(name)]
    organization_ids = {
        *coerce_list(doc.get("pins")),
        *(block.get("proponent") for block in blocks),
    }
    organizations = references.get_organizations([value for value in organization_ids if value])
    for block in blocks:
        _enrich_block(block, references.list_items(), organizations)
    if doc.get("pins"):
        pins = (pin for pin in dict.fromkeys(doc["pins"]) if pin in organizations)
        doc["pins"] = [_select_fields(organizations, pin, "name", "province") for pin in pins]
    if doc.get("featuredDocuments"):
        doc["featuredDocuments"] = [document for document in doc["featuredDocuments"] if document]
    # The model derives this from a field that only the blocks have, so it never varies.
    doc["nature"] = "Unknown nature value"


def _enrich_block(block: Record, items: RecordsById, organizations: RecordsById) -> None:
    regulation, proponent = block.get("applicableRegulation"), block.get("proponent")
    block["applicableRegulation"] = regulation and _select_fields(items, regulation, "name", "item")
    block["proponentId"] = proponent
    block["proponentName"] = proponent and _select_fields(organizations, proponent, "name")["name"]
    for field in _LIST_REFS:
        if field in block:
            block[field] = _resolve_list_item(block[field], items)
    if isinstance(block.get("phaseHistory"), list):
        block["phaseHistory"] = [
            _resolve_list_item(phase, items) for phase in block["phaseHistory"]
        ]


def _resolve_list_item(value: Any, items: RecordsById) -> Any:
    item = get_reference_id(value)
    if item is None or item not in items or (isinstance(value, dict) and "name" in value):
        return value
    return _select_fields(items, item, "name", "type", "legislation")


def _select_fields(records: RecordsById, record_id: str, *fields: str) -> Record:
    """The id with these fields of its record. One that is absent or empty is null."""
    value = records.get(record_id, {})
    return {"_id": record_id} | {f: None if value.get(f) == "" else value.get(f) for f in fields}
