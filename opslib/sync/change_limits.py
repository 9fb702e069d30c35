"""Checks on a run as a whole. A consistent but wrong source passes every check on one row."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from opslib.demi.rows import RowReader
from opslib.errors import UsageError
from opslib.model.change import Change
from opslib.model.comparison import Comparison, RecordResult
from opslib.model.finding_details import StaleFields
from opslib.model.findings import Finding
from opslib.model.kinds import UPDATES, Kind
from opslib.model.parents import ParentEntry
from opslib.model.plan import ChangeLimit, LimitViolation, PlannedChange
from opslib.model.values import coerce_list, get_raw_record
from opslib.rules.access import (
    AccessChange,
    compare_access,
    compute_cascade_acl,
    get_access_change,
    inherits_parent_acl,
)
from opslib.rules.legacy import exceeds_parent
from opslib.rules.takedowns import was_hidden_with_ancestor
from opslib.sync.parents import ParentTracker

MAX_ACCESS_CHANGES = 50
MAX_PARENT_ACCESS_CHANGES = 5
"""For the kinds that have children."""
MAX_HIDDEN_IF_ALL = 9
MAX_UNPUBLISHED_ROWS = 50
MAX_UNPUBLISHED_RATIO = 0.25
MAX_VALUE_CHANGES = 50
MAX_VALUE_CHANGE_RATIO = 0.02

MIN_PROJECTS_FOR_CHECK = 10
SEED_PROJECTS_COMMAND = "npm run db:seed-nosql -- --live --only projects"


@dataclass
class ChangeCounter:
    """Counts one kind's changes to existing rows against the limits."""

    kind: Kind
    parents: ParentTracker
    compared_count: int = 0
    access_count: int = 0
    hidden_count: int = 0
    value_count: int = 0
    keeps_public_row: bool = False

    def add_comparison(self, comparison: Comparison, now: datetime) -> None:
        result, change = comparison.result, comparison.change
        self.compared_count += bool(comparison.pair.rows)
        if not self.keeps_public_row and comparison.pair.rows:
            self.keeps_public_row = self.kind.is_any_public(comparison.resulting_rows, now)
        if result is None or change is None or not change.before:
            return
        has_new_parent = self._has_new_parent(comparison, change)
        if (access_change := get_access_change(change)) is not AccessChange.SAME:
            is_widened = access_change is AccessChange.WIDER
            follows_parent = self._is_widened_by_parent if is_widened else self._is_capped_by_parent
            if has_new_parent or not follows_parent(comparison, change):
                self.access_count += 1
                self.hidden_count += result.was_public and not result.will_be_public
        if has_new_parent or self._replaces_value(result, change):
            self.value_count += 1

    def find_violations(self) -> list[LimitViolation]:
        max_access = MAX_PARENT_ACCESS_CHANGES if self.kind.children else MAX_ACCESS_CHANGES
        max_values = max(MAX_VALUE_CHANGES, int(self.compared_count * MAX_VALUE_CHANGE_RATIO))
        all_hidden_count = 0 if self.keeps_public_row else self.hidden_count
        checks = (
            LimitViolation(self.kind, ChangeLimit.ACCESS, self.access_count, max_access),
            LimitViolation(self.kind, ChangeLimit.ALL_HIDDEN, all_hidden_count, MAX_HIDDEN_IF_ALL),
            LimitViolation(self.kind, ChangeLimit.VALUES, self.value_count, max_values),
        )
        return [check for check in checks if check.row_count > check.max_row_count]

    def _is_capped_by_parent(self, comparison: Comparison, change: Change) -> bool:
        """Return whether the mirror alone, with the planned changes, requires a narrowing."""
        stored_parents = (self.parents.index.get_stored_parent(self.kind, r) for r in change.before)
        return any(
            exceeds_parent(coerce_list(row.get("read")), list(parent.acl))
            for parent in filter(None, (comparison.resolution.parent, *stored_parents))
            for row in change.before
        )

    def _is_widened_by_parent(self, comparison: Comparison, change: Change) -> bool:
        """Return whether the mirror alone, with the planned changes, gives the wider access."""
        kind, resolution, record = self.kind, comparison.resolution, comparison.pair.record
        if (parent := resolution.parent) is None:
            return False
        parent_acl = parent.get_acl_for(kind)
        if kind is UPDATES and record and inherits_parent_acl(record):
            return True
        is_parent_widened = parent_acl is not None and self.parents.is_widened(resolution)
        for old_row, row in change.row_pairs:
            cascade_acl = compute_cascade_acl(kind, old_row, parent_acl)
            if was_hidden_with_ancestor(old_row) or (
                (is_parent_widened or not parent.is_placement_of(kind, old_row))
                and compare_access(cascade_acl, row.get("read")) is not AccessChange.WIDER
            ):
                return True
        return False

    def _replaces_value(self, result: RecordResult, change: Change) -> bool:
        detail = result.findings.get(Finding.STALE)
        if not isinstance(detail, StaleFields):
            return False
        before, after = change.before[0], change.after[0]
        renamed_labels = [
            field
            for field in self.kind.label_fields
            if before.get(f"{field}Id") == after.get(f"{field}Id")
        ]
        return any(
            before.get(field) not in (None, "", []) and field not in renamed_labels
            for field in detail.fields
        )

    def _has_new_parent(self, comparison: Comparison, change: Change) -> bool:
        """Return whether the source names another parent than any that the stored rows name."""
        if not change.removed_rows:
            return False
        stored_keys = set()
        for row in change.before:
            stored_keys.add(self.parents.index.resolve_parent(self.kind, None, row).key)
            stored_keys.add(self.kind.get_parent_key(get_raw_record(row)))
        stored_keys.discard(None)
        return bool(stored_keys) and comparison.resolution.key not in stored_keys


