"""Eagle's records and DEMI's rows as pandas DataFrames. They are unmasked, and create no run."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pandas as pd

from opslib.clock import Clock
from opslib.errors import UsageError
from opslib.extract.project_scope import resolve_scope_key, select_records, select_rows
from opslib.extract.readers import LiveReader, Reader, SnapshotReader
from opslib.jobs.parameter_types import parse_kind_names
from opslib.model.kinds import KINDS, ROOT_KINDS, Kind
from opslib.model.values import Row

_COSMOS_LINK_FIELDS = ["_rid", "_self", "_attachments"]


def read_records(
    kind: str, project: str | int | None = None, *, snapshot: str | os.PathLike[str] | None = None
) -> pd.DataFrame:
    """Return Eagle's published records of `kind`: one row each, sorted by `_id`.

    `project` is the Eagle id of a project or notification, or a Track id. `snapshot` is a file
    from `opslib snapshot`, to read instead of the source that `OPSLIB_SOURCE` selects.
    """
    record_kind = _parse_kind(kind, project)
    with _open_reader(record_kind, snapshot) as reader:
        if project is None:
            return _build_frame(reader.scan_records(record_kind), "_id")
        scope_key = resolve_scope_key(reader, project)
        return _build_frame(select_records(reader, record_kind, scope_key), "_id")


def read_rows(
    kind: str, project: str | int | None = None, *, snapshot: str | os.PathLike[str] | None = None
) -> pd.DataFrame:
    """Return the mirror's rows of `kind`, public or not: one row each, sorted by `id`.

    `project` and `snapshot` are as for `read_records`.
    """
    row_kind = _parse_kind(kind, project)
    with _open_reader(row_kind, snapshot) as reader:
        if project is None:
            rows: Iterable[Row] = reader.scan_rows(row_kind)
        else:
            rows = select_rows(reader, row_kind, resolve_scope_key(reader, project))
        return _build_frame(rows, "id").drop(columns=_COSMOS_LINK_FIELDS, errors="ignore")


def _parse_kind(name: str, project: str | int | None) -> Kind:
    try:
        kind, *other_kinds = (KINDS[match] for match in parse_kind_names(name, KINDS))
    except ValueError as error:
        raise UsageError(f"kind: {error}.") from None
    if other_kinds:
        raise UsageError(f'kind: "{name}" names several kinds; give one.')
    if project is not None and not kind.parents and kind not in ROOT_KINDS:
        raise UsageError(f"{kind.name} belong to no project. Omit the project argument.")
    return kind


@contextmanager
def _open_reader(kind: Kind, snapshot: str | os.PathLike[str] | None) -> Iterator[Reader]:
    if snapshot is not None:
        yield SnapshotReader(Path(snapshot).expanduser(), {kind, *kind.ancestors, *ROOT_KINDS})
    else:
        with ExitStack() as stack:
            yield LiveReader(stack, Clock())


def _build_frame(items: Iterable[Row], id_field: str) -> pd.DataFrame:
    sorted_items = sorted(items, key=lambda item: item[id_field])
    frame = pd.DataFrame(sorted_items or {id_field: pd.Series(dtype="str")})
    return frame[[id_field, *frame.columns.drop(id_field)]]
