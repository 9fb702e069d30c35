"""Pairs records with rows. It reads DEMI first, so that a later push invalidates our etag."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import datetime
from functools import cache, cached_property
from typing import NamedTuple

from more_itertools import chunked, take

from opslib.common.clock import ServerClock
from opslib.common.spool import Spool
from opslib.demi.rows import RowReader
from opslib.eagle.source import RecordBatch, Source
from opslib.errors import ReadError
from opslib.model.comparison import RecordPair
from opslib.model.kinds import KINDS, LISTS, ROOT_KINDS, Kind
from opslib.model.rows import is_externally_owned
from opslib.model.values import Labels, Record, Row, is_object_id
from opslib.rules.images import is_update_image
from opslib.rules.parents import ParentIndex

type ProgressCallback = Callable[[str, int, int], None]
"""Receives a label, the completed count and the total count."""

type ParentHints = Mapping[str, Collection[str]]
"""A record's key to the keys of the parents under which it was seen."""

PAIR_BATCH_SIZE = 250
MAX_MISSING_RECORDS = 10
"""Raise ReadError when this many expected records are missing from a response."""


class PairBatch(NamedTuple):
    pairs: list[RecordPair]
    completed_parents: tuple[str, ...] = ()


class PairReader:
    """`scope_key` limits a scan to the descendants of one project or notification."""

    def __init__(
        self,
        row_reader: RowReader,
        source: Source,
        parent_index: ParentIndex,
        *,
        clock: ServerClock,
        progress: ProgressCallback,
        scope_key: str | None = None,
    ) -> None:
        self._row_reader = row_reader
        self._source = source
        self._parent_index = parent_index
        self._clock = clock
        self._progress = progress
        self._scope_key = scope_key
        self._scanned_kinds: set[Kind] = set()
        self.failed_parents: dict[str, str] = {}
        """Parent key to error message, where the source could not return the children."""
        self._unknown_keys: dict[str, str] = {}

    @cached_property
    def labels(self) -> Labels:
        items = (item for batch in self._source.scan_records(LISTS) for item in batch.records)
        labels = {item["_id"]: item["name"] for item in items if item.get("name")}
        if not labels:
            self._check_empty_response(LISTS, self._row_reader.scan_rows(LISTS))
        return labels

    @property
    def read_error(self) -> str:
        """A sentence on the first incomplete read, or "" if every read was complete."""
        errors, subject = self.failed_parents, "The comments of period"
        if not errors:
            errors, subject = self._unknown_keys, "Record"
        for key, message in errors.items():
            others = f" and {len(errors) - 1} more" if len(errors) > 1 else ""
            return f"{subject} {key}{others} could not be read: {message}"
        return ""

    def is_scanned(self, kind: Kind) -> bool:
        """Return whether this run has read every record and row of `kind`."""
        return kind in self._scanned_kinds

    def scan_pairs(
        self, kind: Kind, *, skipped_parents: Collection[str] = ()
    ) -> Iterator[PairBatch]:
        """Yield every pair of `kind` in scope. The source is not asked about `skipped_parents`."""
        scope_key = self._get_scope_key(kind)
        spool = self._spool_rows(kind, self._scan_rows(kind))
        unread_parents = self._get_published_parents(kind)
        record_count, host_time = 0, self._clock.host_clock.now()
        for batch in self._scan_records(
            kind, scope_key, unread_parents.difference(skipped_parents), len(spool.list_keys())
        ):
            record_count += sum(not is_update_image(record) for record in batch.records)
            completed_parents = tuple(unread_parents.intersection(batch.completed_parents))
            unread_parents.difference_update(completed_parents)
            # Small batches stay in the processor's cache while they are compared.
            for records in chunked(batch.records, PAIR_BATCH_SIZE):
                yield PairBatch(self._pop_pairs(spool, records, host_time))
            if completed_parents:
                yield PairBatch([], completed_parents)
        if not (record_count or unread_parents):
            stored_rows = (row for _, rows in spool.iterate_values() for row in rows)
            self._check_empty_response(kind, stored_rows, is_scoped=scope_key is not None)
        if not (scope_key or unread_parents):
            self._scanned_kinds.add(kind)
        requested_at = self._clock.convert_host_time(host_time).timestamp()
        for groups in chunked(spool.iterate_values(), PAIR_BATCH_SIZE):
            pairs = []
            for key, rows in groups:
                is_read = all(kind.get_partition_key(row) not in unread_parents for row in rows)
                pairs.append(RecordPair(key, rows, None, is_read, requested_at=requested_at))
            yield PairBatch(pairs)

    def scan_stored_pairs(self, kind: Kind) -> Iterator[PairBatch]:
        """Yield the rows of `kind` in scope, as pairs without a record."""
        return map(PairBatch, self._group_rows(kind, self._scan_rows(kind)))

    def read_stored_pairs(self, kind: Kind, keys: Collection[str]) -> Iterator[list[RecordPair]]:
        """Yield the rows of `keys`, as pairs without a record."""
        return self._group_rows(kind, self._row_reader.read_rows(kind, keys))

    def read_pairs(self, kind: Kind, parent_hints: ParentHints) -> Iterator[list[RecordPair]]:
        """Read both sides for the keys of `parent_hints`, and yield one pair per key."""
        if parent_hints:
            yield from chunked(self._iterate_pairs(kind, parent_hints), PAIR_BATCH_SIZE)

    def locate_keys(self, keys: Collection[str]) -> dict[Kind, set[str]]:
        """Return `keys` by kind, without those that neither side has.

        The index must contain every project and notification, which can share a key. The source is
        asked only about the keys that the mirror lacks.
        """
        located = {
            kind: {key for key in keys if self._parent_index.has_key(kind, key)}
            for kind in ROOT_KINDS
        }
        other_kinds = [kind for kind in KINDS.values() if kind not in ROOT_KINDS]
        remaining_keys = set(keys).difference(*located.values())
        for kind in other_kinds:
            located[kind] = set(map(kind.get_key, self._row_reader.read_rows(kind, remaining_keys)))
            remaining_keys -= located[kind]
        for kind in other_kinds:
            if remaining_keys:
                batches = self._source.get_records(kind, dict.fromkeys(remaining_keys, ()))
                located[kind].update(record["_id"] for batch in batches for record in batch.records)
                remaining_keys -= located[kind]
        return located

    def _iterate_pairs(self, kind: Kind, parent_hints: ParentHints) -> Iterator[RecordPair]:
        spool = self._spool_rows(kind, self._row_reader.read_rows(kind, parent_hints))
        remaining_keys, host_time = set(parent_hints), self._clock.host_clock.now()
        unknown_keys: dict[str, str] = {}
        for batch in self._source.get_records(kind, self._build_hints(kind, parent_hints, spool)):
            self.failed_parents.update(batch.failed_parents)
            unknown_keys.update(batch.unknown_keys)
            records = [record for record in batch.records if record["_id"] in remaining_keys]
            remaining_keys.difference_update(record["_id"] for record in records)
            for group in chunked(records, PAIR_BATCH_SIZE):
                yield from self._pop_pairs(spool, group, host_time)
        self._unknown_keys.update(unknown_keys)
        absent_keys = remaining_keys.difference(unknown_keys)
        reasons = self._source.get_absence_reasons(kind, absent_keys, parent_hints=parent_hints)
        requested_at = self._clock.convert_host_time(host_time).timestamp()
        for key, rows in spool.iterate_values(sorted(remaining_keys)):
            yield RecordPair(key, rows, None, key in absent_keys, reasons.get(key), requested_at)

    def _get_scope_key(self, kind: Kind) -> str | None:
        # A row can be stored under any project or notification, so those are never scoped.
        return self._scope_key if kind.parents else None

    def _scan_rows(self, kind: Kind) -> Iterator[Row]:
        if (scope_key := self._get_scope_key(kind)) is None:
            return self._row_reader.scan_rows(kind)
        keys = self._row_reader.find_scope_keys(kind, scope_key, self._get_published_parents(kind))
        return self._row_reader.read_rows(kind, keys)

    def _spool_rows(self, kind: Kind, rows: Iterable[Row]) -> Spool:
        spool = Spool()
        for batch in chunked(rows, PAIR_BATCH_SIZE):
            self._clock.host_clock.raise_if_cancelled()
            spool.append_values((kind.get_key(row), row) for row in batch)
        return spool

    def _group_rows(self, kind: Kind, rows: Iterable[Row]) -> Iterator[list[RecordPair]]:
        groups = self._spool_rows(kind, rows).iterate_values()
        pairs = (RecordPair(key, copies, None, source_queried=False) for key, copies in groups)
        return chunked(pairs, PAIR_BATCH_SIZE)

    def _pop_pairs(
        self, spool: Spool, records: list[Record], host_time: datetime
    ) -> list[RecordPair]:
        """Pair `records`, requested at `host_time`, and remove their rows from `spool`."""
        requested_at = self._clock.convert_host_time(host_time).timestamp()
        keys = [record["_id"] for record in records]
        pairs = [
            RecordPair(key, rows, record, True, None, requested_at)
            for (key, rows), record in zip(spool.iterate_values(keys), records, strict=True)
        ]
        spool.remove_keys(keys)
        return pairs

    def _build_hints(self, kind: Kind, parent_hints: ParentHints, spool: Spool) -> ParentHints:
        """Return the hints for the source: with the stored parents, without unpublished ones."""
        if kind.dataset:
            return parent_hints
        hints = dict(parent_hints)
        if not all(hints.values()):
            for key, rows in spool.iterate_values():
                hints[key] = (*hints[key], *(str(kind.get_partition_key(row)) for row in rows))
        [parent_kind] = kind.parents
        published_parents = self._get_published_parents(kind)
        unpublished_parents = {
            key
            for key in set().union(*hints.values()) - published_parents
            if self.is_scanned(parent_kind) or self._parent_index.get_entries(parent_kind, key)
        }

        @cache  # so that siblings share one set
        def remove_unpublished(parent_keys: frozenset[str]) -> frozenset[str]:
            return parent_keys - unpublished_parents

        # After a full scan, a record that has no published parent cannot be elsewhere.
        return {
            key: remaining_keys
            for key, parent_keys in hints.items()
            if (remaining_keys := remove_unpublished(frozenset(parent_keys)))
            or not self.is_scanned(kind)
        }

    def _get_published_parents(self, kind: Kind) -> set[str]:
        """Return the parents by which `kind` is read. A kind with a dataset has none."""
        return set() if kind.dataset else set(self._parent_index.get_source_keys(kind.parents[0]))

    def _scan_records(
        self, kind: Kind, scope_key: str | None, parent_keys: Collection[str], stored_count: int
    ) -> Iterator[RecordBatch]:
        """`stored_count` estimates the total for the progress bar, if the source gives none."""
        if not kind.dataset:
            batches = self._source.scan_records(kind, parent_keys=parent_keys)
        elif scope_key is None:
            batches = self._source.scan_records(kind)
        elif is_object_id(scope_key):
            batches = self._source.scan_records(kind, parent_keys=[scope_key])
        else:
            return
        completed_count = 0
        for batch in batches:
            self.failed_parents.update(batch.failed_parents)
            if kind.dataset or self._source.info.name == "mongodb":
                completed_count += len(batch.records)
                self._progress(f"Reading {kind.name}", completed_count, batch.total or stored_count)
            else:
                completed_count += len(batch.completed_parents) + len(batch.failed_parents)
                self._progress(f"Reading {kind.name}, by parent", completed_count, len(parent_keys))
            yield batch

    def _check_empty_response(
        self, kind: Kind, rows: Iterable[Row], *, is_scoped: bool = False
    ) -> None:
        now = self._clock.now()
        public_rows = (
            row for row in rows if kind.is_public(row, now) and not is_externally_owned(row)
        )
        if len(take(MAX_MISSING_RECORDS, public_rows)) < MAX_MISSING_RECORDS:
            return
        # One project may have no record left, provided that the source has some.
        if is_scoped and (not kind.dataset or self._source.count_records(kind)):
            return
        raise ReadError(
            f"Eagle returned no {kind.name} at all, but the mirror shows {MAX_MISSING_RECORDS} or "
            f"more. That is a failed read, not drift. Check that {self._source.info.identity} is "
            "the right source, and run again."
        )
