"""The rows that no record of Eagle's determines: unpublished, held or owned ones."""

from collections.abc import Iterable
from itertools import filterfalse

from opslib.model.access import (
    PUBLIC_ACL,
    AccessLevel,
    get_level_acl,
    has_hold_marker,
    is_restricted_by_staff,
    is_sealed,
)
from opslib.model.comparison import (
    Action,
    SkipReason,
)
from opslib.model.finding_details import (
    Condition,
    ExternalOwner,
    StaleFields,
)
from opslib.model.findings import AbsenceReason, Finding
from opslib.model.kinds import COMMENTS, DOCUMENTS, PROJECTS, UPDATES
from opslib.model.parents import ParentEntry, PublicationStatus
from opslib.model.rows import (
    PENDING,
    is_externally_owned,
)
from opslib.model.values import (
    Record,
    Row,
    coerce_list,
    coerce_object,
    get_raw_record,
)
from opslib.rules.access import (
    AccessChange,
    compare_access,
    compute_cascade_acl,
    replace_acl,
)
from opslib.rules.rows import claim_notification
from opslib.rules.takedowns import (
    add_hide_marker,
    cap_row_access,
    hide_row,
    is_hidden_by_opslib,
    remove_hide_marker,
    unhide_row,
    was_hidden_with_ancestor,
)
from opslib.sync.compare.context import ComparisonContext


def is_held(stored: Row, record: Record) -> bool:
    """Return whether `stored` is sealed or taken down, or deleted although `record` is not."""
    is_deleted = stored.get("isDeleted") is True and not record.get("isDeleted")
    return is_deleted or is_sealed(stored) or has_hold_marker(stored)


def compare_unconfirmed_row(context: ComparisonContext, stored: Row) -> Row:
    """Compare a row that is held, or whose record or ancestor Eagle did not return."""
    kind, pair, status = context.kind, context.pair, context.resolution.publication_status
    row = apply_parent_constraints(context, stored)
    context.needs_record = not pair.source_queried and _awaits_cascade(context, stored)
    if pair.is_shown_image and status is not PublicationStatus.UNPUBLISHED:
        return row
    if (condition := _find_exemption(context, stored)) and not pair.absence_reason:
        context.findings[Finding.HELD] = condition
        context.needs_absence_reason = pair.record is None and kind.is_public(row, context.now)
        return _restore_with_ancestor(context, stored) if row is stored else row
    if status is PublicationStatus.UNPUBLISHED or (pair.source_queried and pair.record is None):
        return _compare_unpublished_row(context, stored, row)
    if pair.record is None:
        pass  # the source was not queried, so only the parent applies
    elif status is PublicationStatus.SEALED:
        context.findings[Finding.HELD] = Condition.ANCESTOR_SEALED
    elif has_hold_marker(stored):
        context.findings[Finding.HELD] = Condition.TAKEN_DOWN
    elif is_held(stored, pair.record):
        context.findings[Finding.HELD] = (
            Condition.SEALED if is_sealed(stored) else Condition.DELETED
        )
    elif kind.placement_fields:
        context.record_missing_parent(Finding.MISFILED)
    elif not kind.is_public(stored, context.now):
        context.record_missing_parent(Finding.ACL_MISMATCH)
    return row


def _find_exemption(context: ComparisonContext, stored: Row) -> Condition | None:
    """Return why the row may be public, although Eagle does not publish one of its ancestors."""
    kind, status = context.kind, context.resolution.publication_status
    if status is PublicationStatus.OWNED_BY_DEMI:
        return Condition.ANCESTOR_OWNED
    if status is PublicationStatus.UNPUBLISHED and kind.is_shared_by_link:
        parents = [context.parents.get_stored_parent(kind, row) for row in context.copies]
        is_uncapped = all(parent and parent.kind in kind.uncapped_by for parent in parents)
        if is_uncapped and kind.is_public(stored, context.now):
            return Condition.SHARED_BY_LINK
    return None


