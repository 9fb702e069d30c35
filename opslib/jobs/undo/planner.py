"""Plans the reversal of a journal against the stored rows, and writes it.

Only one batch of whole rows is in memory at a time, so each row is read to plan and again to write.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

from opslib.common.clock import ServerClock
from opslib.demi.rows import RowReader
from opslib.demi.store import Store
from opslib.errors import UsageError
from opslib.jobs.undo.changes import (
    build_reverse_change,
    build_rollback_change,
    find_safety_violation,
    get_original_rows,
    get_undo_action,
)
from opslib.jobs.undo.items import (
    UndoItem,
    UndoItemsByKind,
    UndoSkipReason,
    changes_project,
    find_child_conflict,
    find_parent_conflict,
    get_placements,
    get_row_placement,
    index_by_reference,
    propagate_skip_reasons,
)
from opslib.model.change import Change
from opslib.model.comparison import ApplyStatus
from opslib.model.kinds import CHUNK_PARTITION_FIELD, CHUNKS, KINDS, PERIODS, Kind
from opslib.model.rows import is_externally_owned
from opslib.model.values import Row
from opslib.report.text import format_list
from opslib.rules.masking import build_field_diffs, get_display_name
from opslib.rules.parents import build_parent_index
from opslib.runs.journal import JournalEntry, read_entries, read_entry_at
from opslib.runs.tables import DiffSpool
from opslib.sync.apply import write_with_retry
from opslib.sync.plan import APPLY_BATCH_SIZE
from opslib.sync.reader import ProgressCallback
from opslib.sync.writer import ChangeResult, ChangeWriter

type _PlannedUndo = tuple[UndoItem, Change]


@dataclass(kw_only=True)
class UndoPlanner:
    journal_file: Path
    store: Store
    row_reader: RowReader
    clock: ServerClock
    progress: ProgressCallback
    diffs: DiffSpool
    allow_widen: bool
    _items: UndoItemsByKind = field(default_factory=dict)
    _planned_parents: dict[tuple[Kind, str], Sequence[Row]] = field(default_factory=dict)
    """While planning: the target rows of the parents that are widened before their children."""

    @property
    def items(self) -> list[UndoItem]:
        """One item for each selected record, children first."""
        return [item for items in self._items.values() for item in items.values()]

    def load_journal(self, record_ids: Collection[str] | None) -> None:
        """Read the whole journal, so that a corrupt one fails before the first write."""
        self._items = {kind: {} for kind in reversed(KINDS.values())}
        for offset, entry in read_entries(self.journal_file):
            kind, key = KINDS[entry["kind"]], entry["key"]
            self._items[kind].setdefault(key, UndoItem(kind, key)).offsets += (offset,)
        if record_ids:
            self._select_items(record_ids)

    def plan_changes(self) -> None:
        """Give each item an action or a skip reason. Planning again can only skip more items."""
        if self.allow_widen:
            for kind in (kind for kind in KINDS.values() if kind.children):
                for batch in self._iterate_unskipped(kind):
                    self._plan_widened_parents(kind, batch)
        while True:
            for kind in self._items:
                for batch in self._iterate_unskipped(kind):
                    self._record_diffs(self._plan_batch(kind, batch))
            propagate_skip_reasons(self._items)
            skipped = [(k, key) for k, key in self._planned_parents if self._is_skipped(k, key)]
            for address in skipped:
                del self._planned_parents[address]
            if not skipped:
                break
        self._planned_parents.clear()
        self._discard_skipped_diffs()

    def apply_changes(self, writer: ChangeWriter) -> None:
        """Widen parents before their children. Write everything else children first."""
        phases = [(kind, True) for kind in KINDS.values() if kind.children]
        for kind, only_widened in (*phases, *((kind, False) for kind in self._items)):
            pending = [
                item
                for item in self._items[kind].values()
                if item.is_pending and (item.raises_level or not only_widened)
            ]
            for batch in self._iterate_batches(f"Restoring {kind.name}", pending):
                self._write_batch(writer, kind, batch)
        self._discard_skipped_diffs()

    def _plan_widened_parents(self, kind: Kind, items: Sequence[UndoItem]) -> None:
        """Their children have no action yet, so `items` are checked against their parents only."""
        planned = self._compare_with_journal(kind, items)
        widened = [(item, c) for item, c in planned if item.is_pending and item.raises_level]
        self._check_parents(kind, widened)
        self._planned_parents.update(
            ((kind, item.key), change.after) for item, change in widened if item.is_pending
        )

    def _is_skipped(self, kind: Kind, key: str) -> bool:
        return self._items[kind][key].skip_reason is not None

    def _select_items(self, record_ids: Collection[str]) -> None:
        """Keep the items of `record_ids`, and the children of those whose placement changes."""
        keys, journaled = set(self.row_reader.resolve_keys(record_ids)), self._items
        if unknown := sorted(keys.difference(*journaled.values())):
            raise UsageError(f"{self.journal_file} has no entry for {format_list(unknown)}.")
        self._items = {kind: {} for kind in journaled}
        for kind in KINDS.values():
            child_keys = (
                kind.get_key(row)
                for parent_kind in kind.parents
                for row, _ in self._scan_children(kind, self._items[parent_kind].values())
            )
            self._items[kind] = {
                key: journaled[kind][key]
                for key in sorted({*keys, *child_keys} & journaled[kind].keys())
            }
            for batch in self._iterate_unskipped(kind):
                self._compare_with_journal(kind, batch)
            self._skip_children_of_unselected(kind, journaled)

    def _skip_children_of_unselected(self, kind: Kind, journaled: UndoItemsByKind) -> None:
        """Skip a row that would get its old project id while its parent keeps the new one."""
        for parent_kind in (parent_kind for parent_kind in kind.parents if parent_kind is PERIODS):
            parent_ids = {p.parent_id for i in self._items[kind].values() for p in i.target}
            keys = (parent_ids & journaled[parent_kind].keys()) - self._items[parent_kind].keys()
            parents = [journaled[parent_kind][key] for key in keys]
            self._compare_with_journal(parent_kind, parents)
            moved_ids = {parent.key for parent in parents if changes_project(parent)}
            for item in self._items[kind].values():
                if item.is_pending and any(p.parent_id in moved_ids for p in item.target):
                    item.skip_reason = UndoSkipReason.PARENT_SKIPPED

    def _iterate_unskipped(self, kind: Kind) -> Iterator[Sequence[UndoItem]]:
        items = [item for item in self._items[kind].values() if not item.skip_reason]
        return self._iterate_batches(f"Reading {kind.name}", items)

    def _iterate_batches(self, label: str, items: list[UndoItem]) -> Iterator[Sequence[UndoItem]]:
        completed_count = 0
        for batch in batched(items, APPLY_BATCH_SIZE, strict=False):
            self.clock.host_clock.raise_if_cancelled()
            yield batch
            completed_count += len(batch)
            self.progress(label, completed_count, len(items))

    def _write_batch(self, writer: ChangeWriter, kind: Kind, batch: Sequence[UndoItem]) -> None:
        items = {item.key: item for item in batch}
        committed: list[_PlannedUndo] = []
        conflicted: dict[str, _PlannedUndo] = {}

        def plan_changes(keys: Iterable[str]) -> list[Change]:
            return [change for _, change in self._plan_batch(kind, [items[key] for key in keys])]

        def record_result(result: ChangeResult) -> None:
            item = items[result.change.key]
            if result.is_written and result.status is not ApplyStatus.CONFLICT:
                item.is_done = True  # a rerun completes a move that stopped halfway
                committed.append((item, result.change))
                conflicted.pop(item.key, None)
            elif result.status is ApplyStatus.CONFLICT:
                conflicted.setdefault(item.key, (item, result.change))
            else:
                item.skip_reason = UndoSkipReason.WRITE_REJECTED
                item.error_message = result.error_message

        unresolved_keys = write_with_retry(
            writer, plan_changes(items), on_result=record_result, replan=plan_changes
        )
        for change in plan_changes(unresolved_keys):
            items[change.key].skip_reason = UndoSkipReason.WRITE_CONFLICT
        # No etag guards against a push that adds a child, or that narrows the parent of a row
        # that is being moved or widened. So check both again, and roll back on a conflict.
        self._check_parents(
            kind, [(item, c) for item, c in committed if c.removed_rows or item.raises_level]
        )
        self._check_children(kind, [item for item, _ in committed])
        rejected = [c for item, c in (*committed, *conflicted.values()) if item.skip_reason]
        self._roll_back_changes(writer, kind, rejected)
        for item in batch:
            item.is_done = not item.skip_reason

    def _roll_back_changes(self, writer: ChangeWriter, kind: Kind, changes: list[Change]) -> None:
        stored = self._read_stored_rows(kind, {c.key: [*c.before, *c.after] for c in changes})
        rollbacks = (build_rollback_change(change, stored[change.key]) for change in changes)
        writer.apply_changes(list(filter(None, rollbacks)))

    def _plan_batch(self, kind: Kind, items: Sequence[UndoItem]) -> list[_PlannedUndo]:
        """Compare `items` with the stored rows, and return the changes that may be written."""
        planned = self._compare_with_journal(kind, items)
        self._check_parents(kind, [(item, change) for item, change in planned if item.is_pending])
        self._check_children(kind, [item for item, _ in planned if item.is_pending])
        return [(item, change) for item, change in planned if item.is_pending]

    def _compare_with_journal(self, kind: Kind, items: Sequence[UndoItem]) -> list[_PlannedUndo]:
        """Update each item from its stored rows, and return its reverse change if it has one."""
        if not items:
            return []
        with self.journal_file.open("rb") as file:
            entries: dict[str, list[JournalEntry]] = {
                item.key: [read_entry_at(file, offset) for offset in item.offsets] for item in items
            }
        stored_rows = self._read_stored_rows(
            kind, {key: [r for e in chain for r in e["before"]] for key, chain in entries.items()}
        )
        now, planned = self.clock.now(), []
        for item in items:
            stored = stored_rows[item.key]
            original = get_original_rows(kind, entries[item.key], stored)
            item.name = get_display_name(kind, None, stored, now) or item.name
            item.current = get_placements(kind, stored)
            item.target = get_placements(kind, original or ())
            if kind.children:
                item.row_ids = tuple({row["id"] for row in (*stored, *(original or ()))})
            if original is None:
                item.skip_reason = UndoSkipReason.MODIFIED_SINCE_RUN
            elif change := build_reverse_change(kind, item.key, stored, original):
                item.action = get_undo_action(change)
                item.is_public = kind.is_any_public(stored, now)
                item.will_be_public = kind.is_any_public(original, now)
                item.skip_reason = find_safety_violation(change, now, allow_widen=self.allow_widen)
                planned.append((item, change))
            else:
                item.is_done = item.action is not None  # the write committed, without a response
        return planned

    def _check_parents(self, kind: Kind, planned: list[_PlannedUndo]) -> None:
        if not (planned and kind.parents):
            return
        rows = [row for _, change in planned for row in change.after]
        parents = build_parent_index(self.row_reader.read_parent_rows(kind, rows))
        for (parent_kind, key), target_rows in self._planned_parents.items():
            if parent_kind in kind.parents:
                parents.put_rows(parent_kind, key, target_rows, None)
        for item, change in planned:
            item.skip_reason = find_parent_conflict(change, parents)

    def _check_children(self, kind: Kind, items: list[UndoItem]) -> None:
        """Check `items` against their stored children, except those that are still to be undone."""
        if kind.chunk_fields and (removed := {i.key: i for i in items if not i.target}):
            where, fields = (CHUNK_PARTITION_FIELD, list(removed)), [CHUNK_PARTITION_FIELD]
            for chunk in self.store.scan_rows(CHUNKS, where=where, fields=fields):
                removed[chunk[CHUNK_PARTITION_FIELD]].skip_reason = UndoSkipReason.HAS_CHILDREN
        for child_kind in kind.children:
            for row, parent in self._scan_children(child_kind, items):
                child = self._items[child_kind].get(child_kind.get_key(row))
                if not parent.skip_reason and not (child and child.is_pending):
                    parent.skip_reason = find_child_conflict(
                        parent,
                        child_kind,
                        get_row_placement(child_kind, row),
                        is_child_restored=bool(child and not child.skip_reason),
                    )

    def _scan_children(
        self, child_kind: Kind, parents: Iterable[UndoItem]
    ) -> Iterator[tuple[Row, UndoItem]]:
        """Yield each stored child, with its parent, of the `parents` whose placement changes."""
        changing = [item for item in parents if item.current != item.target and item.action]
        index, keys = index_by_reference(changing, child_kind), [item.key for item in changing]
        for row in self.row_reader.scan_children(child_kind, keys, fields=["read", "projectId"]):
            if parent := index.get(row[child_kind.parent_key_field]):
                yield row, parent

    def _read_stored_rows(
        self, kind: Kind, journaled: dict[str, list[Row]]
    ) -> dict[str, list[Row]]:
        """Return the stored rows by key.

        An owned row with an id of its own is another row than the run's, unless it is journaled.
        """
        return {
            key: [
                row
                for row in rows
                if not is_externally_owned(row)
                or row["id"] in (key, *(journaled_row["id"] for journaled_row in journaled[key]))
            ]
            for key, rows in self.row_reader.group_rows(kind, journaled).items()
        }

    def _record_diffs(self, planned: list[_PlannedUndo]) -> None:
        """Record the fields that each change restores. A removed row has none."""
        now = self.clock.now()
        for item, change in planned:
            if change.after and change.before:
                row = change.after[0]
                stored = change.get_replaced_row(row) or change.before[0]
                field_diffs = build_field_diffs(item.kind, row, stored, record=None, now=now)
                self.diffs.put_diffs(item.kind, {item.key: field_diffs})

    def _discard_skipped_diffs(self) -> None:
        for item in self.items:
            if item.skip_reason:
                self.diffs.put_diffs(item.kind, {item.key: ()})
