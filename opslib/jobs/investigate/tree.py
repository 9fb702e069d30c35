"""Loads one record with its ancestors, descendants and attachments, each compared."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self

from opslib.eagle.source import Source
from opslib.errors import UsageError
from opslib.jobs.context import RunContext
from opslib.model.comparison import Comparison, RecordResult
from opslib.model.finding_details import FindingDetail
from opslib.model.findings import Finding, RootCause
from opslib.model.kinds import (
    DOCUMENTS,
    KINDS,
    PROJECTS,
    ROOT_KINDS,
    Kind,
)
from opslib.model.values import Record, Row, is_object_id
from opslib.rules.masking import get_display_name
from opslib.rules.parents import get_published_record
from opslib.sync.engine import SyncEngine
from opslib.sync.reader import ParentHints
from opslib.sync.recheck import is_absent_but_public
from opslib.sync.stages import Stage


@dataclass(frozen=True, eq=False)
class RecordNode:
    """A record that Eagle returns, or that DEMI stores, or both."""

    kind: Kind
    comparison: Comparison
    parent: Self | None
    """Its expected parent, if that is in the tree."""
    root_causes: Mapping[Finding, RootCause]
    hiding_cause: RootCause | None
    """Why DEMI does not show it, if Eagle does."""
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
    def result(self) -> RecordResult | None:
        return self.comparison.result

    @property
    def findings(self) -> Mapping[Finding, FindingDetail]:
        return self.result.findings if self.result else {}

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
    def results(self) -> list[RecordResult]:
        return [node.result for node in self.nodes if node.result]


def load_tree(record_id: str, engine: SyncEngine, context: RunContext) -> RecordTree:
    """Compare the record `record_id` with its ancestors and descendants. `engine` is unscoped."""
    kind, key = _locate_record(record_id, engine)
    if kind in ROOT_KINDS:
        return _TreeLoader(context.create_engine(project=key)).load_root_tree(key)
    return _TreeLoader(engine).load_child_tree(kind, key)


def _locate_record(record_id: str, engine: SyncEngine) -> tuple[Kind, str]:
    try:
        keys_by_kind = engine.locate_ids([record_id])
    except UsageError as error:
        for kind in (kind for kind in KINDS.values() if kind.placement_fields):
            for row in engine.row_reader.scan_children(kind, [record_id]):
                raise UsageError(
                    f"{error} DEMI stores at least one {kind.noun} under it: "
                    f'run "opslib investigate {row["id"]}".'
                ) from None
        raise
    return next((kind, key) for kind, keys in keys_by_kind.items() for key in keys)


class _TreeLoader:
    """Compares parent kinds before child kinds, as the engine requires."""

    def __init__(self, engine: SyncEngine) -> None:
        self._engine = engine
        self._now = engine.clock.now()
        self._nodes: dict[tuple[Kind, str], RecordNode] = {}

    def load_root_tree(self, key: str) -> RecordTree:
        """Load the projects and the notification with the engine's scope key."""
        chain = [node for kind in ROOT_KINDS for node in self._compare_stage(kind)]
        subject = self._select_subject(ROOT_KINDS, key)
        self._check_environment(chain)
        kinds = (kind for kind in KINDS.values() if kind.parents)
        descendants = [node for kind in kinds for node in self._compare_stage(kind)]
        return RecordTree(subject, chain, descendants, self._engine.read_error)

    def load_child_tree(self, kind: Kind, key: str) -> RecordTree:
        chain_hints = self._find_chain_keys(kind, key)
        chain_kinds = dict.fromkeys((*ROOT_KINDS, *kind.ancestors, kind))
        chain = [
            node
            for chain_kind in chain_kinds
            for node in self._compare_keys(chain_kind, chain_hints[chain_kind])
        ]
        subject = self._select_subject([kind], key)
        self._check_environment(chain)
        descendants = [
            node
            for child_kind in kind.children
            for node in self._compare_keys(
                child_kind, self._engine.find_child_hints(child_kind, [key])
            )
        ]
        return RecordTree(subject, chain, descendants, self._engine.read_error)

    def _select_subject(self, kinds: Iterable[Kind], key: str) -> RecordNode:
        if subject := self._find_node(kinds, key):
            return subject
        raise UsageError(f"{key} was removed while it was being read. Run this again.")

    def _find_node(self, kinds: Iterable[Kind], key: str | None) -> RecordNode | None:
        """Return the node with `key`, preferring one that Eagle returns."""
        nodes = filter(None, (self._nodes.get((kind, str(key))) for kind in kinds))
        return min(nodes, key=lambda node: node.record is None, default=None)

    def _check_environment(self, chain: list[RecordNode]) -> None:
        """Against another environment's Eagle, every project would look like a leak."""
        if any(node.kind is PROJECTS and Finding.LEAK in node.findings for node in chain):
            self._engine.check_project_coverage(force=False)

    def _find_chain_keys(self, kind: Kind, key: str) -> dict[Kind, dict[str, tuple[str, ...]]]:
        """Return the parent hints of `key` and of its expected and stored ancestors, by kind."""
        index = self._engine.parent_index
        hints: defaultdict[Kind, dict[str, tuple[str, ...]]] = defaultdict(dict)
        hints[kind][key] = ()
        for chain_kind in (k for k in (kind, *reversed(kind.ancestors)) if k.parents):
            for batch in self._engine.compare_keys(
                chain_kind, dict(hints[chain_kind]), is_absent_but_public
            ):
                for pair, resolution, *_ in batch:
                    stored_parents = filter(
                        None, (index.get_stored_parent(chain_kind, r) for r in pair.rows)
                    )
                    parent_keys = {resolution.key, *(p.key for p in stored_parents)}
                    hints[chain_kind][pair.key] = tuple(filter(None, parent_keys))
                    for parent_kind in chain_kind.parents:
                        hints[parent_kind] |= dict.fromkeys(hints[chain_kind][pair.key], ())
        return hints

    def _compare_stage(self, kind: Kind) -> list[RecordNode]:
        batches = self._engine.compare_stage(Stage(kind))
        return self._add_nodes(kind, (c for batch in batches for c in batch.comparisons))

    def _compare_keys(self, kind: Kind, hints: ParentHints) -> list[RecordNode]:
        batches = self._engine.compare_keys(kind, hints)
        return self._add_nodes(kind, (c for batch in batches for c in batch))

    def _add_nodes(self, kind: Kind, comparisons: Iterable[Comparison]) -> list[RecordNode]:
        nodes = [self._build_node(kind, c) for c in comparisons if c.pair.rows or c.pair.record]
        self._nodes.update(((kind, node.key), node) for node in nodes)
        return nodes

    def _build_node(self, kind: Kind, comparison: Comparison) -> RecordNode:
        pair, resolution, result = comparison.pair, comparison.resolution, comparison.result
        published_record = get_published_record(kind, pair.record, resolution, self._now)
        parent_kinds = (resolution.parent.kind,) if resolution.parent else kind.parents
        return RecordNode(
            kind,
            comparison,
            parent=self._find_node(parent_kinds, resolution.key),
            root_causes=self._engine.root_causes.trace_findings(result, resolution)
            if result
            else {},
            hiding_cause=self._engine.root_causes.find_hiding_cause(kind, comparison),
            published_record=published_record,
            name=" ".join(get_display_name(kind, published_record, pair.rows, self._now).split()),
        )


class Attachment(NamedTuple):
    id: str
    name: str
    is_public_in_demi: bool
    is_published_in_eagle: bool


def read_attachments(
    node: RecordNode, engine: SyncEngine, source: Source, now: datetime
) -> list[Attachment]:
    """Return the documents that either side lists for `node`."""
    sides = (node.record or {}, *node.rows)
    keys = dict.fromkeys(
        (
            key
            for side in sides
            for key in node.kind.iterate_attachment_ids(side)
            if is_object_id(key)
        ),
        (),
    )
    if not keys:
        return []
    rows_by_key = engine.row_reader.group_rows(DOCUMENTS, keys)
    records = {
        record["_id"]: record
        for batch in source.get_records(DOCUMENTS, keys)
        for record in batch.records
        if get_published_record(
            DOCUMENTS, record, engine.parent_index.resolve_parent(DOCUMENTS, record), now
        )
    }
    attachments = []
    for key in keys:
        rows = rows_by_key[key]
        name = get_display_name(DOCUMENTS, records.get(key), rows, now)
        is_public = DOCUMENTS.is_any_public(rows, now)
        attachments.append(Attachment(key, name, is_public, key in records))
    return attachments
