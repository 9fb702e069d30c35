"""opslib runs: the commands that work on stored runs. None of them reads or writes the mirror."""

import json
import os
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
from opslib.common.durations import parse_duration_seconds
from opslib.errors import OpsError, UsageError
from opslib.jobs.parameters import BackfillParameters
from opslib.model.ids import require_record_id
from opslib.report.exposure import format_unread_runs
from opslib.report.record import send_alert
from opslib.report.text import format_list
from opslib.runs.directory import RunDirectory, get_runs_root
from opslib.runs.exposure import read_exposure
from opslib.runs.history import find_recorded_key
from opslib.runs.listing import (
    StoredRun,
    find_undone_runs,
    list_full_reconciles,
    list_stored_runs,
    read_run_listing,
)
from opslib.runs.manifest import Integrity, verify_all_runs, verify_run
from opslib.runs.pruning import delete_run, select_expired_runs
from opslib.runs.result import NOTEBOOK_JOB
from opslib.runtime.signals import interrupt_on_sigterm
from opslib.settings import (
    EagleSettings,
    MirrorSettings,
    get_source_settings_type,
    require_settings,
    strip_quotes,
)
lazy from opslib.launch.attach import attach_notebook
lazy from opslib.report.index import write_index

MAX_CLOCK_SKEW = timedelta(minutes=5)
"""A run that is dated further in the future was timed by a wrong clock."""

_MAX_AGE = timedelta(days=100 * 365)
_DEFAULT_LIMIT = 15

Switch = Annotated[bool, Parameter(negative=())]
JsonSwitch = Annotated[bool, Parameter(name="--json", negative=(), help="Print JSON.")]

app = App(name="runs", help="List, show, verify, search and prune the stored runs.")


@app.default
def list_runs(
    *,
    limit: int | None = None,
    job: str | None = None,
    since: str | None = None,
    live: Switch = False,
    as_json: JsonSwitch = False,
) -> int:
    """List the stored runs, the newest last. Exit 1 if one cannot be read.

    Parameters
    ----------
    limit
        How many to show. Default: 15, or all of them with --since.
    job
        Show only the runs of this job.
    since
        Show only the runs that started at or after this date or time.
    live
        Show only the live runs.
    """
    if limit is not None and limit < 1:
        raise UsageError("--limit must be 1 or more.")
    job_names = [*(command.name for command in JOBS), NOTEBOOK_JOB]
    if job is not None and (job := job.strip().lower()) not in job_names:
        raise UsageError(f'Invalid --job "{job}". Choose from {", ".join(job_names)}.')
    start = None if since is None else BackfillParameters.validate_values({"since": since}).since
    root = get_runs_root()
    listing = read_run_listing(root)
    undone_runs = find_undone_runs(listing.runs)
    runs = [
        run
        for run in listing.runs
        if job in (None, run.result.job)
        and (run.result.is_live or not live)
        and (start is None or run.result.started_at >= start)
    ]
    listed_runs = runs[: limit or (None if start else _DEFAULT_LIMIT)][::-1]
    if as_json:
        lines = [json.dumps([runs_output.build_run_json(run, undone_runs) for run in listed_runs])]
    elif runs:
        footer = f"{len(listed_runs)} of {len(runs)} runs in {root}"
        lines = [*runs_output.format_run_table(listed_runs, undone_runs), footer]
    else:
        is_filtered = listing.runs or listing.unreadable_names
        lines = [f"No {'readable run matches' if is_filtered else 'runs'} in {root}"]
    return _print_listing(lines, listing.unreadable_names)


def list_undoable_runs() -> int:
    """Print the configured mirror's runs that have a journal, and return the exit code."""
    root = get_runs_root()
    mirror = _select_mirror(list_stored_runs(root))
    listing = read_run_listing(root, mirror=mirror)
    runs = [run for run in listing.runs if run.directory.journal_file.exists()]
    listed_runs = runs[:_DEFAULT_LIMIT][::-1]
    if runs:
        lines = [
            *runs_output.format_run_table(listed_runs, find_undone_runs(listing.runs)),
            f"{len(listed_runs)} of {len(runs)} runs in {root} that wrote to {mirror}",
            "To plan the undo of one: opslib undo RUN",
        ]
    else:
        lines = [f"No readable run in {root} wrote to {mirror if listing.runs else 'a mirror'}."]
    return _print_listing(lines, listing.unreadable_names)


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
    undone_runs = find_undone_runs(list_stored_runs(directory.path.parent))
    if as_json:
        return print_lines(json.dumps(runs_output.build_run_json(stored_run, undone_runs)))
    verification = verify_run(directory)
    return print_lines(*runs_output.format_run_details(stored_run, verification, undone_runs))


