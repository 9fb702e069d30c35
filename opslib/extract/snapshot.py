"""Reads both sides for a snapshot. Each kind's rows are read before its records, as in a run."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import batched
from pathlib import Path

from opslib.common.clock import Clock
from opslib.errors import UsageError
from opslib.extract.readers import LiveReader
from opslib.extract.snapshot_file import ITEMS_PER_LINE, Side, SnapshotBatch, write_snapshot
from opslib.model.kinds import KINDS, LISTS, PERIODS, ROOT_KINDS, Kind
from opslib.model.values import format_iso_timestamp
from opslib.settings import MirrorSettings, get_source_settings_type, require_settings


def save_snapshot(path: Path, project: str | None = None) -> Counter[tuple[Side, Kind]]:
    """Save both sides, or one project's part of them, to `path`. Return the item counts."""
    require_settings(get_source_settings_type(), MirrorSettings)
    clock = Clock()
    with ExitStack() as stack:
        reader = LiveReader(stack, clock)
        scope_key = reader.resolve_scope(project)
        metadata: dict[str, object] = {
            "createdAt": format_iso_timestamp(clock.now()),
            "source": reader.source.info.identity,
            "project": scope_key,
        }
        if scope_key is None:
            return write_snapshot(path, metadata, _read_kinds(reader, KINDS.values()))
        return write_snapshot(path, metadata, _read_project(reader, scope_key))


def _read_kinds(reader: LiveReader, kinds: Iterable[Kind]) -> Iterator[SnapshotBatch]:
    for kind in kinds:
        for side, scan in (
            (Side.DEMI, reader.row_reader.scan_rows),
            (Side.EAGLE, reader.scan_records),
        ):
            for items in batched(scan(kind), ITEMS_PER_LINE, strict=False):
                yield SnapshotBatch(side, kind, list(items))


def _read_project(reader: LiveReader, scope_key: str) -> Iterator[SnapshotBatch]:
    """Yield the project's records and rows, their counterparts, their ancestors and the labels.

    Without its counterpart, a record that moved to or from another project would compare as
    missing or as a leak. Children come first, because they determine the ancestors.
    """
    row_reader, has_root = reader.row_reader, False
    published_periods = [period["_id"] for period in reader.select_records(PERIODS, scope_key)]
    parent_keys: dict[Kind, set[str]] = {kind: set() for kind in KINDS.values()}
    for kind in reversed([kind for kind in KINDS.values() if kind.parents or kind in ROOT_KINDS]):
        keys = row_reader.find_scope_keys(kind, scope_key, published_periods) | parent_keys[kind]
        rows = list(row_reader.read_rows(kind, keys))
        records = list(reader.select_records(kind, scope_key))
        record_keys = {record["_id"] for record in records}
        rows += row_reader.read_rows(kind, record_keys - keys)
        has_root |= kind in ROOT_KINDS and scope_key in {*record_keys, *map(kind.get_key, rows)}
        records += reader.get_records(kind, keys - record_keys)
        referenced_keys = row_reader.find_parent_keys(kind, rows)
        referenced_keys.update(filter(None, map(kind.get_parent_key, records)))
        for parent_kind in kind.parents:
            parent_keys[parent_kind] |= referenced_keys
        yield SnapshotBatch(Side.DEMI, kind, rows)
        yield SnapshotBatch(Side.EAGLE, kind, records)
    if not has_root:
        raise UsageError(f"Neither side has a project or notification with the id {scope_key}.")
    yield from _read_kinds(reader, [LISTS])
