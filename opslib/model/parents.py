"""A stored parent, and the result of resolving a record's parent."""

from dataclasses import dataclass, field
from enum import Enum, auto

from opslib.model.access import Acl
from opslib.model.kinds import Kind
from opslib.model.values import Row


class PublicationStatus(Enum):
    """What this run knows about a record together with all its ancestors."""

    PUBLISHED = auto()
    UNPUBLISHED = auto()
    SEALED = auto()
    OWNED_BY_DEMI = auto()
    """Eagle does not publish an ancestor that DEMI owns, so that ancestor's stored ACL governs."""


@dataclass(frozen=True, slots=True)
class ParentEntry:
    """The fields of a stored row that its children depend on."""

    kind: Kind
    id: str
    eagle_id: str | None
    project_id: str | None
    title: str = field(compare=False)
    """Empty if a run file may not contain it."""
    acl: tuple[str, ...]
    is_sealed: bool
    is_restricted_by_staff: bool
    is_externally_owned: bool
    """Whether DEMI or ENGAGE decides its access."""
    is_from_track: bool
    pushed_at: float
    """Part of the entry so that any push to a parent makes its children be compared again."""

    @property
    def key(self) -> str:
        return self.eagle_id or self.id

    def __str__(self) -> str:
        return f"{'Track ' if self.is_from_track else ''}{self.kind.noun} {self.id}"

    def get_acl_for(self, child: Kind) -> Acl | None:
        """Return the ACL that must limit a child of this kind, or None if there is no limit."""
        is_exempt = self.is_public or child.is_shared_by_link
        return self.get_pushed_acl_for(child) if is_exempt else list(self.acl)

    def get_pushed_acl_for(self, child: Kind) -> Acl | None:
        """Return the limit that DEMI's own push applies. A notification sets it on Updates only."""
        return None if self.kind in child.uncapped_by else list(self.acl)

    @property
    def is_public(self) -> bool:
        return "public" in self.acl and "compliance" not in self.acl

    def is_placement_of(self, child: Kind, row: Row) -> bool:
        """Return whether `row` has the fields of `build_placement`."""
        for child_field, parent_field in child.placement_fields.items():
            if row.get(child_field) != (self.id if parent_field == "id" else self.project_id):
                return False
        return True

    def build_placement(self, child: Kind) -> Row:
        """Return the fields that store a child under this parent."""
        return {
            child_field: self.id if parent_field == "id" else self.project_id
            for child_field, parent_field in child.placement_fields.items()
        }


@dataclass(frozen=True, slots=True)
class ParentResolution:
    key: str | None = None
    """Eagle's id for the parent."""
    parent: ParentEntry | None = None
    """The row that the record belongs under, if DEMI stores one."""
    publication_status: PublicationStatus = PublicationStatus.PUBLISHED


NO_PARENT = ParentResolution()
"""The resolution of a record that needs no parent."""
