"""Ends a run: saves its result, notebook, report and manifest, and posts its alert."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from opslib.common.redaction import sanitize_exception
from opslib.errors import OpsError, UsageError
from opslib.runs.alerts import format_alert, post_message
from opslib.runs.directory import RunDirectory
from opslib.runs.files import write_atomically
from opslib.runs.listing import FINISHED_STATUSES
from opslib.runs.manifest import write_manifest
from opslib.runs.result import NOTEBOOK_JOB, Result
from opslib.runtime.ipython import is_interactive, is_orphaned
lazy from opslib.report.html import write_report
lazy from opslib.report.index import write_index
lazy from opslib.report.notebook import Notebook, build_audit_notebook, format_notebook


def finalize_record(
    directory: RunDirectory, result: Result, notebook: Notebook | None, *, alert: bool = True
) -> None:
    """Save the record of a run that has ended, and then post the alert that `result` calls for.

    Without `notebook`, only result.json is saved. If a file cannot be saved, a finished `result`
    becomes `failed`, and keeps its counts. Raises OpsError only if result.json cannot be written.
    """
    try:
        save_result(directory, result)
        if notebook is not None:
            _save_files(directory, result, notebook)
    finally:
        # `opslib run` posts one alert for all the jobs of its notebook.
        has_parent = "notebook" in result.related_runs and not is_orphaned()
        # Only an operator runs an investigation, and a mistyped id is no news for the team.
        is_typo = result.job == "investigate" and result.exit_code == UsageError.exit_code
        is_preview = result.is_dry_run and result.job == "takedown" and result.status == "attention"
        if alert and result.status != "clean" and not (has_parent or is_typo or is_preview):
            send_alert(format_alert(result))


def send_alert(text: str) -> None:
    """Post `text` to the webhook, unless an operator is watching this process."""
    if not is_interactive():
        post_message(text)


def save_notebook(directory: RunDirectory, result: Result, notebook: Notebook) -> Notebook:
    """Save `notebook` as the run's audit notebook, and return what was saved."""
    record = build_audit_notebook(notebook, result)
    with restrict_user_output(directory.get_notebook_file(result.job), result) as path:
        write_atomically(path, format_notebook(record))
    return record


@contextmanager
def restrict_user_output(path: Path, result: Result) -> Iterator[Path]:
    """Yield the path at which to write `path`, which is the run's notebook or report.

    A user's own cells can print any row. So their output is written in a private directory, and
    moves to `path` only once it has the journal's mode.
    """
    if result.job != NOTEBOOK_JOB:
        yield path
        return
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as directory:
        private_file = Path(directory, path.name)
        yield private_file
        with suppress(PermissionError):  # an SMB mount does not support chmod
            private_file.chmod(0o600)
        private_file.replace(path)


def save_result(directory: RunDirectory, result: Result) -> None:
    """Write result.json. If that fails, `result` becomes `failed`, and no other status remains."""
    try:
        directory.write_result(result)
    except OSError as error:
        _mark_unsaved(result, error)
        try:
            directory.result_file.unlink(missing_ok=True)  # which also frees its space
            directory.write_result(result)
        except OSError:
            raise OpsError(f"{result.verdict} {directory.result_file} was not saved.") from None


def _save_files(directory: RunDirectory, result: Result, notebook: Notebook) -> None:
    try:
        result.has_manifest = True
        _save_notebook_and_report(directory, result, notebook)
        directory.write_result(result)
        write_manifest(directory)
    except Exception as error:
        result.has_manifest = False
        _mark_unsaved(result, error)
        save_result(directory, result)
        with suppress(OSError):  # both files give the status, which may have changed
            if directory.report_file.exists():
                directory.report_file.unlink()  # which also frees its space
                _save_notebook_and_report(directory, result, notebook)
            else:
                save_notebook(directory, result, notebook)
    finally:
        directory.release_reserved_space()
    # A run that failed on a full disk has already reported it.
    write_index(directory.path.parent, quiet=result.status == "failed")


def _save_notebook_and_report(directory: RunDirectory, result: Result, notebook: Notebook) -> None:
    record = save_notebook(directory, result, notebook)
    with restrict_user_output(directory.report_file, result) as path:
        write_report(directory, result, record, path=path)


def _mark_unsaved(result: Result, error: Exception) -> None:
    """Fail a finished run whose record is incomplete. An earlier failure keeps its message."""
    if result.status not in FINISHED_STATUSES:
        return
    cause = f"{error.strerror}." if isinstance(error, OSError) else sanitize_exception(error)
    message = f"The run's record could not be saved: {cause} Its result was: {result.verdict}"
    result.mark_finished("failed", message, at=result.finished_at or datetime.now(UTC))
