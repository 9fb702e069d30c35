"""The one comparison: what differs between a record and its rows, and which change fixes it.

It is pure. Each `_compare_` function records its findings, and returns the rows to store.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from opslib.model.access import (
    AccessLevel,
    Acl,
    get_access_level,
    get_level_acl,
    get_widest_level,
    is_sealed,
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
    DuplicateCopies,
    ExternalOwner,
    FindingDetail,
    MissingParent,
    StaffRestriction,
    StaleFields,
    UnclaimedRow,
    WrongParent,
    WrongProject,
)
from opslib.model.findings import Finding
from opslib.model.kinds import COMMENTS, DOCUMENTS, PERIODS, PROJECTS, UPDATES, Kind
from opslib.model.parents import ParentEntry, ParentResolution, PublicationStatus
from opslib.model.rows import (
    CASCADE_PENDING_AT,
    HIDE_MARKER,
    get_push_time,
    is_deleted_in_demi,
    is_externally_owned,
    is_move_in_progress,
    is_project_owned_by_demi,
    is_taken_over,
)
from opslib.model.values import (
    Labels,
    Record,
    Row,
    coerce_list,
    format_iso_timestamp,
    get_raw_record,
)
from opslib.rules.access import (
    AccessChange,
    compare_access,
    compute_acl,
    compute_cascade_acl,
    get_access_change,
    replace_acl,
)
from opslib.rules.legacy import is_accepted_acl
from opslib.rules.masking import (
    exposes_withdrawn_content,
    get_display_name,
    has_removed_text,
    is_author_revealed,
)
from opslib.rules.parents import ParentIndex, get_published_record, sort_by_precedence
from opslib.rules.rows import build_content, build_row, claim_notification, merge_duplicates
from opslib.rules.staleness import find_stale_fields, is_older_than_stored
from opslib.rules.takedowns import (
    add_hide_marker,
    cap_row_access,
    hide_row,
    is_hidden_by_opslib,
    is_possible_takedown,
    remove_hide_marker,
)

_PUBLIC_ACL = get_level_acl(AccessLevel.PUBLIC)
_FINDINGS_FIXED_BY_MERGE = (Finding.MISFILED, Finding.STALE, Finding.ACL_MISMATCH)
_ANCESTOR_CONDITIONS = frozendict(
    {
        PublicationStatus.UNPUBLISHED: Condition.ANCESTOR_UNPUBLISHED,
        PublicationStatus.SEALED: Condition.ANCESTOR_SEALED,
        PublicationStatus.OWNED_BY_DEMI: Condition.ANCESTOR_OWNED,
    }
)


@dataclass(frozen=True)
class Comparator:
    parents: ParentIndex
    policy: AccessPolicy
    recent_push_seconds: float
    """A record may be older than a push this long before the request for it."""

    def compare_pair(
        self, kind: Kind, pair: RecordPair, now: datetime, labels: Labels
    ) -> Comparison:
        """Compare one record with its rows. The result depends only on the arguments and `self`."""
        record, content = pair.record, None
        if record and len(pair.rows) == 1 and kind is not PROJECTS:
            # Nearly every pair ends here: it is public on both sides, with the same content.
            [stored] = pair.rows
            resolution = self.parents.resolve_parent(kind, record, stored)
            if _is_public_as_expected(kind, record, stored, resolution):
                content = build_content(kind, record, stored, labels)
                if not find_stale_fields(kind, record, stored, labels, content=content):
                    return Comparison(pair, resolution)
        context = _Context(self, kind, pair, now, labels, content)
        rows: list[Row] | None = None
        if context.stored is not None:
            compare = _compare_project if kind is PROJECTS else _compare_existing_row
            rows = compare(context, context.stored)
        elif record and not context.owned_rows:
            rows = _compare_missing_row(context, record)
        return _build_comparison(context, rows, _compare_owned_rows(context))


def _is_public_as_expected(
    kind: Kind, record: Record, row: Row, resolution: ParentResolution
) -> bool:
    parent, eagle_acl, acl = resolution.parent, record.get("read"), row.get("read")
    if parent is None:
        if resolution.key is not None:
            return False
    elif not (parent.is_public and parent.is_placement_of(kind, row)):
        return False
    return (
        resolution.publication_status is PublicationStatus.PUBLISHED
        and type(eagle_acl) is list
        and "public" in eagle_acl
        and type(acl) is list
        and "public" in acl
        and "compliance" not in acl
        and row.get("isPublished") is True
        and HIDE_MARKER not in row
        and not (row.get("isDeleted") or record.get("isDeleted"))
        and not (is_move_in_progress(row) or is_externally_owned(row))
    )


class _Context:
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

    def __init__(
        self,
        comparator: Comparator,
        kind: Kind,
        pair: RecordPair,
        now: datetime,
        labels: Labels,
        content: Row | None,
    ) -> None:
        self.kind, self.pair, self.now, self.labels = kind, pair, now, labels
        self.parents, self.policy = comparator.parents, comparator.policy
        self._recent_push_seconds = comparator.recent_push_seconds
        self.content = content
        """The record's mapped content, if it is already computed."""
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


