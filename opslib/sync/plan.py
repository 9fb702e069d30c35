"""The one comparison: what differs between a record and its rows, why, and what would mend it."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from sys import intern

from opslib.rules.access import Level, Read, cascade_read, is_sealed, level_of, read_for
from opslib.rules.content import Labels
from opslib.rules.findings import Finding
from opslib.rules.kinds import Kind
from opslib.rules.narrowing import as_one, capped, hidden
from opslib.rules.owned import claim_announcement, is_foreign, is_in_transit, pushed_at
from opslib.rules.parents import Parent, Parents, Standing, entries, may_be_takedown
from opslib.rules.rows import build_row, stale_fields
from opslib.rules.values import Record, Row, as_list, raw_record
from opslib.sync.change import Change
from opslib.sync.pairs import Pair
from opslib.sync.verdict import Action, Item, Obstacle, Verdict

CACHE_SECONDS = 120
"""Eagle's answers may be this much older than a push."""

_STAFF, _PUBLIC = read_for(Level.STAFF), read_for(Level.PUBLIC)
_BESIDE_A_DUPLICATE = (Finding.MISFILED, Finding.STALE, Finding.ACL_MISMATCH)


@dataclass(frozen=True, kw_only=True)
class Policy:
    hide_unpublished: bool = False
    allow_widen: bool = False


@dataclass(frozen=True)
class Planner:
    parents: Parents
    policy: Policy
    labels: Callable[[], Labels]

    def judge(self, kind: Kind, pair: Pair, now: datetime) -> Item:
        return _Case(self, kind, pair, now).judged()

    def is_out_of_step(self, kind: Kind, pair: Pair, now: datetime) -> bool:
        """Whether a cascade from its parent would touch the row. Eagle need not be asked."""
        for row in pair.rows:
            hides = self.policy.hide_unpublished and kind.is_shown(row, now)
            if hides and self.parents.lineage(kind, None, row).standing is not Standing.PUBLISHED:
                return True
            parent = self.parents.filed_under(kind, row)
            if parent is None:
                continue
            if capped(kind, row, parent.cap(kind)) is not row or _misplaced(kind, row, parent):
                return True
            level = level_of(cascade_read(row, parent.cap(kind)))
            if parent.kind.cascades and level != level_of(row.get("read")):
                return True
        return False


