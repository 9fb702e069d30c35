"""Files of Eagle ids: a list as typed or pasted, or a table with an id column."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from opslib.errors import UsageError
from opslib.limits import MAX_IDS_FILE_BYTES, MAX_IDS_FILE_LINES, MAX_LINE_BYTES, read_input_file
from opslib.model.findings import ACTIONABLE_FINDINGS, Finding
from opslib.model.kinds import KINDS, PROJECTS, Kind
from opslib.model.values import is_object_id
from opslib.runs.atomic_files import write_atomically

_MAX_HEADER_LINE = 20
"""A title may precede the header."""
_MAX_HEADER_LENGTH = 10_000

_KINDS_BY_NAME = frozendict(
    (re.sub("[^a-z]", "", name.lower()).removesuffix("s"), kind)
    for kind in KINDS.values()
    for name in (kind.name, kind.push_kind, kind.noun, kind.noun.split()[-1])
    if name
)
_INFORMATIONAL_FINDINGS = frozenset(Finding) - ACTIONABLE_FINDINGS
_PRIMARY_ID_COLUMNS = ("_id", "eagleid", "eagle_id", "eagle id", "id")
_OTHER_ID_COLUMN = re.compile(r"(?i:((?:[a-z]+[ _-])*)ids?)|([A-Za-z]+)I[dD]s?")
_HEX_RUN = re.compile(r"[0-9a-f]{16}", re.I)
_ID_WRAPPER = re.compile(r"(?:new )?objectid(?=\s*\()|\$oid\W?\s*:|\b_id\W?\s*:")
_TOKEN = re.compile(r"[^\s,;|\"'`=()\[\]{}\u2018\u2019\u201c\u201d\u200b\ufeff]+")
_DEMI_ID = re.compile(
    r"[0-9]{1,9}|eagle-[0-9a-f]{24}|engage-[0-9]+|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)
_EXPONENT = re.compile(r"e\+\d+$")

type _Cells = Iterator[tuple[int, str]]
"""Line numbers, each with the text on that line that should contain only ids."""


def write_ids(path: Path, ids: Iterable[str]) -> None:
    write_atomically(path, "".join(f"{record_id}\n" for record_id in sorted(ids)))


def read_ids(path: Path, kind: Kind | None) -> list[str]:
    """Return the distinct ids, sorted and in lower case. A `kind` column filters the rows.

    If `kind` is None, ids of every kind are read, DEMI's own included, and a `finding` column
    selects the rows that need action.
    """
    ids = set()
    try:
        for line_number, cell in _parse_cells(_read_lines(path), kind):
            for token in _TOKEN.findall(_ID_WRAPPER.sub(" ", cell.lower())):
                if not (is_object_id(token) or (kind is None and _DEMI_ID.fullmatch(token))):
                    raise ValueError(f"line {line_number}: {_describe_invalid_id(token)}")
                ids.add(token)
    except ValueError as error:
        raise UsageError(f"{path}, {error}") from None
    if not ids:
        raise UsageError(
            f"{path} has no {kind.noun} ids. Check the file, and --kind."
            if kind
            else f"{path} has no ids, or no finding that needs action."
        )
    return sorted(ids)


def _read_lines(path: Path) -> list[str]:
    try:
        content = read_input_file(path, max_bytes=MAX_IDS_FILE_BYTES)
    except OSError as error:
        raise UsageError(f"The ids file {path} cannot be read: {error.strerror}.") from None
    if b"\0" in content:
        raise UsageError(f"{path} is not UTF-8 text. Save it as CSV or plain text, in UTF-8.")
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_IDS_FILE_LINES:
        raise UsageError(f"{path} exceeds the limit of {MAX_IDS_FILE_LINES:,} lines. Split it.")
    lines = content.splitlines(keepends=True)
    if max(map(len, lines), default=0) > MAX_LINE_BYTES:
        raise UsageError(f"{path} has a line over the limit of {MAX_LINE_BYTES:,} bytes.")
    # Ids are ASCII, so the encoding of the names beside them does not matter.
    return [line.decode("utf-8-sig", errors="replace") for line in lines]


def _parse_cells(lines: list[str], kind: Kind | None) -> _Cells:
    start_index = 0
    for line_number, line in enumerate(lines[:_MAX_HEADER_LINE], 1):
        if len(line) > _MAX_HEADER_LENGTH or _HEX_RUN.search(line):
            break
        delimiter = max(",;\t|", key=line.count)
        names = [" ".join(name.split()).strip(" \"'") for name in line.split(delimiter)]
        if (column_index := _select_id_column(names, kind, line_number)) is None:
            continue
        if sum(map(bool, names)) > 1:
            return _parse_table(lines, line_number, delimiter, names, column_index, kind)
        start_index = line_number
    numbered_lines = enumerate(lines[start_index:], start_index + 1)
    return ((line_number, line.partition("#")[0]) for line_number, line in numbered_lines)


def _select_id_column(names: list[str], kind: Kind | None, line_number: int) -> int | None:
    """Prefer a primary id column, then one named after `kind`. Never guess among several."""
    lower_names = [name.lower() for name in names]
    for name in _PRIMARY_ID_COLUMNS:
        if name in lower_names:
            return lower_names.index(name)
    column_kinds = {
        index: _find_kind(match[1] or match[2] or "")
        for index, name in enumerate(names)
        if (match := _OTHER_ID_COLUMN.fullmatch(name))
    }
    if not column_kinds:
        return None
    for accepted_kind in (kind, None):
        indexes = [
            index for index, named in column_kinds.items() if not kind or named is accepted_kind
        ]
        if len(indexes) == 1:
            return indexes[0]
        if indexes:
            break
    columns = ", ".join(repr(names[index][:30]) for index in list(column_kinds)[:5])
    raise ValueError(
        f"line {line_number}: it is not clear which column has the requested ids ({columns}). "
        'Check the kind, or rename that column to "id".'
    )


def _parse_table(
    lines: list[str],
    header_line: int,
    delimiter: str,
    names: list[str],
    column_index: int,
    kind: Kind | None,
) -> _Cells:
    # Without strict, one unmatched quote would consume every later row.
    rows = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=True)
    lower_names = [name.lower() for name in names]
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if not any(cells) or cells == names or cells[0].startswith(("#", "```")):
                continue
            line_number = header_line + rows.line_num
            cells_by_name = dict(zip(lower_names, cells, strict=False))
            record_id = cells[column_index] if column_index < len(cells) else ""
            finding = cells_by_name.get("finding")
            if kind is None and finding in _INFORMATIONAL_FINDINGS:
                continue
            if kind and "kind" in lower_names:
                if (row_kind := _find_kind(cells_by_name.get("kind", ""))) is None:
                    raise ValueError(f"line {line_number}: its kind is not in {', '.join(KINDS)}.")
                if row_kind is not kind:
                    continue
            if not record_id:
                raise ValueError(f"line {line_number}: the id is missing.")
            if kind is None or not _is_mirror_only_finding(record_id, finding, kind):
                yield line_number, record_id
    except csv.Error as error:
        raise ValueError(f"line {header_line + rows.line_num}: it is not CSV ({error}).") from None


def _find_kind(name: str) -> Kind | None:
    return _KINDS_BY_NAME.get(re.sub("[^a-z]", "", name.lower()).removesuffix("s"))


def _is_mirror_only_finding(record_id: str, finding: str | None, kind: Kind) -> bool:
    """Return whether a row of findings.csv is about a mirror row that has no Eagle record."""
    if finding is None or is_object_id(record_id) or _EXPONENT.search(record_id.lower()):
        return False
    is_track_id = kind is PROJECTS and record_id.isdigit() and len(record_id) < 10
    return is_track_id or finding in (Finding.HELD, Finding.TRACK_ONLY)


def _describe_invalid_id(token: str) -> str:
    if _EXPONENT.search(token):
        return (
            f"a spreadsheet turned an id into the number {token[:30]}. Import that column as text."
        )
    return f"{token[:30]!r} is not an id of 24 hex digits. Correct it or remove it."
