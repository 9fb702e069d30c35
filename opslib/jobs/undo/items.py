"""The state of one record in an undo, and the constraints between parents and children.

An item is small enough to keep for every journal entry. An undo leaves no orphan, and no child
that is wider than its parent.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import lru_cache
from typing import NamedTuple

from opslib.jobs.outcome import RecordState
from opslib.model.access import AccessLevel, get_access_level
from opslib.model.change import Change
from opslib.model.comparison import VisibilityChange
from opslib.model.kinds import PERIODS, Kind
from opslib.model.values import Row, coerce_list
from opslib.rules.legacy import exceeds_parent
from opslib.rules.parents import ParentIndex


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
    STOPPED = auto()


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

    def get_state(self) -> RecordState:
        visibility = None
        if self.is_public != self.will_be_public:
            visibility = VisibilityChange.HIDDEN if self.is_public else VisibilityChange.PUBLISHED
        return RecordState(self.kind, self.key, self.is_undone, visibility, bool(self.skip_reason))

    def get_references(self, child_kind: Kind) -> tuple[str, ...]:
        """Return the values by which a row of `child_kind` references this record."""
        return self.row_ids if child_kind.placement_fields else (self.key,)


def get_max_level(placements: Placements) -> int:
    return max((placement.level for placement in placements), default=-1)


type UndoItemsByKind = dict[Kind, dict[str, UndoItem]]
"""By kind, children first, and then by key."""


def find_parent_conflict(change: Change, parents: ParentIndex) -> UndoSkipReason | None:
    """Return why the rows in `change.after` cannot be stored under `parents`, if they cannot."""
    kind = change.kind
    for row in change.after:
        parent = parents.get_stored_parent(kind, row)
        if parent is None:
            if kind.placement_fields and change.get_replaced_row(row) is None:
                return UndoSkipReason.PARENT_MISSING
            continue
        parent_acl = list(parent.acl) if parent.is_sealed else parent.get_acl_for(kind)
        if exceeds_parent(coerce_list(row.get("read")), parent_acl):
            return UndoSkipReason.WIDER_THAN_PARENT
    return None


def find_child_conflict(
    parent: UndoItem, child_kind: Kind, child: RowPlacement, *, is_child_restored: bool
) -> UndoSkipReason | None:
    """Return why `parent` cannot be restored while it has `child`, if it cannot.

    A restored child has its original placement, so only its access level can conflict.
    """
    if not parent.target:
        return UndoSkipReason.HAS_CHILDREN
    is_capped = parent.kind not in child_kind.uncapped_by
    if is_capped and get_max_level(parent.target) < min(get_max_level(parent.current), child.level):
        return UndoSkipReason.CHILD_CONFLICT
    project_ids = {placement.project_id for placement in parent.target}
    if changes_project(parent) and not is_child_restored and child.project_id not in project_ids:
        return UndoSkipReason.CHILD_CONFLICT
    return None


def changes_project(item: UndoItem) -> bool:
    """Return whether the undo changes a project id that the item's children copy."""
    current_ids, target_ids = ({p.project_id for p in side} for side in (item.current, item.target))
    return item.kind is PERIODS and current_ids != target_ids


def index_by_reference(parents: Iterable[UndoItem], child_kind: Kind) -> dict[str, UndoItem]:
    """Return `parents` by the value with which a row of `child_kind` references them."""
    return {value: parent for parent in parents for value in parent.get_references(child_kind)}


def propagate_skip_reasons(items: UndoItemsByKind) -> None:
    """Skip each item that depends on a skipped one, until no more are skipped."""
    relations = [
        (children.values(), index_by_reference(items[parent_kind].values(), kind))
        for kind, children in items.items()
        for parent_kind in kind.parents
        if items[parent_kind]
    ]
    while sum(
        _skip_dependents(child, parents) for children, parents in relations for child in children
    ):
        pass


def _skip_dependents(child: UndoItem, parents: dict[str, UndoItem]) -> bool:
    """Skip `child` or its parents where one requires it. Return whether any was newly skipped."""
    has_skipped = False
    if child.is_pending:
        related = (parents.get(p.parent_id) for p in (*child.current, *child.target))
        if any(parent and parent.kind is PERIODS and parent.skip_reason for parent in related):
            child.skip_reason, has_skipped = UndoSkipReason.PARENT_SKIPPED, True
    for placement in child.current if child.skip_reason else child.target:
        if (parent := parents.get(placement.parent_id)) and parent.is_pending:
            parent.skip_reason = find_child_conflict(
                parent, child.kind, placement, is_child_restored=not child.skip_reason
            )
            has_skipped |= bool(parent.skip_reason)
    return has_skipped
