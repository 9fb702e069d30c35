"""Files of ids: one id per line, or a table with a column `id` or with one column of ids."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from opslib.common.limits import (
    MAX_IDS_FILE_BYTES,
    MAX_IDS_FILE_LINES,
    MAX_LINE_BYTES,
    read_input_file,
)
from opslib.common.redaction import sanitize_text
from opslib.errors import UsageError
from opslib.model.findings import ACTIONABLE_FINDINGS, Finding
from opslib.model.ids import extract_ids, find_kind, parse_record_id
from opslib.model.kinds import KINDS, Kind
from opslib.model.values import is_object_id
from opslib.runs.files import write_atomically

_MAX_HEADER_LINE = 20
"""A title may precede the header."""
_DELIMITERS = "\t,;|"
"""The first is the default, because no URL contains it."""
_URL = re.compile(r"https?://\S+")
_INFORMATIONAL_FINDINGS = frozenset(Finding) - ACTIONABLE_FINDINGS
_HEX_RUN = re.compile(r"[0-9a-f]{16}", re.IGNORECASE)
_COMMENT = re.compile(r"(?:^|\s)#.*")
_ID_COLUMN_NAME = re.compile(r"(?i:(?:^|[ _-])ids?$)|[a-z]I[dD]s?$")


class _Line(NamedTuple):
    number: int
    cells: list[str]

    def get_cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


def write_ids(path: Path, ids: Iterable[str]) -> None:
    write_atomically(path, sanitize_text("".join(f"{record_id}\n" for record_id in sorted(ids))))


def read_ids(path: Path, kind: Kind | None) -> list[str]:
    """Return the distinct ids, sorted and in lower case. Raises UsageError.

    In a table such as findings.csv, the `kind` column selects the rows of `kind`. Without `kind`,
    the `finding` column selects the rows that need action.
    """
    try:
        ids = set(_iterate_ids(_read_lines(path), kind))
    except ValueError as error:
        raise UsageError(f"{path}, {error}.") from None
    if not ids:
        raise UsageError(
            f"{path} has no {kind.noun} ids. Check the file, and --kind."
            if kind
            else f"{path} has no ids, or no finding that needs action."
        )
    return sorted(ids)


def _read_lines(path: Path) -> list[_Line]:
    """Return the cells of each line that is neither empty nor a comment."""
    try:
        content = read_input_file(path, max_bytes=MAX_IDS_FILE_BYTES)
    except OSError as error:
        raise UsageError(f"The ids file {path} cannot be read: {error.strerror}.") from None
    if b"\0" in content:
        raise UsageError(f"{path} is not UTF-8 text. Save it as CSV or plain text, in UTF-8.")
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_IDS_FILE_LINES:
        raise UsageError(f"{path} exceeds the limit of {MAX_IDS_FILE_LINES:,} lines. Split it.")
    # Ids are ASCII, so the encoding of the names beside them does not matter.
    lines = list(io.StringIO(content.decode("utf-8-sig", errors="replace"), newline=""))
    if max(map(len, content.splitlines()), default=0) > MAX_LINE_BYTES:
        raise UsageError(f"{path} has a line over the limit of {MAX_LINE_BYTES:,} bytes.")
    sample = [_URL.sub("", line) for line in lines[:_MAX_HEADER_LINE]]
    delimiter = max(_DELIMITERS, key=lambda character: sum(character in line for line in sample))
    # Without strict, one unmatched quote would consume every later row.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [_Line(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: it is not CSV ({error})") from None
    return [row for row in rows if any(row.cells) and not row.cells[0].startswith(("#", "```"))]


def _iterate_ids(lines: list[_Line], kind: Kind | None) -> Iterator[str]:
    header, rows = _split_header(lines)
    if not rows and len(header) <= 1:
        return
    names = [name.lower() for name in header]
    id_index = names.index("id") if "id" in names else _find_id_column(header, rows)
    for row in rows:
        cells = dict(zip(names, row.cells, strict=False))
        if row.cells == header or (not kind and cells.get("finding") in _INFORMATIONAL_FINDINGS):
            continue
        if kind and "kind" in names:
            if (row_kind := find_kind(cells.get("kind", ""))) is None:
                raise ValueError(f"line {row.number}: its kind is not in {', '.join(KINDS)}")
            if row_kind is not kind:
                continue
        cell = row.get_cell(id_index)
        try:
            record_id = parse_record_id(_COMMENT.sub("", cell))
        except ValueError as error:
            problem = f"{cell[:40]!r} is not one id: {error}" if cell else "the id is missing"
            raise ValueError(f"line {row.number}: {problem}") from None
        # A finding under one of DEMI's own ids is about a row that has no Eagle record to push.
        if not (kind and "finding" in names) or is_object_id(record_id):
            yield record_id


def _split_header(lines: list[_Line]) -> tuple[list[str], list[_Line]]:
    """Return the column names, if there are any, and the lines after them."""
    for index, line in enumerate(lines[:_MAX_HEADER_LINE]):
        if any(map(_resembles_id, line.cells)):
            return lines[index - 1].cells if index else [], lines[index:]
        if "id" in map(str.lower, line.cells):
            return line.cells, lines[index + 1 :]
    return lines[0].cells if lines else [], lines[1:]


def _find_id_column(header: list[str], rows: list[_Line]) -> int:
    """Return the index of the only column of ids. Raises ValueError, with the columns' names."""
    width = max(len(header), *(len(row.cells) for row in rows), 0)
    names = [*header, *(f"column {index + 1}" for index in range(len(header), width))]
    columns = {index: [row.get_cell(index) for row in rows] for index in range(width)}
    columns = {index: cells for index, cells in columns.items() if any(cells)}
    if len(columns) == 1:
        return next(iter(columns))

    def has_ids(index: int) -> bool:
        # A number is a Track id only in a column that is not named as something else.
        accepts_numbers = not header or _ID_COLUMN_NAME.search(names[index])
        cells = (cell for cell in columns[index] if accepts_numbers or not cell.isdecimal())
        return any(map(_resembles_id, cells))

    indexes = list(filter(has_ids, columns))
    if len(indexes) == 1:
        return indexes[0]
    listed_names = ", ".join(repr(names[index][:30]) for index in (indexes or range(width))[:12])
    raise ValueError(
        f"it has {'several columns' if indexes else 'no column'} of ids ({listed_names}). Name "
        'the column to read "id", or give one id per line'
    )


def _resembles_id(cell: str) -> bool:
    """Return whether `cell` has an id, or a corrupt one that must be reported and not skipped."""
    with suppress(ValueError):
        return bool(_HEX_RUN.search(cell) or list(extract_ids(cell)))
    return False
