"""Reports that are built from views, without a kernel."""

from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from opslib.report.record import finalize_record
from opslib.runs.tables import DiffRow, write_csv
from tests.support.stored_runs import create_stored_run


def build_report(*cells, diffs=(), has_journal=False, **fields):
    """Return the report of a notebook with these cells: Markdown, or a view that a cell shows."""
    directory, result = create_stored_run(**fields)
    write_csv(directory.diffs_file, DiffRow._fields, diffs)
    if has_journal:
        directory.journal_file.touch()
    finalize_record(
        directory, result, new_notebook(cells=[_create_cell(cell) for cell in cells]), alert=False
    )
    return directory.report_file


def _create_cell(content):
    if isinstance(content, str):
        return new_markdown_cell(content)
    data = {"text/html": content._repr_html_(), "text/plain": repr(content)}
    return new_code_cell("run.some_step()", outputs=[new_output("display_data", data)])
