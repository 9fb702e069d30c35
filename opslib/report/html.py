"""report.html: a run's result and its notebook's outputs, in one offline file."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from markdown_it import MarkdownIt
from markupsafe import Markup
lazy from nbconvert.filters import ansi2html, strip_ansi

from opslib.common.redaction import cache_secrets, replace_control_characters, sanitize_text
from opslib.report.templating import render_template
from opslib.report.text import (
    FINDING_LABELS,
    build_run_facts,
    format_display_time,
    format_duration,
    format_mode,
    format_status,
    get_status_style,
    list_related_runs,
)
from opslib.runs.directory import RunDirectory
from opslib.runs.files import write_atomically
from opslib.runs.result import NOTEBOOK_JOB, Result
from opslib.runs.tables import FindingRow, iterate_findings
from opslib.runtime.ipython import METADATA_KEY

Node = Mapping[str, Any]

NOTEBOOK_ONLY_TAG = "notebook-only"
"""A cell with this tag is omitted from the report."""

_OMITTED_TAGS = frozenset({NOTEBOOK_ONLY_TAG, "papermill-error-cell-tag"})
_MAX_LOG_LINES = 300
_IMAGE_TYPES = ("image/svg+xml", "image/png", "image/jpeg", "image/gif")
_FINDING_COLUMNS = ("finding", "kind", "record", "parent", "detail", "action")
_VIEW_ASSETS = re.compile(r"<(style|script) data-opslib>.*?</\1>", re.DOTALL)
_HEADING = re.compile(r"<h[12]>(.*?)</h[12]>", re.DOTALL)
_markdown = MarkdownIt("commonmark", {"html": False}).enable("table")

MAX_EMBEDDED_FINDINGS = 100_000
MAX_EMBEDDED_BYTES = 8_000_000
_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclass
class _Section:
    """The cells under one heading. The prose is for operators, so the report collapses it."""

    title: Markup = field(default_factory=Markup)
    prose: Markup = field(default_factory=Markup)
    outputs: list[tuple[str, object]] = field(default_factory=list)


@cache_secrets()
def write_report(
    directory: RunDirectory, result: Result, notebook: Node, *, path: Path | None = None
) -> None:
    """Render the report to `path`, by default the run's report.html."""
    path = path or directory.report_file
    cells = [cell for cell in _iterate_reached_cells(notebook) if not _is_omitted(cell)]
    log_lines = [line for cell in notebook["cells"] for line in _get_log_lines(cell)]
    findings = build_embedded_findings(directory.findings_file)
    files = {*directory.path.glob("[!.]*"), *[directory.manifest_file] * result.has_manifest}
    page = render_template(
        "report.html.j2",
        result=result,
        status=format_status(result),
        style=get_status_style(result),
        mode=format_mode(result),
        started=format_display_time(result.started_at),
        facts=build_run_facts(result),
        related_runs=list_related_runs(result),
        duration=format_duration(result.cost.seconds),
        waited=format_duration(result.cost.waited_seconds),
        sections=_build_sections(cells, has_several_runs=result.job == NOTEBOOK_JOB),
        findings=findings,
        log=[strip_ansi(line) if "\x1b" in line else line for line in log_lines[-_MAX_LOG_LINES:]],
        log_line_count=len(log_lines),
        file_names=sorted(file.name for file in files - {path, directory.journal_file}),
        has_journal=directory.journal_file in files,
    )
    write_atomically(path, page)


def _iterate_reached_cells(notebook: Node) -> Iterator[Node]:
    """Stop after a failed cell: prose about steps that never ran would read as if they had."""
    for cell in notebook["cells"]:
        yield cell
        if cell["metadata"].get("papermill", {}).get("status") in ("failed", "running"):
            return


def _is_omitted(cell: Node) -> bool:
    return not _OMITTED_TAGS.isdisjoint(cell["metadata"].get("tags", []))


def _get_log_lines(cell: Node) -> list[str]:
    streams = (output for output in cell.get("outputs", []) if output["output_type"] == "stream")
    return "".join(stream["text"] for stream in streams).splitlines()


