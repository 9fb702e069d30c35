"""The policy for which values and names a run file may contain."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache
from itertools import takewhile

from opslib.model.access import is_restricted_by_staff
from opslib.model.change import Change
from opslib.model.comparison import MASKED, Comparison, FieldDiff
from opslib.model.kinds import UPDATES, Kind
from opslib.model.rows import LABEL_FIELDS, MOVED_FROM
from opslib.model.values import (
    ABSENT,
    Record,
    Row,
    get_raw_record,
)
from opslib.rules.mappings import get_mapped_fields
from opslib.rules.parents import get_published_record
from opslib.rules.rows import find_changed_fields
from opslib.rules.staleness import COPIED_READ

MAX_SHORT_LENGTH = 200
"""A longer value is free text, even in a field on the allow-list."""
MAX_TEXT_LENGTH = 1000
"""Eagle's text is truncated to this many characters."""
_CONTEXT_LENGTH = 100
"""The characters that are kept before a difference that is far into a text."""

_STRUCTURAL_FIELDS = frozenset(
    {
        *("id", "eagleId", "kind", "sourceSystem", "projectId", "periodId", MOVED_FROM),
        *("read", "ownRead", "sources.eagle.read", "isPublished", "isDeleted"),
        *("sealedAt", "levelHeldAt", "demiOwnedAt", "cascadePendingAt", "parentFieldsPending"),
    }
)
"""Ids, parents and access levels: shown for every row."""

_TITLE_FIELDS = frozenset(
    {
        *("name", "displayName", "displayNameSort", "documentFileName", "headline"),
        *("shortHeadline", "notificationName", "associatedProjectName"),
    }
)

_SHORT_FIELDS = frozenset(
    {
        *_TITLE_FIELDS,
        *LABEL_FIELDS,
        *(f"{field}Id" for field in LABEL_FIELDS),
        *("associatedProjectId", "projectNotification", "parentCompany", "pcp", "documents"),
        *("attachments", "relatedDocuments", "valuedComponents", "edrmsRecordNumber"),
        *("dateAdded", "dateUpdated", "datePosted", "dateUploaded", "dateStarted"),
        *("dateCompleted", "dateStartedEst", "dateCompletedEst", "decisionDate", "publishDate"),
        *("notificationReceivedDate", "notifiedAt", "notifiedBy"),
        *("item", "subType", "category", "status", "eaoStatus", "proponentStatus", "decision"),
        *("companyType", "city", "province", "country", "region", "regions", "centroid"),
        *("documentSource", "mimeType", "fileExt", "orcsClassification", "legislation"),
        *("periodType", "phase", "phaseName", "rangeOption", "rangeType", "isVetted"),
        *("notificationThresholdUnits", "nature", "trigger"),
    }
)
"""The allow-list of titles, labels, ids and dates: shown on both sides."""
_FILE_FIELDS = ("s3Key", "uploadSha256")
"""The fields that identify a document's file."""
_WORD = re.compile(r"\w+")

_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def build_field_diffs(
    kind: Kind,
    expected: Row,
    stored: Row,
    *,
    record: Record | None,
    now: datetime,
    fields: Iterable[str] | None = None,
) -> tuple[FieldDiff, ...]:
    """Return a masked `FieldDiff` for each field that differs between two rows.

    `record` is the record that `expected` was mapped from, if Eagle publishes it and its
    ancestors. Without it, free text is shown as its length on both sides. `fields` selects the
    fields to return, equal or not; the default is `find_changed_fields(stored, expected)`.
    """
    is_displayable = _is_displayable(kind, record, (expected, stored), now)
    published_fields = get_mapped_fields(kind) if record is not None else frozenset()
    diffs = []
    for field in find_changed_fields(stored, expected) if fields is None else fields:
        eagle, demi = expected.get(field), stored.get(field)
        if field in _STRUCTURAL_FIELDS:
            diff = FieldDiff(field, _format_value(eagle, demi), _format_value(demi, eagle))
        elif not is_displayable or _is_masked(kind, field, record):
            diff = FieldDiff(field, _mask_value(eagle), _mask_value(demi))
        else:
            diff = FieldDiff(
                field,
                _format_value(eagle, demi)
                if field in published_fields
                else _summarize_value(field, eagle),
                _summarize_value(field, demi),
            )
        diffs.append(diff)
    return tuple(diffs)


def build_comparison_diffs(
    kind: Kind, comparison: Comparison, now: datetime
) -> tuple[FieldDiff, ...]:
    """Return what the comparison's change writes to existing rows or, without one, skips."""
    change = comparison.change or comparison.skipped_change
    if change is None or not change.before:
        return ()
    record = get_published_record(kind, comparison.pair.record, comparison.resolution, now)
    field_diffs: list[FieldDiff] = []
    for old_row, row in change.row_pairs:
        if kind is UPDATES:
            old_row, row = (
                r | {COPIED_READ: get_raw_record(r).get("read")} for r in (old_row, row)
            )
        field_diffs += build_field_diffs(kind, row, old_row, record=record, now=now)
    return tuple(dict.fromkeys(field_diffs))


