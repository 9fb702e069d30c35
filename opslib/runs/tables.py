"""A run's CSV files: findings.csv, diffs.csv and pushes.csv.

A spreadsheet opens them as UTF-8, and evaluates no cell as a formula.
"""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from pathlib import Path
from sys import intern
from typing import NamedTuple

lazy import pandas as pd

from opslib.common.limits import MAX_CSV_BYTES, MEGABYTE
from opslib.common.redaction import replace_control_characters
from opslib.common.spool import Spool
from opslib.errors import OpsError, UsageError
from opslib.model.comparison import FieldDiff
from opslib.model.findings import Finding
from opslib.model.kinds import Kind
from opslib.runs.directory import RunDirectory
from opslib.runs.files import open_atomic
from opslib.runs.manifest import require_unaltered

# A spreadsheet evaluates a cell that starts with one of these. The apostrophe is included so that
# reading removes exactly the prefix that writing added.
_FORMULA_PREFIX = re.compile(r"\s*[=+\-@']|[\t\r]")
_PLAIN_ROW = re.compile(r"(?:(?:\w[ -~]*+)?\0)*+(?:\w[ -~]*+)?", re.ASCII)
"""Matches cells joined by NUL if each is empty, or printable and not the start of a formula."""


UNCONFIRMED = "unconfirmed"
"""The status of a push that was in flight when the run stopped."""


def write_csv(path: Path, columns: Iterable[str], rows: Iterable[Sequence[str]]) -> None:
    with open_atomic(path) as file:
        file.write("\ufeff")
        writer = csv.writer(file)
        writer.writerow(columns)
        for row in rows:
            text = "\0".join(row)
            is_plain = text.count("\0") == len(row) - 1 and _PLAIN_ROW.fullmatch(text)
            writer.writerow(row if is_plain else map(_escape_cell, row))


def _escape_cell(cell: str) -> str:
    cell = replace_control_characters(cell)
    return f"'{cell}" if _FORMULA_PREFIX.match(cell) else cell


def iterate_csv(
    path: Path, required_columns: Sequence[str], *, record_ids: Collection[str] | None = None
) -> Iterator[dict[str, str]]:
    """Yield each row by column name, or only the rows whose `id` is in `record_ids`.

    Raises OpsError if the file cannot be read, lacks a required column or has a truncated row.
    """
    try:
        if path.stat().st_size > MAX_CSV_BYTES:
            raise UsageError(f"{path} exceeds the limit of {MAX_CSV_BYTES // MEGABYTE} MB.")
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            reader = csv.reader(file, strict=True)
            columns = next(reader, [])
            if missing_columns := [name for name in required_columns if name not in columns]:
                raise csv.Error(f'it has no column "{missing_columns[0]}"')
            id_index = columns.index("id")
            for cells in filter(None, reader):
                if len(cells) != len(columns):
                    raise csv.Error(
                        f"a row has {len(cells)} cells, and the header has {len(columns)}"
                    )
                if record_ids is None or cells[id_index] in record_ids:
                    yield dict(zip(columns, map(str.removeprefix, cells, repeat("'")), strict=True))
    except OSError as error:
        raise OpsError(f"{path} cannot be read: {error.strerror}.") from None
    except csv.Error as error:
        raise OpsError(f"{path} is corrupt: {error}.") from None


class FindingRow(NamedTuple):
    """One finding on one record. It never contains a comment's text or author."""

    id: str
    kind: str
    finding: str
    name: str = ""
    parent: str = ""
    """The parent as display text. Programs use `parent_id`."""
    detail: str = ""
    action: str = ""
    parent_id: str = ""
    root_cause: str = ""
    """The id of the record whose finding explains this one: an ancestor's, or its own."""
    demi_access: str = ""
    """The access level that DEMI stored when the record was compared."""
    expected_access: str = ""
    is_leak: bool = False
    """Whether the public can read something that it should not."""
    row_ids: str = ""
    """DEMI's ids for the record where they differ from `id`, separated by spaces."""
    visibility: str = ""
    """A `VisibilityChange` that `action` makes, if any."""
    first_seen: str = ""
    """The date of the first of the consecutive runs that have reported it."""


_TEXT_COLUMNS = tuple(name for name in FindingRow._fields if name != "is_leak")
_REQUIRED_COLUMNS = FindingRow._fields[:3]


def create_findings_frame(rows: Iterable[FindingRow]) -> pd.DataFrame:
    rows, text_type = list(rows), pd.StringDtype(na_value=math.nan)
    columns = {
        name: pd.array(list(map(attrgetter(name), rows)), dtype=text_type)
        if name in _TEXT_COLUMNS
        else pd.Series([row.is_leak for row in rows], dtype=bool)
        for name in FindingRow._fields
    }
    return pd.DataFrame(columns, copy=False)


