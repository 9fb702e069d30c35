"""The inputs and findings of one comparison, and the result that they make."""

from datetime import datetime
from typing import NamedTuple

from opslib.model.access import (
    AccessLevel,
    Acl,
    get_access_level,
    get_widest_level,
    has_hold_marker,
)
from opslib.model.change import Change
from opslib.model.comparison import (
    AccessPolicy,
    Action,
    Comparison,
    RecordPair,
    RecordResult,
    SkipReason,
)
from opslib.model.finding_details import (
    AccessMismatch,
    Condition,
    FindingDetail,
    MissingParent,
    StaffRestriction,
    WrongParent,
    WrongProject,
)
from opslib.model.findings import Finding
from opslib.model.kinds import COMMENTS, PROJECTS, Kind
from opslib.model.parents import ParentEntry
from opslib.model.rows import (
    HIDE_MARKER,
    get_push_time,
    is_externally_owned,
)
from opslib.model.values import (
    Labels,
    Record,
    Row,
)
from opslib.rules.access import (
    AccessChange,
    compare_access,
    get_access_change,
    replace_acl,
)
from opslib.rules.masking import (
    get_display_name,
    is_author_revealed,
)
from opslib.rules.parents import ParentIndex, get_published_record, sort_by_precedence
from opslib.rules.rows import merge_duplicates
from opslib.rules.staleness import is_older_than_stored
from opslib.rules.takedowns import (
    remove_hide_marker,
)


class MappedRecord(NamedTuple):
    """A record's mapped content, and the fields in which its row differs."""

    content: Row
    stale_fields: list[str]


class ComparisonContext:
    """The inputs of one comparison, and the findings that it accumulates."""

    # The defaults of the results are class attributes, because most comparisons set few of them.
    action: Action | None = None
    """Set for a hide. Any other action is derived from the change."""
    skip_reason: SkipReason | None = None
    expected_level: AccessLevel | None = None
    skipped_row: Row | None = None
    """The row that the record maps to, if `skip_reason` prevents writing it."""
    exposes_content = False
    """Whether the row has a file or personal text that Eagle no longer publishes."""
    has_removed_text = False
    in_eagle = True
    needs_record = False
    needs_absence_reason = False

    def __init__(
        self,
        parents: ParentIndex,
        policy: AccessPolicy,
        recent_push_seconds: float,
        kind: Kind,
        pair: RecordPair,
        now: datetime,
        labels: Labels,
        mapped: MappedRecord | None = None,
    ) -> None:
        self.kind, self.pair, self.now, self.labels = kind, pair, now, labels
        self.parents, self.policy = parents, policy
        self._recent_push_seconds = recent_push_seconds
        self.mapped = mapped
        """Set if it is already computed."""
        self.findings: dict[Finding, FindingDetail] = {}
        self.copies: list[Row] = []
        """The rows that mirror the record."""
        self.owned_rows: list[Row] = []
        """The rows with its key whose content DEMI or ENGAGE owns."""
        for row in pair.rows:
            (self.owned_rows if is_externally_owned(row) else self.copies).append(row)
        self.stored = self._select_canonical_row() if self.copies else None
        self.resolution = self.parents.resolve_parent(
            kind, pair.record, self.stored or next(iter(self.owned_rows), None)
        )

    @property
    def parent_acl(self) -> Acl | None:
        """The ACL of the expected parent, or None if it sets no limit."""
        parent = self.resolution.parent
        return parent.get_acl_for(self.kind) if parent else None

    def find_outdated_reason(self, record: Record, stored: Row) -> SkipReason | None:
        """Return why `record` may be older than `stored`, and must not overwrite or widen it."""
        if self._was_recently_pushed():
            return SkipReason.JUST_PUSHED
        return SkipReason.OLDER_RECORD if is_older_than_stored(record, stored) else None

    def record_access_mismatch(self, stored: Row, acl: Acl) -> None:
        """Record that `stored` should have `acl`, unless an access mismatch is recorded."""
        if Finding.ACL_MISMATCH in self.findings:
            return
        if compare_access(stored.get("read"), acl) is AccessChange.SAME:
            self.findings[Finding.ACL_MISMATCH] = Condition.PUBLISHED_FLAG_MISMATCH
        else:
            self.findings[Finding.ACL_MISMATCH] = mismatch = _build_mismatch(stored, acl)
            self.expected_level = mismatch.expected_level

    def record_staff_restriction(self, stored: Row, acl: Acl) -> None:
        self.findings[Finding.HELD] = StaffRestriction(_build_mismatch(stored, acl))

    def record_absence(self, stored: Row, detail: FindingDetail) -> None:
        """Record that neither side shows the record."""
        if stored.get("levelHeldAt") or has_hold_marker(stored):
            self.findings[Finding.HELD] = Condition.TAKEN_DOWN
        else:
            self.findings[Finding.HIDDEN] = detail

    def record_possible_takedown(self, stored: Row, acl: Acl) -> None:
        self.record_access_mismatch(stored, acl)
        self.skip_reason, self.skipped_row = SkipReason.TAKEDOWN, replace_acl(stored, acl)

    def record_wrong_placement(self, stored: Row, parent: ParentEntry) -> None:
        partition_key = self.kind.get_partition_key(stored)
        detail: FindingDetail
        if partition_key == parent.id:
            detail = WrongProject(str(stored.get("projectId")), parent)
        else:
            stored_parent = self.parents.get_stored_parent(self.kind, stored)
            key = partition_key if isinstance(partition_key, str) else None
            detail = WrongParent(key, stored_parent, parent)
        self.findings.setdefault(Finding.MISFILED, detail)

    def record_missing_parent(self, finding: Finding) -> None:
        key = str(self.resolution.key)
        parent_kind = self.parents.get_source_kind(self.kind, key) or self.kind.parents[-1]
        self.findings[finding] = MissingParent(parent_kind, key)
        self.skip_reason = SkipReason.NO_PARENT

    def record_leak(self, detail: FindingDetail, *, stays_public: bool) -> None:
        """Record a leak, and set `action` if it is to be hidden.

        `stays_public` says whether the row is public if it is not hidden.
        """
        self.findings[Finding.LEAK] = detail
        self.expected_level = AccessLevel.STAFF
        is_requested = self.policy.hide_unpublished
        if is_requested and not self._was_recently_pushed():
            self.action = Action.HIDE
        elif stays_public:
            self.skip_reason = SkipReason.JUST_PUSHED if is_requested else SkipReason.UNPUBLISHED

    def _select_canonical_row(self) -> Row:
        if self.kind is PROJECTS:
            # Projects that share an Eagle id are separate rows, not copies to merge.
            return sort_by_precedence(self.kind, self.copies)[0]
        return merge_duplicates(self.kind, self.copies)

    def _was_recently_pushed(self) -> bool:
        """Return whether a push may be newer than the source's response."""
        threshold = (self.pair.requested_at or self.now.timestamp()) - self._recent_push_seconds
        # `_ts` bounds a stamp from a clock that runs ahead.
        return any(min(get_push_time(row), row.get("_ts", 0)) > threshold for row in self.copies)


