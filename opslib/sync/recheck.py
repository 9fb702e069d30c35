"""The one recheck loop: reads records again on both sides, with their parents, and compares."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, filterfalse

from opslib.common.clock import ServerClock
from opslib.demi.rows import RowReader
from opslib.errors import ReadError
from opslib.model.comparison import Comparison, ComparisonBatch, RecordPair
from opslib.model.findings import Finding
from opslib.model.kinds import DOCUMENTS, PERIODS, UPDATES, Kind
from opslib.model.values import get_raw_record
from opslib.rules.images import get_shown_ids, is_update_image
from opslib.sync import reader
from opslib.sync.compare.comparator import Comparator
from opslib.sync.parents import ParentTracker
from opslib.sync.reader import PairReader, ParentHints

type ComparisonFilter = Callable[[Comparison], bool]


def needs_attention(comparison: Comparison) -> bool:
    return comparison.needs_attention


def affects_stored_row(comparison: Comparison) -> bool:
    """A missing row needs no recheck before it is created: a create overwrites nothing."""
    return comparison.needs_attention and bool(comparison.pair.rows)


def is_absent_but_public(comparison: Comparison) -> bool:
    return comparison.result is not None and Finding.LEAK in comparison.result.findings


class Rechecker:
    def __init__(
        self,
        pair_reader: PairReader,
        row_reader: RowReader,
        comparator: Comparator,
        parent_tracker: ParentTracker,
        clock: ServerClock,
    ) -> None:
        self._pair_reader = pair_reader
        self._row_reader = row_reader
        self._comparator = comparator
        self._parent_tracker = parent_tracker
        self._clock = clock

    def compare_pairs(self, kind: Kind, pairs: Collection[RecordPair]) -> list[Comparison]:
        """Compare `pairs`, after loading those of their parents that this run has not read."""
        if not pairs:
            return []
        self._load_missing_parents(kind, pairs)
        if kind is PERIODS and any(pair.record and not pair.rows for pair in pairs):
            owned_periods = self._row_reader.scan_owned_rows(kind, fields=["metURL"])
            self._parent_tracker.track_unclaimed_periods(owned_periods)
        if kind is DOCUMENTS and (shown_ids := self._find_shown_images(pairs)):
            pairs = [pair._replace(is_shown_image=pair.key in shown_ids) for pair in pairs]
        compare_pair = self.create_comparer(kind)
        return list(map(compare_pair, pairs))

    def create_comparer(self, kind: Kind) -> Callable[[RecordPair], Comparison]:
        """Return a function that compares a pair as of now, and makes no request."""
        labels = self._pair_reader.labels if kind.label_fields else {}
        return partial(self._comparator.compare_pair, kind, now=self._clock.now(), labels=labels)

    def recheck_keys(
        self, kind: Kind, parent_hints: ParentHints, returned_keys: Collection[str] = ()
    ) -> Iterator[list[Comparison]]:
        """Read the keys of `parent_hints` on both sides, and compare them.

        A key in `returned_keys` that the source now omits is read once more, so that no leak
        rests on a single response.
        """
        missing_hints: dict[str, Collection[str]] = {}
        for pairs in self._pair_reader.read_pairs(kind, parent_hints):
            for pair in pairs:
                if pair.source_queried and not pair.record and pair.key in returned_keys:
                    missing_hints[pair.key] = parent_hints[pair.key]
            if len(missing_hints) >= reader.MAX_MISSING_RECORDS:
                raise ReadError(
                    f"Eagle returned {len(missing_hints)} {kind.name}, and omitted them on a "
                    "recheck. Either they were just withdrawn or a read failed: run again."
                )
            yield self.compare_pairs(kind, [p for p in pairs if p.key not in missing_hints])
        if missing_hints:
            yield from self.recheck_keys(kind, missing_hints)

    def confirm_batches(
        self, kind: Kind, batches: Iterable[ComparisonBatch], needs_recheck: ComparisonFilter
    ) -> Iterator[ComparisonBatch]:
        """Pass `batches` on. The comparisons that need a recheck come last, read a second time."""
        parent_hints: dict[str, tuple[str, ...]] = {}
        returned_keys: set[str] = set()
        pending_parents: set[str] = set()
        deferred_parents: list[str] = []
        for batch in batches:
            confirmed = []
            for comparison in batch.comparisons:
                if not needs_recheck(comparison):
                    confirmed.append(comparison)
                    continue
                key = comparison.pair.key
                parent_hints[key] = self._parent_tracker.get_parent_keys(kind, comparison)
                pending_parents.update(parent_hints[key])
                if comparison.pair.record:
                    returned_keys.add(key)
            deferred_parents += pending_parents.intersection(batch.completed_parents)
            completed_parents = (
                key for key in batch.completed_parents if key not in pending_parents
            )
            yield ComparisonBatch(confirmed, tuple(completed_parents), batch.skipped_count)
        self.refresh_parents(kind, pending_parents)
        yield from map(ComparisonBatch, self.recheck_keys(kind, parent_hints, returned_keys))
        failed_parents = self._pair_reader.failed_parents
        yield ComparisonBatch(
            [], tuple(key for key in deferred_parents if key not in failed_parents)
        )

    def confirm_keys(
        self, kind: Kind, parent_hints: ParentHints, needs_recheck: ComparisonFilter
    ) -> Iterator[list[Comparison]]:
        """Read and compare the keys of `parent_hints`, twice where `needs_recheck` is true."""
        batches = map(ComparisonBatch, self.recheck_keys(kind, parent_hints))
        return (batch.comparisons for batch in self.confirm_batches(kind, batches, needs_recheck))

    def refresh_parents(self, child_kind: Kind, parent_keys: Collection[str]) -> set[str]:
        """Read these parents in DEMI again. Index and return those that another writer changed."""
        changed_keys: set[str] = set()
        for kind in child_kind.parents if parent_keys else ():
            keys = [
                key
                for key, rows in self._row_reader.group_rows(kind, parent_keys).items()
                if self._parent_tracker.has_changed(kind, key, rows)
            ]
            for comparisons in self.recheck_keys(kind, dict.fromkeys(keys, ())):
                for comparison in self.refresh_comparisons(kind, comparisons):
                    self._parent_tracker.track_stored(kind, comparison)
            changed_keys.update(keys)
        return changed_keys

    def refresh_comparisons(self, kind: Kind, comparisons: list[Comparison]) -> list[Comparison]:
        """Return `comparisons`, compared again if another writer changed one of their parents."""
        if self.refresh_parents(kind, self._parent_tracker.collect_parent_keys(kind, comparisons)):
            return self.compare_pairs(kind, [comparison.pair for comparison in comparisons])
        return comparisons

    def _find_shown_images(self, pairs: Iterable[RecordPair]) -> set[str]:
        """Return the images without a record that an Update shows, unless that Update is a leak."""
        image_ids = {
            pair.key
            for pair in pairs
            if pair.source_queried and not pair.record and any(map(is_update_image, pair.rows))
        }
        hints = dict.fromkeys(self._row_reader.find_showing_updates(image_ids), ())
        updates = chain.from_iterable(self.confirm_keys(UPDATES, hints, is_absent_but_public))
        return {
            image_id
            for update in filterfalse(is_absent_but_public, updates)
            for row in update.resulting_rows
            for image_id in get_shown_ids(row) & image_ids
        }

    def _load_missing_parents(self, kind: Kind, pairs: Collection[RecordPair]) -> None:
        parent_kinds = list(filterfalse(self._pair_reader.is_scanned, kind.parents))
        if not parent_kinds:
            return
        rows = [row for pair in pairs for row in pair.rows]
        parent_keys = self._row_reader.find_parent_keys(kind, rows)
        for pair in pairs:
            records = [pair.record] if pair.record else map(get_raw_record, pair.rows)
            parent_keys.update(filter(None, map(kind.get_parent_key, records)))
        for parent_kind in parent_kinds:
            keys = [
                key for key in parent_keys if not self._parent_tracker.is_tracked(parent_kind, key)
            ]
            hints = dict.fromkeys(keys, ())
            for comparisons in self.confirm_keys(parent_kind, hints, is_absent_but_public):
                for comparison in comparisons:
                    self._parent_tracker.track_stored(parent_kind, comparison)
