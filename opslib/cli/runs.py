"""opslib runs: the commands that work on stored runs. None of them reads or writes the mirror."""

import json
import re
import socket
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from opslib.cli import runs_output
from opslib.cli.console import format_summary, print_error, print_lines
from opslib.cli.jobs import JOBS
from opslib.errors import OpsError, UsageError
from opslib.model.ids import require_record_id
from opslib.report.record import send_alert
from opslib.runs.directory import RunDirectory, get_runs_root
from opslib.runs.history import find_recorded_key, read_record_history
from opslib.runs.listing import (
    StoredRun,
    delete_run,
    list_full_reconciles,
    list_stored_runs,
    select_expired_runs,
)
from opslib.runs.manifest import Integrity, verify_all_runs, verify_run
from opslib.runs.result import NOTEBOOK_JOB
from opslib.settings import (
    EagleSettings,
    MirrorSettings,
    get_source_settings_type,
    require_settings,
)
lazy from opslib.launch.attach import attach_notebook
lazy from opslib.report.index import write_index

MAX_CLOCK_SKEW = timedelta(minutes=5)
"""A run that is dated further in the future was timed by a wrong clock."""

_SECONDS_BY_UNIT = frozendict(y=365 * 86_400, w=7 * 86_400, d=86_400, h=3600, m=60, s=1)
_MAX_AGE = timedelta(days=100 * 365)

Switch = Annotated[bool, Parameter(negative=())]
JsonSwitch = Annotated[bool, Parameter(name="--json", negative=(), help="Print JSON.")]

app = App(name="runs", help="List, show, verify, search and prune the stored runs.")


@app.default
def list_runs(*, limit: int = 15, job: str | None = None, as_json: JsonSwitch = False) -> int:
    """List the stored runs, the newest last.

    Parameters
    ----------
    limit
        How many to show.
    job
        Show only the runs of this job.
    """
    if limit < 1:
        raise UsageError("--limit must be 1 or more.")
    job_names = [*(command.name for command in JOBS), NOTEBOOK_JOB]
    if job is not None and (job := job.strip().lower()) not in job_names:
        raise UsageError(f'Invalid --job "{job}". Choose from {", ".join(job_names)}.')
    root = get_runs_root()
    runs = list_stored_runs(root, job=job)
    listed_runs = runs[:limit][::-1]
    if as_json:
        return print_lines(json.dumps([runs_output.build_run_json(run) for run in listed_runs]))
    if not runs:
        return print_lines(f"No {job + ' ' if job else ''}runs in {root}")
    footer = f"{len(listed_runs)} of {len(runs)} runs in {root}"
    return print_lines(*runs_output.format_run_table(listed_runs), footer)


@app.command(name="show")
def show_run(run: str, /, *, as_json: JsonSwitch = False) -> int:
    """Show who ran a run, on which systems, and how it ended.

    Parameters
    ----------
    run
        The run's name or path.
    """
    directory = RunDirectory.find_run(run)
    stored_run = StoredRun(directory, directory.read_result())
    if as_json:
        return print_lines(json.dumps(runs_output.build_run_json(stored_run)))
    return print_lines(*runs_output.format_run_details(stored_run, verify_run(directory)))


@app.command(name="verify")
def verify_runs(
    run: str | None = None, /, *, digest: str | None = None, as_json: JsonSwitch = False
) -> int:
    """Compare the files of runs with their manifests. Exit 1 if one has changed.

    Parameters
    ----------
    run
        The run's name or path. Default: every run.
    digest
        The manifest's SHA-256 digest as the run printed it, from a log outside the run directory.
    """
    if digest is not None:
        digest = digest.strip().lower().removeprefix("sha256:")
        if run is None or not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise UsageError("--digest needs a RUN, and 64 hexadecimal digits.")
    if run is None:
        verifications = verify_all_runs(get_runs_root())
    else:
        verifications = [verify_run(RunDirectory.find_run(run), expected_digest=digest)]
    if as_json:
        lines = [json.dumps([asdict(verification) for verification in verifications])]
    else:
        lines = runs_output.format_verifications(verifications)
    is_altered = any(item.integrity is Integrity.ALTERED for item in verifications)
    return print_lines(*lines) or int(is_altered)


