"""A fake of the newest DEMI's anonymous reads: by id, `ids=`, downloads and two search datasets.

It decides what is served as DEMI does. Of a row, it returns only the ids and the title.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from flask import Flask, Response, request
from flask.typing import ResponseReturnValue

from opslib.common.clock import Clock
from opslib.demi.public_client import ENDPOINTS, MAX_IDS_PER_REQUEST
from opslib.demi.rows import RowReader, get_partition_filter
from opslib.demi.store import FieldFilter, Store
from opslib.errors import StoreError
from opslib.model.kinds import DOCUMENTS, NOTIFICATIONS, PERIODS, PROJECTS, UPDATES, Kind
from opslib.model.values import Record, Row, is_object_id
from opslib.rules.images import is_update_image

INDEXER_INTERVAL_SECONDS = 5
"""DEMI's is 5 minutes."""

_INDEXED_FIELDS = ("id", "eagleId", "read", "projectId", "documentSource", "name", "displayName")
_FILE_CONTENT = b"invented file\n"
_NO_STORE = {"Cache-Control": "no-store"}


class SearchIndex:
    """A copy of the projects and documents that changes only when it is told to. Thread-safe.

    Like DEMI's, it never sees a delete.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._rows: dict[Kind, dict[str, Row]] = {PROJECTS: {}, DOCUMENTS: {}}
        self._lock = threading.RLock()
        self._is_built = False

    def run_pass(self) -> None:
        with self._lock:
            for kind in self._rows:
                self._index_rows(kind, None)
            self._is_built = True

    def index_pushed_row(self, kind: Kind, row_id: str) -> None:
        """Index a document, or a project and its documents. Other kinds are ignored."""
        if kind in self._rows:
            self._index_rows(kind, ("id", [row_id]))
        if kind is PROJECTS:
            self._index_rows(DOCUMENTS, ("projectId", [row_id]))

    def list_rows(self, kind: Kind) -> list[Row]:
        with self._lock:
            if not self._is_built:
                self.run_pass()
            return list(self._rows[kind].values())

    def _index_rows(self, kind: Kind, where: FieldFilter | None) -> None:
        with self._lock:
            rows = self._store.scan_rows(kind.container, where=where, fields=_INDEXED_FIELDS)
            self._rows[kind].update((row["id"], row) for row in rows)


@contextmanager
def schedule_indexer(
    index: SearchIndex, clock: Clock, *, interval_seconds: float = INDEXER_INTERVAL_SECONDS
) -> Iterator[None]:
    """Run a pass in the background, at once and then periodically. The exit stops `clock`."""

    def run_passes() -> None:
        with suppress(KeyboardInterrupt):
            while True:
                started_at = clock.monotonic()
                with suppress(StoreError):  # the next pass retries
                    index.run_pass()
                # Passes over a large snapshot take at most a tenth of the time.
                clock.sleep(max(interval_seconds, 9 * (clock.monotonic() - started_at)))

    thread = threading.Thread(target=run_passes, name="sandbox-indexer", daemon=True)
    thread.start()
    try:
        yield
    finally:
        clock.stop()
        thread.join()


class _PublicRows:
    """Decides which rows an anonymous caller can read."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    def find_rows(self, kind: Kind, field: str, values: list[str]) -> list[Row]:
        """Return the readable rows whose `field` is in `values`, whatever their parents' access."""
        partition = get_partition_filter(kind)
        return [
            row
            for row in self._store.scan_rows(kind.container, where=(field, values))
            if (not partition or kind.get_partition_key(row) in partition[1])
            and self.is_readable(kind, row)
        ]

    def find_by_id(self, kind: Kind, row_id: str) -> list[Row]:
        if kind is PROJECTS:
            return self.find_rows(kind, "eagleId" if is_object_id(row_id) else "id", [row_id])
        rows = self.find_rows(kind, "id", [row_id])
        if not rows and (kind is NOTIFICATIONS or kind.placement_fields):
            return self.find_rows(kind, "eagleId", [row_id])
        return rows

    def is_readable(self, kind: Kind, row: Row) -> bool:
        is_deleted = kind in (DOCUMENTS, PERIODS) and row.get("isDeleted") is True
        is_clean = row.get("scanStatus") in (None, "clean")
        return kind.is_public(row, self._clock.now()) and is_clean and not is_deleted

    def is_parent_readable(self, kind: Kind, row: Row) -> bool:
        """DEMI checks an Update's parent and a document's notification, and no other parent."""
        parent_id = row.get("projectId")
        if kind not in (UPDATES, DOCUMENTS) or not isinstance(parent_id, str):
            return True
        parents = self._store.get_rows(NOTIFICATIONS.container, [parent_id])
        if not parents and kind is UPDATES:
            reader = RowReader(self._store)
            parents = list(reader.read_rows(PROJECTS, reader.resolve_keys([parent_id], [PROJECTS])))
        return not parents or PROJECTS.is_any_public(parents, self._clock.now())


