"""Turns comparisons into planned changes, and decides whether a later change is the planned one."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from operator import attrgetter

from more_itertools import chunked

from opslib.common.json import encode_json
from opslib.common.spool import Spool
from opslib.model.access import AccessLevel, get_access_level
from opslib.model.change import Change
from opslib.model.comparison import Action, Comparison, RecordPair
from opslib.model.findings import AbsenceReason
from opslib.model.kinds import KINDS, Kind
from opslib.model.plan import LimitViolation, PlannedChange
from opslib.model.rows import (
    GENERATED_TIMESTAMP_FIELDS,
    HIDE_MARKER,
    MOVE_MARKER_FIELDS,
    SYSTEM_FIELDS,
    is_externally_owned,
    is_move_in_progress,
)
from opslib.model.values import ABSENT, Row
from opslib.sync.change_limits import ChangeCounter
from opslib.sync.parents import ParentTracker

_UNHASHED_FIELDS = frozenset({"updatedAt", *SYSTEM_FIELDS, *MOVE_MARKER_FIELDS})
"""Part of the format of a saved plan."""
APPLY_BATCH_SIZE = 2000


class Planner:
    """Keeps the pair of each planned change until it is applied and verified."""

    def __init__(self, parent_tracker: ParentTracker) -> None:
        self._parent_tracker = parent_tracker
        self._changes: defaultdict[Kind, dict[str, PlannedChange]] = defaultdict(dict)
        self._pair_spools: defaultdict[Kind, Spool] = defaultdict(Spool)
        self._counters = {kind: ChangeCounter(kind, parent_tracker) for kind in KINDS.values()}
        self._shared_keys: dict[tuple[str, ...], tuple[str, ...]] = {}

    def add_comparisons(self, kind: Kind, comparisons: list[Comparison], now: datetime) -> None:
        """Count every comparison against the limits, and plan those that have a change."""
        for comparison in comparisons:
            self._counters[kind].add_comparison(comparison, now)
            if comparison.change:
                self._changes[kind][comparison.pair.key] = self.build_change(kind, comparison)
        self.store_pairs(kind, (comparison.pair for comparison in comparisons if comparison.change))

    def build_change(self, kind: Kind, comparison: Comparison) -> PlannedChange:
        result, change = comparison.result, comparison.change
        assert result and result.action and change  # noqa: PT018
        parent_keys = self._parent_tracker.get_parent_keys(kind, comparison)
        return PlannedChange(
            kind,
            result.key,
            self._shared_keys.setdefault(parent_keys, parent_keys),
            result.action,
            result.was_public,
            result.will_be_public,
            result.root_cause,
            compute_change_digest(change),
        )

    def get_changes(self, kind: Kind) -> Mapping[str, PlannedChange]:
        return self._changes[kind]

    def list_changes(self) -> list[PlannedChange]:
        """Return every change in write order. Siblings are adjacent, so they share a batch."""
        return [change for kind in KINDS.values() for change in self._sort_changes(kind)]

    def find_limit_violations(self, kind: Kind) -> list[LimitViolation]:
        return self._counters[kind].find_violations()

    def store_pairs(self, kind: Kind, pairs: Iterable[RecordPair]) -> None:
        self._pair_spools[kind].replace_values(
            {
                p.key: (p.rows, p.record, p.source_queried, p.absence_reason, p.requested_at)
                for p in pairs
            }
        )

    def iterate_pairs(self, kind: Kind) -> Iterator[list[RecordPair]]:
        """Yield the pairs of the planned changes in batches, as they were last read."""
        for changes in chunked(self._sort_changes(kind), APPLY_BATCH_SIZE):
            groups = self._pair_spools[kind].iterate_values(change.key for change in changes)
            yield [
                RecordPair(key, rows, record, is_queried, reason and AbsenceReason(reason), time)
                for key, [(rows, record, is_queried, reason, time)] in groups
            ]

    def _sort_changes(self, kind: Kind) -> list[PlannedChange]:
        return sorted(self._changes[kind].values(), key=attrgetter("parent_keys", "key"))


def compute_change_digest(change: Change) -> str:
    """Hash the fields that `change` sets, with their old and new values, and the rows it deletes.

    A field that the change keeps is not hashed, so another writer may update it meanwhile.
    """
    edits = [
        [row["id"], _list_edits(change.get_replaced_row(row) or {}, row)] for row in change.after
    ]
    deletions = sorted(str(change.get_address(row)) for row in change.removed_rows)
    data = encode_json([sorted(edits, key=lambda edit: edit[0]), deletions], sort_keys=True)
    return hashlib.sha256(data).hexdigest()[:32]


def is_planned_change(change: Change, planned: PlannedChange) -> bool:
    """Return whether `change` is `planned`, or what remains of it after an interruption."""
    if compute_change_digest(change) == planned.digest:
        return True
    was_started = planned.action in (Action.MOVE, Action.MERGE) or any(
        map(is_move_in_progress, change.before)
    )
    return was_started and all(_is_merge_of_copies(change, row, planned) for row in change.after)


def _is_merge_of_copies(change: Change, row: Row, planned: PlannedChange) -> bool:
    """Return whether `row` replaces a stored copy, and takes each new value from another copy."""
    replaced_row = change.get_replaced_row(row)
    is_public = get_access_level(row.get("read")) is AccessLevel.PUBLIC
    if replaced_row is None or (is_public and not planned.will_be_public):
        return False
    return all(
        any(copy.get(field, ABSENT) == row.get(field, ABSENT) for copy in change.before)
        for field in _list_edits(replaced_row, row)
    )


def _list_edits(before: Row, after: Row) -> dict[str, object]:
    """Return `[old, new]` per changed field, `[new]` if it is added, and None if removed."""
    get_old = before.get
    edits: dict[str, object] = {
        field: [old, new] if old is not ABSENT else [new]
        for field, new in after.items()
        if (old := get_old(field, ABSENT)) != new
    }
    edits.update(dict.fromkeys(before.keys() - after.keys()))
    for field in _UNHASHED_FIELDS.intersection(edits):
        del edits[field]
    if HIDE_MARKER in edits and is_externally_owned(after):  # it is implied by the row's access
        del edits[HIDE_MARKER]
    for field in edits.keys() & GENERATED_TIMESTAMP_FIELDS:
        edits[field] = bool(after.get(field))
    return edits
