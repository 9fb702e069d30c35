"""Eagle's records and DEMI's rows as pandas DataFrames. They are unmasked, and create no run."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pandas as pd

from opslib.common.clock import Clock
from opslib.errors import UsageError
from opslib.extract.readers import LiveReader, Reader, SnapshotReader
from opslib.model.ids import parse_kinds
from opslib.model.kinds import COMMENTS, PERIODS, ROOT_KINDS, Kind
from opslib.model.values import Row


def read_records(
    kind: str, project: str | int | None = None, *, snapshot: str | os.PathLike[str] | None = None
) -> pd.DataFrame:
    """Return Eagle's published records of `kind`: one row each, sorted by `_id`.

    `project` is the Eagle id of a project or notification, or a Track id. `snapshot` is a file
    from `opslib snapshot`, to read instead of the source that `OPSLIB_SOURCE` selects.
    """
    record_kind = _parse_kind(kind, project)
    with _open_reader(record_kind, snapshot) as reader:
        return _build_frame(
            reader.select_records(record_kind, reader.resolve_scope(project)), "_id"
        )


def read_rows(
    kind: str, project: str | int | None = None, *, snapshot: str | os.PathLike[str] | None = None
) -> pd.DataFrame:
    """Return the mirror's rows of `kind`, public or not: one row each, sorted by `id`.

    `project` and `snapshot` are as for `read_records`.
    """
    row_kind = _parse_kind(kind, project)
    with _open_reader(row_kind, snapshot) as reader:
        return _build_frame(reader.select_rows(row_kind, reader.resolve_scope(project)), "id")


def _parse_kind(name: str, project: str | int | None) -> Kind:
    try:
        kind, *other_kinds = parse_kinds(name)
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
        kinds = {kind, *kind.ancestors, *ROOT_KINDS, *([COMMENTS] if kind is PERIODS else [])}
        yield SnapshotReader(Path(snapshot).expanduser(), kinds)
    else:
        with ExitStack() as stack:
            yield LiveReader(stack, Clock())


def _build_frame(items: Iterable[Row], id_field: str) -> pd.DataFrame:
    sorted_items = sorted(items, key=lambda item: item[id_field])
    frame = pd.DataFrame(sorted_items or {id_field: pd.Series(dtype="str")})
    return frame[[id_field, *frame.columns.drop(id_field)]]
