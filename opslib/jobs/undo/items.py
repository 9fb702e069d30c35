"""The state of one record in an undo: small enough to keep for every journal entry."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import lru_cache
from typing import NamedTuple

from opslib.model.access import AccessLevel, get_access_level
from opslib.model.kinds import Kind
from opslib.model.values import Row


class UndoAction(StrEnum):
    REMOVE = "remove"
    MOVE_BACK = "move back"
    RESTORE = "restore"


class UndoSkipReason(Enum):
    MODIFIED_SINCE_RUN = auto()
    WIDENS_ACCESS = auto()
    REVEALS_AUTHOR = auto()
    REPUBLISHES_TEXT = auto()
    MAY_SEND_EMAIL = auto()
    WIDER_THAN_PARENT = auto()
    PARENT_MISSING = auto()
    HAS_CHILDREN = auto()
    CHILD_CONFLICT = auto()
    PARENT_SKIPPED = auto()
    WRITE_CONFLICT = auto()
    WRITE_REJECTED = auto()


EXPOSURE_REASONS = frozenset(
    {UndoSkipReason.WIDENS_ACCESS, UndoSkipReason.REVEALS_AUTHOR, UndoSkipReason.REPUBLISHES_TEXT}
)
"""The reasons that `allow_widen` overrides."""


class RowPlacement(NamedTuple):
    """The fields of a row that must be consistent with its parent and its children."""

    parent_id: str
    project_id: str
    level: AccessLevel


type Placements = tuple[RowPlacement, ...]


@lru_cache(maxsize=4096)
def _intern_placements(placements: Placements) -> Placements:
    return placements


def get_row_placement(kind: Kind, row: Row) -> RowPlacement:
    parent_id, project_id = (str(row.get(f) or "") for f in (kind.parent_key_field, "projectId"))
    return RowPlacement(parent_id, project_id, get_access_level(row.get("read")))


def get_placements(kind: Kind, rows: Iterable[Row]) -> Placements:
    """Return the placement of each row. Equal results share one object, to save memory."""
    return _intern_placements(tuple(get_row_placement(kind, row) for row in rows))


@dataclass(slots=True)
class UndoItem:
    """With neither an action nor a skip reason, the record is already in its original state."""

    kind: Kind
    key: str
    offsets: tuple[int, ...] = ()
    """The byte offsets of its journal entries, the oldest first."""
    row_ids: tuple[str, ...] = ()
    """The ids of its rows, for a kind that has children. A project's differ from its key."""
    name: str = ""
    action: UndoAction | None = None
    skip_reason: UndoSkipReason | None = None
    error_message: str = ""
    """The mirror's message, if it rejected the write."""
    current: Placements = ()
    target: Placements = ()
    """Its copies as they are stored, and as the undo would store them."""
    is_public: bool = False
    will_be_public: bool = False
    is_done: bool = False

    @property
    def is_pending(self) -> bool:
        return bool(self.action and not self.skip_reason and not self.is_done)

    @property
    def is_undone(self) -> bool:
        """Whether it was written, or in a dry run would be."""
        return bool(self.action and not self.skip_reason)

    @property
    def raises_level(self) -> bool:
        """Whether the undo gives it a higher access level than it has now."""
        return get_max_level(self.target) > get_max_level(self.current)

    def get_references(self, child_kind: Kind) -> tuple[str, ...]:
        """Return the values by which a row of `child_kind` references this record."""
        return self.row_ids if child_kind.placement_fields else (self.key,)


def get_max_level(placements: Placements) -> int:
    return max((placement.level for placement in placements), default=-1)


type UndoItemsByKind = dict[Kind, dict[str, UndoItem]]
"""By kind, children first, and then by key."""