def find_public_row_violation(
    kind: Kind, changes: Iterable[PlannedChange], row_reader: RowReader, now: datetime
) -> LimitViolation | None:
    """Check the rows that stop being public, followers included, against all the public ones."""
    row_count = sum(change.was_public and not change.will_be_public for change in changes)
    if row_count <= MAX_UNPUBLISHED_ROWS:
        return None
    rows = row_reader.scan_rows(kind, fields=["read", "status", "publishDate"])
    public_count = sum(kind.is_public(row, now) for row in rows)
    max_count = max(MAX_UNPUBLISHED_ROWS, int(public_count * MAX_UNPUBLISHED_RATIO))
    violation = LimitViolation(kind, ChangeLimit.PUBLIC_ROWS, row_count, max_count)
    return violation if row_count > max_count else None


class ProjectCoverage(NamedTuple):
    published_count: int
    stored_count: int
    """Of the projects that Eagle publishes, the number that the mirror stores."""


def check_project_coverage(
    published_keys: set[str], stored_entries: list[ParentEntry], *, force: bool
) -> ProjectCoverage:
    """Raise UsageError if either side lacks more than half of the other's public projects."""
    stored_count = len(published_keys.intersection(entry.eagle_id for entry in stored_entries))
    public_keys = {
        entry.eagle_id
        for entry in stored_entries
        if entry.eagle_id and not entry.is_externally_owned and entry.is_public
    }
    shared_count = len(public_keys & published_keys)
    override = "A backfill or a repair continues with --force."
    if not force and _is_minority(stored_count, len(published_keys)):
        raise UsageError(
            f"Eagle publishes {len(published_keys)} projects, but the mirror stores {stored_count} "
            "of them. Either the source and COSMOS_ENDPOINT name different environments, or the "
            f'projects are not seeded: run "{SEED_PROJECTS_COMMAND}" in DEMI. {override}'
        )
    if not force and _is_minority(shared_count, len(public_keys)):
        raise UsageError(
            f"The mirror shows {len(public_keys)} projects, but Eagle publishes {shared_count} of "
            f"them. The source and COSMOS_ENDPOINT may name different environments. {override}"
        )
    return ProjectCoverage(len(published_keys), stored_count)


def _is_minority(count: int, total_count: int) -> bool:
    return total_count >= MIN_PROJECTS_FOR_CHECK and count * 2 < total_count
