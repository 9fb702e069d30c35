"""Derives the change back to one record's original rows, and finds what it would expose."""

from collections.abc import Sequence
from datetime import datetime

from opslib.jobs.undo.items import UndoAction, UndoSkipReason
from opslib.model.access import AccessLevel, get_access_level, get_level_acl, is_restricted_by_staff
from opslib.model.change import Change
from opslib.model.kinds import DOCUMENTS, UPDATES, Kind
from opslib.model.rows import (
    HIDE_MARKER,
    MOVE_MARKER_FIELDS,
    PENDING,
    PENDING_AT,
    get_push_time,
    is_move_in_progress,
)
from opslib.model.values import Row
from opslib.rules.access import (
    AccessChange,
    compare_access,
    compute_cascade_acl,
)
from opslib.rules.mappings import get_mapped_fields
from opslib.rules.masking import is_author_revealed, is_free_text_field, iterate_strings
from opslib.rules.takedowns import add_hide_marker, hide_row, is_hidden_by_opslib
from opslib.runs.journal import JournalEntry, compute_fingerprint

_NO_ROW_FINGERPRINT = ""

_NO_ROW: Row = {"read": get_level_acl(AccessLevel.COMPLIANCE)}


def get_target_rows(
    kind: Kind, entries: Sequence[JournalEntry], stored: Sequence[Row]
) -> list[Row] | None:
    """Return the rows to store, or None if another writer has changed `stored`.

    A created document is hidden and not deleted, because the search index never sees a delete.
    """
    original = get_original_rows(kind, entries, stored)
    if kind is not DOCUMENTS or original or entries[0]["before"]:
        return original
    if original is None:  # an earlier undo may have hidden it
        is_hidden = all(is_hidden_by_opslib(row, ["sysadmin"]) for row in stored)
        return [*stored] if is_hidden else None
    return [add_hide_marker(hide_row(kind, row), with_ancestor=False) for row in stored]


def get_original_rows(
    kind: Kind, entries: Sequence[JournalEntry], stored: Sequence[Row]
) -> list[Row] | None:
    """Return the rows from before the run, or None if another writer has changed `stored`.

    Each entry may have committed fully, in part or not at all, and so may an earlier undo. So
    `stored` may be any mix of the rows along one unbroken chain of entries.
    """
    stored_fingerprints = _compute_fingerprints(stored)
    for last_index in reversed(range(len(entries))):
        rows = entries[last_index]["before"]
        chain_fingerprints = _get_entry_fingerprints(entries[last_index])
        for entry in reversed(entries[:last_index]):
            previous_rows = _get_previous_rows(kind, entry, rows)
            if previous_rows is None:
                break  # a push committed between the two entries, and its rows are the original
            rows = previous_rows
            chain_fingerprints |= _get_entry_fingerprints(entry)
        if stored_fingerprints <= chain_fingerprints:
            return rows
    return None


def build_reverse_change(
    kind: Kind, key: str, stored: Sequence[Row], original: Sequence[Row]
) -> Change | None:
    """Return the change from `stored` to `original`, or None if they are already equal."""
    original_markers = [_get_move_markers(row) for row in original]
    has_unfinished_move = any(
        is_move_in_progress(row) and _get_move_markers(row) not in original_markers
        for row in stored
    )
    if _compute_fingerprints(stored) == _compute_fingerprints(original) and not has_unfinished_move:
        return None
    if len(original) == 1 and original[0].get(PENDING) is True:
        # The writer restamps the chunks, so the flag would be stale.
        original = [{**original[0], PENDING: False, PENDING_AT: None}]
    return Change(kind, key, (*stored,), (*original,))


def build_rollback_change(change: Change, stored: Sequence[Row]) -> Change | None:
    """Return the change that reverts the committed part of an undo's own `change`."""
    kind, key = change.kind, change.key
    if _compute_fingerprints(stored) == _compute_fingerprints(change.after):
        return Change(kind, key, (*stored,), change.before)
    # A partial move whose old copy was written concurrently: keep that copy, and delete the new.
    created = [
        (change.get_address(row), get_push_time(row))
        for row in change.after
        if not change.get_replaced_row(row)
    ]
    kept = [row for row in stored if (change.get_address(row), get_push_time(row)) not in created]
    return Change(kind, key, (*stored,), (*kept,)) if 0 < len(kept) < len(stored) else None


