"""Writes planned changes while Eagle's pushes race them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain

from opslib.model.change import Change
from opslib.model.comparison import ApplyStatus, Comparison, RecordPair, SkipReason
from opslib.model.kinds import Kind
from opslib.model.plan import ApplyResult, PlannedChange
from opslib.model.values import Row
from opslib.rules.access import AccessChange, get_access_change
from opslib.runs.journal import compute_fingerprint
from opslib.sync.parents import ParentTracker
from opslib.sync.plan import is_planned_change
from opslib.sync.recheck import Rechecker
from opslib.sync.writer import ChangeResult, ChangeWriter

MAX_ATTEMPTS = 3

type PlannedChangeLookup = Callable[[str], PlannedChange | None]
type ApplyCallback = Callable[[ApplyResult], None]


def write_with_retry(
    writer: ChangeWriter,
    changes: list[Change],
    *,
    on_result: Callable[[ChangeResult], None],
    replan: Callable[[set[str]], list[Change]],
    find_invalidated: Callable[[list[Change]], set[str]] = lambda _: set(),
) -> set[str]:
    """The one loop that writes, and plans again after a conflict. Return the unresolved keys.

    `on_result` receives each attempt's result, even if the store fails or the run is interrupted.
    `replan` reads records again, and returns the changes that they still need. `find_invalidated`
    returns the keys whose change, written or not, another writer has made incorrect meanwhile.
    """
    keys: set[str] = set()
    for attempt in range(MAX_ATTEMPTS):
        changes = replan(keys) if attempt else changes
        results = writer.apply_changes(changes, on_result)
        keys = {result.change.key for result in results if result.status is ApplyStatus.CONFLICT}
        keys |= find_invalidated(changes)
        if not keys:
            break
    return keys


class PlanApplier:
    """Writes a change only if it is the planned one, or only narrows a row to follow its parent."""

    def __init__(self, rechecker: Rechecker, parent_tracker: ParentTracker) -> None:
        self._rechecker = rechecker
        self._parent_tracker = parent_tracker
        self._stale_keys: defaultdict[Kind, set[str]] = defaultdict(set)
        self._narrowed_keys: defaultdict[Kind, set[str]] = defaultdict(set)
        self._unchecked_parents: defaultdict[Kind, set[str]] = defaultdict(set)

    def pop_unchecked_parents(self, child_kind: Kind) -> set[str]:
        """Return the parents that were written since the last call for `child_kind`."""
        return self._unchecked_parents.pop(child_kind, set())

    def apply_batch(
        self,
        kind: Kind,
        comparisons: list[Comparison],
        get_planned_change: PlannedChangeLookup,
        writer: ChangeWriter,
        on_result: ApplyCallback,
    ) -> list[RecordPair]:
        """Write the changes of `comparisons`, which must be restricted to the plan.

        A record whose write conflicts, or whose parent changes meanwhile, is read and compared
        again. `on_result` receives each new state of a record. Returns the pairs that were read
        again.
        """
        tracker, rechecker = self._parent_tracker, self._rechecker
        compare_pair = rechecker.create_comparer(kind)
        latest: dict[str, Comparison] = {}
        retried_keys: set[str] = set()

        def select_changes(comparisons: list[Comparison]) -> list[Change]:
            latest.update((comparison.pair.key, comparison) for comparison in comparisons)
            for comparison in comparisons:
                if comparison.change is None:
                    tracker.track_stored(kind, comparison)  # the index may have the planned change
                    on_result(ApplyResult(comparison))
            return [comparison.change for comparison in comparisons if comparison.change]

        def record_write(write: ChangeResult) -> None:
            result = ApplyResult(latest[write.change.key], write.status, write.error_message)
            if write.is_written:
                record_written(result, write.rows.values())
            else:
                tracker.track_stored(kind, result.comparison)
                on_result(result)

        def record_written(result: ApplyResult, written_rows: Iterable[Row]) -> None:
            comparison = result.comparison
            self._track_applied(kind, comparison)
            pair = comparison.pair._replace(rows=[*comparison.unchanged_rows, *written_rows])
            on_result(result._replace(is_written=True, remaining=compare_pair(pair).result))

        def find_invalidated(changes: list[Change]) -> set[str]:
            parent_keys = {c.key: tracker.get_parent_keys(kind, latest[c.key]) for c in changes}
            changed_keys = rechecker.refresh_parents(kind, set().union(*parent_keys.values()))
            return {key for key, keys in parent_keys.items() if not changed_keys.isdisjoint(keys)}

        def replan(keys: set[str]) -> list[Change]:
            retried_keys.update(keys)
            parent_hints = {key: tracker.get_parent_keys(kind, latest[key]) for key in keys}
            current = list(chain.from_iterable(rechecker.recheck_keys(kind, parent_hints)))
            for comparison in current:
                previous = latest[comparison.pair.key]
                if previous.change and _is_committed(previous.change, comparison.pair):
                    record_written(
                        ApplyResult(previous, ApplyStatus.APPLIED), previous.change.after
                    )
            current = rechecker.refresh_comparisons(kind, current)
            return select_changes(
                [self._restrict_retry(kind, c, get_planned_change) for c in current]
            )

        if rechecker.refresh_parents(kind, tracker.collect_parent_keys(kind, comparisons)):
            pairs = [comparison.pair for comparison in comparisons]
            comparisons = self.restrict_to_plan(kind, pairs, get_planned_change)
        unresolved_keys = write_with_retry(
            writer,
            select_changes(comparisons),
            on_result=record_write,
            replan=replan,
            find_invalidated=find_invalidated,
        )
        for key in unresolved_keys:
            on_result(ApplyResult(latest[key], ApplyStatus.CONFLICT))
        return [latest[key].pair for key in retried_keys]

    def restrict_to_plan(
        self, kind: Kind, pairs: list[RecordPair], get_planned_change: PlannedChangeLookup
    ) -> list[Comparison]:
        """Compare `pairs`, and keep each change that is the planned one.

        Any other row is only narrowed, and only under a parent that this run narrowed.
        """
        restricted = []
        for comparison in self._rechecker.compare_pairs(kind, pairs):
            if comparison.change:
                comparison = self.match_plan(kind, comparison, get_planned_change)
            if _is_stale(comparison) and self._has_narrowed_parent(kind, comparison):
                comparison = self._follow_parent(kind, comparison, _is_narrowing)
            restricted.append(comparison)
        return restricted

    def match_plan(
        self, kind: Kind, comparison: Comparison, get_planned_change: PlannedChangeLookup
    ) -> Comparison:
        """Return `comparison`, or its `planStale` form if its change is not the planned one."""
        result, change, key = comparison.result, comparison.change, comparison.pair.key
        planned = get_planned_change(key) if result and result.needs_attention else None
        if result is None or not (planned or change):
            return comparison
        if planned and change and is_planned_change(change, planned):
            stale_parents = (self._stale_keys[parent_kind] for parent_kind in kind.parents)
            if all(keys.isdisjoint(planned.parent_keys) for keys in stale_parents):
                self._stale_keys[kind].discard(key)
                return comparison
        if kind.children:
            self._stale_keys[kind].add(key)
        return comparison._replace(result=result.mark_stale(), change=None, skipped_change=change)

    def _restrict_retry(
        self, kind: Kind, comparison: Comparison, get_planned_change: PlannedChangeLookup
    ) -> Comparison:
        """Our write may have left a row too wide or stored twice, so that is always corrected."""
        if comparison.change:
            comparison = self.match_plan(kind, comparison, get_planned_change)
        if not _is_stale(comparison):
            return comparison
        return self._follow_parent(
            kind, comparison, lambda c: _is_narrowing(c) or len(c.before) > 1
        )

    def _follow_parent(
        self, kind: Kind, comparison: Comparison, is_allowed: Callable[[Change], bool]
    ) -> Comparison:
        """Return the comparison of the rows without their record, if its change is allowed."""
        [cascade] = self._rechecker.compare_pairs(kind, [comparison.pair.omit_record()])
        if not (cascade.change and is_allowed(cascade.change)):
            return comparison
        self._stale_keys[kind].discard(comparison.pair.key)
        return cascade._replace(pair=comparison.pair, resolution=comparison.resolution)

    def _has_narrowed_parent(self, kind: Kind, comparison: Comparison) -> bool:
        parent_keys = self._parent_tracker.get_parent_keys(kind, comparison)
        return any(not self._narrowed_keys[p].isdisjoint(parent_keys) for p in kind.parents)

    def _track_applied(self, kind: Kind, comparison: Comparison) -> None:
        self._parent_tracker.track_applied(kind, comparison)
        for child_kind in kind.children:
            self._unchecked_parents[child_kind].add(comparison.pair.key)
        if kind.children and comparison.change and _is_narrowing(comparison.change):
            self._narrowed_keys[kind].add(comparison.pair.key)


def _is_stale(comparison: Comparison) -> bool:
    return comparison.result is not None and comparison.result.skip_reason is SkipReason.PLAN_STALE


def _is_narrowing(change: Change) -> bool:
    return get_access_change(change) is AccessChange.NARROWER


def _is_committed(change: Change, current: RecordPair) -> bool:
    """Return whether the rows are as `change` intended: its conflict was with its own retry."""
    expected_fingerprints = set(map(compute_fingerprint, change.after))
    return set(map(compute_fingerprint, current.rows)) == expected_fingerprints
