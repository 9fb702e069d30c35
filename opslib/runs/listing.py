"""Lists, selects and deletes the runs that are stored in OPSLIB_RUNS."""

import shutil
import socket
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from opslib.errors import OpsError
from opslib.runs.directory import RunDirectory
from opslib.runs.result import Result

FINISHED_STATUSES = ("clean", "attention")
"""The statuses of a run that completed every step."""

_RECORD_FILTERS = ("project", "id", "ids_file", "from_run")

# The system derives a process's start time from the boot time, which moves when the clock is set.
_START_TIME_TOLERANCE_SECONDS = 60


@dataclass(frozen=True)
class StoredRun:
    directory: RunDirectory
    result: Result

    @property
    def name(self) -> str:
        return self.directory.path.name

    @property
    def ended_at(self) -> datetime:
        """When the run finished, or when it started if it recorded no end."""
        return self.result.finished_at or self.result.started_at

    @property
    def status(self) -> str:
        """The result's status, or `killed` if that is `running` and its process has exited."""
        if self.result.status != "running" or self.result.host != socket.gethostname():
            return self.result.status
        return "running" if self._is_process_alive() else "killed"

    def _is_process_alive(self) -> bool:
        try:
            process = psutil.Process(self.result.pid)
            start_delay = process.create_time() - self.result.started_at.timestamp()
            is_same_process = start_delay < _START_TIME_TOLERANCE_SECONDS
            return bool(is_same_process and process.status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess, ValueError:
            return False
        except psutil.AccessDenied:
            return True


def list_stored_runs(root: Path, *, job: str | None = None) -> list[StoredRun]:
    """Return every run under `root` that has a readable result, the newest first."""
    runs = (run for run in _iterate_readable_runs(root) if job in (None, run.result.job))
    return sorted(runs, key=lambda run: run.result.started_at, reverse=True)


def list_comparable_runs(directory: RunDirectory, result: Result) -> list[StoredRun]:
    """Return the earlier finished runs with the same job, systems and filters, the newest first."""
    return [
        run
        for run in list_stored_runs(directory.path.parent, job=result.job)
        if run.result.status in FINISHED_STATUSES
        and run.result.started_at < result.started_at
        and _get_filters(run.result) == _get_filters(result)
    ]


def list_full_reconciles(root: Path, mirror: str, api_url: str | None) -> list[StoredRun]:
    """Return the finished, unfiltered reconciles of `mirror`, the newest first.

    A run that read an eagle-api other than `api_url` is excluded. One that read MongoDB is not.
    """

    def is_other_api(source: str) -> bool:
        return api_url not in (None, source) and urlsplit(source).scheme in ("http", "https")

    return [
        run
        for run in list_stored_runs(root, job="reconcile")
        if run.result.whole
        and run.result.status in FINISHED_STATUSES
        and run.result.environment.get("mirror") == mirror
        and not is_other_api(run.result.environment.get("eagle", ""))
    ]


def get_scope(result: Result) -> Hashable:
    """Return a key that is equal for two runs only if their drift counts are comparable."""
    return _get_filters(result), frozenset(result.scanned_kinds)


def format_interruption(result: Result, cause: str = "The run was interrupted.") -> str:
    """Return the message of a stopped run. A next step that it saved while running resumes it."""
    command = next((step.command for step in result.next_steps if step.command), None)
    return (
        f"{cause} Resume it with: {command}" if command else f"{cause} It is safe to run it again."
    )


def has_record_filter(result: Result) -> bool:
    """Whether the run read only some of the records of a kind."""
    return any(result.parameters.get(name) for name in _RECORD_FILTERS)


def _get_filters(result: Result) -> Hashable:
    filters = tuple(str(result.parameters.get(name)) for name in ("only", *_RECORD_FILTERS))
    return frozenset(result.environment.items()), filters


def _iterate_readable_runs(root: Path) -> Iterator[StoredRun]:
    for path in root.glob("[!.]*/"):
        directory = RunDirectory(path)
        try:
            result = directory.read_result()
        except OpsError:
            continue
        timestamps = filter(None, (result.started_at, result.finished_at))
        if all(timestamp.tzinfo for timestamp in timestamps):
            yield StoredRun(directory, result)


class PruneSelection(NamedTuple):
    expired_runs: list[StoredRun]
    retained_runs: list[StoredRun]
    """Runs that are older than the cutoff, but are still needed."""


def select_expired_runs(root: Path, cutoff: datetime) -> PruneSelection:
    """Split the runs that ended before `cutoff`, the oldest first.

    A run is retained if it is running, was renamed or linked here, is the latest full reconcile of
    its scope (the next one continues its first-seen dates), or is the plan, source or target of a
    newer run.
    """
    runs = list_stored_runs(root)[::-1]
    latest_reconciles = {
        get_scope(run.result): run.name
        for run in runs
        if run.result.whole and run.result.status in FINISHED_STATUSES
    }
    required_names = set(latest_reconciles.values()) | {
        name
        for run in runs
        if run.ended_at >= cutoff
        for name in (*run.result.related_runs.values(), *run.result.child_runs)
        if name != run.result.related_runs.get("previous")
    }
    selection = PruneSelection([], [])
    for run in (run for run in runs if run.ended_at < cutoff):
        is_retained = (
            run.name in required_names
            or run.status == "running"
            or run.name != run.result.run
            or run.directory.path.is_symlink()
        )
        (selection.retained_runs if is_retained else selection.expired_runs).append(run)
    return selection


def delete_run(run: StoredRun) -> None:
    try:
        shutil.rmtree(run.directory.path)
    except OSError as error:
        raise OpsError(f"Cannot delete {error.filename}: {error.strerror}.") from None