def _has_access(stored: Row, acl: Acl) -> bool:
    """Return whether `stored` has the readers of `acl`, and an `isPublished` that agrees."""
    is_same = compare_access(stored.get("read"), acl) is AccessChange.SAME
    return is_same and (stored.get("isPublished") is True) == ("public" in acl)


def _build_mismatch(stored: Row, acl: Acl) -> AccessMismatch:
    return AccessMismatch(get_access_level(stored.get("read")), get_access_level(acl))


def _compare_missing_row(context: _Context, record: Record) -> list[Row] | None:
    kind, resolution = context.kind, context.resolution
    if resolution.publication_status is not PublicationStatus.PUBLISHED:
        context.findings[Finding.UNRESOLVED] = _ANCESTOR_CONDITIONS[resolution.publication_status]
        return None
    context.findings[Finding.EAGLE_ONLY] = None
    if _lacks_required_parent(context, record):
        context.record_missing_parent(Finding.EAGLE_ONLY)
        return None
    acl = compute_acl(kind, record, context.parent_acl)
    context.expected_level = get_access_level(acl)
    parent = resolution.parent
    if kind is PROJECTS:
        context.skip_reason = SkipReason.SEEDED_ELSEWHERE
    elif (
        kind is PERIODS and parent and (row_id := context.parents.find_unclaimed_id(record, parent))
    ):
        # After a create, every push would find the new row by id, and DEMI would show both.
        context.findings[Finding.EAGLE_ONLY] = UnclaimedRow(row_id)
        context.skip_reason = SkipReason.UNCLAIMED_ROW
    else:
        row = _build_expected_row(context, record, acl)
        # Claim it even if its parent hides it now: reopening the parent would send the email.
        if kind is UPDATES and "public" in compute_acl(kind, record, _PUBLIC_ACL):
            row = claim_notification(row, context.now)
        return [row]
    return None


def _compare_existing_row(context: _Context, stored: Row) -> list[Row] | None:
    record = context.pair.record
    if record and _is_record_authoritative(context, record, stored):
        row = _compare_with_record(context, record, stored)
    else:
        row = _compare_unconfirmed_row(context, stored)
    if len(context.copies) > 1:
        for finding in _FINDINGS_FIXED_BY_MERGE if context.skip_reason is None else ():
            context.findings.pop(finding, None)
        partition_keys = (str(context.kind.get_partition_key(copy)) for copy in context.copies)
        context.findings[Finding.DUPLICATE] = DuplicateCopies(tuple(sorted(partition_keys)))
    elif is_move_in_progress(stored) and not is_sealed(stored):
        context.findings[Finding.PENDING] = None
    elif row is stored:
        return None
    return [row]


def _lacks_required_parent(context: _Context, record: Record) -> bool:
    """An Update needs no parent, unless its ACL depends on one."""
    kind, resolution = context.kind, context.resolution
    if resolution.parent or not resolution.key:
        return False
    return bool(kind.placement_fields) or (
        compute_acl(kind, record, _PUBLIC_ACL) != compute_acl(kind, record, None)
    )


