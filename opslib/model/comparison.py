"""The immutable input and result of comparing one record with its rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from opslib.model.access import AccessLevel
from opslib.model.change import Change
from opslib.model.field_diff import FieldDiff
from opslib.model.finding_details import FindingDetail, MissingParent
from opslib.model.findings import ACTIONABLE_FINDINGS, DRIFT_FINDINGS, AbsenceReason, Finding
from opslib.model.kinds import Kind
from opslib.model.parents import ParentEntry, ParentResolution
from opslib.model.root_cause import RootCause
from opslib.model.values import Record, Row


class RecordPair(NamedTuple):
    """An Eagle record and the rows that DEMI stores for it."""

    key: str
    """Eagle's id, or DEMI's for a row that has none."""
    rows: list[Row]
    record: Record | None
    source_queried: bool = True
    """If false, a `record` of None means unknown, not unpublished."""
    absence_reason: AbsenceReason | None = None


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
    NARROW = "narrow"
    WIDEN = "widen"
    REWRITE = "rewrite"
    RESTAMP = "restamp chunks"


class SkipReason(Enum):
    """Why a record's findings are not all fixed by its change, known before any write."""

    UNPUBLISHED = auto()
    TAKEDOWN = auto()
    SEEDED_ELSEWHERE = auto()
    NO_PARENT = auto()
    JUST_PUSHED = auto()
    OLDER_RECORD = auto()
    """The source's record was last updated before the row's copy of it was."""
    UNCLAIMED_ROW = auto()
    """A push would link the record to an ENGAGE row, so a create would show it twice."""
    PLAN_STALE = auto()
    OVER_LIMIT = auto()


class ApplyStatus(Enum):
    APPLIED = auto()
    CONFLICT = auto()
    """Another writer changed the row or its parent during every attempt."""
    REJECTED = auto()


_RETRYABLE_REASONS = frozenset(
    {
        *(SkipReason.NO_PARENT, SkipReason.JUST_PUSHED),
        *(SkipReason.OLDER_RECORD, SkipReason.UNCLAIMED_ROW),
        *(SkipReason.PLAN_STALE, SkipReason.OVER_LIMIT),
        *(ApplyStatus.CONFLICT, ApplyStatus.REJECTED),
    }
)


class RecordDiff(NamedTuple):
    """The findings on one record. It contains no row, so a run can keep one per drifted record."""

    kind: Kind
    key: str
    findings: Mapping[Finding, FindingDetail]
    name: str = ""
    parent_key: str | None = None
    parent: ParentEntry | None = None
    action: Action | None = None
    skip_reason: SkipReason | None = None
    stored_level: AccessLevel | None = None
    """The widest level among the stored copies, or None without a row."""
    expected_level: AccessLevel | None = None
    """The level that the rules give, written or not. None if nothing is expected to change."""
    was_public: bool = False
    will_be_public: bool = False
    """Whether the public can read the record after `action`."""
    is_leak: bool = False
    """Whether the public can read something that it should not."""
    in_eagle: bool = True
    """False for a project that only Track knows, which no push can reach."""
    root_cause: RootCause | None = None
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
    def is_applied(self) -> bool:
        return self.apply_status is ApplyStatus.APPLIED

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
            and self.skip_reason is not SkipReason.TAKEDOWN
        )


class Comparison(NamedTuple):
    """The result for one `RecordPair`. `diff` is None if the two sides agree."""

    pair: RecordPair
    resolution: ParentResolution
    diff: RecordDiff | None = None
    change: Change | None = None
    field_diffs: tuple[FieldDiff, ...] = ()
    """What `change` writes to existing rows or, without a change, what a skip reason prevents."""

    @property
    def needs_attention(self) -> bool:
        return self.diff is not None and self.diff.needs_attention

    @property
    def resulting_rows(self) -> list[Row]:
        """The rows that are stored for the record after `change`."""
        if self.change is None:
            return self.pair.rows
        unchanged_rows = [row for row in self.pair.rows if row not in self.change.before]
        return [*unchanged_rows, *self.change.after]


class ComparisonBatch(NamedTuple):
    comparisons: list[Comparison]
    completed_parents: tuple[str, ...] = ()
    """The parents whose last published child is in this batch or an earlier one."""
    skipped_count: int = 0
    """The number of records that Eagle returned and the stage does not cover."""
