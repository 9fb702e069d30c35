"""Reads both sides for a snapshot. Each kind's rows are read before its records, as in a run."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from itertools import batched
from pathlib import Path

from opslib.clock import Clock
from opslib.demi.queries import get_rows_by_key
from opslib.errors import UsageError
from opslib.extract.project_scope import resolve_scope_key, select_records, select_rows
from opslib.extract.readers import LiveReader, flatten_batches
from opslib.extract.snapshot_file import ITEMS_PER_LINE, Side, SnapshotBatch, write_snapshot
from opslib.model.kinds import KINDS, LISTS, ROOT_KINDS, Kind
from opslib.model.values import Record, Row, format_timestamp
from opslib.settings import MirrorSettings, get_source_settings_type, require_settings


def save_snapshot(path: Path, project: str | None = None) -> Counter[tuple[Side, Kind]]:
    """Save both sides, or one project's part of them, to `path`. Return the item counts."""
    require_settings(get_source_settings_type(), MirrorSettings)
    clock = Clock()
    with ExitStack() as stack:
        reader = LiveReader(stack, clock)
        scope_key = None if project is None else resolve_scope_key(reader, project)
        metadata: dict[str, object] = {
            "createdAt": format_timestamp(clock.now()),
            "source": reader.source.info.identity,
            "project": scope_key,
        }
        if scope_key is None:
            return write_snapshot(path, metadata, _read_kinds(reader, KINDS.values()))
        return write_snapshot(path, metadata, _read_project(reader, scope_key))


def _read_kinds(reader: LiveReader, kinds: Iterable[Kind]) -> Iterator[SnapshotBatch]:
    for kind in kinds:
        for side, scan in ((Side.DEMI, reader.scan_rows), (Side.EAGLE, reader.scan_records)):
            for items in batched(scan(kind), ITEMS_PER_LINE, strict=False):
                yield SnapshotBatch(side, kind, list(items))


def _read_project(reader: LiveReader, scope_key: str) -> Iterator[SnapshotBatch]:
    """Yield the project's records and rows, their counterparts, their ancestors and the labels.

    Without its counterpart, a record that moved to or from another project would compare as
    missing or as a leak. Children come first, because they determine the ancestors.
    """
    parent_keys: dict[Kind, set[str]] = {kind: set() for kind in KINDS.values()}
    has_root = False
    for kind in reversed([kind for kind in KINDS.values() if kind.parents or kind in ROOT_KINDS]):
        rows = select_rows(reader, kind, scope_key)
        records = select_records(reader, kind, scope_key)
        has_root |= kind in ROOT_KINDS and bool(rows or records)
        referenced_keys = parent_keys[kind] - {kind.get_key(row) for row in rows}
        rows = _complete_rows(reader, kind, rows, referenced_keys | {r["_id"] for r in records})
        keys = parent_keys[kind] | {kind.get_key(row) for row in rows}
        records += _get_records(reader, kind, keys - {record["_id"] for record in records})
        for parent_kind in kind.parents:
            parent_keys[parent_kind].update(
                filter(None, map(kind.get_parent_key, records)),
                (key for row in rows if isinstance(key := row.get(kind.parent_key_field), str)),
            )
        yield SnapshotBatch(Side.DEMI, kind, rows)
        yield SnapshotBatch(Side.EAGLE, kind, records)
    if not has_root:
        raise UsageError(f"Neither side has a project or notification with the id {scope_key}.")
    yield from _read_kinds(reader, [LISTS])


def _complete_rows(reader: LiveReader, kind: Kind, rows: list[Row], keys: set[str]) -> list[Row]:
    """Return `rows`, and every row whose key or id is in `keys` or is that of one of `rows`."""
    rows = [*rows, *reader.store.get_rows(kind.container, keys)]
    rows += get_rows_by_key(reader.store, kind, keys | {kind.get_key(row) for row in rows})
    return list({(kind.get_partition_key(row), row["id"]): row for row in rows}.values())


def _get_records(reader: LiveReader, kind: Kind, keys: Collection[str]) -> Iterator[Record]:
    return flatten_batches(kind, reader.source.get_records(kind, dict.fromkeys(keys, ())))