def _is_record_authoritative(context: _Context, record: Record, stored: Row) -> bool:
    """Return whether `record` may determine the row's content, placement and access."""
    status = context.resolution.publication_status
    if _is_held(stored, record):
        return False
    if status is PublicationStatus.PUBLISHED:
        return not _lacks_required_parent(context, record)
    # An Update remains after its project is deleted on both sides.
    is_orphan = status is PublicationStatus.UNPUBLISHED and context.resolution.parent is None
    return is_orphan and not context.kind.placement_fields


def _compare_with_record(context: _Context, record: Record, stored: Row) -> Row:
    """Return the row to store, which is `stored` itself if nothing is to be written."""
    kind, labels = context.kind, context.labels
    acl, is_widening_blocked = _select_acl(context, record, stored)
    parent = context.resolution.parent
    if is_access_wrong := not _has_access(stored, acl):
        context.record_access_mismatch(stored, acl)
    is_misplaced = parent is not None and not parent.is_placement_of(kind, stored)
    if parent and is_misplaced:
        context.record_wrong_placement(stored, parent)
    content = context.content or build_content(kind, record, stored, labels)
    if fields := find_stale_fields(kind, record, stored, labels, content=content):
        context.findings[Finding.STALE] = StaleFields(tuple(fields))
    elif not is_misplaced and len(context.copies) == 1:
        if not is_access_wrong:
            return stored
        capped_row = cap_row_access(kind, stored, context.parent_acl)
        if capped_row is not stored and capped_row["read"] == acl:
            return capped_row
    row = _build_expected_row(context, record, acl, content)
    if kind is DOCUMENTS:
        row = _keep_narrower_own_acl(context, stored, row, is_widening_blocked)
    if "public" in acl or compare_access(stored.get("read"), acl) is AccessChange.WIDER:
        row = remove_hide_marker(row)
    reason = context.find_outdated_reason(record, stored)
    if reason is None:
        context.exposes_content = exposes_withdrawn_content(kind, stored, fields)
        context.has_removed_text = has_removed_text(stored, row, fields)
        return row
    context.skip_reason, context.skipped_row = reason, row
    return _apply_parent_constraints(context, stored)


def _select_acl(context: _Context, record: Record, stored: Row) -> tuple[Acl, bool]:
    """Return the ACL to store, and whether a staff restriction blocks a wider one."""
    kind, stored_acl = context.kind, coerce_list(stored.get("read"))
    if context.resolution.publication_status is not PublicationStatus.PUBLISHED:
        acl = compute_acl(kind, record, stored_acl)  # without its parent, it can only be narrowed
        return acl if get_access_level(acl) < get_access_level(stored_acl) else stored_acl, False
    parent_acl = context.parent_acl
    if is_accepted_acl(kind, stored_acl, record, parent_acl):
        return stored_acl, False
    acl = compute_acl(kind, record, parent_acl)
    if compare_access(stored_acl, acl) is not AccessChange.WIDER:
        return acl, False
    if stored.get("levelHeldAt"):
        context.record_staff_restriction(stored, acl)
    elif not context.policy.allow_widen and any(
        is_possible_takedown(kind, copy, record, context.parents.get_stored_parent(kind, copy))
        for copy in context.copies
    ):
        context.record_possible_takedown(stored, acl)
    else:
        return acl, False
    return stored_acl, True


def _keep_narrower_own_acl(
    context: _Context, stored: Row, row: Row, is_widening_blocked: bool
) -> Row:
    """With Eagle's wider ACL in `ownRead`, DEMI's next cascade would revert a takedown."""
    own_acl = stored.get("ownRead") or (row["read"] if is_widening_blocked else None)
    if not own_acl or context.policy.allow_widen:
        return row
    level, own_level = get_access_level(row["read"]), get_access_level(own_acl)
    is_narrower = level <= own_level < get_access_level(row["ownRead"])
    return row | {"ownRead": own_acl} if is_narrower else row


def _build_expected_row(
    context: _Context, record: Record, acl: Acl, content: Row | None = None
) -> Row:
    parent = context.resolution.parent
    return build_row(
        context.kind,
        record,
        read=acl,
        placement=parent.build_placement(context.kind) if parent else {},
        stored=context.stored,
        labels=context.labels,
        now=context.now,
        content=content,
    )


