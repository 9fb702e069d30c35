"""Parent resolution: which stored row a record belongs under, and the status of its ancestors."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime

from more_itertools import map_reduce

from opslib.model.access import (
    AccessLevel,
    get_access_level,
    is_restricted_by_staff,
    is_sealed,
    is_update_published,
)
from opslib.model.kinds import PERIODS, PROJECTS, UPDATES, Kind
from opslib.model.parents import NO_PARENT, ParentEntry, ParentResolution, PublicationStatus
from opslib.model.rows import get_push_time, has_track_source, is_externally_owned
from opslib.model.values import Record, Row, get_raw_record, is_object_id
from opslib.rules.access import get_parent_acl, narrow_acl

_REQUIRED_PARENT_MISSING = ParentResolution(publication_status=PublicationStatus.UNPUBLISHED)


class ParentIndex:
    """The stored parents. Each stage updates the index, and the next one is compared against it."""

    def __init__(self) -> None:
        self._by_key: defaultdict[Kind, dict[str, tuple[ParentEntry, ...]]] = defaultdict(dict)
        self._by_id: defaultdict[Kind, dict[str, ParentEntry]] = defaultdict(dict)
        self._statuses: defaultdict[Kind, dict[str, PublicationStatus]] = defaultdict(dict)
        self._unclaimed_ids: dict[tuple[object, str], str] = {}
        self._resolutions: dict[tuple[Kind, str, str | None], ParentResolution] = {}

    def put_rows(
        self, kind: Kind, key: str, rows: Iterable[Row], status: PublicationStatus | None
    ) -> None:
        """Index the rows stored for one Eagle id. `status` is None if Eagle did not return it."""
        self._resolutions.clear()
        for entry in self.get_entries(kind, key):
            self._by_id[kind].pop(entry.id, None)
        is_published = status is PublicationStatus.PUBLISHED
        entries = build_parent_entries(kind, rows, is_published=is_published)
        self._by_key[kind][key] = entries
        self._by_id[kind].update((entry.id, entry) for entry in reversed(entries))
        self._statuses[kind].pop(key, None)
        if status:
            self._statuses[kind][key] = status

    def put_unclaimed_periods(self, rows: Iterable[Row]) -> None:
        """Replace the index of the ENGAGE periods among `rows` that no Eagle record has claimed."""
        self._unclaimed_ids = {
            (PERIODS.get_partition_key(row), url): row["id"]
            for row in rows
            if row.get("sourceSystem") == "engage"
            and not row.get("eagleId")
            and (url := _get_engage_url(row))
        }

    def find_unclaimed_id(self, period: Record, parent: ParentEntry) -> str | None:
        """Return the id of the ENGAGE row under `parent` that a push of `period` would claim."""
        url = _get_engage_url(period)
        if url is None or period.get("isDeleted") is True:
            return None
        return self._unclaimed_ids.get((parent.id, url))

    def get_entries(self, kind: Kind, key: str) -> tuple[ParentEntry, ...]:
        return self._by_key[kind].get(key, ())

    def has_key(self, kind: Kind, key: str) -> bool:
        """Return whether either side has a record of `kind` with `key`."""
        return bool(self.get_entries(kind, key)) or key in self._statuses[kind]

    def get_source_keys(self, kind: Kind) -> list[str]:
        """Return the ids that Eagle returned, whatever the status of their ancestors."""
        return sorted(self._statuses[kind])

    def get_source_kind(self, child: Kind, parent_key: str) -> Kind | None:
        """Return the kind as which Eagle returned `parent_key`."""
        return next((kind for kind in child.parents if parent_key in self._statuses[kind]), None)

    def select_parent(
        self, child: Kind, parent_key: str, *, stored_parent: ParentEntry | None = None
    ) -> ParentEntry | None:
        """Return the row that a record with `parent_key` belongs under, if DEMI stores one."""
        for kind in child.parents:
            if entries := self.get_entries(kind, parent_key):
                # Two Track projects can share one Eagle id, and either is correct. A row also
                # stays under a project that staff restricted, because a move would widen it.
                is_kept = (
                    stored_parent is not None
                    and stored_parent in entries
                    and (stored_parent.is_from_track or stored_parent.is_restricted_by_staff)
                )
                selected = stored_parent if stored_parent and is_kept else entries[0]
                if not selected.is_sealed:
                    return selected
            elif parent_key in self._statuses[kind]:
                return None  # the parent is of this kind, and is not mirrored yet
        return None

    def get_stored_parent(self, child: Kind, row: Row) -> ParentEntry | None:
        """Return the parent that `row` is stored under, correctly or not."""
        if child.placement_fields:
            return self._get_entry_by_id(child, str(child.get_partition_key(row)))
        parent_key = child.get_parent_key({child.parent_field: row.get(child.parent_key_field)})
        if parent_key is None:
            return None
        parent = self.select_parent(child, parent_key) or self._find_sealed(child, parent_key)
        # An Update that DEMI owns can name its project by DEMI's id.
        return parent or (
            self._get_entry_by_id(child, parent_key) if is_externally_owned(row) else None
        )

    def resolve_parent(
        self, child: Kind, record: Record | None, row: Row | None = None
    ) -> ParentResolution:
        """Return the parent that `record` belongs under or, without a record, that `row` does."""
        if not child.parents:
            return NO_PARENT
        reference = record.get(child.parent_field) if record else None
        stored_key = row.get(child.parent_key_field) if row else None
        if type(reference) is not str or (row and type(stored_key) is not str):
            return self._resolve_uncached(child, record, row)
        cache_key = (child, reference, stored_key)
        if (resolution := self._resolutions.get(cache_key)) is None:
            resolution = self._resolutions[cache_key] = self._resolve_uncached(child, record, row)
        return resolution

    def _resolve_uncached(
        self, child: Kind, record: Record | None, row: Row | None
    ) -> ParentResolution:
        stored_parent = self.get_stored_parent(child, row) if row else None
        if record is not None:
            parent_key = child.get_parent_key(record)
        elif stored_parent:
            parent_key = stored_parent.eagle_id
        else:
            parent_key = child.get_parent_key(get_raw_record(row or {}))
        if parent_key is None:
            return _REQUIRED_PARENT_MISSING if child.placement_fields else NO_PARENT
        parent = self.select_parent(child, parent_key, stored_parent=stored_parent)
        if parent is None and self._find_sealed(child, parent_key):
            return ParentResolution(parent_key, None, PublicationStatus.SEALED)
        return ParentResolution(parent_key, parent, self._get_status(child, parent_key, parent))

    def _get_status(
        self, child: Kind, parent_key: str, parent: ParentEntry | None
    ) -> PublicationStatus:
        if kind := self.get_source_kind(child, parent_key):
            return self._statuses[kind][parent_key]
        if parent is None:
            return PublicationStatus.UNPUBLISHED
        # Eagle withholds everything under an unpublished record, so the absence of a descendant
        # of an owned row is no evidence that the descendant is unpublished.
        grandparent = self._get_entry_by_id(parent.kind, str(parent.project_id))
        status = PublicationStatus.PUBLISHED
        if grandparent and grandparent.eagle_id:
            status = self._get_status(parent.kind, grandparent.eagle_id, grandparent)
        if status is PublicationStatus.OWNED_BY_DEMI or (
            parent.is_externally_owned and status is PublicationStatus.PUBLISHED
        ):
            return PublicationStatus.OWNED_BY_DEMI
        return PublicationStatus.UNPUBLISHED

    def _get_entry_by_id(self, child: Kind, parent_id: str) -> ParentEntry | None:
        for kind in child.parents:
            if entry := self._by_id[kind].get(parent_id):
                return entry
        return None

    def _find_sealed(self, child: Kind, parent_key: str) -> ParentEntry | None:
        entries = (entry for kind in child.parents for entry in self.get_entries(kind, parent_key))
        return next((entry for entry in entries if entry.is_sealed), None)


def _get_engage_url(row_or_record: Row) -> str | None:
    """Return the value by which a push matches a period to an ENGAGE row without `eagleId`."""
    url = row_or_record.get("metURL")
    return url if url and isinstance(url, str) else None


def build_parent_entry(kind: Kind, row: Row, *, is_published: bool = False) -> ParentEntry:
    """Return the entry for `row`. `is_published` tells whether Eagle publishes its record."""
    key = kind.get_key(row)
    is_deleted = kind.has_soft_delete and row.get("isDeleted") is True
    is_restricted = is_restricted_by_staff(row)
    is_public = get_access_level(row.get("read")) is AccessLevel.PUBLIC
    return ParentEntry(
        kind=kind,
        id=row["id"],
        eagle_id=key if key != row["id"] or is_object_id(key) else None,
        project_id=row.get("projectId"),
        title=kind.get_title(row) if is_public or (is_published and not is_restricted) else "",
        acl=tuple(narrow_acl(get_parent_acl(row), None, is_deleted=is_deleted)),
        is_sealed=is_sealed(row),
        is_restricted_by_staff=is_restricted,
        is_externally_owned=kind.is_owned_by_demi(row),
        is_from_track=row.get("sourceSystem") == "track",
        pushed_at=get_push_time(row),
    )


def sort_by_precedence(kind: Kind, rows: Iterable[Row]) -> list[Row]:
    """Return the rows that share one Eagle id, with the row that a push addresses first."""

    def get_project_rank(row: Row) -> tuple[object, ...]:
        return row["id"].startswith("eagle-"), not has_track_source(row), row["id"]

    def get_rank(row: Row) -> tuple[object, ...]:
        level = get_access_level(get_parent_acl(row))
        return kind.is_owned_by_demi(row), row["id"], level, str(row.get("projectId"))

    return sorted(rows, key=get_project_rank if kind is PROJECTS else get_rank)


def build_parent_entries(
    kind: Kind, rows: Iterable[Row], *, is_published: bool = False
) -> tuple[ParentEntry, ...]:
    """Return the entries for the rows that share one Eagle id, in order of precedence."""
    return tuple(
        build_parent_entry(kind, row, is_published=is_published)
        for row in sort_by_precedence(kind, rows)
    )


def build_parent_index(parent_rows: Mapping[Kind, Iterable[Row]]) -> ParentIndex:
    """Return an index of stored rows, for a job that does not query a source."""
    index = ParentIndex()
    for kind, rows in parent_rows.items():
        for key, copies in map_reduce(rows, kind.get_key).items():
            index.put_rows(kind, key, copies, None)
    return index


def get_published_record(
    kind: Kind, record: Record | None, resolution: ParentResolution, now: datetime
) -> Record | None:
    """Return `record` if the public can read it and all its ancestors in Eagle.

    An older eagle-api also returns drafts, deleted records and the children of hidden parents.
    """
    if record is None or resolution.publication_status is not PublicationStatus.PUBLISHED:
        return None
    is_hidden = kind is UPDATES and not is_update_published(record, now)
    return None if is_hidden or record.get("isDeleted") is True else record
