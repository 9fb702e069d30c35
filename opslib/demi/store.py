"""The interface to a mirror: a filtered scan, a lookup by id, and one guarded batch."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from opslib.common.clock import Clock
from opslib.common.json import encode_json
from opslib.errors import StoreError
from opslib.model.values import ABSENT, Row
from opslib.settings import MirrorSettings
lazy from opslib.demi.cosmos import CosmosStore
lazy from opslib.demi.sqlite import SqliteStore

FieldFilter = tuple[str, Collection[str]]
"""A top-level field, and the values that it may have."""

MAX_ROW_BYTES = 2_000_000
MAX_PATCH_FIELDS = 10
_VALID_ID = re.compile(r"[^/\\?#\t\r\n]{1,255}(?<! )")


@dataclass(frozen=True, slots=True)
class WriteOperation:
    """One guarded write. There is no upsert: all but `create` need the etag that was read.

    `body` is the whole row for `create` and `replace`, and at most ten fields for `patch`.
    """

    operation: Literal["create", "replace", "patch", "delete"]
    id: str
    body: Row | None = None
    etag: str | None = None

    def __post_init__(self) -> None:
        if self.etag == "" or (self.operation == "create") != (self.etag is None):
            raise ValueError("a create takes no etag, and every other write needs one")
        if (self.operation == "delete") != (self.body is None):
            raise ValueError("a delete takes no body, and every other write needs one")


@dataclass(frozen=True, slots=True)
class WriteResult:
    """`conflict`: the row is not as it was read, even if this write committed. Read it again."""

    status: Literal["done", "conflict", "failed"]
    etag: str | None = None
    reason: str = ""


TOO_LARGE = WriteResult("failed", reason="the row is over Cosmos's limit of 2 MB")


class PartialBatchError(StoreError):
    """A failure or an interrupt stopped `write_batch` after some of its writes had a result."""

    def __init__(self, cause: BaseException, results: Mapping[str, WriteResult]) -> None:
        super().__init__(str(cause))
        self.cause = cause
        self.results = results
        """By row id."""


class Store(Protocol):
    """Rows come with `_etag` and `_ts` (epoch seconds), unfiltered by access."""

    @property
    def requests(self) -> int: ...

    @property
    def request_units(self) -> float: ...

    def get_partition_field(self, container: str) -> str:
        """The field that partitions a container. Raises UsageError if `container` is missing."""

    def scan_rows(
        self,
        container: str,
        *,
        where: FieldFilter | None = None,
        fields: Sequence[str] | None = None,
    ) -> Iterator[Row]:
        """Every matching row, in no order. Raises ReadError on an incomplete read."""

    def get_rows(self, container: str, ids: Collection[str]) -> list[Row]:
        """The rows with these ids, from every partition."""

    def get_latest_rows(
        self,
        container: str,
        count: int,
        *,
        where: FieldFilter | None = None,
        fields: Sequence[str] | None = None,
    ) -> list[Row]:
        """The `count` matching rows with the highest `_ts`, latest first, without a scan."""

    def write_batch(
        self, container: str, partition: object, writes: Sequence[WriteOperation]
    ) -> list[WriteResult]:
        """One result per write, in order. A write that fails does not fail the others.

        `partition` is the value of the partition field, or `ABSENT` if the row lacks it.
        """

    def get_clock_offset(self) -> float:
        """Return the server's time minus the time of the store's `Clock`, in seconds."""

    def close(self) -> None: ...


def validate_write(
    write: WriteOperation, partition_field: str, partition: object
) -> WriteResult | None:
    """Return a failure if `write` is invalid. Cosmos skips some of these checks in a batch."""
    if not _VALID_ID.fullmatch(write.id):
        return WriteResult("failed", reason="Cosmos does not allow this id")
    if write.body is None:
        return None
    if write.operation == "patch":
        if not 0 < len(write.body) <= MAX_PATCH_FIELDS:
            return WriteResult("failed", reason=f"a patch sets 1 to {MAX_PATCH_FIELDS} fields")
        if "id" in write.body or partition_field in write.body:
            return WriteResult("failed", reason="a patch cannot set a row's id or partition")
    elif write.body.get("id") != write.id:
        return WriteResult("failed", reason="the row has another id")
    elif write.body.get(partition_field, ABSENT) != partition:
        return WriteResult("failed", reason="the row belongs to another partition")
    try:
        return TOO_LARGE if len(encode_json(write.body)) > MAX_ROW_BYTES else None
    except TypeError, ValueError, RecursionError:
        return WriteResult("failed", reason="the row has a value that is not JSON")


def select_fields(fields: Sequence[str] | None, row: Row) -> Row:
    """Return `fields` of `row`, or the whole row if `fields` is None."""
    return row if fields is None else {key: row[key] for key in fields if key in row}


def open_store(settings: MirrorSettings, clock: Clock) -> Store:
    if settings.sqlite_path:
        return SqliteStore(settings.sqlite_path, clock=clock)
    return CosmosStore(settings, clock=clock)
