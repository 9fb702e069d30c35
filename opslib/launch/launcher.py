"""One run from start to end: its directory, its kernel, its record and its alert."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from opslib.errors import OpsError, UsageError
from opslib.jobs.parameters import Parameters
from opslib.launch.notebook_files import find_packaged_notebooks, read_notebook
from opslib.redaction import sanitize_exception
from opslib.runs.directory import PARENT_RUN_VARIABLE, RUN_DIRECTORY_VARIABLE, RunDirectory
from opslib.runs.history import format_interruption
from opslib.runs.result import NOTEBOOK_JOB, Result
from opslib.runs.webhook import send_alert
from opslib.runtime.attendance import is_operator_present
from opslib.runtime.logs import configure_logging

# Lazy, so that other commands start quickly and papermill is imported while the kernel starts.
lazy from opslib.launch.child_runs import summarize_child_runs
lazy from opslib.launch.executor import NotebookExecutor
lazy from opslib.launch.kernel import SignalForwarder, run_kernel
lazy from opslib.launch.notebook_parameters import parse_notebook_parameters
lazy from opslib.report import audit_notebook, run_record


class UnsavedResultError(OpsError):
    """A run ended and its alert was posted, but result.json could not be written."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result


def launch_job(
    job: str,
    parameters: Parameters | Mapping[str, Any],
    *,
    notebook: Path | None = None,
    quiet: bool = False,
) -> RunDirectory:
    """Run a job's notebook and save its record. The directory's result says how it ended.

    Log lines go to stderr unless `quiet`, and nothing goes to stdout. SIGINT, SIGTERM and SIGHUP
    end the run as `interrupted`, and this function then returns as usual.
    """
    notebook = notebook or find_packaged_notebooks().get(job)
    if notebook is None:
        raise OpsError(f"This installation has no notebook for {job}. Install opslib again.")
    if isinstance(parameters, Parameters):
        parameters = parameters.model_dump(mode="json", exclude_none=True)
    return _launch_run(job, notebook, parameters, quiet=quiet)


def launch_notebook(path: Path, parameter_pairs: list[tuple[str, str]]) -> RunDirectory:
    """Run a notebook that starts any number of jobs. Its exit code is their most severe one."""
    notebook = read_notebook(path)
    if audit_notebook.is_audit_notebook(notebook):
        raise UsageError(
            f"{path} is the audit record of a run. Run the notebook that it came from."
        )
    parameters = parse_notebook_parameters(notebook, parameter_pairs)
    return _launch_run(NOTEBOOK_JOB, path.absolute(), parameters, quiet=False)


def _launch_run(
    job: str, path: Path, parameters: Mapping[str, Any], *, quiet: bool
) -> RunDirectory:
    configure_logging()
    with SignalForwarder() as forwarder:
        now = datetime.now(UTC)
        directory = RunDirectory.create_for_job(job, now)
        result = directory.begin_run(job, now)
        if job == NOTEBOOK_JOB:
            result.notebook = str(path)
            result.parameters = audit_notebook.redact_parameters(parameters)
            directory.write_result(result)
        notebook, error = _execute_notebook(directory, result, path, parameters, forwarder, quiet)
        result = _read_latest_result(directory, result)
        if job == NOTEBOOK_JOB:
            summarize_child_runs(directory, result, error)
        if result.status == "running":
            error = error or OpsError("The notebook ended without finishing the run.")
            now = datetime.now(UTC)
            if forwarder.has_received_signal:
                result.mark_finished("interrupted", format_interruption(result), at=now)
            else:
                result.mark_finished("failed", str(error), at=now, exit_code=error.exit_code)
        try:
            run_record.save_result(directory, result)
            run_record.save_run_record(directory, result, notebook)
        except OpsError as save_error:
            raise UnsavedResultError(str(save_error), result) from None
        finally:
            if "notebook" not in result.related_runs and not is_operator_present():
                send_alert(result)
    return directory


def _execute_notebook(
    directory: RunDirectory,
    result: Result,
    path: Path,
    parameters: Mapping[str, Any],
    forwarder: SignalForwarder,
    quiet: bool,
) -> tuple[dict[str, Any], OpsError | None]:
    """Return the executed notebook, and the reason if it did not reach its end."""

    def save_progress(notebook: dict[str, Any]) -> None:
        # Stopping the kernel here would lose its work. The final save reports the error.
        with suppress(OSError):
            run_record.save_notebook(directory, _read_latest_result(directory, result), notebook)

    if result.job == NOTEBOOK_JOB:
        variables, module_directory = {PARENT_RUN_VARIABLE: result.run}, path.parent
    else:
        variables, module_directory = {RUN_DIRECTORY_VARIABLE: str(directory.path)}, None
    variables["OPSLIB_RUNS"] = str(directory.path.parent)  # the notebook may change directory
    executor = None
    try:
        with run_kernel(variables, quiet=quiet, module_directory=module_directory) as kernel:
            executor = NotebookExecutor(read_notebook(path), parameters, save_progress)
            executor.run_cells(kernel, forwarder)
    except Exception as error:
        notebook = executor.nb if executor else audit_notebook.create_notebook([])
        return notebook, sanitize_exception(error)
    if forwarder.has_received_signal:
        return executor.nb, OpsError("The notebook was interrupted.")
    return executor.nb, executor.error and sanitize_exception(executor.error)


def _read_latest_result(directory: RunDirectory, default: Result) -> Result:
    """Return the result that the job in the kernel wrote, or `default` if it is unreadable."""
    try:
        return directory.read_result()
    except OpsError:
        return default
