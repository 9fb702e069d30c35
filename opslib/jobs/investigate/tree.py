"""One record with its ancestors and descendants, each with its comparison."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from opslib.model.comparison import Comparison, RecordDiff
from opslib.model.finding_details import FindingDetail
from opslib.model.findings import Finding
from opslib.model.kinds import Kind
from opslib.model.root_cause import RootCause
from opslib.model.values import Record, Row

MAX_NAME_LENGTH = 60


@dataclass(frozen=True, eq=False)
class RecordNode:
    """A record that Eagle returns, or that DEMI stores, or both."""

    kind: Kind
    comparison: Comparison
    parent: Self | None
    """Its expected parent, if that is in the tree."""
    root_causes: Mapping[Finding, RootCause]
    published_record: Record | None
    """Eagle's record, if the public can read it and all its ancestors in Eagle."""
    name: str
    """On one line, and empty if a run file may not contain it."""

    @property
    def key(self) -> str:
        return self.comparison.pair.key

    @property
    def record(self) -> Record | None:
        return self.comparison.pair.record

    @property
    def rows(self) -> list[Row]:
        return self.comparison.pair.rows

    @property
    def diff(self) -> RecordDiff | None:
        return self.comparison.diff

    @property
    def findings(self) -> Mapping[Finding, FindingDetail]:
        return self.diff.findings if self.diff else {}

    @property
    def needs_attention(self) -> bool:
        return self.comparison.needs_attention

    @property
    def path(self) -> list[Self]:
        """Its expected ancestors, the root first, and then itself."""
        return [*(self.parent.path if self.parent else []), self]


@dataclass(frozen=True)
class RecordTree:
    subject: RecordNode
    chain: list[RecordNode]
    """The subject, its expected and stored ancestors, and the records that share their keys."""
    descendants: list[RecordNode]
    read_error: str
    """A sentence on the first incomplete read, or ""."""

    @property
    def nodes(self) -> list[RecordNode]:
        return [*self.chain, *self.descendants]

    @property
    def diffs(self) -> list[RecordDiff]:
        return [node.diff for node in self.nodes if node.diff]


def format_name(name: str) -> str:
    """Return `name` truncated and on one line, so that it cannot imitate a line of output."""
    name = " ".join(name.split())
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[: MAX_NAME_LENGTH - 1]}…"