def _is_held(stored: Row, record: Record) -> bool:
    """Return whether `stored` is sealed, or marked as deleted although `record` is not."""
    return is_sealed(stored) or (stored.get("isDeleted") is True and not record.get("isDeleted"))


def _compare_unconfirmed_row(context: _Context, stored: Row) -> Row:
    """Compare a row that is held, or whose record or ancestor Eagle did not return."""
    kind, pair, status = context.kind, context.pair, context.resolution.publication_status
    row = _apply_parent_constraints(context, stored)
    context.needs_record = not pair.source_queried and _awaits_cascade(context, stored)
    if status is PublicationStatus.OWNED_BY_DEMI:
        context.findings[Finding.HELD] = Condition.ANCESTOR_OWNED
    elif status is PublicationStatus.UNPUBLISHED or (pair.source_queried and pair.record is None):
        return _compare_unpublished_row(context, stored, row)
    elif pair.record is None:
        pass  # the source was not queried, so only the parent applies
    elif status is PublicationStatus.SEALED:
        context.findings[Finding.HELD] = Condition.ANCESTOR_SEALED
    elif _is_held(stored, pair.record):
        context.findings[Finding.HELD] = (
            Condition.SEALED if is_sealed(stored) else Condition.DELETED
        )
    elif kind.placement_fields:
        context.record_missing_parent(Finding.MISFILED)
    elif not kind.is_public(stored, context.now):
        context.record_missing_parent(Finding.ACL_MISMATCH)
    return row


def _awaits_cascade(context: _Context, stored: Row) -> bool:
    """Return whether `stored` is a comment that has not followed a change of its period."""
    period = context.kind is COMMENTS and context.parents.get_stored_parent(COMMENTS, stored)
    if not period:
        return False
    acl = compute_cascade_acl(COMMENTS, stored, period.get_acl_for(COMMENTS))
    return compare_access(stored.get("read"), acl) in (AccessChange.WIDER, AccessChange.NARROWER)


def _compare_unpublished_row(context: _Context, stored: Row, row: Row) -> Row:
    """`row` is `stored` with its parent's constraints applied."""
    kind, now = context.kind, context.now
    with_ancestor = context.resolution.publication_status is PublicationStatus.UNPUBLISHED
    detail = Condition.ANCESTOR_UNPUBLISHED if with_ancestor else context.pair.absence_reason
    if not any(kind.is_public(copy, now) for copy in context.copies):
        context.findings[Finding.HIDDEN] = detail
        # Its stored parent may be all that keeps it private, and that parent is changing.
        is_moving = Finding.MISFILED in context.findings and not with_ancestor
        return hide_row(kind, row) if is_moving else row
    context.findings.pop(Finding.ACL_MISMATCH, None)
    context.record_leak(detail, stays_public=kind.is_public(row, now))
    if context.action is not Action.HIDE or is_sealed(row):
        return row
    hidden_row = hide_row(kind, row)
    if not kind.is_public(stored, now):  # a private copy may be a takedown
        return hidden_row
    return add_hide_marker(hidden_row, with_ancestor=with_ancestor)


def _apply_parent_constraints(context: _Context, stored: Row) -> Row:
    """Return `stored` placed under its stored parent and no wider than it, as a cascade would."""
    if is_sealed(stored):
        return stored
    kind = context.kind
    stored_parent = context.parents.get_stored_parent(kind, stored)
    resolution = context.parents.resolve_parent(kind, None, stored)
    is_published = resolution.publication_status is PublicationStatus.PUBLISHED
    parent = resolution.parent if stored_parent and is_published else stored_parent
    is_under_seal = resolution.publication_status is PublicationStatus.SEALED
    row = _cap_access(context, stored, (stored_parent, parent), is_under_seal=is_under_seal)
    if parent and not parent.is_placement_of(kind, stored):
        context.record_wrong_placement(stored, parent)
        return row | parent.build_placement(kind)
    return row


