"""A plan, the limits that it can exceed, and the result of applying one of its changes."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from opslib.model.comparison import (
    AccessPolicy,
    Action,
    ApplyStatus,
    Comparison,
    RecordDiff,
    SkipReason,
)
from opslib.model.findings import Finding
from opslib.model.kinds import Kind
from opslib.model.root_cause import RootCause


class PlannedChange(NamedTuple):
    """One record's change, without any field value."""

    kind: Kind
    key: str
    parent_keys: tuple[str, ...]
    """The parents that the record names or that its rows are stored under."""
    action: Action
    was_public: bool
    will_be_public: bool
    root_cause: RootCause | None
    digest: str
    """Identifies the changed fields, with their old and new values."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    run: str
    """The name of the run that made the plan."""
    source: str
    mirror: str
    scope: dict[str, str]
    """The parameters that selected the records, by name."""
    policy: AccessPolicy
    changes: tuple[PlannedChange, ...]
    """In write order: by kind, then parent, then key."""


class ChangeLimit(Enum):
    ACCESS = auto()
    """Rows whose access level is narrowed or widened."""
    ALL_HIDDEN = auto()
    """Rows that are hidden, if no public row of the kind remains in scope."""
    VALUES = auto()
    """Rows in which a stored value is replaced or emptied."""


class LimitViolation(NamedTuple):
    kind: Kind
    limit: ChangeLimit
    row_count: int
    max_row_count: int


class ApplyResult(NamedTuple):
    comparison: Comparison
    """The last comparison of the record, which may be newer than the planned one."""
    status: ApplyStatus | None = None
    """None if no write was needed or allowed."""
    error_message: str = ""

    def update_diff(self, planned_diff: RecordDiff) -> RecordDiff:
        """Return `planned_diff` with the outcome of the write."""
        diff = planned_diff._replace(apply_status=self.status, error_message=self.error_message)
        latest = self.comparison.diff
        if latest is None:
            return diff
        diff = diff._replace(skip_reason=latest.skip_reason)
        if latest.skip_reason is SkipReason.PLAN_STALE:
            diff = diff._replace(findings={**diff.findings, Finding.PLAN_STALE: None})
        if latest.action or self.status is None:
            return diff._replace(action=latest.action, will_be_public=latest.will_be_public)
        return diff
