"""What a step returns: sentences, tables and charts that a notebook displays."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

import pandas as pd

from opslib.common.redaction import cache_secrets, sanitize_text
from opslib.report.charts import build_bar_rows, render_line_chart
from opslib.report.templating import render_template
from opslib.report.text import FINDING_LABELS
from opslib.runtime.ipython import METADATA_KEY, get_current_run_name

MAX_ROWS = 200
"""The most rows that one table displays. Its frame has every row."""

_MAX_ROWS_PER_VIEW = 1200
_MAX_TEXT_ROWS = 10

_MAX_CELL_LENGTH = 300
_MAX_UNWRAPPED_LENGTH = 20
_MAX_NARROW_COLUMNS = 4


@dataclass(frozen=True)
class Table:
    """A frame's columns. Its index is displayed only if it consists of labels."""

    title: str
    frame: pd.DataFrame
    note: str = ""
    headings: Mapping[str, str] = frozendict()
    """The text to display for a column, by its name in `frame`."""
    is_repeated: bool = False
    """Whether its rows are in findings.csv or diffs.csv, which a report displays itself."""

    def get_head(self, row_count: int) -> pd.DataFrame:
        head = self.frame.head(row_count).rename(columns=self.headings)
        if pd.api.types.is_integer_dtype(head.index) or head.index.empty:
            return head
        names = [name or "" for name in head.index.names]
        return head.reset_index(names=names, allow_duplicates=True)


@dataclass(frozen=True)
class CodeBlock:
    """Log lines or commands, displayed verbatim."""

    text: str


@dataclass(frozen=True)
class Verdict:
    """A run's result, emphasized. `style` has the CSS classes of its status."""

    text: str
    style: str


@dataclass(frozen=True)
class Metrics:
    """A few headline numbers, by label."""

    numbers: dict[str, int]
    alarms: Collection[str] = ()
    """The labels whose number is highlighted if it is not zero."""
    is_repeated: bool = False
    """Whether a report's header and tables have the same numbers."""


@dataclass(frozen=True)
class BarChart:
    """Horizontal stacked bars: one for each row of the frame, with a color for each column."""

    title: str
    frame: pd.DataFrame
    note: str = ""


@dataclass(frozen=True)
class LineChart:
    """A count over time. The series' index has the timestamps."""

    title: str
    series: pd.Series[int]
    note: str = ""


ViewElement = str | Table | CodeBlock | Verdict | Metrics | BarChart | LineChart


class View:
    """Every string is displayed as text, never as markup."""

    detail_names: ClassVar[tuple[str, ...]] = ()
    """The attributes, each a View, that a generated notebook displays after this view."""

    def __init__(self, *parts: ViewElement) -> None:
        self.parts = parts
        self._run_name = get_current_run_name()

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Each table's complete frame, by title."""
        return {part.title: part.frame for part in self.parts if isinstance(part, Table)}

    @property
    def output_metadata(self) -> dict[str, object]:
        """The metadata that tells `opslib runs attach` which run a saved output belongs to."""
        is_step_output = not isinstance(self, RunView)
        return {METADATA_KEY: {"run": self._run_name, "is_step_output": is_step_output}}

    @cache_secrets()
    def __repr__(self) -> str:
        return sanitize_text("\n".join(filter(None, map(_format_text, self.parts))))

    @cache_secrets()
    def _repr_html_(self) -> str:
        table_count = sum(isinstance(part, Table) for part in self.parts)
        row_count = min(MAX_ROWS, _MAX_ROWS_PER_VIEW // max(table_count, 1))
        parts = [
            _build_template_context(part, row_count)
            | {"is_repeated": isinstance(part, Table | Metrics) and part.is_repeated}
            for part in self.parts
        ]
        return render_template("view.html.j2", parts=parts)

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, str], dict[str, object]]:
        return {}, self.output_metadata


class RunView(View):
    """A view of the run itself. The report omits it, because its header has the same facts."""


