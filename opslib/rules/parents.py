"""Parent admission: which stored row a record is filed under, and what that allows it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Self

from opslib.rules.access import Level, Read, ceiling_of, is_held, is_sealed, level_of
from opslib.rules.kinds import Kind
from opslib.rules.owned import is_foreign, pushed_at
from opslib.rules.values import Record, Row, is_object_id, raw_record


class Standing(Enum):
    """What this run knows about a record together with all its ancestors."""

    PUBLISHED = "published"
    UNPUBLISHED = "unpublished or gone"
    SEALED = "sealed"


@dataclass(frozen=True, slots=True)
class Parent:
    """As much of a stored row as its children depend on."""

    kind: Kind
    id: str
    eagle_id: str | None
    project_id: str | None
    title: str
    read: tuple[str, ...]
    sealed: bool
    held: bool
    """Whether staff have sealed or narrowed it."""
    foreign: bool
    from_track: bool
    pushed_at: float

    @classmethod
    def of(cls, kind: Kind, row: Row) -> Self:
        key = kind.key(row)
        return cls(
            kind=kind,
            id=row["id"],
            eagle_id=key if key != row["id"] or is_object_id(key) else None,
            project_id=row.get("projectId"),
            title=kind.title(row),
            read=tuple(ceiling_of(row)),
            sealed=is_sealed(row),
            held=is_held(row),
            foreign=is_foreign(row),
            from_track=row.get("sourceSystem") == "track",
            pushed_at=pushed_at(row),
        )

    def __str__(self) -> str:
        return f"{'Track ' if self.from_track else ''}{self.kind.noun} {self.id}"

    def cap(self, child: Kind) -> Read | None:
        return None if self.kind in child.uncapped_by else list(self.read)

    def placement(self, child: Kind) -> Row:
        """The fields that file a child under this parent."""
        own = {"id": self.id, "projectId": self.project_id}
        return {field: own[source] for field, source in child.filed_by.items()}


@dataclass(frozen=True, slots=True)
class Lineage:
    ref: str | None = None
    """Eagle's id for the parent."""
    parent: Parent | None = None
    """The row that admission chooses, if DEMI holds one."""
    standing: Standing = Standing.PUBLISHED


class Parents:
    """The one index of parents. Each stage updates it, and the next one plans against it."""

    def __init__(self) -> None:
        self._by_key: defaultdict[Kind, dict[str, tuple[Parent, ...]]] = defaultdict(dict)
        self._by_id: defaultdict[Kind, dict[str, Parent]] = defaultdict(dict)
        self._standing: defaultdict[Kind, dict[str, Standing]] = defaultdict(dict)

    def put(self, kind: Kind, key: str, rows: Iterable[Row], standing: Standing | None) -> None:
        """Record the rows stored for one Eagle id. `standing` is None if Eagle lacks it."""
        for old in self.stored(kind, key):
            self._by_id[kind].pop(old.id, None)
        self._by_key[kind][key] = entries(kind, rows)
        self._by_id[kind].update((parent.id, parent) for parent in self._by_key[kind][key][::-1])
        self._standing[kind].pop(key, None)
        if standing:
            self._standing[kind][key] = standing

    def stored(self, kind: Kind, key: str) -> tuple[Parent, ...]:
        return self._by_key[kind].get(key, ())

    def all_stored(self, kind: Kind) -> list[Parent]:
        return list(self._by_id[kind].values())

    def returned(self, kind: Kind) -> list[str]:
        """The ids that Eagle returned, whatever their ancestors."""
        return sorted(self._standing[kind])

    def publisher(self, child: Kind, ref: str) -> Kind | None:
        """The kind under which Eagle returned the parent `ref`."""
        return next((kind for kind in child.parents if ref in self._standing[kind]), None)

    def admit(self, child: Kind, ref: str, *, filed_under: Parent | None = None) -> Parent | None:
        """The parent that a record naming `ref` belongs under, if DEMI holds one."""
        for kind in child.parents:
            if rows := self.stored(kind, ref):
                # Two Track projects can share one Eagle id, and neither is the wrong one. Nor
                # does a row leave a twin that staff have closed, which would open it.
                stays = [p for p in rows if p == filed_under and (p.from_track or p.held)]
                if not (best := (*stays, *rows)[0]).sealed:
                    return best
            elif ref in self._standing[kind]:
                return None  # it is this kind's, and has not been mirrored yet
        return None

    def filed_under(self, child: Kind, row: Row) -> Parent | None:
        """The parent that a stored row is under now, rightly or not."""
        if not child.filed_by:
            ref = child.parent_ref({child.parent_field: row.get(child.filing_field)})
            return self.admit(child, ref) or self._sealed(child, ref) if ref else None
        found = (self._by_id[kind].get(str(child.partition(row))) for kind in child.parents)
        return next(filter(None, found), None)

    def lineage(self, child: Kind, record: Record | None, row: Row | None = None) -> Lineage:
        """Where a record belongs. Without the record, its stored row is asked."""
        if not child.parents:
            return Lineage()
        filed_under = self.filed_under(child, row) if row else None
        if record is not None:
            ref = child.parent_ref(record)
        elif filed_under:
            ref = filed_under.eagle_id
        else:
            ref = child.parent_ref(raw_record(row or {}))
        if ref is None:
            return Lineage(standing=Standing.UNPUBLISHED if child.filed_by else Standing.PUBLISHED)
        parent = self.admit(child, ref, filed_under=filed_under)
        if parent is None and self._sealed(child, ref):
            return Lineage(ref, None, Standing.SEALED)
        kind = self.publisher(child, ref)
        return Lineage(ref, parent, self._standing[kind][ref] if kind else Standing.UNPUBLISHED)

    def _sealed(self, child: Kind, ref: str) -> Parent | None:
        return next((p for k in child.parents for p in self.stored(k, ref) if p.sealed), None)


def entries(kind: Kind, rows: Iterable[Row]) -> tuple[Parent, ...]:
    """The rows that share one Eagle id, best first: Track's, Eagle's, then the narrowest."""

    def rank(parent: Parent) -> tuple[bool, bool, str, Level, str]:
        level = level_of(list(parent.read))
        return not parent.from_track, parent.foreign, parent.id, level, str(parent.project_id)

    return tuple(sorted((Parent.of(kind, row) for row in rows), key=rank))


def may_be_takedown(kind: Kind, row: Row, record: Record, filed_under: Parent | None) -> bool:
    """Whether a row is stored narrower than Eagle's read and its own parent explain.

    Staff can take a project or a document down in DEMI, and that may leave no mark.
    """
    level = level_of(row.get("read"))
    if not kind.staff_can_take_down or (level == Level.SEALED and not is_sealed(row)):
        return False
    return level < level_of(kind.read(record, filed_under.cap(kind) if filed_under else None))
