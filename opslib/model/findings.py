"""What a comparison of Eagle and DEMI can find, and the root causes that explain it."""

from enum import Enum, StrEnum, auto
from typing import NamedTuple

from opslib.model.kinds import Kind


class Finding(StrEnum):
    """In order of severity: a leak comes first."""

    LEAK = "unpublishedOrDeleted"
    TAKEDOWN = "takedown"
    REOPENABLE = "reopenable"
    ACL_MISMATCH = "aclMismatch"
    MISFILED = "misfiledParent"
    DUPLICATE = "duplicate"
    EAGLE_ONLY = "eagleOnly"
    STALE = "staleContent"
    PENDING = "parentFieldsPending"
    PLAN_STALE = "planStale"
    UNRESOLVED = "unresolvedParent"
    HELD = "held"
    HIDDEN = "hidden"
    TRACK_ONLY = "trackOnly"


class AbsenceReason(Enum):
    """Why the source does not return a record, if not for its ancestors. Only MongoDB can tell."""

    UNPUBLISHED = auto()
    DELETED = auto()
    MOVED = auto()
    """It is under another parent than DEMI stores, and that parent is not published."""


SEVERITY_RANK = {finding.value: rank for rank, finding in enumerate(Finding)}

DRIFT_FINDINGS = frozenset(
    {
        Finding.LEAK,
        Finding.ACL_MISMATCH,
        Finding.MISFILED,
        Finding.DUPLICATE,
        Finding.EAGLE_ONLY,
        Finding.STALE,
    }
)

TAKEDOWN_FINDINGS = (Finding.TAKEDOWN, Finding.REOPENABLE)
"""Only a takedown reports these."""

ACTIONABLE_FINDINGS = DRIFT_FINDINGS | {Finding.PENDING, Finding.PLAN_STALE, *TAKEDOWN_FINDINGS}
"""The findings that make a run exit 3."""

DESCRIPTIONS = {
    Finding.LEAK: "Eagle no longer publishes it, but the public can still read it in DEMI",
    Finding.TAKEDOWN: "this takedown covers it, and it is not yet private and held",
    Finding.REOPENABLE: "Eagle's next push of it can make it public again",
    Finding.ACL_MISMATCH: "its access level in DEMI is not the expected one",
    Finding.MISFILED: "it is stored under the wrong parent",
    Finding.DUPLICATE: "it is stored in two partitions",
    Finding.EAGLE_ONLY: "Eagle publishes it, but DEMI lacks it",
    Finding.STALE: "its content in DEMI differs from Eagle's",
    Finding.PENDING: "its search chunks still await its new parent fields",
    Finding.PLAN_STALE: "the change that it needs is not the planned one, so it was skipped",
    Finding.UNRESOLVED: "DEMI lacks it because an ancestor is unpublished, gone or sealed",
    Finding.HELD: "DEMI owns, sealed or narrowed it on purpose",
    Finding.HIDDEN: "Eagle does not publish it, and DEMI does not show it",
    Finding.TRACK_ONLY: "only Track knows this project, and it is not public",
}


class RootCause(NamedTuple):
    """A finding on one record that no finding on an ancestor explains."""

    kind: Kind
    key: str
    finding: Finding


class Incident(NamedTuple):
    """The root causes that share a kind and a finding."""

    kind: Kind
    finding: Finding
    root_count: int
    example_names: dict[str, str]
    """Key to display name, for the first few root causes."""
    descendant_count: int
    """The number of records below the root causes whose findings follow from them."""
    exposed_count: int
    """The number of records of which the public can read something that it should not."""
    hidden_count: int
    """The number of records that Eagle publishes and the public cannot read in DEMI."""