def _compare_owned_rows(context: _Context) -> list[tuple[Row, Row]]:
    """Return each row that DEMI or ENGAGE owns and its parent narrows, before and after."""
    if context.owned_rows and context.stored is None:
        owner = context.owned_rows[0].get("sourceSystem")
        context.findings[Finding.HELD] = ExternalOwner(str(owner) if owner else None)
    narrowed_rows = []
    for stored in context.owned_rows:
        parent = context.parents.get_stored_parent(context.kind, stored)
        if not is_sealed(stored) and (row := _cap_access(context, stored, [parent])) is not stored:
            narrowed_rows.append((stored, row))
    return narrowed_rows


def _cap_access(
    context: _Context,
    stored: Row,
    parents: Iterable[ParentEntry | None],
    *,
    is_under_seal: bool = False,
) -> Row:
    kind, row = context.kind, stored
    for parent in filter(None, parents):
        row = cap_row_access(kind, row, parent.get_acl_for(kind))
    if is_under_seal or (kind.has_soft_delete and stored.get("isDeleted") is True):
        row = cap_row_access(kind, row, get_level_acl(AccessLevel.STAFF))
    acl = coerce_list(row.get("read"))
    if row.get("isPublished") and "public" not in acl:
        row = row | {"isPublished": False}
    if row is not stored:
        context.record_access_mismatch(stored, acl)
    return row


def _compare_project(context: _Context, stored: Row) -> list[Row] | None:
    """`stored` is the row that a push addresses, of those that share the Eagle id."""
    record, copies = context.pair.record, context.copies
    context.in_eagle = bool(record) or any(
        get_raw_record(row) or row.get("sourceSystem") != "track" for row in copies
    )
    if record is None and any(_is_public_mirror(context, row) for row in copies):
        detail = context.pair.absence_reason if context.in_eagle else Condition.TRACK_ONLY
        context.record_leak(detail, stays_public=True)
        if context.action is Action.HIDE:
            return [_hide_project(context, row) for row in copies]
    elif is_project_owned_by_demi(stored):
        return _compare_owned_project(context, stored)
    elif record is None:
        context.findings[Finding.HIDDEN if context.in_eagle else Finding.TRACK_ONLY] = None
    elif is_sealed(stored):
        context.findings[Finding.HELD] = Condition.SEALED
    else:
        rows = _compare_published_project(context, record, stored)
        if rows is None:
            _compare_project_text(context, record, stored)
        return rows
    return None


def _is_public_mirror(context: _Context, row: Row) -> bool:
    return context.kind.is_public(row, context.now) and not is_project_owned_by_demi(row)


def _compare_owned_project(context: _Context, stored: Row) -> list[Row] | None:
    if not is_deleted_in_demi(stored):
        condition = Condition.TAKEN_OVER if is_taken_over(stored) else Condition.CREATED_IN_DEMI
        context.findings[Finding.HELD] = condition
        return None
    context.findings[Finding.HELD] = Condition.DELETED_IN_DEMI
    capped_row = cap_row_access(context.kind, stored, get_level_acl(AccessLevel.STAFF))
    if capped_row is stored:
        return None
    context.record_access_mismatch(stored, capped_row["read"])
    capped_row = _request_cascade(context, capped_row)
    return [capped_row if row is stored else row for row in context.copies]


def _compare_published_project(context: _Context, record: Record, stored: Row) -> list[Row] | None:
    kind = context.kind
    acl = compute_acl(kind, record, None)
    if stored.get("isDeleted") is True and record.get("isDeleted") is not True:
        # Eagle deleted it and publishes it again. Only a push clears the flag.
        context.findings[Finding.ACL_MISMATCH] = Condition.DELETE_NOT_CLEARED
        context.expected_level = get_access_level(acl)
        context.skip_reason = SkipReason.SEEDED_ELSEWHERE
        return None
    if is_accepted_acl(kind, stored.get("read"), record, None):
        acl = stored["read"]
    elif compare_access(stored.get("read"), acl) is AccessChange.WIDER:
        if stored.get("levelHeldAt"):
            context.record_staff_restriction(stored, acl)
            return None
        if is_hidden_by_opslib(stored, None):
            return _restore_projects(context, record, stored, acl)
        if is_possible_takedown(kind, stored, record, None):
            context.record_possible_takedown(stored, acl)
            return None
    if not _has_access(stored, acl):
        context.record_access_mismatch(stored, acl)
        context.skip_reason = SkipReason.SEEDED_ELSEWHERE
        context.skipped_row = replace_acl(stored, acl)
    return None


