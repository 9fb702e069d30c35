"""The kinds that a run processes, with their order and their mode."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto

from opslib.model.comparison import RecordPair
from opslib.model.kinds import COMMENTS, KINDS, Kind
from opslib.model.values import parse_timestamp


class StageMode(Enum):
    SYNC = auto()
    CASCADE = auto()
    """Not selected, but its rows must follow a parent kind that is."""
    READ_ONLY = auto()
    """Read only to index the ancestors of a selected kind."""


@dataclass(frozen=True)
class Stage:
    kind: Kind
    mode: StageMode = StageMode.SYNC
    since: datetime | None = None
    skipped_parents: Collection[str] = ()
    """The periods whose comments an earlier run completed."""

    def selects_pair(self, pair: RecordPair) -> bool:
        if self.mode is not StageMode.SYNC or not pair.source_queried:
            return False
        if self.since is None or pair.record is None:
            return self.since is None
        changed_at = parse_timestamp(pair.record.get("dateUpdated") or pair.record.get("dateAdded"))
        return changed_at is None or changed_at >= self.since


def build_stages(
    selected_kinds: Iterable[Kind],
    *,
    cascade: bool,
    hide: bool = False,
    indexed_kinds: Iterable[Kind] = (),
) -> list[Stage]:
    """Return the stages of `selected_kinds`, their ancestors and `indexed_kinds`, in write order.

    With `cascade`, comments follow their periods. With `hide`, every kind follows its parents.
    """
    modes = dict.fromkeys(selected_kinds, StageMode.SYNC)
    for kind in KINDS.values() if cascade else ():
        if (hide or kind is COMMENTS) and any(parent in modes for parent in kind.parents):
            modes.setdefault(kind, StageMode.CASCADE)
    ancestors = [ancestor for kind in modes for ancestor in kind.ancestors]
    for kind in (*ancestors, *indexed_kinds):
        modes.setdefault(kind, StageMode.READ_ONLY)
    return [Stage(kind, modes[kind]) for kind in KINDS.values() if kind in modes]


def split_stages_at(stages: list[Stage], kind: Kind) -> tuple[list[Stage], list[Stage]]:
    """Split `stages` after the stage of `kind` and the cascade stages that follow it."""
    end_index = [stage.kind for stage in stages].index(kind) + 1
    for index in range(end_index, len(stages)):
        if stages[index].mode is StageMode.SYNC:
            break
        if stages[index].mode is StageMode.CASCADE:
            end_index = index + 1
    return stages[:end_index], stages[end_index:]
