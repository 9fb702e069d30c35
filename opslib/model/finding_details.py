"""The typed details of a finding. None contains a field's value."""

from dataclasses import dataclass
from enum import Enum, auto

from opslib.model.access import AccessLevel
from opslib.model.findings import AbsenceReason
from opslib.model.kinds import Kind
from opslib.model.parents import ParentEntry


@dataclass(frozen=True, slots=True)
class AccessMismatch:
    stored_level: AccessLevel
    expected_level: AccessLevel


@dataclass(frozen=True, slots=True)
class StaffRestriction:
    """Staff narrowed the row in DEMI, and marked it with `levelHeldAt`."""

    mismatch: AccessMismatch


@dataclass(frozen=True, slots=True)
class WrongParent:
    partition_key: str | None
    stored_parent: ParentEntry | None
    """None if `partition_key` names no stored row."""
    expected_parent: ParentEntry


@dataclass(frozen=True, slots=True)
class WrongProject:
    """The row is under its parent, but names another project than that parent does."""

    stored_project_id: str
    parent: ParentEntry


@dataclass(frozen=True, slots=True)
class MissingParent:
    """A parent that Eagle publishes and the mirror lacks."""

    kind: Kind
    key: str


@dataclass(frozen=True, slots=True)
class StaleFields:
    fields: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class DuplicateCopies:
    partition_keys: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ExternalOwner:
    source_system: str | None


@dataclass(frozen=True, slots=True)
class UnclaimedRow:
    """An ENGAGE row that a push of the record would claim."""

    row_id: str


class Condition(Enum):
    """A detail that has no parameters."""

    PUBLISHED_FLAG_MISMATCH = auto()
    ANCESTOR_UNPUBLISHED = auto()
    ANCESTOR_SEALED = auto()
    ANCESTOR_OWNED = auto()
    SEALED = auto()
    DELETED = auto()
    TRACK_ONLY = auto()
    CREATED_IN_DEMI = auto()
    TAKEN_OVER = auto()
    DELETED_IN_DEMI = auto()
    DELETE_NOT_CLEARED = auto()
    SHARED_BY_LINK = auto()
    REPUBLISHED = auto()
    TAKEN_DOWN = auto()
    PUBLISHED_IN_EAGLE = auto()
    MAYBE_PUBLISHED_IN_EAGLE = auto()


type FindingDetail = (
    AccessMismatch
    | StaffRestriction
    | WrongParent
    | WrongProject
    | MissingParent
    | StaleFields
    | DuplicateCopies
    | ExternalOwner
    | UnclaimedRow
    | Condition
    | AbsenceReason
    | None
)
