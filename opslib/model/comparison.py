"""The immutable input and result of comparing one record with its rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from opslib.model.access import AccessLevel
from opslib.model.change import Change
from opslib.model.finding_details import FindingDetail, MissingParent
from opslib.model.findings import (
    ACTIONABLE_FINDINGS,
    DRIFT_FINDINGS,
    SEVERITY_RANK,
    AbsenceReason,
    Finding,
    RootCause,
)
from opslib.model.kinds import ORGANIZATIONS, Kind
from opslib.model.parents import NO_PARENT, ParentResolution
from opslib.model.values import Record, Row

MASKED = "(not shown)"
"""Replaces a value that the display policy never shows."""

RECENT_PUSH_SECONDS = 120
"""A response of eagle-api may predate a push this long before the request: twice its max-age."""


@dataclass(frozen=True, slots=True)
class FieldDiff:
    """Display text, already masked by `rules.masking`. A null or absent value is empty."""

    field: str
    eagle: str
    """The expected value: what a repair writes."""
    demi: str
    """The stored value."""


class RecordPair(NamedTuple):
    """An Eagle record and the rows that DEMI stores for it."""

    key: str
    """Eagle's id, or DEMI's for a row that has none."""
    rows: list[Row]
    record: Record | None
    source_queried: bool = True
    """If false, a `record` of None means unknown, not unpublished."""
    absence_reason: AbsenceReason | None = None
    requested_at: float | None = None
    """When the source was asked, in epoch seconds by the servers' clocks. None means now."""
    is_shown_image: bool = False
    """Whether it is an image of an Update that the mirror rightly shows."""

    def omit_record(self) -> RecordPair:
        """Return the pair as the mirror alone knows it."""
        return RecordPair(self.key, self.rows, None, source_queried=False)


@dataclass(frozen=True, kw_only=True)
class AccessPolicy:
    hide_unpublished: bool = False
    allow_widen: bool = False


class Action(StrEnum):
    """The values appear in findings.csv and plan.jsonl."""

    CREATE = "create"
    MOVE = "move"
    MERGE = "merge copies"
    HIDE = "hide"
    HOLD = "hold"
    NARROW = "narrow"
    WIDEN = "widen"
    REWRITE = "rewrite"
    RESTAMP = "restamp chunks"


class VisibilityChange(StrEnum):
    """What a write changes for the public. The values appear in findings.csv."""

    PUBLISHED = "becomes public"
    AUTHOR_SHOWN = "shows its author"
    HIDDEN = "stops being public"


class SkipReason(Enum):
    """Why a record's findings are not all fixed by its change, known before any write."""

    UNPUBLISHED = auto()
    TAKEDOWN = auto()
    OWNED = auto()
    """Eagle has withdrawn it, and DEMI owns its row."""
    REOPENABLE = auto()
    SEEDED_ELSEWHERE = auto()
    NO_PARENT = auto()
    JUST_PUSHED = auto()
    OLDER_RECORD = auto()
    """The source's record was last updated before the row's copy of it was."""
    UNCLAIMED_ROW = auto()
    """A push would link the record to an ENGAGE row, so a create would show it twice."""
    PLAN_STALE = auto()
    OVER_LIMIT = auto()
    STOPPED = auto()


class ApplyStatus(Enum):
    PENDING = auto()
    """A later step of this live run writes it."""
    APPLIED = auto()
    CONFLICT = auto()
    """Another writer changed the row or its parent during every attempt."""
    REJECTED = auto()


_ACCESS_FINDINGS = frozenset({Finding.LEAK, Finding.ACL_MISMATCH})
_RETRYABLE_REASONS = frozenset(
    {
        *(SkipReason.NO_PARENT, SkipReason.JUST_PUSHED),
        *(SkipReason.OLDER_RECORD, SkipReason.UNCLAIMED_ROW),
        *(SkipReason.PLAN_STALE, SkipReason.OVER_LIMIT, SkipReason.STOPPED),
        *(ApplyStatus.CONFLICT, ApplyStatus.REJECTED),
    }
)


