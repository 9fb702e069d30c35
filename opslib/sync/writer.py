"""The one writer. It journals a change, then writes it in phases that survive a kill.

1. Store the new rows. A moved document has markers that name its old copy, and a flag for
   its stale chunks.
2. Delete the old copies, each under the etag that was read.
3. Restamp the chunks.
4. Remove the markers and the flag.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta

from more_itertools import chunked

from opslib.common.clock import Clock
from opslib.demi.store import PartialBatchError, Store, WriteOperation, WriteResult
from opslib.errors import StoreError
from opslib.model.change import Address, Change
from opslib.model.comparison import ApplyStatus
from opslib.model.kinds import CHUNK_PARTITION_FIELD, CHUNKS
from opslib.model.rows import MOVED_FROM, MOVED_FROM_ETAG, PENDING, PENDING_AT, strip_system_fields
from opslib.model.values import Row, format_iso_timestamp, parse_timestamp
from opslib.runs.journal import Journal, JournalEntry, compute_fingerprint
from opslib.runtime.signals import defer_interrupts

_THREAD_COUNT = 8
_WRITES_PER_CALL = 100
_STAMPED_AT = "parentStampedAt"
_UNCONFIRMED = WriteResult("failed", reason="the store failed before the write was confirmed")
_UNSENT = WriteResult("failed", reason="the store failed before the write was sent")
_MAX_STORE_ERRORS = 2
"""One error can be specific to a row. After this many, no further batch is sent."""
_MAX_NAMED_KEYS = 5


@dataclass(slots=True)
class ChangeResult:
    """The progress of one change. It is correct at any moment, even after an interrupt."""

    change: Change
    markers: Row
    """Fields that the row has only until the change is complete."""
    rows: dict[Address, Row]
    """What the mirror stores of the change's rows, after the writes that have committed."""
    has_written: bool = False
    failure: WriteResult | None = None
    """The conflict or rejection that stopped the change."""
    is_complete: bool = False

    @property
    def is_written(self) -> bool:
        """Whether the mirror has all of the change, or a part of it."""
        return self.is_complete or self.has_written

    @property
    def status(self) -> ApplyStatus | None:
        """None if the writer stopped before it sent any of the change."""
        if self.failure and self.failure is not _UNSENT:
            is_conflict = self.failure.status == "conflict"
            return ApplyStatus.CONFLICT if is_conflict else ApplyStatus.REJECTED
        return ApplyStatus.APPLIED if self.is_written else None

    @property
    def error_message(self) -> str:
        return self.failure.reason if self.failure and self.failure is not _UNSENT else ""


@dataclass(frozen=True, slots=True)
class _WriteRequest:
    result: ChangeResult
    container: str
    partition: object
    write: WriteOperation

    def record_response(self, response: WriteResult) -> None:
        result, write = self.result, self.write
        if response.status != "done":
            result.failure = response
            return
        result.has_written = True
        if self.container == CHUNKS:
            return
        if write.body is None:
            del result.rows[self.partition, write.id]
        else:
            result.rows[self.partition, write.id] = write.body | {"_etag": response.etag}