def _compare_project_text(context: _Context, record: Record, stored: Row) -> None:
    """Find the text that the row took from an earlier version of Eagle's record, and not Track."""
    raw_record = get_raw_record(stored)
    current_values = {
        field: record.get(field)
        for field in ("name", "description")
        if stored.get(field) and stored[field] == raw_record.get(field) != record.get(field)
    }
    if current_values and not context.find_outdated_reason(record, stored):
        context.findings[Finding.STALE] = StaleFields(tuple(current_values))
        context.skip_reason = context.skip_reason or SkipReason.SEEDED_ELSEWHERE
        context.skipped_row = (context.skipped_row or stored) | current_values
        context.has_removed_text = has_removed_text(stored, context.skipped_row, current_values)


def _hide_project(context: _Context, row: Row) -> Row:
    if is_sealed(row) or is_project_owned_by_demi(row):
        return row
    hidden_row = hide_row(context.kind, row)
    if not context.kind.is_public(row, context.now):
        return hidden_row
    return _request_cascade(context, add_hide_marker(hidden_row, with_ancestor=False))


def _restore_projects(context: _Context, record: Record, stored: Row, acl: Acl) -> list[Row] | None:
    context.record_access_mismatch(stored, acl)
    if reason := context.find_outdated_reason(record, stored):
        context.skip_reason, context.skipped_row = reason, replace_acl(stored, acl)
        return None

    def restore_project(row: Row) -> Row:
        if not is_hidden_by_opslib(row, None) or is_project_owned_by_demi(row):
            return row
        if raw_record := get_raw_record(row):
            row = row | {"sources": row["sources"] | {"eagle": raw_record | {"read": acl}}}
        return _request_cascade(context, replace_acl(remove_hide_marker(row), acl))

    return [restore_project(row) for row in context.copies]


def _request_cascade(context: _Context, row: Row) -> Row:
    """Make DEMI's next push of the project cascade to the containers that opslib does not read."""
    return row | {
        CASCADE_PENDING_AT: row.get(CASCADE_PENDING_AT) or format_iso_timestamp(context.now)
    }


def _build_comparison(
    context: _Context, rows: list[Row] | None, owned_changes: list[tuple[Row, Row]]
) -> Comparison:
    """`rows` replace `context.copies`, and `owned_changes` are owned rows before and after."""
    kind, pair, stored = context.kind, context.pair, context.stored
    if rows and owned_changes and _needs_chunk_restamp(kind, context.copies, rows):
        # The writer restamps chunks only in a change to one row, so that waits for the next run.
        rows = None
    change = skipped_change = None
    if rows or owned_changes:
        before = (*(context.copies if rows else ()), *(row for row, _ in owned_changes))
        change = Change(kind, pair.key, before, (*(rows or ()), *(row for _, row in owned_changes)))
    if stored and context.skipped_row:
        skipped_change = Change(kind, pair.key, (stored,), (context.skipped_row,))
    result = _build_result(context, change) if context.findings else None
    return Comparison(
        pair, context.resolution, result, change, skipped_change, context.needs_record
    )


def _needs_chunk_restamp(kind: Kind, copies: list[Row], rows: list[Row]) -> bool:
    return any(
        is_move_in_progress(copy) or copy.get(field) != rows[0].get(field)
        for copy in copies
        for field in kind.chunk_fields
    )


def _build_result(context: _Context, change: Change | None) -> RecordResult:
    kind, now, pair = context.kind, context.now, context.pair
    was_public = will_be_public = kind.is_any_public(pair.rows, now)
    expected_level = context.expected_level
    if change:
        will_be_public = kind.is_any_public(change.after, now)
        if expected_level is None or context.skip_reason is None:
            expected_level = get_widest_level(change.after)
    # Each row is judged alone: an owned row can leak beside a mirrored one that is public.
    should_be_private = (expected_level is not None and expected_level < AccessLevel.PUBLIC) or any(
        kind.is_public(old_row, now) and not kind.is_public(row, now)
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


def _get_action(context: _Context, change: Change) -> Action:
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
    return Action.RESTAMP if change.after[0] is context.stored else Action.REWRITE
