"""Tests opslib's rules against the deployed DEMI, by mapping the pushed records again."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from opslib.demi.rows import RowReader, get_partition_filter
from opslib.demi.store import Store
from opslib.eagle.source import Source
from opslib.model.access import is_sealed
from opslib.model.comparison import FieldDiff
from opslib.model.kinds import DOCUMENTS, PROJECTS, Kind
from opslib.model.parents import ParentEntry
from opslib.model.rows import BOOKKEEPING_FIELDS, CASCADE_PENDING_AT, get_push_time
from opslib.model.values import Record, Row, get_raw_record
from opslib.rules.access import compute_acl
from opslib.rules.legacy import is_accepted_acl
from opslib.rules.mappings import ADDED_FIELDS, map_content
from opslib.rules.masking import build_field_diffs
from opslib.rules.parents import build_parent_index
from opslib.rules.rows import build_content, build_row
from opslib.rules.staleness import find_stale_fields, is_last_written_by_push

ROWS_PER_SAMPLE = 5
"""This many recent rows are read for each sampled one, because other writers change rows too."""

_DOCUMENT_SOURCE_FIELDS = frozendict(sortOrder="sortOrder", uploadSha256="internalOriginalSha256")
"""Row field to record field, for the document fields that only the newest DEMI stores."""

_DEMI_STATE_FIELDS = frozenset(
    {
        *("sealedAt", "levelHeldAt", CASCADE_PENDING_AT, "notifySkippedAt", "notifySkipReason"),
        *("syncOut", "syncVersion"),
    }
)
"""Fields that DEMI adds to some rows after it has mapped them."""


class PushedRow(NamedTuple):
    kind: Kind
    row: Row
    record: Record
    """The record that DEMI mapped to `row`. For a document, only some of its fields."""
    parent: ParentEntry | None
    is_parent_unchanged: bool
    """False if the parent was written or removed after the push, which can explain a difference."""


def sample_pushed_rows(
    kind: Kind, store: Store, source: Source | None, sample_size: int
) -> list[PushedRow]:
    """Return up to `sample_size` rows whose last write was a push, the latest push first."""
    rows = store.get_latest_rows(
        kind.container, ROWS_PER_SAMPLE * sample_size, where=get_partition_filter(kind)
    )
    if kind is DOCUMENTS:
        rows = [{**row, "sources": {"eagle": _infer_document_record(row)}} for row in rows]
    rows = [
        row
        for row in rows
        if is_last_written_by_push(row) and not (kind.is_owned_by_demi(row) or is_sealed(row))
    ]
    rows = sorted(rows, key=get_push_time, reverse=True)[:sample_size]
    current_values = {} if kind is not DOCUMENTS else _read_current_values(kind, source, rows)
    parent_keys = {key for row in rows if (key := kind.get_parent_key(get_raw_record(row)))}
    parent_rows = RowReader(store).read_parent_rows(kind, rows, parent_keys=parent_keys)
    index = build_parent_index(parent_rows)
    write_times = {(k, row["id"]): row["_ts"] for k, rows in parent_rows.items() for row in rows}
    samples = []
    for row in rows:
        record = get_raw_record(row) | current_values.get(row["id"], {})
        resolution = index.resolve_parent(kind, record if kind is not DOCUMENTS else None, row)
        parent = resolution.parent
        is_parent_unchanged = resolution.key is None or (
            parent is not None and write_times[parent.kind, parent.id] <= row["_ts"]
        )
        samples.append(PushedRow(kind, row, record, parent, is_parent_unchanged))
    return samples


def _infer_document_record(row: Row) -> Record:
    """A document row has no copy of its record, but stores these fields of it unchanged."""
    return {
        "displayName": row.get("displayName"),
        "read": row.get("ownRead") or row.get("read"),
        "isDeleted": row.get("isDeleted"),
        **{name: row[field] for field, name in _DOCUMENT_SOURCE_FIELDS.items() if field in row},
    }


def _read_current_values(kind: Kind, source: Source | None, rows: list[Row]) -> dict[str, Record]:
    """Return Eagle's values of the newest document fields, for the rows that store any."""
    record_ids = [row["id"] for row in rows if not row.keys().isdisjoint(_DOCUMENT_SOURCE_FIELDS)]
    if not (source and record_ids):
        return {}
    return {
        record["_id"]: {f: record[f] for f in _DOCUMENT_SOURCE_FIELDS.values() if f in record}
        for batch in source.get_records(kind, dict.fromkeys(record_ids, ()))
        for record in batch.records
    }


class Mismatch(NamedTuple):
    row_id: str
    push_time: float
    field_diff: FieldDiff