class _Case:
    """One pair on its way to a verdict."""

    def __init__(self, planner: Planner, kind: Kind, pair: Pair, now: datetime) -> None:
        self.parents, self.policy = planner.parents, planner.policy
        self.labels = planner.labels() if kind.labelled else {}
        self.kind, self.pair, self.now = kind, pair, now
        self.copies = [row for row in pair.rows if not is_foreign(row)]
        self.stored = self._the_row() if self.copies else None
        self.lineage = self.parents.lineage(kind, pair.record, self.stored)
        self.verdict = Verdict(kind, pair.key)
        self.found = self.verdict.findings

    def judged(self) -> Item:
        record, stored = self.pair.record, self.stored
        after: list[Row] | None = None
        if stored is None and self.pair.rows:
            source = self.pair.rows[0].get("sourceSystem") or "not Eagle"
            self.found[Finding.HELD] = f"its source is {source}"
        elif stored is None:
            after = self._absent(record) if record else None
        elif self.kind.seeded_elsewhere:
            after = self._seeded(stored)
        else:
            after = self._present(stored)
        if not self.found:
            return Item(self.pair, self.lineage)
        change = after and Change(self.kind, self.pair.key, (*self.copies,), (*after,))
        self._describe(change or None)
        return Item(self.pair, self.lineage, self.verdict, change or None)

    def _the_row(self) -> Row:
        if not self.kind.seeded_elsewhere:
            return as_one(self.kind, self.copies)
        # Projects that share an Eagle id are twins, not copies. Children go to the first.
        best = entries(self.kind, self.copies)[0]
        return next(row for row in self.copies if row["id"] == best.id)

    def _absent(self, record: Record) -> list[Row] | None:
        if self.lineage.standing is not Standing.PUBLISHED:
            self.found[Finding.UNRESOLVED] = f"an ancestor is {self.lineage.standing.value}"
            return None
        self.found[Finding.EAGLE_ONLY] = ""
        if self.kind.seeded_elsewhere:
            self.verdict.obstacle = Obstacle.SEEDED_ELSEWHERE
        elif self._lacks_parent(record):
            self._await_parent(Finding.EAGLE_ONLY)
        else:
            row = self._built(record, self.kind.read(record, self._cap()))
            # Even if its parent hides it now: reopening the parent would announce our row.
            claimed = self.kind.announced and "public" in self.kind.read(record, _PUBLIC)
            return [claim_announcement(row, self.now) if claimed else row]
        return None

    def _lacks_parent(self, record: Record) -> bool:
        """An Update can do without its parent, unless it takes its access from it."""
        if self.lineage.parent or not self.lineage.ref:
            return False
        inherits = self.kind.read(record, _PUBLIC) != self.kind.read(record, None)
        return bool(self.kind.filed_by) or inherits

    def _present(self, stored: Row) -> list[Row] | None:
        record = self.pair.record
        if record and self._speaks_for(record, stored):
            row = self._from_record(record, stored)
            if row is not stored and self._was_just_pushed():
                self.verdict.obstacle = Obstacle.JUST_PUSHED
                row = self._following(stored)
        else:
            row = self._unconfirmed(stored)
        if len(self.copies) > 1:
            for finding in _BESIDE_A_DUPLICATE if self.verdict.obstacle is None else ():
                self.found.pop(finding, None)
            places = sorted(str(self.kind.partition(copy)) for copy in self.copies)
            self.found[Finding.DUPLICATE] = f"stored under {' and '.join(places)}"
        elif is_in_transit(stored) and not is_sealed(stored):
            self.found[Finding.PENDING] = ""
        elif row is stored:
            return None
        return [row]

    def _speaks_for(self, record: Record, stored: Row) -> bool:
        """Whether Eagle's record may decide what the row holds."""
        if self._is_held(stored):
            return False
        if self.lineage.standing is Standing.PUBLISHED:
            return not self._lacks_parent(record)
        # An Update can outlive its project on both sides.
        gone = self.lineage.standing is Standing.UNPUBLISHED and self.lineage.parent is None
        return gone and not self.kind.filed_by

    def _is_held(self, stored: Row) -> bool:
        deleted_here = not (self.pair.record or {}).get("isDeleted") and stored.get("isDeleted")
        return is_sealed(stored) or deleted_here is True

    def _from_record(self, record: Record, stored: Row) -> Row:
        kept = as_list(stored.get("read"))
        orphan = self.lineage.standing is not Standing.PUBLISHED
        read = self.kind.read(record, kept if orphan else self._cap())
        wanted, withheld = level_of(read), False
        if wanted > level_of(kept):
            withheld = self._forbids_widening(record, stored, wanted)
        if withheld or (wanted == level_of(kept) and isinstance(stored.get("read"), list)):
            read = kept
        differs = self._compare_access(stored, read)
        if self.lineage.parent and _misplaced(self.kind, stored, self.lineage.parent):
            differs = self._misfiled(stored, self.lineage.parent)
        if fields := stale_fields(self.kind, record, stored, self.labels):
            self.found[Finding.STALE] = f"differs in {', '.join(fields)}"
        if not (differs or fields or len(self.copies) > 1):
            return stored
        row = self._built(record, read)
        if self.kind.keeps_record:
            return row
        # With Eagle's wider read beside it, a takedown would be reopened by the next cascade.
        own = stored.get("ownRead") or (kept if withheld else None)
        narrower = own and level_of(read) <= level_of(own) < level_of(row["ownRead"])
        return {**row, "ownRead": own} if narrower and not self.policy.allow_widen else row

    def _forbids_widening(self, record: Record, stored: Row, wanted: Level) -> bool:
        detail = _levels(stored, wanted)
        if stored.get("levelHeldAt"):
            self.found[Finding.HELD] = f"narrowed by staff: {detail}"
            return True
        suspect = (
            may_be_takedown(self.kind, copy, record, self.parents.filed_under(self.kind, copy))
            for copy in self.copies
        )
        if (self.policy.allow_widen and not self.kind.seeded_elsewhere) or not any(suspect):
            return False
        self.found[Finding.ACL_MISMATCH] = detail
        self.verdict.obstacle = Obstacle.TAKEDOWN
        return True

    def _unconfirmed(self, stored: Row) -> Row:
        """A row that Eagle did not vouch for, or that is not Eagle's to change."""
        row = self._following(stored)
        returned, standing = self.pair.record is not None, self.lineage.standing
        if standing is Standing.UNPUBLISHED or (self.pair.asked and not returned):
            why = "an ancestor is unpublished or gone" if standing is Standing.UNPUBLISHED else ""
            if any(self.kind.is_shown(copy, self.now) for copy in self.copies):
                self.found.pop(Finding.ACL_MISMATCH, None)
                return self._leak([row], why)[0]
            self.found[Finding.HIDDEN] = why
            # Its parent may have been all that kept it private, and that parent is changing.
            return hidden(self.kind, row) if Finding.MISFILED in self.found and not why else row
        if returned and standing is Standing.SEALED:
            self.found[Finding.HELD] = "an ancestor is sealed"
        elif returned and self._is_held(stored):
            self.found[Finding.HELD] = "sealed" if is_sealed(stored) else "marked as deleted"
        elif returned and self.kind.filed_by:
            self._await_parent(Finding.MISFILED)
        elif returned and not self.kind.is_shown(stored, self.now):
            self._await_parent(Finding.ACL_MISMATCH)
        return row

    def _following(self, stored: Row) -> Row:
        """The row filed by its stored parent and no wider than it: all that a cascade may do."""
        if is_sealed(stored):
            return stored
        kind, row = self.kind, stored
        above = self.parents.filed_under(kind, stored)
        lineage = self.parents.lineage(kind, None, stored)
        parent = lineage.parent if above and lineage.standing is Standing.PUBLISHED else above
        closed = stored.get("isDeleted") is True or lineage.standing is Standing.SEALED
        for cap in (*(p.cap(kind) for p in (above, parent) if p), _STAFF if closed else None):
            row = capped(kind, row, cap)
        if row.get("isPublished") and "public" not in as_list(row.get("read")):
            row = {**row, "isPublished": False}
        if row is not stored:
            self._compare_access(stored, as_list(row.get("read")))
        if parent and _misplaced(kind, stored, parent):
            self._misfiled(stored, parent)
            row = {**row, **parent.placement(kind)}
        return row

    def _seeded(self, stored: Row) -> list[Row] | None:
        """Presence and access only. The one write that we make to such a row is to hide it."""
        record = self.pair.record
        self.verdict.in_eagle = bool(record) or any(map(raw_record, self.copies))
        self.verdict.in_eagle |= any(row.get("sourceSystem") != "track" for row in self.copies)
        if record is None and any(self.kind.is_shown(row, self.now) for row in self.copies):
            after = self._leak(self.copies, "" if self.verdict.in_eagle else "only Track knows it")
            return None if self.verdict.obstacle else after
        if record is None:
            self.found[Finding.HIDDEN if self.verdict.in_eagle else Finding.TRACK_ONLY] = ""
        elif is_sealed(stored):
            self.found[Finding.HELD] = "sealed"
        else:
            read = self.kind.read(record, None)
            wider = level_of(read) > level_of(stored.get("read"))
            withheld = wider and self._forbids_widening(record, stored, level_of(read))
            if not withheld and self._compare_access(stored, read):
                self.verdict.obstacle = Obstacle.SEEDED_ELSEWHERE
        return None

    def _leak(self, rows: list[Row], why: str) -> list[Row]:
        self.found[Finding.LEAK] = why
        if self.policy.hide_unpublished and not self._was_just_pushed():
            self.verdict.action = Action.HIDE
            return [row if is_sealed(row) else hidden(self.kind, row) for row in rows]
        if any(self.kind.is_shown(row, self.now) for row in rows):
            waiting = self.policy.hide_unpublished
            self.verdict.obstacle = Obstacle.JUST_PUSHED if waiting else Obstacle.UNPUBLISHED
        return rows

    def _compare_access(self, stored: Row, read: Read) -> bool:
        if level_of(read) != level_of(stored.get("read")):
            self.found.setdefault(Finding.ACL_MISMATCH, _levels(stored, level_of(read)))
        elif (stored.get("isPublished") is True) != ("public" in read):
            self.found.setdefault(Finding.ACL_MISMATCH, "isPublished disagrees with read")
        else:
            return False
        return True

    def _misfiled(self, stored: Row, parent: Parent) -> bool:
        place = self.kind.partition(stored)
        if place == parent.id:
            detail = f"its projectId is {stored.get('projectId')}, but its {parent.kind.noun} "
            detail += f"belongs to {parent.project_id}"
        else:
            above = self.parents.filed_under(self.kind, stored)
            unknown = f'"{place}", which is unknown' if isinstance(place, str) else "no parent"
            detail = f"filed under {above or unknown}, but its parent is {parent}"
        self.found.setdefault(Finding.MISFILED, detail)
        return True

    def _await_parent(self, finding: Finding) -> None:
        ref = str(self.lineage.ref)
        kind = self.parents.publisher(self.kind, ref) or self.kind.parents[-1]
        self.found[finding] = f"the mirror lacks its {kind.noun} {ref}"
        self.verdict.obstacle, self.verdict.awaits = Obstacle.NO_PARENT, (kind, ref)

    def _was_just_pushed(self) -> bool:
        # Cosmos's own time bounds a stamp from a clock that runs ahead.
        last = max(min(pushed_at(row), row.get("_ts", 0)) for row in self.copies)
        return self.now.timestamp() - last < CACHE_SECONDS

    def _cap(self) -> Read | None:
        return self.lineage.parent.cap(self.kind) if self.lineage.parent else None

    def _built(self, record: Record, read: Read) -> Row:
        placement = self.lineage.parent.placement(self.kind) if self.lineage.parent else {}
        return build_row(
            self.kind,
            record,
            read=read,
            placement=placement,
            stored=self.stored,
            labels=self.labels,
            now=self.now,
        )

    def _describe(self, change: Change | None) -> None:
        kind, verdict, pair = self.kind, self.verdict, self.pair
        verdict.name = kind.title(pair.record or {}) if pair.record else ""
        verdict.name = verdict.name or kind.title(next(iter(pair.rows), {}))
        parent = self.lineage.parent
        # A million verdicts may be kept, and most share these words with their siblings.
        verdict.parent = intern(f"{parent.title} ({parent})" if parent else self.lineage.ref or "")
        self.found.update({finding: intern(detail) for finding, detail in self.found.items()})
        before = any(kind.is_shown(row, self.now) for row in pair.rows)
        after = any(kind.is_shown(row, self.now) for row in change.after) if change else before
        verdict.shown = before, after
        verdict.action = (verdict.action or self._action(change)) if change else None

    def _action(self, change: Change) -> Action:
        if len(change.before) != 1:
            return Action.MERGE if change.before else Action.CREATE
        if change.removed:
            return Action.MOVE
        was, will_be = (level_of(rows[0].get("read")) for rows in (change.before, change.after))
        if was != will_be:
            return Action.WIDEN if will_be > was else Action.NARROW
        return Action.RESTAMP if change.after[0] is self.stored else Action.REWRITE


def _misplaced(kind: Kind, row: Row, parent: Parent) -> bool:
    return any(row.get(field) != value for field, value in parent.placement(kind).items())


def _levels(stored: Row, wanted: Level) -> str:
    return f"stored as {level_of(stored.get('read'))}, but the rules give {wanted}"
