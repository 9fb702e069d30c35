"""A plan, the limits that it can exceed, and the result of applying one of its changes."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field

from opslib.model.comparison import (
    AccessPolicy,
    Action,
    ApplyStatus,
    Comparison,
    RecordResult,
)
from opslib.model.findings import RootCause
from opslib.model.kinds import Kind


@dataclass(frozen=True, slots=True)
class PlannedChange:
    """One record's change, without any field value."""

    kind: Kind
    key: Annotated[str, Field(alias="id")]
    parent_keys: Annotated[tuple[str, ...], Field(alias="parents")]
    """The parents that the record names or that its rows are stored under."""
    action: Action
    was_public: bool
    will_be_public: bool
    root_cause: RootCause | None
    digest: str
    """Identifies the changed fields, with their old and new values."""


class PlanHeader(BaseModel):
    format: Literal[1] = 1
    run: str
    """The name of the run that made the plan."""
    source: str
    mirror: str
    scope: dict[str, str]
    """The parameters that selected the records, by name."""
    policy: AccessPolicy
    change_count: int
    operator: str | None = None
    reason: str | None = None
    unplanned: dict[str, dict[str, tuple[str, ...]]] = {}
    """The records with drift that no change fixes: by kind and key, the keys of their parents."""


class Plan(NamedTuple):
    header: PlanHeader
    changes: list[PlannedChange]
    """In write order: by kind, then parent, then key."""


class ChangeLimit(Enum):
    ACCESS = auto()
    """Rows whose access is narrowed or widened, by level or by role."""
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
    """The last comparison of the record before the write. It may be newer than the planned one."""
    status: ApplyStatus | None = None
    """None if no write was needed or allowed."""
    error_message: str = ""
    is_written: bool = False
    """Whether the mirror has the change, or a part of it."""
    remaining: RecordResult | None = None
    """If it is written: the findings on the rows that are stored now."""
