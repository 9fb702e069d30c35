"""The jobs' entry point for comparing, planning, applying and verifying, kind by kind."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from more_itertools import consume

from opslib.clock import Clock
from opslib.demi.store import Store
from opslib.eagle.source import Source
from opslib.errors import UsageError
from opslib.model.comparison import AccessPolicy, Comparison, ComparisonBatch, RecordPair
from opslib.model.kinds import PROJECTS, ROOT_KINDS, Kind
from opslib.model.parents import PublicationStatus
from opslib.model.plan import ApplyResult, LimitViolation, PlannedChange
from opslib.model.root_cause import Incident
from opslib.model.values import Labels, is_object_id
from opslib.sync.comparator import Comparator
from opslib.sync.executor import Executor
from opslib.sync.guards import ProjectCoverage, check_project_coverage
from opslib.sync.locator import locate_keys
from opslib.sync.pair_reader import PairReader, ParentHints, ProgressCallback
from opslib.sync.parent_tracker import ParentTracker
from opslib.sync.planner import Planner
from opslib.sync.rechecker import ComparisonFilter, Rechecker, is_absent_but_public
from opslib.sync.root_causes import RootCauseTracker
from opslib.sync.row_reader import RowReader
from opslib.sync.spool import RowSpool
from opslib.sync.stages import Stage, StageMode
from opslib.sync.writer import ChangeWriter


class SyncEngine:
    """Call it for parent kinds before child kinds.

    The parent index takes each compared change as applied, so that children are planned on top
    of it. `project` is an Eagle or Track id, and limits `compare_stage` to its descendants.
    """

    def __init__(
        self,
        store: Store,
        source: Source,
        *,
        clock: Clock,
        progress: ProgressCallback,
        policy: AccessPolicy | None = None,
        project: str | None = None,
    ) -> None:
        self._store, self._source, self._clock, self._progress = store, source, clock, progress
        self._tracker = ParentTracker()
        self.parent_index = self._tracker.index
        """For reading only."""
        self.scope_key = resolve_project_key(store, project) if project else None
        self.row_reader = RowReader(store, self.parent_index, clock)
        self._pair_reader = PairReader(
            self.row_reader,
            source,
            self.parent_index,
            clock=clock,
            progress=progress,
            scope_key=self.scope_key,
        )
        self._comparator = Comparator(
            self.parent_index, policy or AccessPolicy(), source.info.cache_seconds
        )
        self._rechecker = Rechecker(
            self._pair_reader, self.row_reader, self._comparator, self._tracker, self._get_time
        )
        self._planner = Planner(self._tracker)
        self._executor = Executor(self._rechecker, self._tracker)
        self.root_causes = RootCauseTracker()
        self._targeted_keys: defaultdict[Kind, set[str]] = defaultdict(set)

    @property
    def labels(self) -> Labels:
        return self._pair_reader.labels

    @property
    def read_error(self) -> str:
        """A sentence on the first incomplete read, or "" if every read was complete."""
        return self._pair_reader.read_error

    @property
    def failed_parents(self) -> Mapping[str, str]:
        return self._pair_reader.failed_parents

    def compare_stage(
        self, stage: Stage, *, trust_creates: bool = False
    ) -> Iterator[ComparisonBatch]:
        """Scan a kind, and yield the comparisons that `stage` covers. Drift comes last, rechecked.

        With `trust_creates`, a missing row is not rechecked: a create cannot overwrite anything.
        """
        kind = stage.kind
        trust_creates &= self.scope_key is None  # a scoped scan does not read every partition

        def is_covered(comparison: Comparison) -> bool:
            return self._is_covered(stage, comparison.pair)

        def needs_recheck(comparison: Comparison) -> bool:
            pair = comparison.pair
            if comparison.diff is None and pair.source_queried:
                return False
            if not is_covered(comparison):
                return is_absent_but_public(comparison)  # its children's status depends on it
            is_unconfirmed = comparison.needs_attention or not pair.source_queried
            return is_unconfirmed and bool(pair.rows or not trust_creates)

        batches = self._scan_stage(stage, trust_creates=trust_creates)
        for batch in self._rechecker.confirm_batches(kind, batches, needs_recheck):
            covered = self._collect_comparisons(kind, batch.comparisons, is_covered)
            skipped_count = _count_records(batch.comparisons) - _count_records(covered)
            yield ComparisonBatch(
                covered, batch.completed_parents, batch.skipped_count + skipped_count
            )
        if kind in ROOT_KINDS and all(map(self._pair_reader.is_scanned, ROOT_KINDS)):
            self._require_scope_root()

    def index_kind(self, kind: Kind) -> None:
        """Read every record and row of a parent kind into the index, unless this run has."""
        if not self._pair_reader.is_scanned(kind):
            consume(self.compare_stage(Stage(kind, StageMode.READ_ONLY)))

    def locate_ids(self, record_ids: Iterable[str]) -> dict[Kind, set[str]]:
        """Return the keys of Eagle ids and Track project ids, by kind.

        Raises UsageError if neither side has one of them.
        """
        for kind in ROOT_KINDS:
            self.index_kind(kind)
        keys = {resolve_project_key(self._store, record_id) for record_id in record_ids}
        located = locate_keys(keys, self.row_reader, self._source, self.parent_index)
        if unknown_keys := sorted(keys.difference(*located.values())):
            others = f", nor {len(unknown_keys) - 1:,} of the other ids" * (len(unknown_keys) > 1)
            raise UsageError(
                f"Neither the mirror nor Eagle's public records have the id {unknown_keys[0]}"
                f"{others}. It may be mistyped, unpublished or from another environment."
            )
        return located

    def compare_keys(
        self, kind: Kind, parent_hints: ParentHints, *, is_confirmed: bool = False
    ) -> Iterator[list[Comparison]]:
        """Read the keys of `parent_hints` and their ancestors, and yield their comparisons.

        A key that neither side has is left out. With `is_confirmed`, an earlier run saw the
        drift, so only a leak is rechecked.
        """
        self._targeted_keys[kind].update(parent_hints if kind.children else ())
        needs_recheck = is_absent_but_public if is_confirmed else _needs_attention
        for comparisons in self._rechecker.confirm_keys(kind, parent_hints, needs_recheck):
            yield self._collect_comparisons(kind, comparisons, _has_either_side)

    def compare_descendants(
        self, kind: Kind, excluded_keys: Collection[str]
    ) -> Iterator[list[Comparison]]:
        """Yield the comparisons of the rows that must follow an ancestor from `compare_keys`."""
        now = self._get_time()
        parent_keys = {key for each in kind.parents for key in self._targeted_keys[each]}
        cascade_keys, parent_hints = set(), {}
        for pair in self._read_child_pairs(kind, parent_keys, excluded_keys):
            resolution = self.parent_index.resolve_parent(kind, None, pair.rows[0])
            is_public = any(kind.is_public(row, now) for row in pair.rows)
            is_published = resolution.publication_status is PublicationStatus.PUBLISHED
            if self._comparator.needs_cascade(kind, pair, now):
                cascade_keys.add(pair.key)
            if pair.key in cascade_keys or kind.children or is_public != is_published:
                parent_hints[pair.key] = tuple(filter(None, [resolution.key]))
        self._targeted_keys[kind].update(parent_hints if kind.children else ())
        # --allow-widen applies to the targets, and must not release a takedown below them.
        default_comparator = replace(
            self._comparator, policy=replace(self._comparator.policy, allow_widen=False)
        )

        def needs_to_follow(comparison: Comparison) -> bool:
            diff, pair = comparison.diff, comparison.pair
            if diff is None or not diff.needs_attention:
                return False
            if diff.will_be_public and not diff.was_public:
                labels = self.labels if kind.label_fields else {}
                default_diff = default_comparator.compare_pair(kind, pair, now, labels).diff
                if not (default_diff and default_diff.will_be_public):
                    return False
            causes = self.root_causes.trace_findings(diff, comparison.resolution).values()
            return pair.key in cascade_keys or any(cause.kind is not kind for cause in causes)

        for comparisons in self._rechecker.confirm_keys(kind, parent_hints, is_absent_but_public):
            yield self._collect_comparisons(kind, comparisons, needs_to_follow)

    def compare_planned(
        self, kind: Kind, planned_changes: Mapping[str, PlannedChange]
    ) -> Iterator[list[Comparison]]:
        """Read a saved plan's records. A change that is not the planned one becomes `planStale`."""
        parent_hints = {key: change.parent_keys for key, change in planned_changes.items()}
        for comparisons in self._rechecker.recheck_keys(kind, parent_hints):
            matched = [
                self._executor.match_plan(kind, each, planned_changes[each.pair.key])
                for each in comparisons
            ]
            yield self._collect_comparisons(kind, matched, _has_either_side)

    def plan_changes(self, kind: Kind, comparisons: Iterable[Comparison]) -> None:
        """Add the changes of `comparisons` to the plan, and count all of them for the limits."""
        self._planner.add_comparisons(kind, comparisons, self._get_time())

    def list_planned_changes(self) -> list[PlannedChange]:
        return self._planner.list_changes()

    def find_limit_violations(self, kinds: Iterable[Kind]) -> list[LimitViolation]:
        return self._planner.find_limit_violations(kinds)

    def list_incidents(self) -> list[Incident]:
        return self.root_causes.list_incidents()

    def check_project_coverage(self, *, force: bool) -> ProjectCoverage:
        """Raise UsageError if the two sides seem to be different environments."""
        self.index_kind(PROJECTS)
        published_keys = set(self.parent_index.get_source_keys(PROJECTS))
        stored_entries = self._tracker.list_stored_entries(PROJECTS)
        return check_project_coverage(published_keys, stored_entries, force=force)

    def apply_plan(
        self, kind: Kind, writer: ChangeWriter, *, is_read_after_parents: bool = False
    ) -> Iterator[list[ApplyResult]]:
        """Write the planned changes of `kind`, and cap the late children of written parents.

        With `is_read_after_parents`, the kind was scanned after those writes, so none is late.
        """
        planned_changes = self._planner.get_changes(kind)
        late_children = (
            {} if is_read_after_parents else self._find_late_children(kind, planned_changes)
        )
        applied_count = 0
        for pairs in self._planner.iterate_pairs(kind):
            comparisons = self._rechecker.compare_pairs(kind, pairs)
            for results in self._executor.apply_batch(
                kind, comparisons, planned_changes.get, writer
            ):
                for result, pair in zip(results, pairs, strict=False):
                    if result.comparison.pair is not pair:
                        self._planner.store_pair(kind, result.comparison.pair)
                yield results
            applied_count += len(pairs)
            self._progress(f"Writing {kind.name}", applied_count, len(planned_changes))
        for comparisons in self._rechecker.recheck_keys(kind, late_children):
            yield from self._executor.apply_batch(kind, comparisons, lambda _: None, writer)

    def apply_creates(
        self, kind: Kind, comparisons: list[Comparison], writer: ChangeWriter
    ) -> Iterator[list[ApplyResult]]:
        """Write new rows at once. No limit counts them, so they need not wait for the stage."""
        by_key = {comparison.pair.key: comparison for comparison in comparisons}
        return self._executor.apply_batch(
            kind,
            comparisons,
            lambda key: self._planner.build_change(kind, by_key[key]),
            writer,
            is_plan_current=True,
        )

    def verify_changes(self, kind: Kind) -> Iterator[list[Comparison]]:
        """Compare the planned records with what DEMI stores now, and recheck those that differ."""

        def compare_stored(pairs: list[RecordPair]) -> ComparisonBatch:
            row_spool = self.row_reader.get_stored_rows(kind, {pair.key for pair in pairs})
            current_pairs = [pair._replace(rows=row_spool.pop_rows(pair.key)) for pair in pairs]
            return ComparisonBatch(self._rechecker.compare_pairs(kind, current_pairs))

        batches = map(compare_stored, self._planner.iterate_pairs(kind))
        for batch in self._rechecker.confirm_batches(kind, batches, _needs_attention):
            for comparison in batch.comparisons:
                self._tracker.track_stored(kind, comparison)
            yield batch.comparisons

    def _get_time(self) -> datetime:
        """Return the time by the earlier of the two servers' clocks. The host's may be wrong."""
        offset = min(self._source.get_clock_offset(), self._store.get_clock_offset())
        return self._clock.now() + timedelta(seconds=offset)

    def _scan_stage(self, stage: Stage, *, trust_creates: bool) -> Iterator[ComparisonBatch]:
        kind = stage.kind

        def is_preliminary(pair: RecordPair) -> bool:
            """Return whether drift in `pair` will be rechecked, so that its change is not used."""
            return not kind.children and (bool(pair.rows) or not trust_creates)

        for pairs, completed_parents in self._pair_reader.scan_pairs(
            kind,
            query_source=stage.mode is not StageMode.CASCADE or bool(kind.children),
            skipped_parents=stage.skipped_parents,
        ):
            needed = pairs if kind.children else [p for p in pairs if self._is_covered(stage, p)]
            skipped_count = sum(bool(p.record) for p in pairs) - sum(bool(p.record) for p in needed)
            comparisons = self._rechecker.compare_pairs(kind, needed, is_preliminary)
            yield ComparisonBatch(comparisons, completed_parents, skipped_count)

    def _is_covered(self, stage: Stage, pair: RecordPair) -> bool:
        kind = stage.kind
        if stage.selects_pair(pair) and (kind.parents or self.scope_key in (None, pair.key)):
            return True
        follows_parent = stage.mode is StageMode.CASCADE or any(p.cascades for p in kind.parents)
        return follows_parent and self._comparator.needs_cascade(kind, pair, self._clock.now())

    def _collect_comparisons(
        self, kind: Kind, comparisons: list[Comparison], is_covered: ComparisonFilter
    ) -> list[Comparison]:
        """Index and trace `comparisons`, and return the covered ones."""
        covered = []
        for untraced in comparisons:
            comparison = self.root_causes.trace_comparison(kind, untraced)
            if is_covered(comparison):
                covered.append(comparison)
                self.root_causes.count_comparison(kind, comparison)
                if kind.children:
                    self._tracker.track_planned(kind, comparison)
            elif kind.children:
                self._tracker.track_stored(kind, comparison)
        return covered

    def _read_child_pairs(
        self, kind: Kind, parent_keys: Collection[str], excluded_keys: Collection[str]
    ) -> Iterator[RecordPair]:
        rows = self.row_reader.scan_child_rows(kind, parent_keys, excluded_keys=excluded_keys)
        for key, copies in RowSpool(kind, rows).pop_remaining():
            if key not in excluded_keys:
                yield RecordPair(key, copies, None, source_queried=False)

    def _find_late_children(self, kind: Kind, planned_keys: Collection[str]) -> ParentHints:
        """Return the unplanned rows that need a cascade from a parent that this run wrote."""
        pairs = self._read_child_pairs(kind, self._executor.get_written_parents(kind), planned_keys)
        now = self._clock.now()
        return {pair.key: () for pair in pairs if self._comparator.needs_cascade(kind, pair, now)}

    def _require_scope_root(self) -> None:
        key, index = self.scope_key, self.parent_index
        if key and not any(
            index.get_entries(kind, key) or key in index.get_source_keys(kind)
            for kind in ROOT_KINDS
        ):
            raise UsageError(
                f"No project or notification has the id {key}, in Eagle's public records or in "
                f'the mirror. To see what it is, run "opslib investigate {key}".'
            )


def resolve_project_key(store: Store, project: str) -> str:
    """Return the key for an Eagle id or a Track project id."""
    if is_object_id(project):
        return project
    for row in store.get_rows(PROJECTS.container, [project]):
        return PROJECTS.get_key(row)
    raise UsageError(f"The mirror has no project {project}. Give its Eagle id instead.")


def _needs_attention(comparison: Comparison) -> bool:
    return comparison.needs_attention


def _has_either_side(comparison: Comparison) -> bool:
    return bool(comparison.pair.rows or comparison.pair.record)


def _count_records(comparisons: list[Comparison]) -> int:
    return sum(comparison.pair.record is not None for comparison in comparisons)
