"""A report's tables of records: findings.csv and diffs.csv, embedded for tables.js."""

import zlib
from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from opslib.common.json import encode_json
from opslib.common.redaction import sanitize_text
from opslib.model.comparison import VisibilityChange
from opslib.model.findings import ACTIONABLE_FINDINGS, Finding
from opslib.report.text import FINDING_LABELS
from opslib.runs.directory import RunDirectory
from opslib.runs.result import Result
from opslib.runs.tables import FindingRow, iterate_diffs, iterate_findings

MAX_EMBEDDED_BYTES = 10_000_000
"""For the rows and then the values, compressed. Base64 adds a third."""
MAX_NOT_DRIFT_RECORDS = 500
"""A mirror without drift still has thousands of these."""

UNDO_HEADINGS = frozendict(demi="current", eagle="restored")
"""What the columns of diffs.csv mean in an undo, which never reads Eagle."""
VISIBILITY_LABELS = frozendict(
    {
        VisibilityChange.PUBLISHED: ("Become public", "Became public"),
        VisibilityChange.AUTHOR_SHOWN: ("Show their author", "Now show their author"),
        VisibilityChange.HIDDEN: ("Stop being public", "Stopped being public"),
    }
)
"""For planned writes, and for those that were made. What the public gains comes first."""

_STATIC_ROW_COUNT = 25
"""The rows of each table that are also HTML, for a viewer that runs no script."""
_NOT_DRIFT_FINDINGS = frozenset(Finding) - ACTIONABLE_FINDINGS

type _Record = list[FindingRow]
"""The findings on one record that have the same action."""
type _Cell = tuple[str, str]
"""A text, and the id or code to display below it."""


class RecordTable(NamedTuple):
    title: str
    columns: list[str]
    static_rows: list[list[_Cell]]
    data: str
    """Each row's id and cells: see `_compress_lines`."""
    embedded_count: int
    total_count: int


class RecordTables(NamedTuple):
    tables: list[RecordTable]
    values: str
    """Each record's id and its differing fields, as (field, stored, expected)."""
    has_all_values: bool
    value_headings: Sequence[str]


def build_record_tables(directory: RunDirectory, result: Result) -> RecordTables | None:
    """Return the run's records by table, in display order, or None if it has no finding."""
    records: defaultdict[tuple[str, str, str], _Record] = defaultdict(list)
    path = directory.findings_file
    for row in iterate_findings(path) if path.is_file() else ():
        records[row.kind, row.id, row.action].append(row)
    if not records:
        return None
    tables: list[RecordTable] = []
    embedded_rows: list[FindingRow] = []
    remaining_bytes = MAX_EMBEDDED_BYTES
    for title, group, max_count in _group_records(list(records.values()), result):
        if group:
            table = _build_table(title, group[:max_count], len(group), remaining_bytes)
            tables.append(table)
            embedded_rows += (record[0] for record in group[: table.embedded_count])
            remaining_bytes -= len(table.data) * 3 // 4
    values = _read_values(directory, embedded_rows)
    data, value_count = _compress_lines(values.items(), remaining_bytes)
    stored_heading = "DEMI, before the run" if result.is_live else "DEMI"
    headings = UNDO_HEADINGS.values() if result.job == "undo" else (stored_heading, "expected")
    return RecordTables(tables, data, value_count == len(values), ["field", *headings])


