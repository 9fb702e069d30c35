"""The only writer of the parent index.

A parent is indexed in one of three states, and its children are compared against that state:

- stored: as it was read. It has no change, or its change was not written.
- planned: as its change would leave it, so that a dry run plans what its live run writes.
- applied: as this run wrote it.
"""

from collections.abc import Iterable

from opslib.model.comparison import Comparison
from opslib.model.kinds import Kind
from opslib.model.parents import ParentEntry, ParentResolution, PublicationStatus
from opslib.model.values import Row
from opslib.rules.access import AccessChange, get_access_change
from opslib.rules.parents import ParentIndex, build_parent_entries


class ParentTracker:
    def __init__(self) -> None:
        self.index = ParentIndex()
        self._stored_entries: dict[tuple[Kind, str], tuple[ParentEntry, ...]] = {}
        """Each parent as the mirror last had it, whatever is planned for it."""
        self._widened_keys: set[tuple[Kind, str | None]] = set()

    def track_stored(self, kind: Kind, comparison: Comparison) -> None:
        """Index a parent as it was read."""
        self._update_index(kind, comparison, comparison.pair.rows, comparison.pair.rows)

    def track_planned(self, kind: Kind, comparison: Comparison) -> None:
        """Index a parent as its change would leave it, so that children are planned on top."""
        self._update_index(kind, comparison, comparison.resulting_rows, comparison.pair.rows)
        change = comparison.change
        if change and (not change.before or get_access_change(change) is AccessChange.WIDER):
            self._widened_keys.add((kind, change.key))

    def track_applied(self, kind: Kind, comparison: Comparison) -> None:
        """Index a parent whose change was written."""
        self._update_index(kind, comparison, comparison.resulting_rows, comparison.resulting_rows)

    def track_unclaimed_periods(self, owned_periods: Iterable[Row]) -> None:
        """Index the ENGAGE periods that a missing record's push would claim."""
        self.index.put_unclaimed_periods(owned_periods)

    def list_stored_entries(self, kind: Kind) -> list[ParentEntry]:
        """Return the parents of `kind` as they are stored, without any planned change."""
        items = self._stored_entries.items()
        return [entry for key, entries in items if key[0] is kind for entry in entries]

    def is_tracked(self, kind: Kind, key: str) -> bool:
        return (kind, key) in self._stored_entries

    def is_widened(self, resolution: ParentResolution) -> bool:
        """Return whether this run creates or widens the parent."""
        parent = resolution.parent
        return parent is not None and (parent.kind, resolution.key) in self._widened_keys

    def has_changed(self, kind: Kind, key: str, rows: Iterable[Row]) -> bool:
        """Return whether `rows` differ, for their children, from what this run last saw."""
        return build_parent_entries(kind, rows) != self._stored_entries.get((kind, key), ())

    def get_parent_keys(self, kind: Kind, comparison: Comparison) -> tuple[str, ...]:
        """Return the keys of the parents that the record names or its rows are stored under."""
        if not kind.parents:
            return ()
        rows, resolution = comparison.pair.rows, comparison.resolution
        if resolution.key and resolution.parent and kind.placement_fields:
            parent_id = resolution.parent.id
            if all(kind.get_partition_key(row) == parent_id for row in rows):
                return (resolution.key,)
        keys = {self.index.resolve_parent(kind, None, row).key for row in rows}
        return tuple(sorted(filter(None, {resolution.key, *keys})))

    def collect_parent_keys(self, kind: Kind, comparisons: Iterable[Comparison]) -> set[str]:
        return {key for comparison in comparisons for key in self.get_parent_keys(kind, comparison)}

    def _update_index(
        self, kind: Kind, comparison: Comparison, indexed_rows: list[Row], stored_rows: list[Row]
    ) -> None:
        if not kind.children:
            return
        key, record = comparison.pair.key, comparison.pair.record
        status = comparison.resolution.publication_status if record else None
        if record and record.get("isDeleted") is True:  # an older eagle-api still returns it
            status = PublicationStatus.UNPUBLISHED
        self.index.put_rows(kind, key, indexed_rows, status)
        self._stored_entries[kind, key] = build_parent_entries(kind, stored_rows)
