"""Reads Eagle's records and DEMI's rows, from the live systems or from a snapshot."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Protocol

from opslib.clock import Clock
from opslib.demi.factory import open_store
from opslib.demi.queries import get_partition_filter
from opslib.demi.store import FieldFilter, Store
from opslib.eagle.factory import open_source
from opslib.eagle.source import RecordBatch, Source
from opslib.errors import ReadError
from opslib.extract.snapshot_file import Side, read_snapshot
from opslib.model.kinds import Kind
from opslib.model.values import Record, Row
from opslib.settings import MirrorSettings


class Reader(Protocol):
    def scan_records(
        self, kind: Kind, parent_keys: Collection[str] | None = None
    ) -> Iterator[Record]:
        """Yield the published records of `kind`, or those under `parent_keys`."""

    def scan_rows(self, kind: Kind, where: FieldFilter | None = None) -> Iterator[Row]:
        """Yield the stored rows of `kind`, or those that match `where`."""


class LiveReader:
    """Connects to each side on first use, so that only that side's settings are required."""

    def __init__(self, exit_stack: ExitStack, clock: Clock) -> None:
        self._exit_stack = exit_stack
        self._clock = clock

    @cached_property
    def source(self) -> Source:
        return self._exit_stack.enter_context(closing(open_source(self._clock)))

    @cached_property
    def store(self) -> Store:
        store = open_store(MirrorSettings.load(), self._clock)
        return self._exit_stack.enter_context(closing(store))

    def scan_records(
        self, kind: Kind, parent_keys: Collection[str] | None = None
    ) -> Iterator[Record]:
        return flatten_batches(kind, self.source.scan_records(kind, parent_keys=parent_keys))

    def scan_rows(self, kind: Kind, where: FieldFilter | None = None) -> Iterator[Row]:
        return self.store.scan_rows(kind.container, where=where or get_partition_filter(kind))


def flatten_batches(kind: Kind, batches: Iterator[RecordBatch]) -> Iterator[Record]:
    """Yield the records in `batches`. Raises ReadError if the read was incomplete."""
    for batch in batches:
        for key, message in (batch.failed_parents | batch.unknown_keys).items():
            raise ReadError(f"The read of {kind.name} is incomplete at {key}: {message}")
        yield from batch.records


class SnapshotReader:
    """Loads the given kinds of a snapshot into memory, after verifying the whole file."""

    def __init__(self, path: Path, kinds: Collection[Kind]) -> None:
        self._items: defaultdict[tuple[Side, Kind], list[Row]] = defaultdict(list)
        for side, kind, items in read_snapshot(path):
            if kind in kinds:
                self._items[side, kind] += items

    def scan_records(
        self, kind: Kind, parent_keys: Collection[str] | None = None
    ) -> Iterator[Record]:
        return (
            record
            for record in self._items[Side.EAGLE, kind]
            if parent_keys is None or kind.get_parent_key(record) in parent_keys
        )

    def scan_rows(self, kind: Kind, where: FieldFilter | None = None) -> Iterator[Row]:
        return (
            row
            for row in self._items[Side.DEMI, kind]
            if where is None or str(row.get(where[0])) in where[1]
        )