def _build_body(kind: Kind, row: Row) -> Record:
    fields = ("id", "eagleId", "isPublished", kind.title_field)
    return {field: row[field] for field in fields if field in row}


def _matches_query(kind: Kind, row: Row) -> bool:
    """Each keyword must be the prefix of a word in the row's title."""
    if kind is DOCUMENTS and "docIds" in request.args:
        return row["id"] in request.args["docIds"].split("|")
    title = str(row.get(kind.title_field))
    keywords = re.findall(r"\w+", request.args.get("keywords", ""))
    return all(re.search(rf"(?i)\b{keyword}", title) for keyword in keywords)


def create_app(store: Store, index: SearchIndex, clock: Clock) -> Flask:
    """Serve the public rows of `store` under /api, and searches from `index`."""
    app = Flask(__name__)
    public_rows = _PublicRows(store, clock)
    kinds = {endpoint.path: kind for kind, endpoint in ENDPOINTS.items()}
    collection_rule = f"/api/<any({', '.join(map(repr, kinds))}):path>"

    @app.errorhandler(404)
    def handle_unknown_path(_: Exception) -> ResponseReturnValue:
        return {"error": "Endpoint not found."}, 404

    @app.get(f"{collection_rule}/<row_id>")
    def get_row(path: str, row_id: str) -> ResponseReturnValue:
        kind = kinds[path]
        if request.args and kind not in (PROJECTS, DOCUMENTS):
            return {"error": f"unknown parameter: {next(iter(request.args))}"}, 400
        for row in public_rows.find_by_id(kind, row_id):
            if public_rows.is_parent_readable(kind, row):
                return _build_body(kind, row)
        return {"error": ENDPOINTS[kind].not_found_error}, 404

    @app.get(collection_rule)
    def list_rows(path: str) -> ResponseReturnValue:
        if "ids" not in request.args:
            return {"error": "The sandbox lists rows only by ids"}, 400
        kind, row_ids = kinds[path], request.args["ids"].split(",")
        if len(row_ids) > MAX_IDS_PER_REQUEST:
            return {"error": f"ids takes at most {MAX_IDS_PER_REQUEST} ids"}, 400
        bodies = [
            _build_body(kind, row)
            for row in public_rows.find_rows(kind, "id", row_ids)
            if ENDPOINTS[kind].sort_field in row and public_rows.is_parent_readable(kind, row)
        ]
        is_counted = request.args.get("count") == "true"
        return bodies, {"x-total-count": str(len(bodies))} if is_counted else {}

    @app.get("/api/documents/<row_id>/download")
    def download_file(row_id: str) -> ResponseReturnValue:
        rows = public_rows.find_by_id(DOCUMENTS, row_id)
        if not rows:
            return {"error": ENDPOINTS[DOCUMENTS].not_found_error}, 404, _NO_STORE
        if not (file_key := (row := rows[0]).get("s3Key")):
            return {"error": "Document has no stored file."}, 404, _NO_STORE
        if request.method == "HEAD":
            return Response(_FILE_CONTENT, headers=_NO_STORE, mimetype="application/octet-stream")
        return {
            "url": f"http://127.0.0.1/signed/{file_key}",
            "expiresIn": 300,
            "fileName": row.get("documentFileName"),
            "displayName": row.get("displayName"),
            "inline": False,
        }, _NO_STORE

    @app.get("/api/search")
    def search_rows() -> ResponseReturnValue:
        dataset = request.args.get("dataset", "")
        if not (kind := {"Project": PROJECTS, "Document": DOCUMENTS}.get(dataset)):
            return {"error": f"Invalid or unsupported dataset: {dataset}"}, 400
        uses_index = kind is DOCUMENTS or request.args.get("keywords")
        hits = [
            _build_body(kind, row) | {"_id": kind.get_key(row)}
            for row in (index.list_rows(kind) if uses_index else store.scan_rows(kind.container))
            if _matches_query(kind, row)
            and not is_update_image(row)
            and public_rows.is_readable(kind, row)
            and public_rows.is_parent_readable(kind, row)
        ]
        page = {
            "searchResults": hits[: request.args.get("pageSize", 10, type=int)],
            "count": len(hits),
            "meta": [{"searchResultsTotal": len(hits)}],
        }
        return [page], {"x-total-count": str(len(hits))}

    return app