def has_access(stored: Row, acl: Acl) -> bool:
    """Return whether `stored` has the readers of `acl`, and an `isPublished` that agrees."""
    is_same = compare_access(stored.get("read"), acl) is AccessChange.SAME
    return is_same and (stored.get("isPublished") is True) == ("public" in acl)


def _build_mismatch(stored: Row, acl: Acl) -> AccessMismatch:
    return AccessMismatch(get_access_level(stored.get("read")), get_access_level(acl))


def void_hide_marker(context: ComparisonContext, stored: Row) -> Row:
    """Remove the marker of a row that is public again, or it would explain a later takedown."""
    if HIDE_MARKER not in stored or not context.kind.is_public(stored, context.now):
        return stored
    context.findings[Finding.HELD] = Condition.REPUBLISHED
    return remove_hide_marker(stored)


def build_comparison(
    context: ComparisonContext, rows: list[Row] | None, owned_changes: list[tuple[Row, Row]]
) -> Comparison:
    """`rows` replace `context.copies`, and `owned_changes` are owned rows before and after."""
    kind, pair, stored = context.kind, context.pair, context.stored
    change = skipped_change = None
    if rows or owned_changes:
        before = (*(context.copies if rows else ()), *(row for row, _ in owned_changes))
        change = Change(kind, pair.key, before, (*(rows or ()), *(row for _, row in owned_changes)))
    if stored and context.skipped_row:
        skipped_change = Change(kind, pair.key, (stored,), (context.skipped_row,))
    result = _build_result(context, change) if context.findings else None
    return Comparison(
        pair,
        context.resolution,
        result,
        change,
        skipped_change,
        context.needs_record,
        context.needs_absence_reason,
    )


def _build_result(context: ComparisonContext, change: Change | None) -> RecordResult:
    kind, now, pair = context.kind, context.now, context.pair
    was_public = will_be_public = kind.is_any_public(pair.rows, now)
    expected_level = context.expected_level
    if change:
        will_be_public = kind.is_any_public(change.after, now)
        if expected_level is None or context.skip_reason is None:
            expected_level = get_widest_level(change.after)
    # Each row is tested alone: an owned row can leak beside a mirrored one that is public.
    tested_rows = change.before if change and context.skip_reason is None else pair.rows
    is_narrow = expected_level is not None and expected_level < AccessLevel.PUBLIC
    should_be_private = (is_narrow and kind.is_any_public(tested_rows, now)) or any(
        not kind.is_public(row, now) and kind.is_public(old_row, now)
        for old_row, row in (change.row_pairs if change else ())
    )
    is_leak = Finding.LEAK in context.findings or (
        was_public and (should_be_private or context.exposes_content)
    )
    published_record = get_published_record(kind, pair.record, context.resolution, now)
    return RecordResult(
        kind,
        pair.key,
        context.findings,
        name=get_display_name(kind, published_record, pair.rows, now),
        row_ids=" ".join(sorted({row["id"] for row in pair.rows} - {pair.key})),
        resolution=context.resolution,
        has_record=pair.record is not None,
        action=(context.action or _get_action(context, change)) if change else None,
        skip_reason=context.skip_reason,
        stored_level=get_widest_level(pair.rows),
        expected_level=expected_level,
        was_public=was_public,
        will_be_public=will_be_public,
        reveals_author=kind is COMMENTS
        and will_be_public
        and bool(change and is_author_revealed(change)),
        is_leak=is_leak,
        is_possible_redaction=was_public and context.has_removed_text and not is_leak,
        in_eagle=context.in_eagle,
    )


def _get_action(context: ComparisonContext, change: Change) -> Action:
    if not change.before:
        return Action.CREATE
    if len(change.before) > len(change.after):
        return Action.MERGE
    if change.removed_rows:
        return Action.MOVE
    match get_access_change(change):
        case AccessChange.WIDER:
            return Action.WIDEN
        case AccessChange.NARROWER:
            return Action.NARROW
    return Action.RESTAMP if change.after[0] is change.before[0] else Action.REWRITE
