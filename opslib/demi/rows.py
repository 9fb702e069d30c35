"""Which stored rows belong to a kind, a key, a parent or a project."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import batched, filterfalse
from operator import itemgetter
from typing import Protocol

from more_itertools import map_reduce

from opslib.demi.store import FieldFilter
from opslib.errors import UsageError
from opslib.model.kinds import COMMENTS, KINDS, PERIODS, PROJECTS, ROOT_KINDS, UPDATES, Kind
from opslib.model.rows import OWNER_SOURCES
from opslib.model.values import Row, is_object_id
from opslib.rules.images import SHOWING_FIELDS, get_shown_ids

ID_BATCH_SIZE = 2000
FULL_SCAN_THRESHOLD = 20_000
"""Reading more keys than this by id costs more than scanning their container."""


class RowSource(Protocol):
    """The reads of a `Store`, which a snapshot also has."""

    def scan_rows(
        self,
        container: str,
        *,
        where: FieldFilter | None = None,
        fields: Sequence[str] | None = None,
    ) -> Iterator[Row]: ...

    def get_rows(self, container: str, ids: Collection[str]) -> list[Row]: ...


def get_partition_filter(kind: Kind) -> FieldFilter | None:
    """Return the partition of a kind that shares its container."""
    value = kind.constants.get(kind.partition_field)
    return (kind.partition_field, [value]) if value else None


class RowReader:
    """Reads the mirror by key, where kinds share containers and some rows have ids of their own.

    A project, and a row that DEMI or ENGAGE owns, has its key in `eagleId`. That field is not
    indexed and can be in any letter case, so the ids of the owned rows are listed once per kind.
    """

    def __init__(self, store: RowSource) -> None:
        self._store = store
        self._linked_ids: dict[Kind, Mapping[str, list[str]]] = {}
        """By kind and key, the ids of the owned rows whose id is not their key."""

    def scan_rows(self, kind: Kind, *, fields: Sequence[str] | None = None) -> Iterator[Row]:
        """Yield every row of `kind`. With `fields`, it has those and the ones that give its key."""
        linked_ids = defaultdict(list)
        selected = None if fields is None else _add_key_fields(kind, fields)
        where = get_partition_filter(kind)
        for row in self._store.scan_rows(kind.container, where=where, fields=selected):
            if row.get("sourceSystem") in OWNER_SOURCES and kind.get_key(row) != row["id"]:
                linked_ids[kind.get_key(row)].append(row["id"])
            yield row
        self._linked_ids[kind] = linked_ids

    def scan_owned_rows(self, kind: Kind, *, fields: Sequence[str] = ()) -> Iterator[Row]:
        """Yield the rows that DEMI or ENGAGE owns, with `fields` and those that give the key."""
        if kind is PROJECTS:
            return filter(kind.is_owned_by_demi, self.scan_rows(kind))
        where, selected = ("sourceSystem", OWNER_SOURCES), _add_key_fields(kind, fields)
        rows = self._store.scan_rows(kind.container, where=where, fields=selected)
        return _select_kind(kind, rows)

    def read_rows(self, kind: Kind, keys: Collection[str]) -> Iterator[Row]:
        """Yield every row whose key is in `keys`, from every partition."""
        if not keys:
            return iter(())
        if kind is PROJECTS or len(keys) > FULL_SCAN_THRESHOLD:  # there are few projects
            rows = self.scan_rows(kind)
        else:
            linked_ids = self._get_linked_ids(kind)
            row_ids = {*keys, *(row_id for key in keys for row_id in linked_ids.get(key, ()))}
            rows = self._read_by_id(kind, row_ids)
        requested_keys = set(keys)
        return (row for row in rows if kind.get_key(row) in requested_keys)

    def group_rows(self, kind: Kind, keys: Collection[str]) -> dict[str, list[Row]]:
        """Return the rows of each of `keys`. The list is empty if the mirror has none."""
        rows_by_key: dict[str, list[Row]] = {key: [] for key in keys}
        for row in self.read_rows(kind, keys):
            rows_by_key[kind.get_key(row)].append(row)
        return rows_by_key

    def resolve_keys(
        self, record_ids: Iterable[str], kinds: Iterable[Kind] = KINDS.values()
    ) -> list[str]:
        """Return the key for each id, which is Eagle's or a row's. An unknown id is unchanged."""
        record_ids = list(record_ids)
        keys: dict[str, str] = {}
        row_ids = set(filterfalse(is_object_id, record_ids))
        for kind in kinds:
            rows = self._read_by_id(kind, row_ids.difference(keys))
            keys.update((row["id"], kind.get_key(row)) for row in rows)
        return [keys.get(record_id, record_id) for record_id in record_ids]

    def resolve_project_key(self, project_id: str) -> str:
        """Return the key for the id of a project or notification. Raises UsageError."""
        if is_object_id(project_id):
            return project_id
        for kind in ROOT_KINDS:
            for row in self._read_by_id(kind, [project_id]):
                return kind.get_key(row)
        raise UsageError(f"The mirror has no project {project_id}. Give its Eagle id instead.")

    def find_parent_keys(self, kind: Kind, rows: Iterable[Row]) -> set[str]:
        """Return the keys of the parents that `rows` are stored under."""
        references = _get_texts(rows, kind.parent_key_field)
        return set(self.resolve_keys(references, kind.parents))

    def read_parent_rows(
        self, kind: Kind, rows: Iterable[Row], *, parent_keys: Collection[str] = ()
    ) -> dict[Kind, list[Row]]:
        """Return the parents that `rows` are stored under, and those with `parent_keys`."""
        keys = self.find_parent_keys(kind, rows).union(parent_keys)
        return {parent: list(self.read_rows(parent, keys)) for parent in kind.parents}

    def scan_children(
        self, kind: Kind, parent_keys: Collection[str], *, fields: Sequence[str] = ()
    ) -> Iterator[Row]:
        """Yield the rows stored under `parent_keys`, with `fields` and those that give the key."""
        references = set(parent_keys)
        for parent_kind in kind.parents:
            references.update(row["id"] for row in self.read_rows(parent_kind, parent_keys))
        return self._scan_by_field(kind, kind.parent_key_field, references, fields)

    def find_child_keys(self, kind: Kind, parent_keys: Collection[str]) -> set[str]:
        return set(map(kind.get_key, self.scan_children(kind, parent_keys)))

    def find_showing_updates(self, image_ids: Collection[str]) -> dict[str, set[str]]:
        """Return, by the key of each Update that shows any of `image_ids`, those that it shows."""
        rows = self.scan_rows(UPDATES, fields=SHOWING_FIELDS) if image_ids else ()
        return {
            UPDATES.get_key(row): shown_ids
            for row in rows
            if (shown_ids := get_shown_ids(row).intersection(image_ids))
        }

    def find_scope_keys(
        self, kind: Kind, scope_key: str, published_periods: Collection[str] = ()
    ) -> set[str]:
        """Return the keys of `kind` that are stored under a project or notification.

        A period and its comments each name their project, and either is enough: an interrupted
        move leaves them under two projects, and the mirror may lack the period.
        `published_periods` are the keys of the periods that Eagle has there.
        """
        if kind in ROOT_KINDS:
            return {scope_key}
        if kind not in (PERIODS, COMMENTS):
            return self.find_child_keys(kind, [scope_key])
        root_ids = {scope_key, *(row["id"] for row in self.read_rows(PROJECTS, [scope_key]))}
        periods = self._scan_by_field(PERIODS, "projectId", root_ids)
        comments = list(self._scan_by_field(COMMENTS, "projectId", root_ids))
        period_keys = set(map(PERIODS.get_key, periods)) | self.find_parent_keys(COMMENTS, comments)
        if kind is PERIODS:
            return period_keys
        comment_keys = self.find_child_keys(COMMENTS, period_keys.union(published_periods))
        return comment_keys.union(map(COMMENTS.get_key, comments))

    def _get_linked_ids(self, kind: Kind) -> Mapping[str, list[str]]:
        if kind not in self._linked_ids:
            rows = (row for row in self.scan_owned_rows(kind) if kind.get_key(row) != row["id"])
            self._linked_ids[kind] = map_reduce(rows, kind.get_key, itemgetter("id"))
        return self._linked_ids[kind]

    def _read_by_id(self, kind: Kind, row_ids: Collection[str]) -> Iterator[Row]:
        for batch in batched(sorted(row_ids), ID_BATCH_SIZE, strict=False):
            yield from _select_kind(kind, self._store.get_rows(kind.container, batch))

    def _scan_by_field(
        self, kind: Kind, field: str, values: Collection[str], fields: Sequence[str] = ()
    ) -> Iterator[Row]:
        if not values:
            return iter(())
        selected = _add_key_fields(kind, [field, *fields])
        return self._store.scan_rows(kind.container, where=(field, values), fields=selected)


def _add_key_fields(kind: Kind, fields: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(("id", "eagleId", "sourceSystem", kind.partition_field, *fields)))


def _select_kind(kind: Kind, rows: Iterable[Row]) -> Iterator[Row]:
    """Yield the `rows` of a container that are of `kind`."""
    partition = get_partition_filter(kind)
    return (row for row in rows if not partition or kind.get_partition_key(row) in partition[1])


def _get_texts(rows: Iterable[Row], field: str) -> set[str]:
    return {value for row in rows if isinstance(value := row.get(field), str) and value}