def get_display_name(kind: Kind, record: Record | None, rows: Sequence[Row], now: datetime) -> str:
    """Return the record's title, or "" if a run file may not contain it.

    `record` is Eagle's, if Eagle publishes it and its ancestors.
    """
    if not _is_displayable(kind, record, rows, now):
        return ""
    name = kind.get_title(record) if record else ""
    return name or next((kind.get_title(row) for row in rows if kind.is_public(row, now)), "")


def exposes_withdrawn_content(kind: Kind, stored: Row, stale_fields: Iterable[str]) -> bool:
    """Return whether a reader of `stored` gets a file or personal text that Eagle has replaced."""
    for stale_field in stale_fields:
        field = "author" if stale_field == "isAnonymous" else stale_field
        is_shown = field != "author" or stored.get("isAnonymous") is False
        if field in (*kind.private_fields, *_FILE_FIELDS) and stored.get(field) and is_shown:
            return True
    return False


def is_free_text_field(field: str) -> bool:
    """Return whether text in `field` can be prose or a title, which Eagle may have redacted."""
    return field in _TITLE_FIELDS or not (field in _STRUCTURAL_FIELDS or field in _SHORT_FIELDS)


def _is_displayable(kind: Kind, record: Record | None, rows: Sequence[Row], now: datetime) -> bool:
    """Return whether either side is public. A staff restriction in DEMI overrides Eagle."""
    if record is not None and not any(map(is_restricted_by_staff, rows)):
        return True
    return any(kind.is_public(row, now) for row in rows)


def _is_masked(kind: Kind, field: str, record: Record | None) -> bool:
    if field in kind.private_fields or field.startswith("sources"):
        return True
    record_field = _get_withheld_record_fields(kind).get(field)
    return record_field is not None and (record is None or record_field not in record)


@cache
def _get_withheld_record_fields(kind: Kind) -> dict[str, str]:
    return {row_field: field for field, row_field in kind.withheld_fields.items()}


def _mask_value(value: object) -> str:
    return "" if value is None or value is ABSENT or value in ("", []) else MASKED


def _summarize_value(field: str, value: object) -> str:
    """Return a number, a flag or a short allow-listed value as text; otherwise its length."""
    text = _serialize_value(value)
    is_short = field in _SHORT_FIELDS and len(text) <= MAX_SHORT_LENGTH
    if is_short or isinstance(value, int | float) or not _mask_value(value):
        return text
    return f"({len(text):,} character{'' if len(text) == 1 else 's'})"


def _format_value(value: object, other_value: object) -> str:
    """Return the part of `value` that starts shortly before it differs from `other_value`."""
    text, other_text = _serialize_value(value), _serialize_value(other_value)
    if len(text) > MAX_SHORT_LENGTH and text != other_text:
        prefix_length = sum(takewhile(bool, map(str.__eq__, text, other_text, strict=False)))
        if prefix_length > MAX_SHORT_LENGTH:
            text = f"…{text[prefix_length - _CONTEXT_LENGTH :]}"
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:MAX_TEXT_LENGTH]}…"


def _serialize_value(value: object) -> str:
    if value is None or value is ABSENT:
        return ""
    text = value if isinstance(value, str) else _encode_json(value)
    # JavaScript can store a lone surrogate, which UTF-8 cannot encode.
    return text if text.isascii() else text.encode(errors="replace").decode()


def is_author_revealed(change: Change) -> bool:
    """Return whether a comment would show an author that none of its stored rows shows."""
    shown_authors = [None, *map(_get_shown_author, change.before)]
    return any(_get_shown_author(row) not in shown_authors for row in change.after)


def _get_shown_author(row: Row) -> object:
    return row.get("author") or None if row.get("isAnonymous") is False else None


def has_removed_text(stored: Row, row: Row, stale_fields: Iterable[str]) -> bool:
    """Return whether a title or prose in `stored` has a word that `row` lacks.

    A redaction cannot be distinguished from any other such edit.
    """
    return any(
        not _split_words(stored.get(field)) <= _split_words(row.get(field))
        for field in stale_fields
        if is_free_text_field(field) and field not in _FILE_FIELDS
    )


def _split_words(value: object) -> set[str]:
    return set(_WORD.findall(" ".join(iterate_strings(value)).casefold()))


def iterate_strings(value: object) -> Iterator[str]:
    """Yield each non-empty string in a JSON value."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_strings(item)
    elif isinstance(value, str) and value:
        yield value