def get_undo_action(change: Change, *, is_created: bool) -> UndoAction:
    if not change.after:
        return UndoAction.REMOVE
    if is_created and HIDE_MARKER in change.after[0]:
        return UndoAction.HIDE
    return UndoAction.MOVE_BACK if change.removed_rows else UndoAction.RESTORE


def _compute_fingerprints(rows: Sequence[Row]) -> set[str]:
    return {compute_fingerprint(row) for row in rows} or {_NO_ROW_FINGERPRINT}


def _get_entry_fingerprints(entry: JournalEntry) -> set[str]:
    return _compute_fingerprints(entry["before"]) | ({*entry["after"]} or {_NO_ROW_FINGERPRINT})


def _get_previous_rows(kind: Kind, entry: JournalEntry, rows: list[Row]) -> list[Row] | None:
    """Return the rows from before `entry`, or None if `entry` does not explain `rows`."""
    if _compute_fingerprints(rows) <= _get_entry_fingerprints(entry):
        return entry["before"]
    # A move whose delete conflicted with a push: only the new copy was the run's.
    other_rows = [row for row in rows if compute_fingerprint(row) not in entry["after"]]
    partition_keys = [kind.get_partition_key(row) for row in entry["before"]]
    is_partial_move = 0 < len(other_rows) < len(rows) and all(
        kind.get_partition_key(row) in partition_keys for row in other_rows
    )
    return other_rows if is_partial_move else None


def _get_move_markers(row: Row) -> list[object]:
    return [row.get(field) for field in MOVE_MARKER_FIELDS]


def find_safety_violation(
    change: Change, now: datetime, *, allow_widen: bool
) -> UndoSkipReason | None:
    """Return why `change` must not be written, if it must not."""
    if not change.after:
        exposure = None
    elif _is_access_widened(change, now):
        exposure = UndoSkipReason.WIDENS_ACCESS
    elif is_author_revealed(change):
        exposure = UndoSkipReason.REVEALS_AUTHOR
    else:
        exposure = UndoSkipReason.REPUBLISHES_TEXT if _is_text_republished(change) else None
    if exposure and not allow_widen:
        return exposure
    return UndoSkipReason.MAY_SEND_EMAIL if _can_trigger_email(change, now) else None


def _is_access_widened(change: Change, now: datetime) -> bool:
    kind, stored_rows = change.kind, change.before or (_NO_ROW,)
    exposures = [_measure_exposure(kind, row, now) for row in stored_rows]
    max_exposure = [max(values) for values in zip(*exposures, strict=True)]
    return any(
        all(
            compare_access(old.get("read"), row.get("read")) is AccessChange.WIDER
            for old in stored_rows
        )
        or any(a > b for a, b in zip(_measure_exposure(kind, row, now), max_exposure, strict=True))
        for row in change.after
    )


def _measure_exposure(kind: Kind, row: Row, now: datetime) -> tuple[int, ...]:
    """Return the row's level, its level after a cascade, `isPublished`, if public, if unheld."""
    return (
        get_access_level(row.get("read")),
        _get_cascade_level(kind, row),
        row.get("isPublished") is True,
        kind.is_public(row, now),
        not is_restricted_by_staff(row),
    )


def _get_cascade_level(kind: Kind, row: Row) -> AccessLevel:
    """Return the level that DEMI's cascade would give `row` under a public parent."""
    return get_access_level(compute_cascade_acl(kind, row, get_level_acl(AccessLevel.PUBLIC)))


def _is_text_republished(change: Change) -> bool:
    """Return whether a row that is or can become public would regain text that the run removed.

    A redaction cannot be distinguished from any other edit.
    """
    kind = change.kind
    for row in change.after:
        if AccessLevel.PUBLIC in (get_access_level(row.get("read")), _get_cascade_level(kind, row)):
            for field in filter(is_free_text_field, get_mapped_fields(kind)):
                stored_texts = list(iterate_strings([old.get(field) for old in change.before]))
                for text in iterate_strings(row.get(field)):
                    if not any(text in stored_text for stored_text in stored_texts):
                        return True
    return False


def _can_trigger_email(change: Change, now: datetime) -> bool:
    """Return whether an Update would lose its notify claim, or become public without one."""
    kind = change.kind
    if kind is not UPDATES or _has_notify_claim(change.after):
        return False
    was_public, will_be_public = (
        kind.is_any_public(rows, now) for rows in (change.before, change.after)
    )
    return _has_notify_claim(change.before) or (will_be_public and not was_public)


def _has_notify_claim(rows: Sequence[Row]) -> bool:
    return any(row.get("notifiedAt") for row in rows)
