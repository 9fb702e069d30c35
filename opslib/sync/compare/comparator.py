"""The entry point, and the rows that a record of Eagle's determines."""

from dataclasses import dataclass
from datetime import datetime

from opslib.model.access import (
    PUBLIC_ACL,
    Acl,
    get_access_level,
    is_sealed,
)
from opslib.model.comparison import (
    AccessPolicy,
    Comparison,
    RecordPair,
    SkipReason,
)
from opslib.model.finding_details import (
    Condition,
    DuplicateCopies,
    StaleFields,
    UnclaimedRow,
)
from opslib.model.findings import Finding
from opslib.model.kinds import DOCUMENTS, PERIODS, PROJECTS, UPDATES, Kind
from opslib.model.parents import ParentResolution, PublicationStatus
from opslib.model.rows import (
    HIDE_MARKER,
    is_externally_owned,
    is_move_in_progress,
)
from opslib.model.values import (
    Labels,
    Record,
    Row,
    coerce_list,
)
from opslib.rules.access import (
    AccessChange,
    compare_access,
    compute_acl,
)
from opslib.rules.legacy import is_accepted_acl
from opslib.rules.masking import (
    exposes_withdrawn_content,
    has_removed_text,
)
from opslib.rules.parents import ParentIndex
from opslib.rules.rows import build_content, build_row, claim_notification
from opslib.rules.staleness import find_stale_fields
from opslib.rules.takedowns import (
    cap_row_access,
    is_possible_takedown,
    remove_hide_marker,
)
from opslib.sync.compare.context import (
    ComparisonContext,
    MappedRecord,
    build_comparison,
    has_access,
    void_hide_marker,
)
from opslib.sync.compare.projects import compare_project
from opslib.sync.compare.unconfirmed import (
    apply_parent_constraints,
    compare_owned_rows,
    compare_unconfirmed_row,
    is_held,
)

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
        record, mapped = pair.record, None
        if record and len(pair.rows) == 1 and kind is not PROJECTS:
            # Nearly every pair ends here: it is public on both sides, with the same content.
            [stored] = pair.rows
            resolution = self.parents.resolve_parent(kind, record, stored)
            if _is_public_as_expected(kind, record, stored, resolution):
                mapped = _map_record(kind, record, stored, labels)
                if not mapped.stale_fields:
                    return Comparison(pair, resolution)
        context = ComparisonContext(
            self.parents, self.policy, self.recent_push_seconds, kind, pair, now, labels, mapped
        )
        rows: list[Row] | None = None
        if context.stored is not None:
            compare = compare_project if kind is PROJECTS else _compare_existing_row
            rows = compare(context, context.stored)
        elif record and not context.owned_rows:
            rows = _compare_missing_row(context, record)
        return build_comparison(context, rows, compare_owned_rows(context))


def _map_record(kind: Kind, record: Record, stored: Row, labels: Labels) -> MappedRecord:
    content = build_content(kind, record, stored, labels)
    return MappedRecord(content, find_stale_fields(kind, record, stored, labels, content=content))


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


def _compare_missing_row(context: ComparisonContext, record: Record) -> list[Row] | None:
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
        if kind is UPDATES and "public" in compute_acl(kind, record, PUBLIC_ACL):
            row = claim_notification(row, context.now)
        return [row]
    return None


def _compare_existing_row(context: ComparisonContext, stored: Row) -> list[Row] | None:
    record = context.pair.record
    if record and _is_record_authoritative(context, record, stored):
        row = _compare_with_record(context, record, stored)
    else:
        row = compare_unconfirmed_row(context, stored)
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


def _lacks_required_parent(context: ComparisonContext, record: Record) -> bool:
    """An Update needs no parent, unless its ACL depends on one."""
    kind, resolution = context.kind, context.resolution
    if resolution.parent or not resolution.key:
        return False
    return bool(kind.placement_fields) or (
        compute_acl(kind, record, PUBLIC_ACL) != compute_acl(kind, record, None)
    )


def _is_record_authoritative(context: ComparisonContext, record: Record, stored: Row) -> bool:
    """Return whether `record` may determine the row's content, placement and access."""
    status = context.resolution.publication_status
    if is_held(stored, record):
        return False
    if status is PublicationStatus.PUBLISHED:
        return not _lacks_required_parent(context, record)
    # An Update remains after its project is deleted on both sides.
    is_orphan = status is PublicationStatus.UNPUBLISHED and context.resolution.parent is None
    return is_orphan and not context.kind.placement_fields


def _compare_with_record(context: ComparisonContext, record: Record, stored: Row) -> Row:
    """Return the row to store, which is `stored` itself if nothing is to be written."""
    kind, labels = context.kind, context.labels
    acl, is_widening_blocked = _select_acl(context, record, stored)
    parent = context.resolution.parent
    if is_access_wrong := not has_access(stored, acl):
        context.record_access_mismatch(stored, acl)
    is_misplaced = parent is not None and not parent.is_placement_of(kind, stored)
    if parent and is_misplaced:
        context.record_wrong_placement(stored, parent)
    content, fields = context.mapped or _map_record(kind, record, stored, labels)
    if fields:
        context.findings[Finding.STALE] = StaleFields(tuple(fields))
    elif not is_misplaced and len(context.copies) == 1:
        if not is_access_wrong:
            return void_hide_marker(context, stored)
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
    return apply_parent_constraints(context, stored)


def _select_acl(context: ComparisonContext, record: Record, stored: Row) -> tuple[Acl, bool]:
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
    context: ComparisonContext, stored: Row, row: Row, is_widening_blocked: bool
) -> Row:
    """With Eagle's wider ACL in `ownRead`, DEMI's next cascade would revert a takedown."""
    own_acl = stored.get("ownRead") or (row["read"] if is_widening_blocked else None)
    if not own_acl or context.policy.allow_widen:
        return row
    level, own_level = get_access_level(row["read"]), get_access_level(own_acl)
    is_narrower = level <= own_level < get_access_level(row["ownRead"])
    return row | {"ownRead": own_acl} if is_narrower else row


def _build_expected_row(
    context: ComparisonContext, record: Record, acl: Acl, content: Row | None = None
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
