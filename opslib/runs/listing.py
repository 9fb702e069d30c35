"""Lists and selects the runs that are stored in OPSLIB_RUNS."""

import socket
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from opslib.errors import OpsError, UsageError
from opslib.runs.directory import RunDirectory
from opslib.runs.result import Result

FINISHED_STATUSES = ("clean", "attention")
"""The statuses of a run that completed every step."""

PRUNED_RUNS_FILE_NAME = "pruned-runs.txt"
"""The names of the runs that were deleted on purpose, one per line."""

_RECORD_FILTERS = ("project", "id", "ids_file", "from_run")

# The system derives a process's start time from the boot time, which moves when the clock is set.
_START_TIME_TOLERANCE_SECONDS = 60
_MAX_RUN_DURATION = timedelta(days=7)
"""A process on another host cannot be checked, so it is taken to have exited after this time."""


@dataclass(frozen=True)
class StoredRun:
    directory: RunDirectory
    result: Result

    @property
    def name(self) -> str:
        return self.directory.path.name

    @property
    def aliases(self) -> set[str]:
        """The names by which other runs can refer to it. They differ if it was renamed."""
        return {self.name, self.result.run}

    @property
    def mirror(self) -> str | None:
        return self.result.environment.get("mirror")

    @property
    def ended_at(self) -> datetime:
        """When the run finished, or when it started if it recorded no end."""
        return self.result.finished_at or self.result.started_at

    @property
    def status(self) -> str:
        """The result's status, or `killed` if that is `running` and its process has exited."""
        if self.result.status != "running":
            return self.result.status
        return "running" if self._is_process_alive() else "killed"

    def _is_process_alive(self) -> bool:
        if self.result.host != socket.gethostname():
            return datetime.now(UTC) - self.result.started_at < _MAX_RUN_DURATION
        try:
            process = psutil.Process(self.result.pid)
            start_delay = process.create_time() - self.result.started_at.timestamp()
            is_same_process = start_delay < _START_TIME_TOLERANCE_SECONDS
            return bool(is_same_process and process.status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess, ValueError:
            return False
        except psutil.AccessDenied:
            return True


class RunListing(NamedTuple):
    runs: list[StoredRun]
    """The newest first."""
    unreadable_names: list[str]
    """Runs without a readable result.json, whose mirror is therefore unknown."""
    missing_names: list[str]
    """Runs that one of `runs` names, and that are neither stored nor pruned."""


def read_run_listing(root: Path, *, mirror: str | None = None) -> RunListing:
    """Return the runs under `root`, without those of any mirror other than `mirror`.

    Raises UsageError if `root` cannot be listed.
    """
    pruned_file = root / PRUNED_RUNS_FILE_NAME
    try:
        runs, unreadable_names = _read_runs(root)
        pruned_text = pruned_file.read_text("utf-8", "replace") if pruned_file.exists() else ""
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename}: {error.strerror}. "
            "Set OPSLIB_RUNS to the directory of the stored runs."
        ) from None
    known_names = {*unreadable_names, *pruned_text.split()}.union(*(run.aliases for run in runs))
    runs = [run for run in runs if mirror is None or run.mirror in (None, mirror)]
    related_names = {
        name for run in runs for name in (*run.result.related_runs.values(), *run.result.child_runs)
    }
    return RunListing(runs, unreadable_names, sorted(related_names - known_names))


def list_stored_runs(root: Path, *, job: str | None = None) -> list[StoredRun]:
    """Return every run under `root` that has a readable result, the newest first."""
    try:
        runs, _ = _read_runs(root)
    except OSError:
        return []
    return [run for run in runs if job in (None, run.result.job)]


class UndoRecord(NamedTuple):
    undo_names: list[str]
    """The live undos that wrote, the oldest first."""
    is_complete: bool
    """Whether one of them covered every record and skipped none."""

    @property
    def label(self) -> str:
        return "undone" if self.is_complete else "partly undone"


def find_undone_runs(runs: Sequence[StoredRun]) -> dict[str, UndoRecord]:
    """Return the undos of each undone run, by its name. `runs` has the newest first.

    An undo that was itself undone completely does not count.
    """
    names = {run.result.run: run.name for run in runs} | {run.name: run.name for run in runs}
    records: dict[str, UndoRecord] = {}
    no_record = UndoRecord([], is_complete=False)
    for undo in runs:
        result = undo.result
        target_name = names.get(result.related_runs.get("undoes", ""))
        if not (target_name and undo.directory.journal_file.exists()):
            continue
        if not records.get(undo.name, no_record).is_complete:
            is_complete = result.status == "clean" and not has_record_filter(result)
            later = records.get(target_name, no_record)
            records[target_name] = UndoRecord(
                [undo.name, *later.undo_names],
                later.is_complete or (is_complete and undo.name not in records),
            )
    return records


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
        and run.mirror == mirror
        and not is_other_api(run.result.environment.get("eagle", ""))
    ]


def get_scope(result: Result) -> Hashable:
    """Return a key that is equal for two runs only if their drift counts are comparable."""
    return _get_filters(result), frozenset(result.scanned_kinds)


def has_record_filter(result: Result) -> bool:
    """Whether the run read only some of the records of a kind."""
    return any(result.parameters.get(name) for name in _RECORD_FILTERS)


def _get_filters(result: Result) -> Hashable:
    filters = tuple(str(result.parameters.get(name)) for name in ("only", *_RECORD_FILTERS))
    return frozenset(result.environment.items()), filters


def _read_runs(root: Path) -> tuple[list[StoredRun], list[str]]:
    """Return each readable run once, the newest first, and the names of the other runs."""
    runs: dict[Path, StoredRun] = {}
    unreadable_names = []
    for path in sorted(root.iterdir(), key=lambda path: (path.is_symlink(), path.name)):
        directory = RunDirectory(path)
        if directory.is_run:
            try:
                runs.setdefault(path.resolve(), StoredRun(directory, directory.read_result()))
            except OpsError:
                unreadable_names.append(path.name)
    newest_first = sorted(runs.values(), key=lambda run: run.result.started_at, reverse=True)
    return newest_first, unreadable_names
