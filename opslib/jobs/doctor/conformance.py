"""Tests opslib's rules against the deployed DEMI, by mapping the pushed records again."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from opslib.jobs.doctor.sampling import PushedRow
from opslib.model.access import get_access_level
from opslib.model.field_diff import FieldDiff
from opslib.model.kinds import Kind
from opslib.model.rows import HIDE_MARKER, get_push_time
from opslib.model.values import Row
from opslib.rules.accepted_values import compute_runbook_acl
from opslib.rules.field_diff import build_field_diffs
from opslib.rules.kinds import RULES, compute_acl, map_content
from opslib.rules.row_builder import build_content, build_row, find_stale_fields

_BOOKKEEPING_FIELDS = frozenset(
    {
        *("_etag", "_ts", "eaglePushedAt", "updatedAt", "sealedAt", "levelHeldAt", HIDE_MARKER),
        *("cascadePendingAt", "notifySkippedAt", "notifySkipReason", "syncOut", "syncVersion"),
    }
)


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
    kind, record, added_fields = sample.kind, sample.record, RULES[sample.kind].added_fields
    # With its push time, the row would be accepted as DEMI's own mapping, which is under test.
    row: Row = sample.row | {"eaglePushedAt": None}
    content = build_content(kind, record, row, {})
    if not kind.keeps_record:
        content = {name: content[name] for name in ("displayNameSort", *added_fields)}
    stale_fields = find_stale_fields(kind, record, row, {}, content=content)
    for name, value in content.items():
        if name in row or name not in added_fields:
            yield _FieldResult(name, value, name not in stale_fields)


def _compare_access_and_placement(sample: PushedRow) -> Iterator[_FieldResult]:
    kind, row, record, parent, is_parent_unchanged = sample
    if parent is None and kind.placement_fields:
        return
    parent_acl = parent.get_acl_for(kind) if parent else None
    expected_acl = compute_acl(kind, record, parent_acl)
    accepted_acls = (expected_acl, compute_runbook_acl(kind, record, parent_acl))
    is_match = get_access_level(row.get("read")) in map(get_access_level, accepted_acls)
    if is_match or (is_parent_unchanged and not row.get("levelHeldAt")):
        yield _FieldResult("read", expected_acl, is_match)
    for name, value in parent.build_placement(kind).items() if parent else ():
        if row.get(name) == value or is_parent_unchanged:
            yield _FieldResult(name, value, row.get(name) == value)


def _find_unmapped_fields(sample: PushedRow, now: datetime) -> set[str]:
    """Return the stored fields that a row built by opslib lacks."""
    kind = sample.kind
    if kind.is_externally_seeded or not kind.keeps_record:
        return set()  # other tools add fields to projects and documents
    record = sample.record | {"_id": sample.row["id"]}
    built_row = build_row(kind, record, read=[], placement={}, labels={}, now=now)
    known_fields = {*built_row, *map_content(kind, record, {}), *kind.placement_fields}
    return sample.row.keys() - known_fields - _BOOKKEEPING_FIELDS