@app.command(name="verify")
def verify_runs(
    run: str | None = None, /, *, digest: str | None = None, as_json: JsonSwitch = False
) -> int:
    """Compare the files of runs with their manifests. Exit 1 if one is altered or missing.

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
    failures = (Integrity.ALTERED, Integrity.MISSING)
    return print_lines(*lines) or int(any(item.integrity in failures for item in verifications))


@app.command(name="history")
def show_history(
    record_id: Annotated[str, Parameter(name="ID")], /, *, as_json: JsonSwitch = False
) -> int:
    """Show each leak of a record on one mirror, and what each run found and wrote. It is offline.

    Parameters
    ----------
    record_id
        An Eagle, DEMI or Track id, or a site URL that has one.
    """
    record_id, root = require_record_id(record_id, "ID"), get_runs_root()
    listing = read_run_listing(root)
    mirror = _select_mirror(listing.runs)
    try:
        key = find_recorded_key(listing.runs, record_id)
    except UsageError as error:
        problems = format_unread_runs(listing.unreadable_names, listing.missing_names)
        raise UsageError(" ".join([str(error), *problems])) from None
    exposure = read_exposure(root, mirror, key)
    if as_json:
        lines = [json.dumps(runs_output.build_history_json(key, exposure))]
    else:
        lines = runs_output.format_history(key, exposure)
    return print_lines(*lines) or int(bool(exposure.unreadable_names or exposure.missing_names))


@app.command(name="prune")
@interrupt_on_sigterm()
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
    listing = read_run_listing(root)
    selection = select_expired_runs(root, listing.runs, cutoff)
    lines = runs_output.format_prune_selection(selection, is_live=live)
    if live and selection.expired_runs:
        try:
            for run in selection.expired_runs:
                delete_run(run)
        finally:
            write_index(root)
    return _print_listing(lines, listing.unreadable_names)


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
    root = get_runs_root()
    runs = list_full_reconciles(root, mirror, api_url)
    past_runs = [run for run in runs if run.ended_at <= now + MAX_CLOCK_SKEW]
    details = runs_output.format_reconcile_details(past_runs, now)
    if len(past_runs) < len(runs):
        details += f" {runs[0].name} is dated in the future, and does not count. Check the clock."
    if past_runs and now - past_runs[0].ended_at <= age_limit:
        return print_lines(f"A full reconcile has finished within {max_age}. {details}")
    problem = f"No full reconcile of {mirror} has finished within {max_age}."
    try:
        problems = format_unread_runs(read_run_listing(root).unreadable_names, [])
    except UsageError as error:
        problems = [str(error)]
    print_error(OpsError(" ".join([problem, details, *problems])))
    send_alert(f"opslib runs check on {socket.gethostname()}: {problem}")
    return 1


@app.command(name="attach")
@interrupt_on_sigterm()
def attach_to_run(notebook: Path, /) -> int:
    """Add a notebook that papermill or JupyterLab saved to its run's directory, with a report.

    Parameters
    ----------
    notebook
        The executed notebook. It is copied, and no file of the run is replaced.
    """
    return print_lines(format_summary(attach_notebook(notebook.expanduser())))


def _print_listing(lines: list[str], unreadable_names: list[str]) -> int:
    """Print `lines`, name the unreadable runs on stderr, and return the exit code."""
    exit_code = print_lines(*lines)
    for problem in format_unread_runs(unreadable_names, []):
        print_error(OpsError(f'{problem} See "opslib runs verify".'))
    return exit_code or int(bool(unreadable_names))


def _select_mirror(runs: list[StoredRun]) -> str:
    """Return the configured mirror or, if there is none, the only mirror of `runs`."""
    if strip_quotes("COSMOS_ENDPOINT", os.environ.get("COSMOS_ENDPOINT", "")):
        return MirrorSettings.load().identity
    mirrors = list(dict.fromkeys(run.mirror for run in runs if run.mirror))
    if len(mirrors) > 1:
        raise UsageError(
            f"The stored runs are of {len(mirrors)} mirrors: {format_list(mirrors)}. "
            "Set COSMOS_ENDPOINT and COSMOS_NOSQL_DATABASE to select one. It is not contacted."
        )
    return mirrors[0] if mirrors else "an unknown mirror"


def _parse_age(flag: str, text: str) -> timedelta:
    has_minutes = flag != "--older-than"
    if not (seconds := parse_duration_seconds(text)):
        examples = "90m, 26h or 8d" if has_minutes else "36h, 90d, 6w or 2y"
        raise UsageError(f'Invalid {flag} "{text}". Give a number above 0 and a unit: {examples}.')
    if text.strip().lower().endswith("m") and not has_minutes:
        raise UsageError(f'Invalid {flag} "{text}": "m" could mean months. Use h, d, w or y.')
    return timedelta(seconds=min(seconds, _MAX_AGE.total_seconds()))
