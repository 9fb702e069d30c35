"""report.html: a run's result and its notebook's outputs, in one offline file."""

import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt
from markupsafe import Markup
lazy from nbconvert.filters import ansi2html, strip_ansi

from opslib.common.redaction import cache_secrets, replace_control_characters, sanitize_text
from opslib.model.comparison import VisibilityChange
from opslib.report.coverage import format_coverage_gaps
from opslib.report.record_tables import VISIBILITY_LABELS, build_record_tables
from opslib.report.templating import render_template
from opslib.report.text import (
    build_run_facts,
    format_display_time,
    format_duration,
    format_mode,
    format_status,
    format_undo_command,
    get_status_style,
    list_related_runs,
)
from opslib.runs.directory import RunDirectory
from opslib.runs.files import write_atomically
from opslib.runs.listing import FINISHED_STATUSES
from opslib.runs.result import NOTEBOOK_JOB, Result
from opslib.runtime.ipython import METADATA_KEY

Node = Mapping[str, Any]

NOTEBOOK_ONLY_TAG = "notebook-only"
"""A cell with this tag is omitted from the report."""

_OMITTED_TAGS = frozenset({NOTEBOOK_ONLY_TAG, "papermill-error-cell-tag"})
_MAX_LOG_LINES = 300
_IMAGE_TYPES = ("image/svg+xml", "image/png", "image/jpeg", "image/gif")
_VIEW_ASSETS = re.compile(r"<(style|script) data-opslib>.*?</\1>", re.DOTALL)
_REPEATED_PARTS = re.compile(r"<!--repeated-->.*?<!--/repeated-->", re.DOTALL)
_EMPTY_VIEW = re.compile(r'\s*<div class="ops [^>]*>\s*</div>\s*')
_HEADING = re.compile(r"<h[12]>(.*?)</h[12]>", re.DOTALL)
_markdown = MarkdownIt("commonmark", {"html": False}).enable("table")

_WRITING_JOBS = ("backfill", "repair", "takedown", "undo")
_RECORD_JOBS = (*_WRITING_JOBS, "reconcile")
"""Their reports lead with the tables of records. The others lead with their steps."""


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
    records = build_record_tables(directory, result)
    leads_with_records = records is not None and result.job in _RECORD_JOBS
    sections = _build_sections(cells, has_several_runs=result.job == NOTEBOOK_JOB)
    if leads_with_records:
        for section in sections:
            section.outputs = list(_omit_repeated_parts(section.outputs))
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
        figures=list(_list_figures(result)),
        coverage_gaps=format_coverage_gaps(result.coverage),
        sections=[section for section in sections if section.outputs],
        records=records,
        leads_with_records=leads_with_records,
        log=[strip_ansi(line) if "\x1b" in line else line for line in log_lines[-_MAX_LOG_LINES:]],
        log_line_count=len(log_lines),
        file_names=sorted(file.name for file in files - {path, directory.journal_file}),
        has_journal=directory.journal_file in files,
        undo_command=format_undo_command(result),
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
    sections = [_Section()]
    for cell in cells:
        if cell["cell_type"] == "markdown":
            leading, *parts = map(Markup, _HEADING.split(_markdown.render(cell["source"])))
            sections[-1].prose += leading
            sections += map(_Section, parts[::2], parts[1::2], strict=False)
        sections[-1].outputs += _iterate_outputs(cell, has_several_runs=has_several_runs)
    return sections


def _omit_repeated_parts(outputs: Iterable[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    """Remove the parts of views that the report's own tables and figures show in full."""
    for output_type, content in outputs:
        if output_type != "html":
            yield output_type, content
        elif not _EMPTY_VIEW.fullmatch(html := _REPEATED_PARTS.sub("", str(content))):
            yield output_type, Markup(html)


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


def _list_figures(result: Result) -> Iterator[tuple[str, int | None, str]]:
    """Yield each headline number's label, value and CSS class. None means that it is unknown."""
    if result.job in _WRITING_JOBS and (result.visibility or result.status in FINISHED_STATUSES):
        for change, labels in VISIBILITY_LABELS.items():
            count = result.visibility.get(change, 0)
            if count or change is not VisibilityChange.AUTHOR_SHOWN:
                style = "" if change is VisibilityChange.HIDDEN else "ops-gain"
                yield labels[result.is_live], count, style
    if result.coverage:
        is_incomplete = "incomplete" in result.coverage.values()
        label = "Leaks left" if result.is_live else "Leaks now" if result.is_dry_run else "Leaks"
        yield label, (result.leaks or None) if is_incomplete else result.leaks, "ops-alarm"
    if result.changes and result.changes.new_leaks:
        yield "New leaks", result.changes.new_leaks, "ops-alarm"
    if result.possible_redactions:
        yield "Possible redactions", result.possible_redactions, "ops-gain"
    if (changes := result.changes) and (changes.new or changes.open or changes.resolved):
        yield "New findings", changes.new, ""
        yield "Still open", changes.open, ""
        yield "Resolved", changes.resolved, ""