class RecordResult(NamedTuple):
    """The findings on one record. It contains no row, so a run can keep one per drifted record."""

    kind: Kind
    key: str
    findings: Mapping[Finding, FindingDetail]
    name: str = ""
    row_ids: str = ""
    """The ids of its rows that are not `key`, such as a Track id, separated by spaces."""
    resolution: ParentResolution = NO_PARENT
    has_record: bool = False
    """Whether Eagle returned the record."""
    action: Action | None = None
    skip_reason: SkipReason | None = None
    stored_level: AccessLevel | None = None
    """The widest level among the stored copies, or None without a row."""
    expected_level: AccessLevel | None = None
    """The level that the rules give, written or not. None if nothing is expected to change."""
    was_public: bool = False
    will_be_public: bool = False
    """Whether the public can read the record after `action`."""
    reveals_author: bool = False
    """Whether `action` shows the public the author of a comment."""
    is_leak: bool = False
    """Whether the public can read something that it should not."""
    is_possible_redaction: bool = False
    """Whether the public can read words that Eagle has removed from a title or from prose."""
    in_eagle: bool = True
    """False for a project that only Track knows, which no push can reach."""
    root_cause: RootCause | None = None
    """That of its most severe finding."""
    apply_status: ApplyStatus | None = None
    error_message: str = ""
    """The store's message, if it rejected the write."""

    @property
    def is_drift(self) -> bool:
        return not DRIFT_FINDINGS.isdisjoint(self.findings)

    @property
    def needs_attention(self) -> bool:
        return not ACTIONABLE_FINDINGS.isdisjoint(self.findings)

    @property
    def most_severe_finding(self) -> Finding:
        return min(self.findings, key=SEVERITY_RANK.__getitem__)

    @property
    def is_applied(self) -> bool:
        return self.apply_status is ApplyStatus.APPLIED

    @property
    def visibility_change(self) -> VisibilityChange | None:
        if self.action and self.was_public != self.will_be_public:
            return VisibilityChange.HIDDEN if self.was_public else VisibilityChange.PUBLISHED
        return VisibilityChange.AUTHOR_SHOWN if self.action and self.reveals_author else None

    @property
    def unresolved_reason(self) -> SkipReason | ApplyStatus | None:
        """Why findings remain after this run."""
        failed = self.apply_status in (ApplyStatus.CONFLICT, ApplyStatus.REJECTED)
        return self.apply_status if failed else self.skip_reason

    @property
    def missing_parent(self) -> MissingParent | None:
        return next((d for d in self.findings.values() if isinstance(d, MissingParent)), None)

    @property
    def is_retryable(self) -> bool:
        """Whether Eagle's record is not written yet, and a later run can write it."""
        return self.unresolved_reason in _RETRYABLE_REASONS

    @property
    def is_fixed_by_repush(self) -> bool:
        """Whether Eagle's push of this record would fix it without undoing a takedown."""
        return (
            self.is_drift
            and self.in_eagle
            and self.kind.push_kind is not None
            and Finding.DUPLICATE not in self.findings  # DEMI returns HTTP 409
            and self.skip_reason not in (SkipReason.TAKEDOWN, SkipReason.OWNED)
            # No push changes the access of a stored organization.
            and not (self.kind is ORGANIZATIONS and self.findings.keys() & _ACCESS_FINDINGS)
        )

    def mark_stale(self) -> RecordResult:
        """Return the result of a record whose change is skipped, as it is not the planned one."""
        return self._replace(
            findings={**self.findings, Finding.PLAN_STALE: None},
            action=None,
            skip_reason=SkipReason.PLAN_STALE,
            will_be_public=self.was_public,
        )


class Comparison(NamedTuple):
    """What differs in one `RecordPair`, and the change that fixes it."""

    pair: RecordPair
    resolution: ParentResolution
    result: RecordResult | None = None
    """None if the two sides agree."""
    change: Change | None = None
    skipped_change: Change | None = None
    """The change that a skip reason prevents."""
    needs_record: bool = False
    """Whether DEMI's cascade would give the row an access that only its record can confirm."""
    needs_absence_reason: bool = False
    """Whether it is public and held, unless the source knows that the record is private."""

    @property
    def needs_attention(self) -> bool:
        return self.result is not None and self.result.needs_attention

    @property
    def unchanged_rows(self) -> list[Row]:
        return [row for row in self.pair.rows if not (self.change and row in self.change.before)]

    @property
    def resulting_rows(self) -> list[Row]:
        """The rows that are stored for the record after `change`."""
        return [*self.unchanged_rows, *self.change.after] if self.change else self.pair.rows


class ComparisonBatch(NamedTuple):
    comparisons: list[Comparison]
    completed_parents: tuple[str, ...] = ()
    """The parents whose last published child is in this batch or an earlier one."""
    skipped_count: int = 0
    """The number of records that Eagle returned and the stage does not cover."""