class ChangeWriter:
    def __init__(self, store: Store, clock: Clock, journal: Journal | None = None) -> None:
        self._store = store
        self._clock = clock
        self._journal = journal
        self._store_errors: list[StoreError] = []

    def apply_changes(
        self, changes: Sequence[Change], on_result: Callable[[ChangeResult], None] | None = None
    ) -> list[ChangeResult]:
        """Return one result per change. A conflict may leave a change partly written.

        Raises StoreError if the store fails. `on_result` receives each result that has a status,
        even then, or after an interrupt.
        """
        self._store_errors.clear()
        self._clock.raise_if_cancelled()
        if self._journal and changes:
            self._journal.append(map(_build_entry, changes))
        now = self._clock.now()
        results = [
            ChangeResult(c, _build_markers(c, now), {c.get_address(row): row for row in c.before})
            for c in changes
        ]
        phases = (_build_puts, _build_deletes, self._build_restamps, _build_marker_removals)
        with defer_interrupts(self._clock):
            try:
                for build_requests in phases:
                    self._send_requests(build_requests([r for r in results if not r.failure]))
                for result in results:
                    result.is_complete = not result.failure
            finally:
                for result in results:
                    if on_result and result.status:
                        on_result(result)
        if self._store_errors:
            keys = [result.change.key for result in results if result.failure is _UNCONFIRMED]
            others = f" and {len(keys) - _MAX_NAMED_KEYS:,} more" * (len(keys) > _MAX_NAMED_KEYS)
            names = ", ".join(keys[:_MAX_NAMED_KEYS])
            raise StoreError(f"{self._store_errors[0]} Not confirmed as written: {names}{others}.")
        return results

    def _build_restamps(self, results: list[ChangeResult]) -> Iterable[_WriteRequest]:
        pending = {r.change.after[0]["id"]: r for r in results if PENDING in r.markers}
        if self._store_errors:  # the scan would most likely fail too
            for result in pending.values():
                result.failure = _UNSENT
        if self._store_errors or not pending:
            return
        fields = ("id", CHUNK_PARTITION_FIELD, _STAMPED_AT, "_etag")
        for chunk in self._store.scan_rows(
            CHUNKS, where=(CHUNK_PARTITION_FIELD, pending), fields=fields
        ):
            result = pending[chunk[CHUNK_PARTITION_FIELD]]
            change, timestamp = result.change, result.markers[PENDING_AT]
            if str(chunk.get(_STAMPED_AT) or "") < timestamp:
                copied = {name: change.after[0].get(name) for name in change.kind.chunk_fields}
                stamp = {"parentFieldsVersion": 1, "itemHash": None, _STAMPED_AT: timestamp}
                patch = WriteOperation("patch", chunk["id"], copied | stamp, chunk["_etag"])
                yield _WriteRequest(result, CHUNKS, chunk[CHUNK_PARTITION_FIELD], patch)

    def _send_requests(self, requests: Iterable[_WriteRequest]) -> None:
        by_partition = defaultdict(list)
        for request in requests:
            by_partition[request.container, request.partition].append(request)
        batches = [
            batch for group in by_partition.values() for batch in chunked(group, _WRITES_PER_CALL)
        ]
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            try:
                for _ in pool.map(self._send_batch, batches):
                    pass
            except KeyboardInterrupt:
                self._clock.stop()  # so that no thread completes a backoff and then writes
                raise

    def _send_batch(self, requests: list[_WriteRequest]) -> None:
        self._clock.raise_if_cancelled()
        container, partition = requests[0].container, requests[0].partition
        responses, error = [_UNSENT] * len(requests), None
        try:
            if len(self._store_errors) < _MAX_STORE_ERRORS:
                responses = self._store.write_batch(
                    container, partition, [r.write for r in requests]
                )
        except PartialBatchError as partial_error:
            error = partial_error.cause
            default = _UNSENT if isinstance(error, KeyboardInterrupt) else _UNCONFIRMED
            responses = [partial_error.results.get(r.write.id, default) for r in requests]
        except StoreError as store_error:
            responses, error = [_UNCONFIRMED] * len(requests), store_error
        for request, response in zip(requests, responses, strict=True):
            request.record_response(response)
        if isinstance(error, StoreError):
            self._store_errors.append(error)
        elif error:
            raise error


def _build_entry(change: Change) -> JournalEntry:
    after = [compute_fingerprint(row) for row in change.after]
    return JournalEntry(kind=change.kind.name, key=change.key, before=[*change.before], after=after)


def _build_markers(change: Change, now: datetime) -> Row:
    fields = change.kind.chunk_fields
    if not fields or len(change.after) != 1 or not change.before:
        return {}
    [row], markers = change.after, {}
    for old in change.removed_rows[:1]:
        # If two copies each named the other, DEMI could not tell which one is current.
        if MOVED_FROM not in old or old[MOVED_FROM] != change.kind.get_partition_key(row):
            partition_key = old.get(change.kind.partition_field)
            markers = {MOVED_FROM: partition_key, MOVED_FROM_ETAG: old["_etag"]}
    timestamps = [
        pending_at for old in change.before if (pending_at := parse_timestamp(old.get(PENDING_AT)))
    ]
    differs = any(old.get(name) != row.get(name) for old in change.before for name in fields)
    if differs or any(old.get(PENDING) is True for old in change.before):
        timestamp = max(
            [now, *(pending_at + timedelta(milliseconds=1) for pending_at in timestamps)]
        )
        markers |= {PENDING: True, PENDING_AT: format_iso_timestamp(timestamp)}
    return markers


def _remove_markers(row: Row) -> Row:
    stripped = strip_system_fields(row)
    stripped.pop(MOVED_FROM, None)
    stripped.pop(MOVED_FROM_ETAG, None)
    return stripped


def _build_request(result: ChangeResult, row: Row, write: WriteOperation) -> _WriteRequest:
    kind = result.change.kind
    return _WriteRequest(result, kind.container, kind.get_partition_key(row), write)


def _build_puts(results: list[ChangeResult]) -> Iterable[_WriteRequest]:
    for result in results:
        # Two copies that an undo restores keep the markers by which DEMI distinguishes them.
        strip_row = _remove_markers if len(result.change.after) == 1 else strip_system_fields
        for row in result.change.after:
            body, old = strip_row(row) | result.markers, result.change.get_replaced_row(row)
            if old is None:
                yield _build_request(result, row, WriteOperation("create", row["id"], body))
            elif body != strip_system_fields(old):
                write = WriteOperation("replace", row["id"], body, old["_etag"])
                yield _build_request(result, row, write)


def _build_deletes(results: list[ChangeResult]) -> Iterable[_WriteRequest]:
    for result in results:
        for old in result.change.removed_rows:
            write = WriteOperation("delete", old["id"], etag=old["_etag"])
            yield _build_request(result, old, write)


def _build_marker_removals(results: list[ChangeResult]) -> Iterable[_WriteRequest]:
    for result in (result for result in results if result.markers):
        [row] = result.change.after
        cleared = {PENDING: False, PENDING_AT: None} if PENDING in result.markers else {}
        etag = result.rows[result.change.get_address(row)]["_etag"]
        write = WriteOperation("replace", row["id"], _remove_markers(row) | cleared, etag)
        yield _build_request(result, row, write)