def _group_records(
    records: list[_Record], result: Result
) -> Iterator[tuple[str, list[_Record], int | None]]:
    """Yield each table's title, records and row limit. An open leak can be in two tables."""
    listed_ids: set[int] = set()

    def select_records(predicate: Callable[[FindingRow], object]) -> list[_Record]:
        selected = [record for record in records if any(map(predicate, record))]
        listed_ids.update(map(id, selected))
        return selected

    def group_writes(
        *, is_done: bool, prefix: str = ""
    ) -> Iterator[tuple[str, list[_Record], None]]:
        writes = select_records(
            lambda row: row.action.startswith("done: " if is_done else "would ")
        )
        titles = {change.value: labels[is_done] for change, labels in VISIBILITY_LABELS.items()}
        for change, title in (titles | {"": "Other writes"}).items():
            yield (
                (prefix + title).capitalize(),
                [r for r in writes if r[0].visibility == change],
                None,
            )

    if result.is_dry_run:
        yield from group_writes(is_done=False)
        leaks = select_records(
            lambda row: row.is_leak and (not row.action or "left: " in row.action)
        )
        yield "Leaks that the plan leaves", leaks, None
    elif result.is_live:
        leaks = select_records(
            lambda row: row.is_leak and result.has_leak and not row.action.startswith("done: ")
        )
        yield "Leaks that remain", leaks, None
        yield from group_writes(is_done=True)
        yield from group_writes(is_done=False, prefix="Planned, but not written: ")
    else:
        yield "Leaks", select_records(lambda row: row.is_leak), None
    other_records, not_drift = [], []
    for record in (record for record in records if id(record) not in listed_ids):
        if all(row.finding in _NOT_DRIFT_FINDINGS for row in record):
            not_drift.append(record)
        else:
            other_records.append(record)
    yield "Other findings" if listed_ids else "Findings", other_records, None
    yield "Differences that are not drift", not_drift, MAX_NOT_DRIFT_RECORDS


def _build_table(
    title: str, records: list[_Record], total_count: int, max_bytes: int
) -> RecordTable:
    """A column that is blank in every row is omitted."""
    columns = {
        name: build_cell
        for name, build_cell in _CELL_BUILDERS.items()
        if any(any(build_cell(record)) for record in records)
    }

    def build_cells(record: _Record) -> list[_Cell]:
        return [build_cell(record) for build_cell in columns.values()]

    data, row_count = _compress_lines(((r[0].id, build_cells(r)) for r in records), max_bytes)
    static_rows = list(map(build_cells, records[: min(row_count, _STATIC_ROW_COUNT)]))
    return RecordTable(title, list(columns), static_rows, data, row_count, total_count)


def _build_parent_cell(record: _Record) -> _Cell:
    parent = record[0].parent
    title, _, reference = parent.rpartition(" (")
    return (title, reference.removesuffix(")")) if title else ("", parent)


def _build_finding_cell(record: _Record) -> _Cell:
    # The only finding of an undo's write says nothing more than its action.
    rows = [row for row in record if row.finding != "undo"]
    lines = (
        ": ".join(filter(None, (FINDING_LABELS.get(row.finding, row.finding), row.detail)))
        for row in rows
    )
    return "\n".join(lines), " ".join(row.finding for row in rows if row.finding in FINDING_LABELS)


_CELL_BUILDERS: frozendict[str, Callable[[_Record], _Cell]] = frozendict(
    {
        "record": lambda record: (record[0].name, record[0].id),
        "kind": lambda record: (record[0].kind, ""),
        "parent": _build_parent_cell,
        "finding": _build_finding_cell,
        "action": lambda record: (record[0].action, ""),
        "first seen": lambda record: (min(row.first_seen for row in record), ""),
    }
)


def _read_values(
    directory: RunDirectory, rows: Iterable[FindingRow]
) -> dict[str, list[tuple[str, str, str]]]:
    """Return the access levels and the field diffs of `rows` by id, in the order of `rows`."""
    values: dict[str, list[tuple[str, str, str]]] = {}
    for row in rows:
        stored, expected = row.demi_access, row.expected_access
        has_change = expected and stored != expected
        values.setdefault(row.id, [("access level", stored, expected)] if has_change else [])
    if directory.diffs_file.is_file():
        for diff in iterate_diffs(directory.diffs_file, record_ids=values):
            values[diff.id].append((diff.field, diff.demi, diff.eagle))
    return values


def _compress_lines(
    items: Iterable[tuple[str, Sequence[Sequence[str]]]], max_bytes: int
) -> tuple[str, int]:
    """Return the first `items`, each an id and its cells, as JSON Lines, and their number.

    The lines are compressed with zlib, and encoded as base64. The compressor buffers its output,
    so `max_bytes` can be exceeded by about 100 KB.
    """
    compressor, data, item_count = zlib.compressobj(), bytearray(), 0
    for record_id, cells in items:
        if len(data) >= max_bytes:
            break
        sanitized = [[text and sanitize_text(text) for text in cell] for cell in cells]
        data += compressor.compress(encode_json([sanitize_text(record_id), sanitized]) + b"\n")
        item_count += 1
    return b64encode(data + compressor.flush()).decode(), item_count