def _restore_with_ancestor(context: ComparisonContext, stored: Row) -> Row:
    """Return `stored` as public, if only an ancestor that is public again explains its access.

    For a row whose access no record of Eagle's can confirm: DEMI owns it, or an ancestor.
    """
    kind, row = context.kind, stored
    parent = context.parents.get_stored_parent(kind, stored)
    if not (parent and parent.is_public) or "public" in coerce_list(stored.get("read")):
        return stored
    if is_restricted_by_staff(stored) or stored.get("isDeleted") is True:
        return stored
    parent_acl, is_owned = parent.get_acl_for(kind), is_externally_owned(stored)
    status = context.parents.resolve_parent(kind, None, stored).publication_status
    if status is PublicationStatus.UNPUBLISHED and not parent.is_externally_owned:
        return stored
    if not is_owned and was_hidden_with_ancestor(row) and is_hidden_by_opslib(row, parent_acl):
        row = unhide_row(kind, row, PUBLIC_ACL)
    elif not is_owned and (kind.staff_can_take_down or parent.kind is PROJECTS):
        return stored  # DEMI's own cascade restores what is only capped by a project
    acl = compute_cascade_acl(kind, row, parent_acl)
    if "public" not in acl or (not is_owned and len(context.copies) > 1):
        return stored
    if not (is_owned or context.pair.source_queried):
        context.needs_record = True  # the source may know that the record itself is private
        return stored
    if is_owned and not (was_hidden_with_ancestor(stored) or context.policy.allow_widen):
        context.record_possible_takedown(stored, acl)
        return stored
    context.record_access_mismatch(stored, acl)
    row = replace_acl(remove_hide_marker(row), acl)
    return claim_notification(row, context.now) if kind is UPDATES else row


def _awaits_cascade(context: ComparisonContext, stored: Row) -> bool:
    """Return whether `stored` is a comment that has not followed a change of its period."""
    period = context.kind is COMMENTS and context.parents.get_stored_parent(COMMENTS, stored)
    if not period:
        return False
    acl = compute_cascade_acl(COMMENTS, stored, period.get_acl_for(COMMENTS))
    return compare_access(stored.get("read"), acl) in (AccessChange.WIDER, AccessChange.NARROWER)


def _compare_unpublished_row(context: ComparisonContext, stored: Row, row: Row) -> Row:
    """`row` is `stored` with its parent's constraints applied."""
    kind, now, pair = context.kind, context.now, context.pair
    with_ancestor = context.resolution.publication_status is PublicationStatus.UNPUBLISHED
    detail = Condition.ANCESTOR_UNPUBLISHED if with_ancestor else pair.absence_reason
    if not any(kind.is_public(copy, now) for copy in context.copies):
        context.record_absence(stored, detail)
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
    return add_hide_marker(hidden_row, with_ancestor=with_ancestor and not pair.absence_reason)


def apply_parent_constraints(context: ComparisonContext, stored: Row) -> Row:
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


def compare_owned_rows(context: ComparisonContext) -> list[tuple[Row, Row]]:
    """Return each row that DEMI or ENGAGE owns and that is to be written, before and after."""
    changes = []
    for stored in filterfalse(is_sealed, context.owned_rows):
        row = _cap_access(
            context, stored, [context.parents.get_stored_parent(context.kind, stored)]
        )
        if row is stored:
            row = _restore_with_ancestor(context, stored)
        elif "public" in coerce_list(stored.get("read")):
            row = add_hide_marker(row, with_ancestor=True)
        if is_pending := stored.get(PENDING) is True:
            context.findings[Finding.PENDING] = None
        if is_pending or row is not stored:
            changes.append((stored, row))
        if context.stored is None and context.kind.is_public(row, context.now):
            _find_owned_leak(context, stored)
    if (
        context.owned_rows
        and context.stored is None
        and context.skip_reason is not SkipReason.OWNED
    ):
        owner = context.owned_rows[0].get("sourceSystem")
        context.findings[Finding.HELD] = ExternalOwner(str(owner) if owner else None)
    return changes


def _find_owned_leak(context: ComparisonContext, stored: Row) -> None:
    """Find what Eagle has withdrawn from a row that DEMI took over, and that no push removes."""
    kind, record = context.kind, context.pair.record or get_raw_record(stored)
    if stored["id"] != stored.get("eagleId"):
        return
    if kind is COMMENTS and record.get("comment", stored.get("comment")) != stored.get("comment"):
        context.findings[Finding.STALE] = StaleFields(("comment",))
        context.exposes_content, context.skip_reason = True, SkipReason.OWNED
    elif kind is DOCUMENTS and not context.pair.is_shown_image:
        sync_state = coerce_object(coerce_object(stored.get("syncOut")).get("eagle"))
        is_deleted = sync_state.get("eagleDeleted") is True and not context.pair.record
        if is_deleted or "public" not in coerce_list(record.get("read", ["public"])):
            reason = AbsenceReason.DELETED if is_deleted else AbsenceReason.UNPUBLISHED
            context.findings[Finding.LEAK], context.skip_reason = reason, SkipReason.OWNED


def _cap_access(
    context: ComparisonContext,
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
