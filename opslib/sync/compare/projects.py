"""Projects, whose content and access opslib leaves to DEMI but for a hide and its reversal."""

from opslib.model.access import (
    AccessLevel,
    Acl,
    get_access_level,
    get_level_acl,
    is_sealed,
)
from opslib.model.comparison import (
    Action,
    SkipReason,
)
from opslib.model.finding_details import (
    Condition,
    StaleFields,
)
from opslib.model.findings import Finding
from opslib.model.kinds import PROJECTS
from opslib.model.rows import (
    CASCADE_PENDING_AT,
    is_deleted_in_demi,
    is_project_owned_by_demi,
    is_taken_over,
)
from opslib.model.values import (
    Record,
    Row,
    format_iso_timestamp,
    get_raw_record,
)
from opslib.rules.access import (
    AccessChange,
    compare_access,
    compute_acl,
    replace_acl,
)
from opslib.rules.legacy import is_accepted_acl
from opslib.rules.masking import (
    has_removed_text,
)
from opslib.rules.takedowns import (
    add_hide_marker,
    cap_row_access,
    hide_row,
    is_hidden_by_opslib,
    is_possible_takedown,
    unhide_row,
)
from opslib.sync.compare.context import ComparisonContext, has_access, void_hide_marker


def compare_project(context: ComparisonContext, stored: Row) -> list[Row] | None:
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
    elif record is None and not context.in_eagle:
        context.findings[Finding.TRACK_ONLY] = None
    elif record is None:
        context.record_absence(stored, None)
    elif is_sealed(stored):
        context.findings[Finding.HELD] = Condition.SEALED
    else:
        rows = _compare_published_project(context, record, stored)
        if rows is None:
            _compare_project_text(context, record, stored)
        return rows
    return None


def _is_public_mirror(context: ComparisonContext, row: Row) -> bool:
    return context.kind.is_public(row, context.now) and not is_project_owned_by_demi(row)


def _compare_owned_project(context: ComparisonContext, stored: Row) -> list[Row] | None:
    if not is_deleted_in_demi(stored):
        condition = Condition.TAKEN_OVER if is_taken_over(stored) else Condition.CREATED_IN_DEMI
        context.findings[Finding.HELD] = condition
        return None
    context.findings[Finding.HELD] = Condition.DELETED_IN_DEMI
    capped_row = cap_row_access(context.kind, stored, get_level_acl(AccessLevel.STAFF))
    if capped_row is stored:
        return None
    context.record_access_mismatch(stored, capped_row["read"])
    capped_row = request_cascade(context, capped_row)
    return [capped_row if row is stored else row for row in context.copies]


def _compare_published_project(
    context: ComparisonContext, record: Record, stored: Row
) -> list[Row] | None:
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
    if not has_access(stored, acl):
        context.record_access_mismatch(stored, acl)
        context.skip_reason = SkipReason.SEEDED_ELSEWHERE
        context.skipped_row = replace_acl(stored, acl)
    elif (unmarked_row := void_hide_marker(context, stored)) is not stored:
        return [unmarked_row if row is stored else row for row in context.copies]
    return None


def _compare_project_text(context: ComparisonContext, record: Record, stored: Row) -> None:
    """Find the text that the row took from an earlier version of Eagle's record, and not Track."""
    raw_record = get_raw_record(stored)
    current_values = {
        field: record.get(field)
        for field in ("name", "description")
        if field in record
        and stored.get(field)
        and stored[field] == raw_record.get(field) != record.get(field)
    }
    if current_values and not context.find_outdated_reason(record, stored):
        context.findings[Finding.STALE] = StaleFields(tuple(current_values))
        context.skip_reason = context.skip_reason or SkipReason.SEEDED_ELSEWHERE
        context.skipped_row = (context.skipped_row or stored) | current_values
        context.has_removed_text = has_removed_text(stored, context.skipped_row, current_values)


def _hide_project(context: ComparisonContext, row: Row) -> Row:
    if is_sealed(row) or is_project_owned_by_demi(row):
        return row
    hidden_row = hide_row(context.kind, row)
    if not context.kind.is_public(row, context.now):
        return hidden_row
    return request_cascade(context, add_hide_marker(hidden_row, with_ancestor=False))


def _restore_projects(
    context: ComparisonContext, record: Record, stored: Row, acl: Acl
) -> list[Row] | None:
    context.record_access_mismatch(stored, acl)
    if reason := context.find_outdated_reason(record, stored):
        context.skip_reason, context.skipped_row = reason, replace_acl(stored, acl)
        return None

    def restore_project(row: Row) -> Row:
        if not is_hidden_by_opslib(row, None) or is_project_owned_by_demi(row):
            return row
        return request_cascade(context, replace_acl(unhide_row(PROJECTS, row, acl), acl))

    return [restore_project(row) for row in context.copies]


def request_cascade(context: ComparisonContext, row: Row) -> Row:
    """Make DEMI's next push of the project cascade to the containers that opslib does not read."""
    return row | {
        CASCADE_PENDING_AT: row.get(CASCADE_PENDING_AT) or format_iso_timestamp(context.now)
    }
