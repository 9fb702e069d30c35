"""One run from start to end: its directory, its kernel, its record and its alert."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from opslib.common.redaction import sanitize_exception
from opslib.errors import OpsError, UsageError
from opslib.jobs.parameters import Parameters
from opslib.launch.notebooks import (
    find_packaged_notebooks,
    parse_notebook_parameters,
    read_notebook,
)
from opslib.report.record import finalize_record, save_notebook
from opslib.report.text import format_count, format_status
from opslib.runs.directory import PARENT_RUN_VARIABLE, RUN_DIRECTORY_VARIABLE, RunDirectory
from opslib.runs.listing import StoredRun, format_interruption, list_stored_runs
from opslib.runs.result import NOTEBOOK_JOB, Cost, Result
from opslib.runtime.logs import configure_logging
lazy from opslib.launch.executor import NotebookExecutor
lazy from opslib.launch.kernel import SignalForwarder, run_kernel
lazy from opslib.report.notebook import create_notebook, is_audit_notebook, redact_parameters

# Lazy, so that other commands start quickly and papermill is imported while the kernel starts.

_EXIT_CODES_BY_SEVERITY = (1, 2, 3, 0)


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
            _summarize_child_runs(directory, result, error)
        if result.status == "running":
            error = error or OpsError("The notebook ended without finishing the run.")
            now = datetime.now(UTC)
            if forwarder.has_received_signal:
                result.mark_finished("interrupted", format_interruption(result), at=now)
            else:
                result.mark_finished("failed", str(error), at=now, exit_code=error.exit_code)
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
        error = OpsError("The notebook was interrupted.")
    return executor.notebook if executor else create_notebook([]), error


def _read_latest_result(directory: RunDirectory, default: Result) -> Result:
    """Return the result that the job in the kernel wrote, or `default` if it is unreadable."""
    try:
        return directory.read_result()
    except OpsError:
        return default


def _summarize_child_runs(directory: RunDirectory, result: Result, error: OpsError | None) -> None:
    """Fill in `result`. `error` is why the notebook stopped early, if it did.

    `result` stays `running` if `error` is more severe than every child run, or as severe.
    """
    children = [
        _finalize_child_run(run)
        for run in reversed(list_stored_runs(directory.path.parent))
        if run.result.related_runs.get("notebook") == result.run
    ]
    result.child_runs = [child.run for child in children]
    result.summary = [
        f"[{c.job}] {format_status(c)}, exit {c.exit_code}: {c.run}" for c in children
    ]
    result.environment = {k: v for child in children for k, v in child.environment.items()}
    if writers := [child for child in children if child.is_live or child.is_dry_run]:
        result.parameters["live"] = any(child.is_live for child in writers)
    costs = [child.cost.model_dump() for child in children]
    result.cost = Cost(**{name: sum(cost[name] for cost in costs) for name in Cost.model_fields})
    now = datetime.now(UTC)
    if not children:
        if not error:
            result.mark_finished("clean", "The notebook finished, and started no job.", at=now)
        return
    last = children[-1]
    result.next_steps, result.leaks = last.next_steps, last.leaks
    worst = min(children, key=lambda child: _EXIT_CODES_BY_SEVERITY.index(child.exit_code))
    rank = _EXIT_CODES_BY_SEVERITY.index
    if error and rank(error.exit_code) <= rank(worst.exit_code):
        return
    message = f"The notebook ran {format_count(len(children), 'job')}."
    if worst.exit_code and worst is not last:
        message += f" Its {worst.job} exited {worst.exit_code}: {worst.verdict}"
    message += f" The last was {last.job}: {last.verdict}"
    result.mark_finished(worst.status, message, at=now, exit_code=worst.exit_code)


def _finalize_child_run(run: StoredRun) -> Result:
    """Return the run's result, after ending the run if the notebook left it open."""
    if run.result.status == "running":
        message = "The notebook ended without finishing this run."
        run.result.mark_finished("failed", message, at=datetime.now(UTC))
        try:
            finalize_record(run.directory, run.result, create_notebook([]))
        except OpsError as error:
            run.result.verdict = str(error)
    return run.result
