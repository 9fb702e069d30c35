"""The one writer. It journals a change, then makes it in an order that any kill can cut.

1. Store the new rows. A moved document carries marks that name its old copy, and a flag says
   that its chunks are behind.
2. Delete the old copies, each under the etag that was read.
3. Restamp the chunks.
4. Take the marks and the flag off.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from opslib.clock import Clock
from opslib.demi.store import Outcome, Store, Write, without_system_fields
from opslib.rules.kinds import CHUNK_PARTITION_FIELD, CHUNKS
from opslib.rules.owned import MOVED_FROM, MOVED_FROM_ETAG, PENDING, PENDING_AT
from opslib.rules.values import Row, format_moment, moment
from opslib.runs.journal import Entry, Journal, fingerprint
from opslib.sync.change import Change
from opslib.threads import chunks

_THREADS = 8
_WRITES_PER_CALL = 100
_STAMPED_AT = "parentStampedAt"
_DONE = Outcome("done")


@dataclass(slots=True)
class _Progress:
    change: Change
    outcome: Outcome = _DONE
    marks: Row = field(default_factory=dict)
    """What the row carries only until the change is whole."""
    etag: str | None = None


@dataclass(frozen=True, slots=True)
class _Order:
    of: _Progress
    container: str
    partition: object
    write: Write


class Writer:
    def __init__(self, store: Store, clock: Clock, journal: Journal | None = None) -> None:
        self._store = store
        self._clock = clock
        self._journal = journal

    def apply(self, changes: Sequence[Change]) -> list[Outcome]:
        """One outcome per change. After a conflict part of it may stand: read its rows again."""
        self._clock.check()
        if self._journal and changes:
            self._journal.append(map(_entry, changes))
        now = self._clock.now()
        everything = [_Progress(change, marks=_marks(change, now)) for change in changes]
        going = everything
        for phase in (_puts, _deletes, self._restamps, _unmarks):
            self._send(phase(going))
            going = [progress for progress in going if progress.outcome is _DONE]
        return [progress.outcome for progress in everything]

    def _restamps(self, going: list[_Progress]) -> Iterable[_Order]:
        behind = {p.change.after[0]["id"]: p for p in going if PENDING in p.marks}
        if not behind:
            return
        fields = ("id", CHUNK_PARTITION_FIELD, _STAMPED_AT, "_etag")
        for chunk in self._store.scan(CHUNKS, where=(CHUNK_PARTITION_FIELD, behind), fields=fields):
            progress = behind[chunk[CHUNK_PARTITION_FIELD]]
            change, token = progress.change, progress.marks[PENDING_AT]
            if str(chunk.get(_STAMPED_AT) or "") < token:
                copied = {name: change.after[0].get(name) for name in change.kind.chunk_fields}
                stamp = {"parentFieldsVersion": 1, "itemHash": None, _STAMPED_AT: token}
                patch = Write("patch", chunk["id"], copied | stamp, chunk["_etag"])
                yield _Order(progress, CHUNKS, chunk[CHUNK_PARTITION_FIELD], patch)

    def _send(self, orders: Iterable[_Order]) -> None:
        by_partition = defaultdict(list)
        for order in orders:
            by_partition[order.container, order.partition].append(order)
        calls = [call for own in by_partition.values() for call in chunks(own, _WRITES_PER_CALL)]
        with ThreadPoolExecutor(_THREADS) as pool:
            try:
                for _ in pool.map(self._call, calls):
                    pass
            except KeyboardInterrupt:
                self._clock.stop()  # so that no thread sits out a retry and then writes
                raise

    def _call(self, orders: list[_Order]) -> None:
        self._clock.check()
        writes = [order.write for order in orders]
        outcomes = self._store.write(orders[0].container, orders[0].partition, writes)
        for order, outcome in zip(orders, outcomes, strict=True):
            if outcome.status != "done":
                order.of.outcome = outcome
            elif order.write.verb in ("create", "replace"):
                order.of.etag = outcome.etag


def _entry(change: Change) -> Entry:
    after = [fingerprint(row) for row in change.after]
    return Entry(kind=change.kind.name, key=change.key, before=[*change.before], after=after)


def _marks(change: Change, now: datetime) -> Row:
    fields = change.kind.chunk_fields
    if not fields or len(change.after) != 1 or not change.before:
        return {}
    [row], marks = change.after, {}
    for old in change.removed[:1]:
        # If two copies each named the other, DEMI could not tell which one is current.
        if MOVED_FROM not in old or old[MOVED_FROM] != change.kind.partition(row):
            place = old.get(change.kind.partition_field)
            marks = {MOVED_FROM: place, MOVED_FROM_ETAG: old["_etag"]}
    tokens = [when for old in change.before if (when := moment(old.get(PENDING_AT)))]
    differs = any(old.get(name) != row.get(name) for old in change.before for name in fields)
    if differs or any(old.get(PENDING) is True for old in change.before):
        token = max([now, *(when + timedelta(milliseconds=1) for when in tokens)])
        marks |= {PENDING: True, PENDING_AT: format_moment(token)}
    return marks


def _unmarked(row: Row) -> Row:
    bare = without_system_fields(row)
    bare.pop(MOVED_FROM, None)
    bare.pop(MOVED_FROM_ETAG, None)
    return bare


def _order(progress: _Progress, row: Row, write: Write) -> _Order:
    kind = progress.change.kind
    return _Order(progress, kind.container, kind.partition(row), write)


def _puts(going: list[_Progress]) -> Iterable[_Order]:
    for progress in going:
        # Two copies that an undo puts back keep the marks by which DEMI tells them apart.
        bare = _unmarked if len(progress.change.after) == 1 else without_system_fields
        for row in progress.change.after:
            body, old = bare(row) | progress.marks, progress.change.replaced_by(row)
            if old is None:
                yield _order(progress, row, Write("create", row["id"], body))
            elif body != without_system_fields(old):
                yield _order(progress, row, Write("replace", row["id"], body, old["_etag"]))
            else:
                progress.etag = old["_etag"]


def _deletes(going: list[_Progress]) -> Iterable[_Order]:
    for progress in going:
        for old in progress.change.removed:
            yield _order(progress, old, Write("delete", old["id"], etag=old["_etag"]))


def _unmarks(going: list[_Progress]) -> Iterable[_Order]:
    for progress in (progress for progress in going if progress.marks):
        [row] = progress.change.after
        cleared = {PENDING: False, PENDING_AT: None} if PENDING in progress.marks else {}
        body = _unmarked(row) | cleared
        yield _order(progress, row, Write("replace", row["id"], body, progress.etag))