def write_findings(path: Path, frame: pd.DataFrame) -> None:
    columns = (
        frame[name].map({True: "true", False: "false"}) if name == "is_leak" else frame[name]
        for name in frame
    )
    write_csv(path, frame.columns, zip(*(column.to_numpy() for column in columns), strict=True))


def iterate_findings(
    path: Path, *, record_ids: Collection[str] | None = None
) -> Iterator[FindingRow]:
    """Yield the rows of a findings.csv, or only those about `record_ids`. Raises OpsError."""
    for row in iterate_csv(path, _REQUIRED_COLUMNS, record_ids=record_ids):
        # The files of opslib 0.1.0 have only the first seven columns.
        is_leak = row["is_leak"] == "true" if "is_leak" in row else row["finding"] == Finding.LEAK
        # Most cells repeat, so sharing them halves the memory of a long file.
        cells = {name: intern(row.get(name, "")) for name in _TEXT_COLUMNS}
        yield FindingRow(**cells, is_leak=is_leak)


def read_findings(path: Path) -> pd.DataFrame:
    return create_findings_frame(iterate_findings(path))


def read_run_findings(directory: RunDirectory) -> list[FindingRow]:
    """Return the findings of a finished run, after checking the file against its manifest."""
    require_unaltered(directory, directory.findings_file)
    if not directory.findings_file.is_file():
        raise UsageError(f"Run {directory.path.name} did not finish, so it has no findings.csv.")
    return list(iterate_findings(directory.findings_file))


class DiffRow(NamedTuple):
    kind: str
    id: str
    field: str
    eagle: str
    demi: str


class DiffSpool:
    """A run's field diffs. They stay readable after the run, and take little memory."""

    def __init__(self) -> None:
        self._spools: defaultdict[str, Spool] = defaultdict(Spool)

    def put_diffs(self, kind: Kind, diffs_by_key: Mapping[str, Sequence[FieldDiff]]) -> None:
        """Set the diffs of each record. They replace its earlier ones, so `()` removes them."""
        spool = self._spools[kind.name]
        spool.remove_keys(diffs_by_key)
        spool.append_values(
            (key, [(diff.field, diff.eagle, diff.demi) for diff in diffs])
            for key, diffs in diffs_by_key.items()
            if diffs
        )

    @property
    def frame(self) -> pd.DataFrame:
        """Every diff, with the columns of diffs.csv."""
        return create_diffs_frame(self.iterate_rows())

    def iterate_rows(
        self, kinds: Iterable[Kind] | None = None, *, keys: Container[str] | None = None
    ) -> Iterator[DiffRow]:
        """Yield the diffs of `kinds` and `keys` (default: all), sorted by kind and id."""
        for kind_name in sorted(self._spools if kinds is None else {kind.name for kind in kinds}):
            spool = self._spools[kind_name]
            selected_keys = sorted(key for key in spool.list_keys() if keys is None or key in keys)
            for key, [diffs] in spool.iterate_values(selected_keys):
                yield from (DiffRow(kind_name, key, *values) for values in diffs)

    def write(self, path: Path) -> None:
        write_csv(path, DiffRow._fields, self.iterate_rows())


def create_diffs_frame(rows: Iterable[DiffRow]) -> pd.DataFrame:
    return pd.DataFrame(list(rows), columns=list(DiffRow._fields), dtype=str)


def iterate_diffs(path: Path, *, record_ids: Collection[str] | None = None) -> Iterator[DiffRow]:
    """Yield the rows of a diffs.csv, or only those about `record_ids`. Raises OpsError."""
    for row in iterate_csv(path, DiffRow._fields, record_ids=record_ids):
        yield DiffRow._make(row[name] for name in DiffRow._fields)


class PushRow(NamedTuple):
    id: str
    kind: str
    status: str
    """A `PushStatus`, or UNCONFIRMED."""
    time: str


def append_push(directory: RunDirectory, row: PushRow) -> None:
    """Append `row` at once, so that a killed run keeps it."""
    path = directory.pushes_file
    if not path.exists():
        write_csv(path, PushRow._fields, [])
    with path.open("a", encoding="utf-8", newline="") as file:
        csv.writer(file).writerow(row)


def iterate_pushes(
    directory: RunDirectory, *, record_ids: Collection[str] | None = None
) -> Iterator[PushRow]:
    """Yield the run's pushes, or only those of `record_ids`. Raises OpsError."""
    path = directory.pushes_file
    if path.exists():
        for row in iterate_csv(path, PushRow._fields, record_ids=record_ids):
            yield PushRow._make(row[name] for name in PushRow._fields)
