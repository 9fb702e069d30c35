"""The one writer. It journals a change, then writes it in phases that survive a kill.

1. Store the new rows. A moved document has markers that name its old copy, and a flag for
   its stale chunks.
2. Delete the old copies, each under the etag that was read.
3. Restamp the chunks.
4. Remove the markers and the flag.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from more_itertools import chunked

from opslib.clock import Clock
from opslib.demi.store import Store, WriteOperation, WriteResult, strip_system_fields
from opslib.errors import StoreError
from opslib.model.change import Change
from opslib.model.kinds import CHUNK_PARTITION_FIELD, CHUNKS
from opslib.model.rows import MOVED_FROM, MOVED_FROM_ETAG, PENDING, PENDING_AT
from opslib.model.values import Row, format_timestamp, parse_timestamp
from opslib.runs.journal import Journal, JournalEntry, compute_fingerprint

_THREAD_COUNT = 8
_WRITES_PER_CALL = 100
_STAMPED_AT = "parentStampedAt"
_DONE = WriteResult("done")
_INCOMPLETE = WriteResult("failed", reason="the store failed before the write was confirmed")
_MAX_STORE_ERRORS = 2
"""One error can be specific to a row. After this many, no further batch is sent."""
_MAX_NAMED_KEYS = 5


@dataclass(slots=True)
class _ChangeState:
    change: Change
    result: WriteResult = _DONE
    markers: Row = field(default_factory=dict)
    """Fields that the row has only until the change is complete."""
    etag: str | None = None


@dataclass(frozen=True, slots=True)
class _WriteRequest:
    state: _ChangeState
    container: str
    partition: object
    write: WriteOperation


class PartialWriteError(StoreError):
    """The store failed during `apply_changes`. `results` has one entry per change."""

    def __init__(self, cause: StoreError, states: Sequence[_ChangeState]) -> None:
        keys = [state.change.key for state in states if state.result is _INCOMPLETE]
        others = f" and {len(keys) - _MAX_NAMED_KEYS:,} more" * (len(keys) > _MAX_NAMED_KEYS)
        names = ", ".join(keys[:_MAX_NAMED_KEYS])
        super().__init__(f"{cause} Not confirmed as written: {names}{others}.")
        self.results = [state.result for state in states]


class ChangeWriter:
    def __init__(self, store: Store, clock: Clock, journal: Journal | None = None) -> None:
        self._store = store
        self._clock = clock
        self._journal = journal
        self._store_errors: list[StoreError] = []

    def apply_changes(self, changes: Sequence[Change]) -> list[WriteResult]:
        """Return one result per change. A conflict may leave a change partly written.

        Raises PartialWriteError if the store fails.
        """
        self._store_errors.clear()
        self._clock.raise_if_cancelled()
        if self._journal and changes:
            self._journal.append(map(_build_entry, changes))
        now = self._clock.now()
        states = [_ChangeState(change, markers=_build_markers(change, now)) for change in changes]
        active_states = states
        for build_requests in (
            _build_puts,
            _build_deletes,
            self._build_restamps,
            _build_marker_removals,
        ):
            self._send_requests(build_requests(active_states))
            active_states = [state for state in active_states if state.result is _DONE]
        if self._store_errors:
            raise PartialWriteError(self._store_errors[0], states)
        return [state.result for state in states]

    def _build_restamps(self, active_states: list[_ChangeState]) -> Iterable[_WriteRequest]:
        pending_states = {p.change.after[0]["id"]: p for p in active_states if PENDING in p.markers}
        if self._store_errors:  # the scan would most likely fail too
            for state in pending_states.values():
                state.result = _INCOMPLETE
        if self._store_errors or not pending_states:
            return
        fields = ("id", CHUNK_PARTITION_FIELD, _STAMPED_AT, "_etag")
        for chunk in self._store.scan_rows(
            CHUNKS, where=(CHUNK_PARTITION_FIELD, pending_states), fields=fields
        ):
            state = pending_states[chunk[CHUNK_PARTITION_FIELD]]
            change, timestamp = state.change, state.markers[PENDING_AT]
            if str(chunk.get(_STAMPED_AT) or "") < timestamp:
                copied = {name: change.after[0].get(name) for name in change.kind.chunk_fields}
                stamp = {"parentFieldsVersion": 1, "itemHash": None, _STAMPED_AT: timestamp}
                patch = WriteOperation("patch", chunk["id"], copied | stamp, chunk["_etag"])
                yield _WriteRequest(state, CHUNKS, chunk[CHUNK_PARTITION_FIELD], patch)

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
        writes = [request.write for request in requests]
        results = [_INCOMPLETE] * len(requests)
        if len(self._store_errors) < _MAX_STORE_ERRORS:
            try:
                results = self._store.write_batch(
                    requests[0].container, requests[0].partition, writes
                )
            except StoreError as error:
                self._store_errors.append(error)
        for request, result in zip(requests, results, strict=True):
            if result.status != "done":
                request.state.result = result
            elif request.write.operation in ("create", "replace"):
                request.state.etag = result.etag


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
        markers |= {PENDING: True, PENDING_AT: format_timestamp(timestamp)}
    return markers


def _remove_markers(row: Row) -> Row:
    stripped = strip_system_fields(row)
    stripped.pop(MOVED_FROM, None)
    stripped.pop(MOVED_FROM_ETAG, None)
    return stripped


def _build_request(state: _ChangeState, row: Row, write: WriteOperation) -> _WriteRequest:
    kind = state.change.kind
    return _WriteRequest(state, kind.container, kind.get_partition_key(row), write)


def _build_puts(active_states: list[_ChangeState]) -> Iterable[_WriteRequest]:
    for state in active_states:
        # Two copies that an undo restores keep the markers by which DEMI distinguishes them.
        strip_row = _remove_markers if len(state.change.after) == 1 else strip_system_fields
        for row in state.change.after:
            body, old = strip_row(row) | state.markers, state.change.get_replaced_row(row)
            if old is None:
                yield _build_request(state, row, WriteOperation("create", row["id"], body))
            elif body != strip_system_fields(old):
                yield _build_request(
                    state, row, WriteOperation("replace", row["id"], body, old["_etag"])
                )
            else:
                state.etag = old["_etag"]


def _build_deletes(active_states: list[_ChangeState]) -> Iterable[_WriteRequest]:
    for state in active_states:
        for old in state.change.removed_rows:
            yield _build_request(state, old, WriteOperation("delete", old["id"], etag=old["_etag"]))


def _build_marker_removals(active_states: list[_ChangeState]) -> Iterable[_WriteRequest]:
    for state in (state for state in active_states if state.markers):
        [row] = state.change.after
        cleared = {PENDING: False, PENDING_AT: None} if PENDING in state.markers else {}
        body = _remove_markers(row) | cleared
        yield _build_request(state, row, WriteOperation("replace", row["id"], body, state.etag))
