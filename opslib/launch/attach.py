"""Adds a notebook that papermill or JupyterLab saved to the directory of its run."""

from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from opslib.errors import UsageError
from opslib.launch.notebooks import fix_cell_statuses, read_notebook
from opslib.report.html import write_report
from opslib.report.index import write_index
from opslib.report.notebook import Cell, Notebook, build_audit_notebook, format_notebook
from opslib.report.record import finalize_record, restrict_user_output, save_result
from opslib.runs.directory import RunDirectory
from opslib.runs.files import write_atomically
from opslib.runs.listing import FINISHED_STATUSES, StoredRun
from opslib.runs.manifest import write_supplement
from opslib.runs.result import NOTEBOOK_JOB, Result
from opslib.runtime.ipython import METADATA_KEY


def attach_notebook(path: Path) -> RunDirectory:
    """Save a copy of the notebook, with a report, and without replacing any part of a record."""
    notebook = read_notebook(path)
    directory = _find_run_directory(notebook, path)
    result = directory.read_result()
    status = StoredRun(directory, result).status
    if status == "running":
        raise UsageError(f"Run {result.run} is still running. Attach its notebook after it ends.")
    if status == "killed":
        last_save_time = datetime.fromtimestamp(path.stat().st_mtime, UTC)
        message = "The run was killed before it finished."
        result.mark_finished("interrupted", message, at=max(last_save_time, result.started_at))
        save_result(directory, result)
    _clear_outputs_of_other_runs(notebook, result)
    if result.status not in FINISHED_STATUSES:
        fix_cell_statuses(notebook)
    own_notebook = directory.get_notebook_file(result.job)
    is_in_directory = path.resolve().parent == directory.path
    has_record = directory.report_file.exists() or directory.manifest_file.exists()
    if has_record and is_in_directory:
        return directory
    # A kill leaves a run without a report, and at most with the draft of its notebook.
    can_complete_record = not own_notebook.exists() or path.samefile(own_notebook)
    if result.status not in FINISHED_STATUSES and not has_record and can_complete_record:
        finalize_record(directory, result, notebook, alert=False)
    else:
        _add_attachment(directory, result, notebook)
    return directory


def _add_attachment(directory: RunDirectory, result: Result, notebook: Notebook) -> None:
    record = build_audit_notebook(notebook, result)
    text = format_notebook(record)
    for number in count():
        suffix = {0: "", 1: ".attached"}.get(number, f".attached-{number}")
        notebook_file = directory.path / f"{result.job}{suffix}.ipynb"
        report_file = directory.path / f"report{suffix}.html"
        if not notebook_file.exists() and not report_file.exists():
            break
        if notebook_file.exists() and notebook_file.read_bytes() == text.encode():
            return
    with restrict_user_output(notebook_file, result) as path:
        write_atomically(path, text)
    with restrict_user_output(report_file, result) as path:
        write_report(directory, result, record, path=path)
    if directory.manifest_file.exists():
        write_supplement(directory, notebook_file, report_file)
    write_index(directory.path.parent)


def _find_run_directory(notebook: Notebook, path: Path) -> RunDirectory:
    if record_run := notebook["metadata"].get(METADATA_KEY, {}).get("run"):
        is_in_directory = RunDirectory(path.parent).has_run_files
        return RunDirectory.find_run(path.parent if is_in_directory else str(record_run))
    directories = {
        Path(str(metadata["folder"]))
        for cell in notebook["cells"]
        for metadata in _list_output_metadata(cell)
        if "folder" in metadata
    }
    if len(directories) != 1:
        raise UsageError(
            f"{path} records {len(directories) or 'no'} opslib runs. "
            "Give the output notebook of one run."
        )
    directory = directories.pop()
    return RunDirectory.find_run(directory if directory.is_dir() else directory.name)


def _clear_outputs_of_other_runs(notebook: Notebook, result: Result) -> None:
    """Clear the outputs that an earlier execution of the notebook left in its cells.

    A view names its run. Any other output belongs to the run of the code cell above it, unless its
    execution count is lower, or that cell stopped a run that did not finish.
    """
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    start_index = next((i for i, cell in enumerate(cells) if _is_start_cell(cell)), None)
    if start_index is None or result.job == NOTEBOOK_JOB:
        return
    is_current, previous_count = True, 0
    for cell in cells[start_index:]:
        run_names = {metadata.get("run") for metadata in _list_output_metadata(cell)} - {None}
        execution_count = cell.get("execution_count") or previous_count
        if run_names:
            is_current = run_names == {result.run}
        elif execution_count < previous_count:
            is_current = False
        if not is_current:
            cell.update(outputs=[], execution_count=None)
            continue
        previous_count = execution_count
        has_error = any(output["output_type"] == "error" for output in cell["outputs"])
        is_current = result.status in FINISHED_STATUSES or not has_error


def _is_start_cell(cell: Cell) -> bool:
    return any("folder" in metadata for metadata in _list_output_metadata(cell))


def _list_output_metadata(cell: Cell) -> list[dict[str, object]]:
    values = (output.get("metadata", {}).get(METADATA_KEY) for output in cell.get("outputs", []))
    return [value for value in values if isinstance(value, dict)]