@app.command(name="history")
def show_history(
    record_id: Annotated[str, Parameter(name="ID")], /, *, as_json: JsonSwitch = False
) -> int:
    """Show what each stored run found on a record and wrote to it. It works offline.

    Parameters
    ----------
    record_id
        An Eagle, DEMI or Track id, or a site URL that has one.
    """
    runs = list_stored_runs(get_runs_root())
    key = find_recorded_key(runs, require_record_id(record_id, "ID"))
    history = read_record_history(runs, [key])
    if as_json:
        return print_lines(json.dumps(runs_output.build_history_json(key, history)))
    return print_lines(*runs_output.format_history(key, history))


@app.command(name="prune")
def prune_runs(*, older_than: str, live: Switch = False) -> int:
    """Delete old runs. Without --live, only list them.

    Parameters
    ----------
    older_than
        How long ago a run must have ended, such as 90d or 2y.
    live
        Delete them. A deleted run cannot be undone or audited.
    """
    root, cutoff = get_runs_root(), datetime.now(UTC) - _parse_age("--older-than", older_than)
    selection = select_expired_runs(root, cutoff)
    lines = runs_output.format_prune_selection(selection, is_live=live)
    if live and selection.expired_runs:
        try:
            for run in selection.expired_runs:
                delete_run(run)
        finally:
            write_index(root)
    return print_lines(*lines)


@app.command(name="check")
def check_last_reconcile(*, max_age: str = "26h") -> int:
    """Exit 1 unless a full reconcile of this mirror has finished recently, with or without drift.

    Parameters
    ----------
    max_age
        How long ago it may have finished, such as 90m, 26h or 8d.
    """
    age_limit, now = _parse_age("--max-age", max_age), datetime.now(UTC)
    source_settings_type = get_source_settings_type()
    require_settings(source_settings_type, MirrorSettings)
    mirror = MirrorSettings.load().identity
    # A MongoDB's identity is unknown without connecting, so only an eagle-api is compared.
    api_url = EagleSettings.load().identity if source_settings_type is EagleSettings else None
    runs = list_full_reconciles(get_runs_root(), mirror, api_url)
    past_runs = [run for run in runs if run.ended_at <= now + MAX_CLOCK_SKEW]
    details = runs_output.format_reconcile_details(past_runs, now)
    if len(past_runs) < len(runs):
        details += f" {runs[0].name} is dated in the future, and does not count. Check the clock."
    if past_runs and now - past_runs[0].ended_at <= age_limit:
        return print_lines(f"A full reconcile has finished within {max_age}. {details}")
    problem = f"No full reconcile of {mirror} has finished within {max_age}."
    print_error(OpsError(f"{problem} {details}"))
    send_alert(f"opslib runs check on {socket.gethostname()}: {problem}")
    return 1


@app.command(name="attach")
def attach_to_run(notebook: Path, /) -> int:
    """Add a notebook that papermill or JupyterLab saved to its run's directory, with a report.

    Parameters
    ----------
    notebook
        The executed notebook. It is copied, and no file of the run is replaced.
    """
    return print_lines(format_summary(attach_notebook(notebook.expanduser())))


def _parse_age(flag: str, text: str) -> timedelta:
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([ywdhms])", text.strip().lower())
    if not match or not float(match[1]):
        raise UsageError(
            f'Invalid {flag} "{text}". Give a number and a unit: 90m, 26h, 8d, 6w or 2y.'
        )
    if flag == "--older-than" and match[2] == "m":
        raise UsageError(f'Invalid {flag} "{text}": "m" could mean months. Use h, d, w or y.')
    return timedelta(
        seconds=min(float(match[1]) * _SECONDS_BY_UNIT[match[2]], _MAX_AGE.total_seconds())
    )
