"""The embedded store: one SQLite file that behaves as the Cosmos containers do."""

import secrets
import sqlite3
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Self

from opslib.common.clock import Clock
from opslib.common.json import decode_json, encode_json
from opslib.demi.store import (
    MAX_ROW_BYTES,
    TOO_LARGE,
    FieldFilter,
    WriteOperation,
    WriteResult,
    select_fields,
    validate_write,
)
from opslib.errors import StoreError, UsageError
from opslib.model.kinds import CONTAINERS
from opslib.model.rows import strip_system_fields
from opslib.model.values import ABSENT, Row

FORMAT = 1
_PAGE_SIZE = 1000
_SCHEMA = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA user_version = {FORMAT};
    CREATE TABLE IF NOT EXISTS rows (
        container TEXT NOT NULL, partition TEXT NOT NULL, id TEXT NOT NULL, body TEXT NOT NULL,
        UNIQUE (container, id, partition)
    );
    CREATE INDEX IF NOT EXISTS by_partition ON rows (container, partition);
    CREATE INDEX IF NOT EXISTS by_container ON rows (container);
"""
_ONE_ROW = "container = ? AND partition = ? AND id = ?"


class SqliteStore:
    """Safe to share between threads and processes."""

    request_units = 0.0

    def __init__(self, path: Path, *, clock: Clock | None = None) -> None:
        """Open an existing file: a mistyped path must not look like an empty mirror."""
        if not path.is_file():
            raise UsageError(
                f'There is no mirror at {path}. Check COSMOS_ENDPOINT, or try "opslib sandbox".'
            )
        self.requests = 0
        self._path = path
        self._clock = clock or Clock()
        self._lock = threading.Lock()
        self._db = sqlite3.connect(path, timeout=60, check_same_thread=False)
        try:
            self._db.execute("PRAGMA synchronous = NORMAL")
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
        except sqlite3.Error as error:
            version = error
        if version != FORMAT:
            self._db.close()
            raise UsageError(
                f"{path} is not an opslib mirror of format {FORMAT} ({version}). "
                "Check COSMOS_ENDPOINT."
            )

    @classmethod
    def create(cls, path: Path, *, clock: Clock | None = None) -> Self:
        """Create an empty mirror at `path`, or open the existing one."""
        if not path.exists() or not path.stat().st_size:
            with closing(sqlite3.connect(path)) as db:
                db.executescript(_SCHEMA)
        return cls(path, clock=clock)

    def get_partition_field(self, container: str) -> str:
        if container not in CONTAINERS:
            raise UsageError(f'The mirror has no container "{container}".')
        return CONTAINERS[container]

    def scan_rows(
        self,
        container: str,
        *,
        where: FieldFilter | None = None,
        fields: Sequence[str] | None = None,
    ) -> Iterator[Row]:
        source, arguments = self._build_from_clause(container, where)
        allowed_values = set(where[1] if where else ())
        with self._open_transaction() as db:
            matches = [rowid for (rowid,) in db.execute(f"SELECT rowid FROM {source}", arguments)]
        for start in range(0, len(matches), _PAGE_SIZE):
            with self._open_transaction() as db:
                page = db.execute(
                    "SELECT body FROM rows WHERE +container = ? "
                    "AND rowid IN (SELECT value FROM json_each(?))",
                    (container, _encode_text(matches[start : start + _PAGE_SIZE])),
                ).fetchall()
            for (body,) in page:
                row = decode_json(body)
                # The row may have changed since it was listed, or its rowid been reused.
                if not where or (
                    isinstance(value := row.get(where[0]), str) and value in allowed_values
                ):
                    yield select_fields(fields, row)

    def get_latest_rows(
        self,
        container: str,
        count: int,
        *,
        where: FieldFilter | None = None,
        fields: Sequence[str] | None = None,
    ) -> list[Row]:
        source, arguments = self._build_from_clause(container, where)
        query = f"SELECT body FROM {source} ORDER BY json_extract(body, '$._ts') DESC LIMIT ?"
        with self._open_transaction() as db:
            matches = db.execute(query, [*arguments, count]).fetchall()
        return [select_fields(fields, decode_json(body)) for (body,) in matches]

    def _build_from_clause(
        self, container: str, where: FieldFilter | None
    ) -> tuple[str, list[str]]:
        partition_field = self.get_partition_field(container)
        if where is None:
            return "rows INDEXED BY by_container WHERE container = ?", [container]
        field, values = where[0], list(where[1])
        in_clause = "IN (SELECT value FROM json_each(?))"
        if field == "id":
            return f"rows WHERE container = ? AND id {in_clause}", [container, _encode_text(values)]
        if field == partition_field:
            partitions = _encode_text([_encode_text(value) for value in values])
            return f"rows WHERE container = ? AND partition {in_clause}", [container, partitions]
        source = f"rows WHERE container = ? AND json_extract(body, ?) {in_clause}"
        return source, [container, f"$.{field}", _encode_text(values)]

    def get_rows(self, container: str, ids: Collection[str]) -> list[Row]:
        return list(self.scan_rows(container, where=("id", ids)))

    def write_batch(
        self, container: str, partition: object, writes: Sequence[WriteOperation]
    ) -> list[WriteResult]:
        field = self.get_partition_field(container)
        key = _encode_partition(partition)
        with self._open_transaction() as db:
            db.execute("BEGIN IMMEDIATE")
            return [
                validate_write(write, field, partition)
                or self._apply_write(db, (container, key, write.id), write)
                for write in writes
            ]

    def import_rows(self, container: str, rows: Iterable[Row]) -> None:
        """Insert `rows` in one transaction, keeping the `_ts` and `_etag` that each must have."""
        field = self.get_partition_field(container)
        values = (
            (container, _encode_partition(row.get(field, ABSENT)), row["id"], _encode_text(row))
            for row in rows
        )
        with self._open_transaction() as db:
            db.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", values)

    def _apply_write(
        self, db: sqlite3.Connection, address: tuple[str, ...], write: WriteOperation
    ) -> WriteResult:
        matches = db.execute(f"SELECT body FROM rows WHERE {_ONE_ROW}", address).fetchone()
        stored = decode_json(matches[0]) if matches else None
        if (stored and stored["_etag"]) != write.etag:
            return WriteResult("conflict")
        if write.body is None:
            db.execute(f"DELETE FROM rows WHERE {_ONE_ROW}", address)
            return WriteResult("done")
        row = strip_system_fields(
            {**stored, **write.body} if stored and write.operation == "patch" else write.body
        )
        if write.operation == "patch" and len(encode_json(row)) > MAX_ROW_BYTES:
            return TOO_LARGE
        row.update(_etag=f'"{secrets.token_hex(8)}"', _ts=int(self._clock.now().timestamp()))
        db.execute(
            "INSERT INTO rows VALUES (?, ?, ?, ?) "
            "ON CONFLICT (container, id, partition) DO UPDATE SET body = excluded.body",
            (*address, _encode_text(row)),
        )
        return WriteResult("done", row["_etag"])

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                self.requests += 1
                yield self._db
        except sqlite3.Error as error:
            raise StoreError(f"The mirror at {self._path} failed: {error}.") from None

    def get_clock_offset(self) -> float:
        return 0.0  # `_ts` comes from the same clock.

    def close(self) -> None:
        with self._lock:
            self._db.close()


def _encode_partition(partition: object) -> str:
    return "" if partition is ABSENT else _encode_text(partition)


def _encode_text(value: Any) -> str:
    return encode_json(value).decode()