@dataclass
class RuleConformance:
    """How one kind's pushed rows compare with opslib's mapping of the same records."""

    kind: Kind
    row_count: int = 0
    tested_counts: Counter[str] = field(default_factory=Counter)
    last_match_times: dict[str, float] = field(default_factory=dict)
    """By field, the time of the latest push that matches."""
    mismatches: list[Mismatch] = field(default_factory=list)
    unknown_fields: set[str] = field(default_factory=set)
    """Stored fields that come neither from Eagle's record nor from opslib's rules."""

    @property
    def mismatch_counts(self) -> Counter[str]:
        return Counter(mismatch.field_diff.field for mismatch in self.mismatches)

    def group_field_diffs(self) -> dict[str, list[FieldDiff]]:
        """Return the mismatches by row id."""
        field_diffs: dict[str, list[FieldDiff]] = {}
        for mismatch in self.mismatches:
            field_diffs.setdefault(mismatch.row_id, []).append(mismatch.field_diff)
        return field_diffs

    def build_counters(self) -> dict[str, int]:
        differing_count = len(self.group_field_diffs())
        agreeing_count = self.row_count - differing_count
        return {"tested": self.row_count, "agree": agreeing_count, "differ": differing_count}


class _FieldResult(NamedTuple):
    field: str
    expected: object
    is_match: bool


def check_conformance(kind: Kind, samples: Sequence[PushedRow], now: datetime) -> RuleConformance:
    """Compare each of `samples`, which are ordered by push time, the latest first."""
    conformance = RuleConformance(kind, row_count=len(samples))
    for sample in samples:
        row, push_time = sample.row, get_push_time(sample.row)
        unmapped_fields = _find_unmapped_fields(sample, now)
        conformance.unknown_fields |= unmapped_fields - sample.record.keys()
        results = [
            *_compare_content(sample),
            *_compare_access_and_placement(sample),
            *(
                _FieldResult(name, None, False)
                for name in sorted(unmapped_fields & {*sample.record})
            ),
        ]
        conformance.tested_counts.update(result.field for result in results)
        for result in results:
            if result.is_match:
                conformance.last_match_times.setdefault(result.field, push_time)
        expected = {result.field: result.expected for result in results if not result.is_match}
        # The row's copy of the record may predate a redaction, so it is not passed as published.
        field_diffs = build_field_diffs(kind, expected, row, record=None, now=now, fields=expected)
        conformance.mismatches += (Mismatch(row["id"], push_time, diff) for diff in field_diffs)
    return conformance


def _compare_content(sample: PushedRow) -> Iterator[_FieldResult]:
    kind, record, added_fields = sample.kind, sample.record, ADDED_FIELDS.get(sample.kind, ())
    # With its push time, the row would be accepted as DEMI's own mapping, which is under test.
    row: Row = sample.row | {"eaglePushedAt": None}
    content = build_content(kind, record, row, {})
    if kind is DOCUMENTS:
        content = {name: content[name] for name in ("displayNameSort", *added_fields)}
    stale_fields = find_stale_fields(kind, record, row, {}, content=content)
    for name, value in content.items():
        if name in row or name not in added_fields:
            yield _FieldResult(name, value, name not in stale_fields)


def _compare_access_and_placement(sample: PushedRow) -> Iterator[_FieldResult]:
    kind, row, record, parent, is_parent_unchanged = sample
    if parent is None and kind.placement_fields:
        return
    parent_acl = parent.get_pushed_acl_for(kind) if parent else None
    expected_acl = compute_acl(kind, record, parent_acl)
    is_match = is_accepted_acl(kind, row.get("read"), record, parent_acl)
    if is_match or (is_parent_unchanged and not row.get("levelHeldAt")):
        yield _FieldResult("read", expected_acl, is_match)
    for name, value in parent.build_placement(kind).items() if parent else ():
        if row.get(name) == value or is_parent_unchanged:
            yield _FieldResult(name, value, row.get(name) == value)


def _find_unmapped_fields(sample: PushedRow, now: datetime) -> set[str]:
    """Return the stored fields that a row built by opslib lacks."""
    kind = sample.kind
    if kind is PROJECTS or kind is DOCUMENTS:
        return set()  # other tools add fields to projects and documents
    record = sample.record | {"_id": sample.row["id"]}
    built_row = build_row(kind, record, read=[], placement={}, labels={}, now=now)
    known_fields = {*built_row, *map_content(kind, record, {}), *kind.placement_fields}
    return sample.row.keys() - known_fields - BOOKKEEPING_FIELDS - _DEMI_STATE_FIELDS