def _build_sections(cells: Iterable[Node], *, has_several_runs: bool) -> list[_Section]:
    """Return the sections that have an output."""
    sections = [_Section()]
    for cell in cells:
        if cell["cell_type"] == "markdown":
            leading, *parts = map(Markup, _HEADING.split(_markdown.render(cell["source"])))
            sections[-1].prose += leading
            sections += map(_Section, parts[::2], parts[1::2], strict=False)
        sections[-1].outputs += _iterate_outputs(cell, has_several_runs=has_several_runs)
    return [section for section in sections if section.outputs]


def _iterate_outputs(cell: Node, *, has_several_runs: bool) -> Iterator[tuple[str, object]]:
    """Yield the template's type name and the content of each of a cell's outputs."""
    if has_several_runs and (lines := _get_log_lines(cell)):  # the notebook's own print() calls
        yield "text", _render_text("\n".join(lines[-_MAX_LOG_LINES:]))
    for output in cell.get("outputs", []):
        data = output.get("data", {})
        metadata = output.get("metadata", {}).get(METADATA_KEY)
        # The header describes the report's own run, so that run's other descriptions are omitted.
        describes_run = metadata is not None and not metadata.get("is_step_output")
        if describes_run and not (has_several_runs and "text/html" in data):
            continue
        if output["output_type"] == "error" and output["ename"] != "NotCleanError":
            yield "error", output["ename"]
        elif "text/html" in data:
            yield "html", Markup(_VIEW_ASSETS.sub("", data["text/html"]))
        elif "text/markdown" in data:
            yield "html", Markup(_markdown.render(sanitize_text(data["text/markdown"])))
        elif media_type := next((name for name in _IMAGE_TYPES if name in data), None):
            # An SVG is text, and as an image it can run no script. The others are base64 already.
            image = data[media_type]
            image = b64encode(image.encode()).decode() if "svg" in media_type else image
            yield "image", f"data:{media_type};base64,{''.join(image.split())}"
        elif data.get("text/plain"):
            yield "text", _render_text(data["text/plain"])


def _render_text(text: str) -> str:
    """Return terminal output with its colors as HTML. nbconvert is slow to import."""
    return Markup(replace_control_characters(ansi2html(text))) if "\x1b" in text else text


class EmbeddedFindings(NamedTuple):
    json: Markup
    """`rows` has, for each finding and column, the indexes of two `strings`: see tables.js."""
    embedded_count: int
    total_count: int
    columns: tuple[str, ...] = _FINDING_COLUMNS


def build_embedded_findings(path: Path) -> EmbeddedFindings | None:
    """Return the first findings of `path` that are within both limits, or None if it has none."""
    if not path.is_file():
        return None
    findings = iterate_findings(path)
    indexes: dict[str, int] = {}
    rows: list[list[int]] = []
    size_bytes = omitted_count = 0
    for finding in islice(findings, MAX_EMBEDDED_FINDINGS):
        row = []
        for cell in chain.from_iterable(_build_cells(finding)):
            if cell not in indexes:
                indexes[cell] = len(indexes)
                size_bytes += len(_dump_json(cell).encode()) + 1
            row.append(indexes[cell])
        size_bytes += len(_dump_json(row))
        if size_bytes > MAX_EMBEDDED_BYTES:
            omitted_count = 1
            break
        rows.append(row)
    if not rows:
        return None
    strings = [sanitize_text(text) for text in indexes]
    data = {"strings": strings, "rows": rows}
    total_count = len(rows) + omitted_count + sum(1 for _ in findings)
    return EmbeddedFindings(Markup(_dump_json(data)), len(rows), total_count)


def _build_cells(row: FindingRow) -> list[tuple[str, str]]:
    """Return the text of each column, with the reference to show beneath it."""
    label = FINDING_LABELS.get(row.finding)
    return [
        (label, row.finding) if label else (row.finding, ""),
        (row.kind, ""),
        (row.name, row.id),
        *((text, "") for text in (row.parent, row.detail, row.action)),
    ]


def _dump_json(value: object) -> str:
    """Return JSON that is safe in a script element, which only `<` can end or alter."""
    return _encode_json(value).replace("<", "\\u003c")
