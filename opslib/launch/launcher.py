"""One run from start to end: its directory, its kernel, its record and its alert."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from opslib.common.redaction import sanitize_exception
from opslib.errors import OpsError, UsageError
from opslib.jobs.outcome import RunInterrupted, RunState, compute_outcome, record_outcome
from opslib.jobs.parameters import Parameters
from opslib.launch.notebooks import (
    find_packaged_notebooks,
    parse_notebook_parameters,
    read_notebook,
)
from opslib.report.record import finalize_record, save_notebook
from opslib.runs.directory import PARENT_RUN_VARIABLE, RUN_DIRECTORY_VARIABLE, RunDirectory
from opslib.runs.listing import StoredRun, list_stored_runs
from opslib.runs.result import NOTEBOOK_JOB, Cost, Result
from opslib.runtime.logs import configure_logging
lazy from opslib.jobs.notebook_records import NotebookRecords, select_error, summarize_jobs
lazy from opslib.launch.executor import NotebookExecutor
lazy from opslib.launch.kernel import SignalForwarder, run_kernel
lazy from opslib.report.notebook import create_notebook, is_audit_notebook, redact_parameters

# Lazy, so that other commands start quickly and papermill is imported while the kernel starts.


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
    if is_audit_notebook(notebook):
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
            result.parameters = redact_parameters(parameters)
            directory.write_result(result)
        notebook, error = _execute_notebook(directory, result, path, parameters, forwarder, quiet)
        result = _read_latest_result(directory, result)
        if job == NOTEBOOK_JOB:
            _record_notebook_outcome(directory, result, error)
        elif result.status == "running":
            _record_abandoned_run(result, error)
        try:
            finalize_record(directory, result, notebook)
        except OpsError as save_error:
            raise UnsavedResultError(str(save_error), result) from None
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
            save_notebook(directory, _read_latest_result(directory, result), notebook)

    if result.job == NOTEBOOK_JOB:
        variables, module_directory = {PARENT_RUN_VARIABLE: result.run}, path.parent
    else:
        variables, module_directory = {RUN_DIRECTORY_VARIABLE: str(directory.path)}, None
    variables["OPSLIB_RUNS"] = str(directory.path.parent)  # the notebook may change directory
    executor, error = None, None
    try:
        with run_kernel(variables, quiet=quiet, module_directory=module_directory) as kernel:
            executor = NotebookExecutor(read_notebook(path), forwarder, save_progress)
            executor.run_cells(kernel, parameters)
    except Exception as raised_error:
        error = sanitize_exception(raised_error)
    if forwarder.has_received_signal:
        error = RunInterrupted("The run was interrupted.")
    return executor.notebook if executor else create_notebook([]), error


def _read_latest_result(directory: RunDirectory, default: Result) -> Result:
    """Return the result that the job in the kernel wrote, or `default` if it is unreadable."""
    try:
        return directory.read_result()
    except OpsError:
        return default


def _record_notebook_outcome(
    directory: RunDirectory, result: Result, error: OpsError | None
) -> None:
    """End the run of `opslib run`. `error` is why its notebook stopped early, if it did."""
    children = [
        _finalize_child_run(run)
        for run in reversed(list_stored_runs(directory.path.parent))
        if run.result.related_runs.get("notebook") == result.run
    ]
    result.child_runs = [child.run for child in children]
    result.environment = {k: v for child in children for k, v in child.environment.items()}
    if writers := [child for child in children if child.is_live or child.is_dry_run]:
        result.parameters["live"] = any(child.is_live for child in writers)
    costs = [child.cost.model_dump() for child in children]
    result.cost = Cost(**{name: sum(cost[name] for cost in costs) for name in Cost.model_fields})
    state, next_steps = summarize_jobs(children, NotebookRecords(directory.path).pop_states())
    record_outcome(result, state, select_error(children, error), datetime.now(UTC))
    result.next_steps = next_steps


def _record_abandoned_run(result: Result, error: OpsError | None) -> None:
    """End a run whose job could not. What it saved while running stays, with its resume step."""
    error = error or OpsError("The notebook ended without finishing the run.")
    outcome = compute_outcome(result.job, RunState(), error, live=None)
    verdict = outcome.verdict + " Its journal lists what it may have written." * result.is_live
    result.mark_finished(outcome.status, verdict, at=datetime.now(UTC), exit_code=outcome.exit_code)


def _finalize_child_run(run: StoredRun) -> Result:
    """Return the run's result, after ending the run if the notebook left it open."""
    if run.result.status == "running":
        _record_abandoned_run(run.result, None)
        try:
            finalize_record(run.directory, run.result, create_notebook([]))
        except OpsError as error:
            run.result.verdict = str(error)
    return run.result
