"""The comparison of a takedown: it only narrows and holds, whatever Eagle publishes."""

from dataclasses import dataclass, field
from datetime import datetime

from opslib.model.access import (
    PUBLIC_ACL,
    AccessLevel,
    get_level_acl,
    is_sealed,
    is_update_published,
)
from opslib.model.comparison import Action, Comparison, RecordPair, SkipReason
from opslib.model.finding_details import Condition
from opslib.model.findings import Finding
from opslib.model.kinds import ORGANIZATIONS, PERIODS, PROJECTS, UPDATES, Kind
from opslib.model.parents import ParentEntry, ParentResolution, PublicationStatus
from opslib.model.rows import HIDE_MARKER, is_externally_owned
from opslib.model.values import Labels, Record, Row, coerce_list, get_raw_record
from opslib.rules.access import compute_acl, compute_cascade_acl
from opslib.rules.parents import get_published_record
from opslib.rules.takedowns import cap_row_access, hold_row
from opslib.sync.compare.comparator import Comparator
from opslib.sync.compare.context import ComparisonContext, build_comparison
from opslib.sync.compare.projects import request_cascade


@dataclass(frozen=True)
class TakedownComparator(Comparator):
    """A record that is neither held nor below a covered parent has no finding."""

    held: set[tuple[Kind, str]] = field(default_factory=set)
    """The records to hold, by kind and key."""
    covered_parents: set[tuple[Kind, str]] = field(default_factory=set)
    """The records whose children follow them."""

    def compare_pair(
        self, kind: Kind, pair: RecordPair, now: datetime, labels: Labels
    ) -> Comparison:
        context = ComparisonContext(
            self.parents, self.policy, self.recent_push_seconds, kind, pair, now, labels
        )
        if not self.is_covered(kind, pair, context.resolution):
            return Comparison(pair, context.resolution)
        edits = [(row, self._take_down_row(context, row)) for row in pair.rows]
        if edits := [(old_row, row) for old_row, row in edits if row != old_row]:
            context.findings[Finding.TAKEDOWN] = None
            is_narrowed = any(old_row.get("read") != row.get("read") for old_row, row in edits)
            context.action = Action.HIDE if is_narrowed else Action.HOLD
        if condition := self._find_reopening(context):
            context.findings[Finding.REOPENABLE] = condition
            context.skip_reason = SkipReason.REOPENABLE
        comparison = build_comparison(context, None, edits)
        if result := comparison.result:
            # A record that Eagle still publishes was never drift, so no earlier run bounds it.
            is_published = get_published_record(kind, pair.record, context.resolution, now)
            return comparison._replace(
                result=result._replace(is_leak=result.was_public and not is_published)
            )
        return comparison

    def is_covered(self, kind: Kind, pair: RecordPair, resolution: ParentResolution) -> bool:
        parents = (self.parents.get_stored_parent(kind, row) for row in pair.rows if kind.parents)
        return (kind, pair.key) in self.held or any(
            map(self._is_covered_parent, (resolution.parent, *parents))
        )

    def _is_covered_parent(self, parent: ParentEntry | None) -> bool:
        return parent is not None and (parent.kind, parent.key) in self.covered_parents

    def _is_capped_by_push(self, context: ComparisonContext) -> bool:
        """Return whether a push would put the record under a covered parent that limits it."""
        parent = context.resolution.parent
        return (
            self._is_covered_parent(parent)
            and parent is not None
            and parent.kind not in context.kind.uncapped_by
        )

    def _take_down_row(self, context: ComparisonContext, row: Row) -> Row:
        kind = context.kind
        if is_sealed(row):
            return row
        needs_hold = (kind, context.pair.key) in self.held or (
            kind.staff_can_take_down and not self._is_capped_by_push(context)
        )
        if not needs_hold:  # as in DEMI's cascade, so that it returns with its parent
            return cap_row_access(kind, row, get_level_acl(AccessLevel.STAFF))
        held_row = hold_row(kind, row, context.now)
        is_closed_project = kind is PROJECTS and held_row.get("read") != row.get("read")
        return request_cascade(context, held_row) if is_closed_project else held_row

    def _find_reopening(self, context: ComparisonContext) -> Condition | None:
        """Return why a push can make the record public after the takedown, if one can."""
        kind, pair = context.kind, context.pair
        if self._is_capped_by_push(context):  # its parent has the finding, if any has
            return None
        if pair.rows and all(_resists_push(kind, row, pair.record) for row in pair.rows):
            return None
        if pair.record:
            is_public = "public" in compute_acl(kind, pair.record, PUBLIC_ACL)
            return Condition.PUBLISHED_IN_EAGLE if is_public else None
        # Eagle also omits what is scheduled, or is below an unpublished ancestor.
        is_scheduled = kind is UPDATES and any(
            row.get("status") == "published" and not is_update_published(row, context.now)
            for row in pair.rows
        )
        is_gated = context.resolution.publication_status is not PublicationStatus.PUBLISHED
        was_pushed_as_public = any(
            HIDE_MARKER in row or "public" in compute_cascade_acl(kind, row, PUBLIC_ACL)
            for row in context.copies
        )
        is_unknown = is_scheduled or (is_gated and not pair.absence_reason)
        return Condition.MAYBE_PUBLISHED_IN_EAGLE if is_unknown and was_pushed_as_public else None


def _resists_push(kind: Kind, row: Row, record: Record | None) -> bool:
    """Return whether no push raises the access of `row` once it is taken down."""
    if is_sealed(row) or kind.staff_can_take_down or kind is ORGANIZATIONS:
        return True
    if kind is PERIODS and row.get("sourceSystem") == "demi" and record:
        # It follows Eagle when Eagle's read gains `public`.
        return "public" in coerce_list(get_raw_record(row).get("read"))
    return is_externally_owned(row)
