"""The jobs' entry point for comparing, planning, applying and verifying, kind by kind."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from more_itertools import consume

from opslib.common.clock import Clock, ServerClock
from opslib.demi.rows import RowReader
from opslib.demi.store import Store
from opslib.eagle.source import Source
from opslib.errors import UsageError
from opslib.model.comparison import (
    AccessPolicy,
    Comparison,
    ComparisonBatch,
    RecordPair,
    SkipReason,
)
from opslib.model.kinds import COMMENTS, PROJECTS, ROOT_KINDS, Kind
from opslib.model.parents import PublicationStatus
from opslib.model.plan import LimitViolation, PlannedChange
from opslib.model.values import Labels
from opslib.sync.apply import ApplyCallback, PlanApplier, PlannedChangeLookup
from opslib.sync.change_limits import (
    ProjectCoverage,
    check_project_coverage,
    find_public_row_violation,
)
from opslib.sync.compare.comparator import Comparator
from opslib.sync.parents import ParentTracker
from opslib.sync.plan import Planner
from opslib.sync.reader import PairReader, ParentHints, ProgressCallback
from opslib.sync.recheck import ComparisonFilter, Rechecker, is_absent_but_public, needs_attention
from opslib.sync.root_causes import RootCauseTracker
from opslib.sync.stages import Stage, StageMode
from opslib.sync.writer import ChangeWriter


class SyncEngine:
    """Call it for parent kinds before child kinds.

    The parent index takes each compared change as planned, so that children are planned on top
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
        comparator_type: type[Comparator] = Comparator,
    ) -> None:
        self._progress = progress
        self._source = source
        self._has_absence_reasons = source.info.name == "mongodb"
        self.clock = ServerClock(clock, source, store)
        self._tracker = ParentTracker()
        self.parent_index = self._tracker.index
        """For reading only."""
        self.row_reader = RowReader(store)
        self.scope_key = project and self.row_reader.resolve_project_key(project)
        self._pair_reader = PairReader(
            self.row_reader,
            source,
            self.parent_index,
            clock=self.clock,
            progress=progress,
            scope_key=self.scope_key,
        )
        self.comparator = comparator_type(
            self.parent_index, policy or AccessPolicy(), source.info.recent_push_seconds
        )
        self._rechecker = Rechecker(
            self._pair_reader, self.row_reader, self.comparator, self._tracker, self.clock
        )
        self.planner = Planner(self._tracker)
        self._applier = PlanApplier(self._rechecker, self._tracker)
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
        self, stage: Stage, needs_recheck: ComparisonFilter = needs_attention
    ) -> Iterator[ComparisonBatch]:
        """Scan a kind, and yield the comparisons that `stage` covers. Rechecked ones come last."""
        kind = stage.kind
        if self.scope_key:  # a scoped scan does not read every partition
            needs_recheck = needs_attention
        self._applier.pop_unchecked_parents(kind)  # this scan checks their children

        def is_covered(comparison: Comparison) -> bool:
            return self._is_covered(stage, comparison.pair)

        def is_unconfirmed(comparison: Comparison) -> bool:
            if comparison.result is None and comparison.pair.source_queried:
                return False
            if not is_covered(comparison):
                return is_absent_but_public(comparison)  # its children's status depends on it
            if comparison.needs_absence_reason and self._has_absence_reasons:
                return True
            return needs_recheck(comparison) or not comparison.pair.source_queried

        for batch in self._rechecker.confirm_batches(kind, self._scan_stage(stage), is_unconfirmed):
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
        """Return the keys of Eagle's or DEMI's ids, by kind.

        Raises UsageError if neither side has one of them.
        """
        for kind in ROOT_KINDS:
            self.index_kind(kind)
        keys = set(self.row_reader.resolve_keys(record_ids))
        located = self._pair_reader.locate_keys(keys)
        if unknown_keys := sorted(keys.difference(*located.values())):
            others = f", nor {len(unknown_keys) - 1:,} of the other ids" * (len(unknown_keys) > 1)
            raise UsageError(
                f"Neither the mirror nor Eagle's public records have the id {unknown_keys[0]}"
                f"{others}. It may be mistyped, unpublished or from another environment."
            )
        return located

    def find_child_hints(self, kind: Kind, parent_keys: Collection[str]) -> ParentHints:
        """Return the records that either side has under `parent_keys`, which this run has read."""
        hints: dict[str, Collection[str]] = dict.fromkeys(
            self.row_reader.find_child_keys(kind, parent_keys), ()
        )
        published_keys = [
            key for key in parent_keys if self.parent_index.get_source_kind(kind, key)
        ]
        for batch in (
            self._source.scan_records(kind, parent_keys=published_keys) if published_keys else ()
        ):
            self._pair_reader.failed_parents.update(batch.failed_parents)
            hints.update(
                (record["_id"], (str(kind.get_parent_key(record)),)) for record in batch.records
            )
        return hints

    def compare_keys(
        self,
        kind: Kind,
        parent_hints: ParentHints,
        needs_recheck: ComparisonFilter = needs_attention,
    ) -> Iterator[list[Comparison]]:
        """Read the keys of `parent_hints` and their ancestors, and yield their comparisons.

        A key that neither side has is left out.
        """
        self._targeted_keys[kind].update(parent_hints if kind.children else ())
        for comparisons in self._rechecker.confirm_keys(kind, parent_hints, needs_recheck):
            yield self._collect_comparisons(kind, comparisons, _has_either_side)

    def compare_descendants(
        self, kind: Kind, excluded_keys: Collection[str]
    ) -> Iterator[list[Comparison]]:
        """Yield the comparisons of the rows that must follow an ancestor from `compare_keys`."""
        parent_keys = {key for parent in kind.parents for key in self._targeted_keys[parent]}
        now, cascade_keys, parent_hints = self.clock.now(), set(), {}
        for comparison in self._compare_children(kind, parent_keys, excluded_keys):
            key, resolution = comparison.pair.key, comparison.resolution
            is_public = kind.is_any_public(comparison.pair.rows, now)
            is_published = resolution.publication_status is PublicationStatus.PUBLISHED
            if _needs_cascade(comparison):
                cascade_keys.add(key)
            if key in cascade_keys or kind.children or is_public != is_published:
                parent_hints[key] = tuple(filter(None, [resolution.key]))
        self._targeted_keys[kind].update(parent_hints if kind.children else ())
        # --allow-widen applies to the targets, and must not release a takedown below them.
        default_comparator = replace(
            self.comparator, policy=replace(self.comparator.policy, allow_widen=False)
        )

        def follows_ancestor(comparison: Comparison) -> bool:
            result, pair = comparison.result, comparison.pair
            if result is None or not result.needs_attention:
                return False
            if result.will_be_public and not result.was_public:
                labels = self.labels if kind.label_fields else {}
                default_result = default_comparator.compare_pair(kind, pair, now, labels).result
                if not (default_result and default_result.will_be_public):
                    return False
            causes = self.root_causes.trace_findings(result, comparison.resolution).values()
            return pair.key in cascade_keys or any(cause.kind is not kind for cause in causes)

        for comparisons in self._rechecker.confirm_keys(kind, parent_hints, is_absent_but_public):
            yield self._collect_comparisons(kind, comparisons, follows_ancestor)

    def compare_planned(
        self, kind: Kind, planned_changes: Mapping[str, PlannedChange], unplanned: ParentHints
    ) -> Iterator[list[Comparison]]:
        """Read a saved plan's records. A change that is not the planned one becomes `planStale`."""
        parent_hints = {key: change.parent_keys for key, change in planned_changes.items()}
        for comparisons in self._rechecker.recheck_keys(kind, {**unplanned, **parent_hints}):
            matched = [self._applier.match_plan(kind, c, planned_changes.get) for c in comparisons]
            yield self._collect_comparisons(kind, matched, _has_either_side)

    def check_project_coverage(self, *, force: bool) -> ProjectCoverage:
        """Raise UsageError if the two sides seem to be different environments."""
        self.index_kind(PROJECTS)
        published_keys = set(self.parent_index.get_source_keys(PROJECTS))
        stored_entries = self._tracker.list_stored_entries(PROJECTS)
        return check_project_coverage(published_keys, stored_entries, force=force)

    def find_limit_violations(self, kind: Kind, *, has_named_ids: bool) -> list[LimitViolation]:
        violations = self.planner.find_limit_violations(kind)
        if violations or has_named_ids or self.scope_key:
            return violations
        changes = self.planner.get_changes(kind).values()
        violation = find_public_row_violation(kind, changes, self.row_reader, self.clock.now())
        return [violation] if violation else []

    def apply_plan(self, kind: Kind, writer: ChangeWriter, on_result: ApplyCallback) -> None:
        """Write the planned changes of `kind`, and cap the unplanned children of written parents.

        Those are the rows that a push has added since `kind` was compared.
        """
        planned_changes = self.planner.get_changes(kind)
        parent_keys = self._applier.pop_unchecked_parents(kind)
        children = self._compare_children(kind, parent_keys, planned_changes)
        unplanned_hints = {child.pair.key: () for child in children if _needs_cascade(child)}
        applied_count = 0
        for pairs in self.planner.iterate_pairs(kind):
            latest_pairs = self._apply_pairs(kind, pairs, planned_changes.get, writer, on_result)
            # The verification must not use a record that a retry has found to be outdated.
            self.planner.store_pairs(kind, latest_pairs)
            applied_count += len(pairs)
            self._progress(f"Writing {kind.name}", applied_count, len(planned_changes))
        for pairs in self._pair_reader.read_pairs(kind, unplanned_hints):
            self._apply_pairs(kind, pairs, lambda _: None, writer, on_result)

    def apply_creates(
        self, kind: Kind, creates: list[Comparison], writer: ChangeWriter, on_result: ApplyCallback
    ) -> None:
        """Write new rows at once. No limit counts them, so they need not wait for a plan."""
        by_key = {comparison.pair.key: comparison for comparison in creates}

        def get_planned_change(key: str) -> PlannedChange:
            return self.planner.build_change(kind, by_key[key])

        self._applier.apply_batch(kind, creates, get_planned_change, writer, on_result)

    def verify_changes(self, kind: Kind) -> Iterator[list[Comparison]]:
        """Compare the planned records with what DEMI stores now, and recheck those that differ."""

        def compare_stored(pairs: list[RecordPair]) -> ComparisonBatch:
            rows = self.row_reader.group_rows(kind, [pair.key for pair in pairs])
            current_pairs = [pair._replace(rows=rows[pair.key]) for pair in pairs]
            return ComparisonBatch(self._rechecker.compare_pairs(kind, current_pairs))

        batches = map(compare_stored, self.planner.iterate_pairs(kind))
        for batch in self._rechecker.confirm_batches(kind, batches, needs_attention):
            for comparison in batch.comparisons:
                self._tracker.track_stored(kind, comparison)
            yield batch.comparisons

    def _apply_pairs(
        self,
        kind: Kind,
        pairs: list[RecordPair],
        get_planned_change: PlannedChangeLookup,
        writer: ChangeWriter,
        on_result: ApplyCallback,
    ) -> list[RecordPair]:
        """Apply the planned changes of `pairs`. Return the pairs that a retry has read again."""
        comparisons = self._applier.restrict_to_plan(kind, pairs, get_planned_change)
        return self._applier.apply_batch(kind, comparisons, get_planned_change, writer, on_result)

    def _scan_stage(self, stage: Stage) -> Iterator[ComparisonBatch]:
        kind, reader = stage.kind, self._pair_reader
        if stage.mode is StageMode.CASCADE and not kind.children:
            batches = reader.scan_stored_pairs(kind)
        else:
            batches = reader.scan_pairs(kind, skipped_parents=stage.skipped_parents)
        for pairs, completed_parents in batches:
            needed = pairs if kind.children else [p for p in pairs if self._is_covered(stage, p)]
            skipped_count = sum(bool(p.record) for p in pairs) - sum(bool(p.record) for p in needed)
            comparisons = self._rechecker.compare_pairs(kind, needed)
            yield ComparisonBatch(comparisons, completed_parents, skipped_count)

    def _is_covered(self, stage: Stage, pair: RecordPair) -> bool:
        kind = stage.kind
        if stage.selects_pair(pair) and (kind.parents or self.scope_key in (None, pair.key)):
            return True
        # A write to a period is incomplete until its comments follow it.
        return (stage.mode is StageMode.CASCADE or kind is COMMENTS) and _needs_cascade(
            self.comparator.compare_pair(kind, pair.omit_record(), self.clock.now(), {})
        )

    def _collect_comparisons(
        self, kind: Kind, comparisons: list[Comparison], is_covered: ComparisonFilter
    ) -> list[Comparison]:
        """Index and trace `comparisons`, and return the covered ones."""
        covered = []
        for untraced in comparisons:
            comparison = self.root_causes.trace_comparison(kind, untraced)
            if is_covered(comparison):
                covered.append(comparison)
                self.root_causes.count_hidden_record(kind, comparison)
                if kind.children:
                    self._tracker.track_planned(kind, comparison)
            elif kind.children:
                self._tracker.track_stored(kind, comparison)
        return covered

    def _compare_children(
        self, kind: Kind, parent_keys: Collection[str], excluded_keys: Collection[str]
    ) -> Iterator[Comparison]:
        """Yield the comparisons of the rows under `parent_keys`, without their records."""
        keys = self.row_reader.find_child_keys(kind, parent_keys).difference(excluded_keys)
        for pairs in self._pair_reader.read_stored_pairs(kind, keys):
            now = self.clock.now()
            yield from (self.comparator.compare_pair(kind, pair, now, {}) for pair in pairs)

    def _require_scope_root(self) -> None:
        key = self.scope_key
        if key and not any(self.parent_index.has_key(kind, key) for kind in ROOT_KINDS):
            raise UsageError(
                f"No project or notification has the id {key}, in Eagle's public records or in "
                f'the mirror. To see what it is, run "opslib investigate {key}".'
            )


def _needs_cascade(stored: Comparison) -> bool:
    """Return whether a comparison without a record shows that a row must follow its parent."""
    is_postponed = stored.result and stored.result.skip_reason is SkipReason.JUST_PUSHED
    return bool(stored.change or stored.needs_record or is_postponed)


def _has_either_side(comparison: Comparison) -> bool:
    return bool(comparison.pair.rows or comparison.pair.record)


def _count_records(comparisons: list[Comparison]) -> int:
    return sum(comparison.pair.record is not None for comparison in comparisons)
