"""The fake DEMI's writes: a row, its search chunks, and the cascade to its descendants.

It shares no code with opslib's writer, which the tests compare with it.
"""

from collections.abc import Sequence

from opslib.common.clock import Clock
from opslib.demi.store import Store, WriteOperation
from opslib.errors import StoreError
from opslib.model.access import Acl, is_sealed
from opslib.model.kinds import (
    CHUNK_PARTITION_FIELD,
    CHUNKS,
    COMMENTS,
    DOCUMENTS,
    NOTIFICATIONS,
    UPDATES,
    Kind,
)
from opslib.model.rows import LABEL_FIELDS, MOVED_FROM, PENDING, PENDING_AT, strip_system_fields
from opslib.model.values import ABSENT, Row, format_iso_timestamp
from opslib.rules.access import compute_cascade_acl, get_parent_acl, replace_acl

MAX_ATTEMPTS = 3
"""DEMI stops writing a row after this many etag conflicts."""

_CHUNK_FIELDS = ("projectId", *(f"{label}Id" for label in LABEL_FIELDS), "read", "isPublished")


def get_move_marker(kind: Kind) -> str:
    """Return the field in which a moved row names its old partition."""
    return "movedFromPeriodId" if kind is COMMENTS else MOVED_FROM


class FakeRowWriter:
    """Each write is guarded by the etag that was read. A rejected one raises StoreError."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self.store = store
        self._clock = clock

    def get_timestamp(self) -> str:
        return format_iso_timestamp(self._clock.now())

    def write_row(self, container: str, stored: Row | None, row: Row) -> Row | None:
        """Replace `stored`, or create `row`. Return it with its etag, or None after a conflict."""
        body = strip_system_fields(row)
        write = (
            WriteOperation("replace", row["id"], body, stored["_etag"])
            if stored
            else WriteOperation("create", row["id"], body)
        )
        etag = self._send_write(container, row, write)
        return None if etag is None else body | {"_etag": etag}

    def save_row(self, kind: Kind, copies: Sequence[Row], row: Row) -> bool:
        """Store `row` instead of `copies`, and update its chunks. Return False after a conflict."""
        partition, marker = kind.get_partition_key(row), get_move_marker(kind)
        stored = next((old for old in copies if kind.get_partition_key(old) == partition), None)
        old_copies = [old for old in copies if old is not stored]
        if kind is DOCUMENTS and any(
            old.get(field) != row.get(field) for old in copies for field in _CHUNK_FIELDS
        ):
            row = row | {PENDING: True, PENDING_AT: self.get_timestamp()}
        markers = {marker: old_copies[0].get(kind.partition_field)} if old_copies else {}
        written = self.write_row(kind.container, stored, row | markers)
        if written and old_copies:
            for old in old_copies:
                delete = WriteOperation("delete", old["id"], etag=old["_etag"])
                if self._send_write(kind.container, old, delete) is None:
                    return False
            final_row = row if kind is DOCUMENTS else row | {marker: None}
            written = self.write_row(kind.container, written, final_row)
        if written and row.get(PENDING):
            self.run_chunk_job(row["id"])
        return written is not None

    def run_chunk_job(self, document_id: str) -> None:
        """Restamp a flagged document's chunks, and lower its flag. DEMI queues this job."""
        for document in self.store.get_rows(DOCUMENTS.container, [document_id]):
            if not document.get(PENDING):
                continue
            stamp = {"parentFieldsVersion": 1, "parentStampedAt": document.get(PENDING_AT)}
            fields = {field: document.get(field) for field in _CHUNK_FIELDS} | stamp
            if self.patch_chunks(document_id, fields):
                cleared = document | {PENDING: False, PENDING_AT: None}
                self.write_row(DOCUMENTS.container, document, cleared)

    def patch_chunks(self, document_id: str, fields: Row) -> bool:
        """Set `fields` on each chunk of a document, and return whether all were written."""
        chunks = list(self.store.scan_rows(CHUNKS, where=(CHUNK_PARTITION_FIELD, [document_id])))
        patch = fields | {"itemHash": None}
        return None not in [self.write_row(CHUNKS, chunk, chunk | patch) for chunk in chunks]

    def cascade_access(self, kind: Kind, parent: Row) -> bool:
        """Derive the access of every descendant, of any source. Return whether all were written."""
        children = () if kind is NOTIFICATIONS else kind.children
        results = [self._cascade_to_kind(child_kind, parent) for child_kind in children]
        return all(results)

    def _cascade_to_kind(self, kind: Kind, parent: Row) -> bool:
        parent_ids = [parent["id"]]
        # The Updates that reference a notification's id belong to the notification.
        eagle_id = parent.get("eagleId") if kind is UPDATES else None
        if eagle_id and not self.store.get_rows(NOTIFICATIONS.container, [eagle_id]):
            parent_ids.append(eagle_id)
        is_complete = True
        written_ids: set[str] = set()
        for _ in range(MAX_ATTEMPTS):
            rows = self.store.scan_rows(kind.container, where=(kind.parent_key_field, parent_ids))
            remaining = [row for row in rows if not is_sealed(row) and row["id"] not in written_ids]
            for stored in remaining:
                row = self._build_cascaded_row(kind, stored, get_parent_acl(parent))
                if self.save_row(kind, [stored], row):
                    written_ids.add(row["id"])
                    is_complete &= self.cascade_access(kind, row)
            if written_ids.issuperset(row["id"] for row in remaining):
                return is_complete
        return False

    def _build_cascaded_row(self, kind: Kind, stored: Row, parent_acl: Acl) -> Row:
        row = replace_acl(stored, compute_cascade_acl(kind, stored, parent_acl))
        if kind is UPDATES:
            return row | {"notifySkippedAt": None, "notifySkipReason": None}
        if kind is DOCUMENTS:
            row["ownRead"] = stored.get("ownRead") or stored.get("read")
        return row | {"updatedAt": self.get_timestamp()}

    def _send_write(self, container: str, row: Row, write: WriteOperation) -> str | None:
        """Return the new etag, which is empty for a delete, or None after a conflict."""
        partition = row.get(self.store.get_partition_field(container), ABSENT)
        [result] = self.store.write_batch(container, partition, [write])
        if result.status == "failed":
            raise StoreError(result.reason)
        return (result.etag or "") if result.status == "done" else None
