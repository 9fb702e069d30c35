"""Reads Eagle's records and DEMI's rows, from the live systems or from a snapshot."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from opslib.common.clock import Clock
from opslib.demi.rows import RowReader
from opslib.demi.store import FieldFilter, open_store, select_fields
from opslib.eagle.source import RecordBatch, Source, open_source
from opslib.errors import ReadError, UsageError
from opslib.extract.snapshot_file import Side, read_snapshot, read_snapshot_scope
from opslib.model.ids import require_record_id
from opslib.model.kinds import COMMENTS, PERIODS, ROOT_KINDS, Kind
from opslib.model.values import Record, Row, is_object_id
from opslib.settings import MirrorSettings


class Reader(ABC):
    """Both sides. A scope is the key of a project or notification, or None for everything."""

    @property
    @abstractmethod
    def row_reader(self) -> RowReader: ...

    @abstractmethod
    def scan_records(
        self, kind: Kind, parent_keys: Collection[str] | None = None
    ) -> Iterator[Record]:
        """Yield the published records of `kind`, or those under `parent_keys`."""

    def resolve_scope(self, project: str | int | None) -> str | None:
        if project is None:
            return None
        project_id = require_record_id(project, "project")
        # An Eagle id needs no mirror, and so none of its settings.
        if is_object_id(project_id):
            return project_id
        return self.row_reader.resolve_project_key(project_id)

    def select_records(self, kind: Kind, scope_key: str | None) -> Iterator[Record]:
        """Yield the records of `kind` that Eagle publishes in the scope."""
        if scope_key is None:
            return self.scan_records(kind)
        if kind in ROOT_KINDS:
            return (record for record in self.scan_records(kind) if record["_id"] == scope_key)
        if kind is not COMMENTS:
            return self.scan_records(kind, [scope_key])
        return self.scan_records(kind, {p["_id"] for p in self.select_records(PERIODS, scope_key)})

    def select_rows(self, kind: Kind, scope_key: str | None) -> Iterator[Row]:
        """Yield the rows of `kind` that DEMI stores in the scope, correctly or not."""
        if scope_key is None:
            return self.row_reader.scan_rows(kind)
        return self.row_reader.read_rows(kind, self.row_reader.find_scope_keys(kind, scope_key))


class LiveReader(Reader):
    """Connects to each side on first use, so that only that side's settings are required."""

    def __init__(self, exit_stack: ExitStack, clock: Clock) -> None:
        self._exit_stack = exit_stack
        self._clock = clock

    @cached_property
    def source(self) -> Source:
        return self._exit_stack.enter_context(closing(open_source(self._clock)))

    @cached_property
    def row_reader(self) -> RowReader:
        store = open_store(MirrorSettings.load(), self._clock)
        return RowReader(self._exit_stack.enter_context(closing(store)))

    def scan_records(
        self, kind: Kind, parent_keys: Collection[str] | None = None
    ) -> Iterator[Record]:
        return _flatten_batches(kind, self.source.scan_records(kind, parent_keys=parent_keys))

    def get_records(self, kind: Kind, keys: Collection[str]) -> Iterator[Record]:
        return _flatten_batches(kind, self.source.get_records(kind, dict.fromkeys(keys, ())))


def _flatten_batches(kind: Kind, batches: Iterator[RecordBatch]) -> Iterator[Record]:
    """Yield the records in `batches`. Raises ReadError if the read was incomplete."""
    for batch in batches:
        for key, message in (batch.failed_parents | batch.unknown_keys).items():
            raise ReadError(f"The read of {kind.name} is incomplete at {key}: {message}")
        yield from batch.records


class SnapshotReader(Reader):
    """Loads the given kinds of a snapshot into memory, after verifying the whole file."""

    def __init__(self, path: Path, kinds: Collection[Kind]) -> None:
        self._path = path
        self._scope_key = read_snapshot_scope(path)
        self._records: defaultdict[Kind, list[Record]] = defaultdict(list)
        self._rows: defaultdict[str, list[Row]] = defaultdict(list)
        for side, kind, items in read_snapshot(path):
            if kind in kinds:
                (self._rows[kind.container] if side is Side.DEMI else self._records[kind]).extend(
                    items
                )

    @cached_property
    def row_reader(self) -> RowReader:
        return RowReader(self)

    def resolve_scope(self, project: str | int | None) -> str | None:
        """Raise UsageError if the snapshot has only another project."""
        if project is None or self._scope_key is None:
            return super().resolve_scope(project)
        [key] = self.row_reader.resolve_keys([require_record_id(project, "project")], ROOT_KINDS)
        if key != self._scope_key:
            raise UsageError(
                f"{self._path} is a snapshot of project {self._scope_key} alone, and not of "
                f"{key}. Take a snapshot of that project."
            )
        return key

    def scan_records(
        self, kind: Kind, parent_keys: Collection[str] | None = None
    ) -> Iterator[Record]:
        records = self._records[kind]
        return (r for r in records if parent_keys is None or kind.get_parent_key(r) in parent_keys)

    def scan_rows(
        self,
        container: str,
        *,
        where: FieldFilter | None = None,
        fields: Sequence[str] | None = None,
    ) -> Iterator[Row]:
        field, values = (where[0], set(where[1])) if where else ("", None)
        rows = (r for r in self._rows[container] if values is None or str(r.get(field)) in values)
        return (select_fields(fields, row) for row in rows)

    def get_rows(self, container: str, ids: Collection[str]) -> list[Row]:
        return list(self.scan_rows(container, where=("id", ids)))
