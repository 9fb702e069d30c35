"""Fills a mirror directly, in the state that DEMI's own seed and pushes would produce."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from opslib.common.concurrency import map_ordered
from opslib.demi.store import Store, WriteOperation
from opslib.eagle.source import COMMENT_FIELDS
from opslib.errors import StoreError
from opslib.model.kinds import CHUNK_PARTITION_FIELD, CONTAINERS, KINDS, LISTS, PROJECTS, Kind
from opslib.model.parents import ParentEntry
from opslib.model.values import ABSENT, Labels, Record, Row
from opslib.rules.access import compute_acl
from opslib.rules.parents import build_parent_entry
from opslib.rules.rows import build_row
from opslib.sandbox.corpus import build_project_rows
from opslib.sandbox.eagle_responses import build_comment_result, build_search_result, is_public
from opslib.sandbox.record_collection import RecordCollection


def build_mirror_rows(
    records: list[Record], *, misfiled: str | None = None
) -> Iterator[tuple[Kind, Row]]:
    """Yield the rows of a mirror that is in sync with a generated corpus.

    The children of the notification whose id is `misfiled` are stored under the Track
    project with that id.
    """
    collection = RecordCollection(records)
    labels = {item["_id"]: item["name"] for item in _list_published(collection, LISTS)}
    parents: dict[str | None, ParentEntry] = {}
    for row in build_project_rows(records):
        if row["eagleId"]:
            parents[row["eagleId"]] = build_parent_entry(PROJECTS, row)
        yield PROJECTS, row
    for kind in (kind for kind in KINDS.values() if kind is not PROJECTS):
        is_parent = bool(kind.children)
        for record in _list_published(collection, kind):
            row = build_mirror_row(
                kind, record, parents.get(kind.get_parent_key(record)), labels=labels
            )
            if is_parent and row["id"] != misfiled:
                parents[row["id"]] = build_parent_entry(kind, row)
            yield kind, row


def build_mirror_row(
    kind: Kind,
    record: Record,
    parent: ParentEntry | None,
    *,
    stored: Row | None = None,
    labels: Labels | None = None,
) -> Row:
    return build_row(
        kind,
        record,
        read=compute_acl(kind, record, parent.get_acl_for(kind) if parent else None),
        placement=parent.build_placement(kind) if parent else {},
        stored=stored,
        labels=labels or {},
        now=datetime.now(UTC),
    )


def build_chunk_rows(kind: Kind, document: Row, count: int) -> list[Row]:
    """Return the search chunks that DEMI would extract from a document."""
    copied_fields = {
        field: document.get(field) for field in (*kind.chunk_fields, "read", "isPublished")
    }
    return [
        {"id": f"{document['id']}-{n}", CHUNK_PARTITION_FIELD: document["id"], **copied_fields}
        | {"content": f"Page {n + 1}.", "itemHash": f"{n:08x}"}
        for n in range(count)
    ]


def load_rows(store: Store, rows: Iterable[tuple[str, Row]]) -> None:
    """Create each row in the container named beside it."""
    partitions: defaultdict[tuple[str, object], list[WriteOperation]] = defaultdict(list)
    for container, row in rows:
        partition = row.get(CONTAINERS[container], ABSENT)
        partitions[container, partition].append(WriteOperation("create", row["id"], row))
    for results in map_ordered(
        lambda address: store.write_batch(*address, partitions[address]), partitions, workers=4
    ):
        if any(result.status != "done" for result in results):
            raise StoreError("The mirror already stores some of the rows to load.")


def _list_published(collection: RecordCollection, kind: Kind) -> Iterator[Record]:
    """Return a kind's records as the public API returns them."""
    records = [r for r in collection.list_records(kind.dataset or "Comment") if is_public(r)]
    if kind.dataset:
        return (build_search_result(collection, record, total=len(records)) for record in records)
    return (build_comment_result(record, COMMENT_FIELDS) for record in records)
