"""The records of a takedown: the named one, its descendants, and its comments' attachments."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import cast

from opslib.eagle.source import Source
from opslib.jobs.selection import Selection
from opslib.model.comparison import ComparisonBatch, RecordPair
from opslib.model.kinds import COMMENTS, DOCUMENTS, KINDS, PERIODS, Kind
from opslib.model.values import Row
from opslib.sync.compare.takedown import TakedownComparator
from opslib.sync.engine import SyncEngine
from opslib.sync.stages import Stage, build_stages


class TakedownSelection(Selection):
    is_scan = False

    def __init__(self, engine: SyncEngine, source: Source, record_id: str) -> None:
        super().__init__(engine, list(KINDS.values()), build_stages(KINDS.values(), cascade=False))
        self._source, self._record_id = source, record_id
        self._comparator = cast(TakedownComparator, engine.comparator)
        self.keys: dict[Kind, list[str]] = {}
        """The records that it has compared."""
        self.subject_pair: RecordPair | None = None

    @cached_property
    def subject(self) -> tuple[Kind, str]:
        """The named record. A Track project can have a notification's id as its key."""
        located = self.engine.locate_ids([self._record_id])
        index = self.engine.parent_index
        return min(
            ((kind, key) for kind, keys in located.items() for key in keys),
            key=lambda record: all(
                entry.id != self._record_id for entry in index.get_entries(*record)
            ),
        )

    def compare_stage(self, stage: Stage) -> Iterator[ComparisonBatch]:
        kind, comparator = stage.kind, self._comparator
        comparator.held.update(self._held_records)
        hints: dict[str, Collection[str]] = {key: () for k, key in self._held_records if k is kind}
        if parent_keys := [key for k, key in comparator.covered_parents if k in kind.parents]:
            hints |= self.engine.find_child_hints(kind, parent_keys)
        keys = self.keys[kind] = []
        # It only narrows, so no finding needs a second read.
        for batch in self.engine.compare_keys(kind, hints, lambda _: False):
            covered = [c for c in batch if comparator.is_covered(kind, c.pair, c.resolution)]
            keys += (comparison.pair.key for comparison in covered)
            for comparison in covered:
                if (kind, comparison.pair.key) == self.subject:
                    self.subject_pair = comparison.pair
            yield ComparisonBatch(covered)
        comparator.covered_parents.update((kind, key) for key in keys if kind.children)

    def read_rows(self) -> list[tuple[Kind, Row]]:
        """Return the rows as they are now. The named record's come first."""
        rows = [
            (kind, row)
            for kind, keys in self.keys.items()
            for row in self.engine.row_reader.read_rows(kind, keys)
        ]
        return sorted(rows, key=lambda item: (item[0], item[0].get_key(item[1])) != self.subject)

    @cached_property
    def _held_records(self) -> set[tuple[Kind, str]]:
        reader, (kind, key) = self.engine.row_reader, self.subject
        comments: Iterable[Row] = ()
        if kind is COMMENTS:
            records = (
                r for batch in self._source.get_records(kind, {key: ()}) for r in batch.records
            )
            comments = chain(reader.read_rows(kind, [key]), records)
        elif kind in COMMENTS.ancestors:
            row_ids = {row["id"] for row in reader.read_rows(kind, [key])}
            periods = () if kind is PERIODS else reader.scan_children(PERIODS, [key])
            period_keys = [PERIODS.get_key(row) for row in periods if row["projectId"] in row_ids]
            comments = reader.scan_children(
                COMMENTS,
                [key] if kind is PERIODS else period_keys,
                fields=COMMENTS.attachment_fields,
            )
        document_ids = {id_ for row in comments for id_ in COMMENTS.iterate_attachment_ids(row)}
        return {
            self.subject,
            *((DOCUMENTS, k) for k in reader.resolve_keys(document_ids, [DOCUMENTS])),
        }