def _format_text(part: ViewElement) -> str:
    match part:
        case str():
            return part
        case CodeBlock() | Verdict():
            return part.text
        case Metrics():
            return ", ".join(f"{label}: {number:,}" for label, number in part.numbers.items())
        case LineChart():
            return f"{part.title}: {', '.join(map(format_cell, part.series.tail(_MAX_TEXT_ROWS)))}"
    if part.frame.empty:
        return f"{part.title}: none"
    table = part if isinstance(part, Table) else Table(part.title, part.frame)
    head = table.get_head(_MAX_TEXT_ROWS).astype(object).map(format_cell)
    suffix = f" (first {len(head)} of {len(part.frame):,})" if len(head) < len(part.frame) else ""
    return f"{part.title}{suffix}\n{head.to_string(index=False)}"


def _build_template_context(part: ViewElement, row_count: int) -> dict[str, object]:
    match part:
        case str():
            return {"type": "text", "text": part}
        case CodeBlock():
            return {"type": "code", "text": part.text}
        case Verdict():
            return {"type": "verdict", "text": part.text, "style": part.style}
        case Metrics():
            return {"type": "metrics", "numbers": part.numbers, "alarms": part.alarms}
        case BarChart():
            body: dict[str, object] = {"type": "bars", **build_bar_rows(part.frame)}
        case LineChart():
            image = render_line_chart(dict(zip(part.series.index, part.series, strict=True)))
            body = {"type": "line", "image": image, "alt_text": _format_text(part)}
        case Table():
            table = build_table_context(part.get_head(row_count))
            body = {"type": "table", "total": len(part.frame), **table}
    label = FINDING_LABELS.get(part.title)
    return {"title": label or part.title, "code": label and part.title, "note": part.note, **body}


class Cell(NamedTuple):
    text: str
    reference: str = ""
    """The id or code of what the text names. It is displayed in small type, on its own line."""


class _Column(NamedTuple):
    name: str
    cells: list[Cell]
    is_numeric: bool

    @property
    def style(self) -> str:
        if self.is_numeric:
            return "ops-n"
        is_short = all(len(c.text) <= _MAX_UNWRAPPED_LENGTH and not c.reference for c in self.cells)
        return "ops-word" if is_short else "ops-text"


def format_cell(value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if _is_number(value):
        is_integer = isinstance(value, Integral) or float(value).is_integer()
        return f"{value:,.0f}" if is_integer else f"{value:,.4f}".rstrip("0").rstrip(".")
    text = sanitize_text(str(value))
    return text if len(text) <= _MAX_CELL_LENGTH else text[: _MAX_CELL_LENGTH - 1] + "…"


def build_table_context(frame: pd.DataFrame) -> dict[str, object]:
    """Return the template's columns and rows. Blank columns are omitted, and ids join names."""
    columns = [_build_column(format_cell(name), list(values)) for name, values in frame.items()]
    by_name = {column.name: column for column in columns}
    if (names := by_name.get("name")) and (ids := by_name.get("id")) and any(map(any, names.cells)):
        pairs = zip(names.cells, ids.cells, strict=True)
        names.cells[:] = [Cell(name.text, row_id.text) for name, row_id in pairs]
        columns.remove(ids)
    columns = [column for column in columns if any(map(any, column.cells))] or columns
    has_long_text = any(column.style == "ops-text" for column in columns)
    return {
        "columns": [{"name": column.name, "style": column.style} for column in columns],
        "rows": list(zip(*(column.cells for column in columns), strict=True)),
        "ids": [cell.text for cell in by_name["id"].cells] if "id" in by_name else [],
        "narrow": len(columns) <= _MAX_NARROW_COLUMNS and not has_long_text,
    }


def _build_column(name: str, values: list[object]) -> _Column:
    return _Column(
        name, [_build_cell(name, value) for value in values], any(map(_is_number, values))
    )


def _build_cell(column: str, value: object) -> Cell:
    text = format_cell(value)
    if column == "finding" and text in FINDING_LABELS:
        return Cell(FINDING_LABELS[text], text)
    return Cell(text)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
