"""Injects the types of drift that have occurred in production."""

from opslib.demi.store import Store, WriteOperation
from opslib.model.kinds import CHUNKS, DOCUMENTS, KINDS, NOTIFICATIONS
from opslib.model.values import Record
from opslib.sandbox.record_collection import RecordCollection
from opslib.sandbox.seed import build_chunk_rows, build_mirror_rows, load_rows


def get_first_notification(records: list[Record]) -> str:
    """Return the id that the corpus also gives to a private Track project."""
    return str(next(r["_id"] for r in records if r["_schemaName"] == NOTIFICATIONS.dataset))


def inject_id_collision(store: Store, records: list[Record], notification_id: str) -> None:
    """Move a notification's documents, period and comments to the Track project with its id."""
    placed_kinds = [kind for kind in KINDS.values() if kind.placement_fields]
    stored = {
        row["id"]: (kind, row)
        for kind in placed_kinds
        for row in store.scan_rows(kind.container, where=("projectId", [notification_id]))
    }
    for kind, row in stored.values():
        delete = WriteOperation("delete", row["id"], etag=row["_etag"])
        store.write_batch(kind.container, kind.get_partition_key(row), [delete])
    rows = []
    for kind, row in build_mirror_rows(records, misfiled=notification_id):
        if row["id"] in stored and kind is DOCUMENTS:
            rows.append((kind.container, row | {"contentExtracted": True, "contentPageCount": 3}))
            rows += [(CHUNKS, chunk) for chunk in build_chunk_rows(kind, row, 3)]
        elif row["id"] in stored:
            rows.append((kind.container, row))
    load_rows(store, rows)


def simulate_lost_pushes(collection: RecordCollection) -> None:
    """Edit Eagle without a push: unpublish two records, edit two and upload one."""

    def get_last_public(schema: str, offset: int = 1) -> Record:
        return [r for r in collection.list_records(schema) if "public" in r.get("read", ())][
            -offset
        ]

    private_acl = ["staff", "sysadmin"]
    collection.update_record(
        get_last_public("Comment")["_id"], read=private_acl, eaoStatus="Rejected"
    )
    collection.update_record(get_last_public("Document")["_id"], read=private_acl)
    collection.update_record(
        get_last_public("Document", 2)["_id"], displayName="Amended application"
    )
    collection.update_record(get_last_public("Organization")["_id"], city="Prince George")
    template = get_last_public("Document", 3)
    collection.put_record(
        template
        | {"_id": template["_id"][:8] + "cd" + template["_id"][10:], "displayName": "Late upload"}
    )
