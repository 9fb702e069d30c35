"""Selects and deletes the stored runs that have expired."""

import shutil
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from opslib.errors import OpsError
from opslib.runs.listing import FINISHED_STATUSES, PRUNED_RUNS_FILE_NAME, StoredRun, get_scope


class PruneSelection(NamedTuple):
    expired_runs: list[StoredRun]
    retained_runs: list[StoredRun]
    """Runs that are older than the cutoff, but are still needed."""


def select_expired_runs(root: Path, runs: list[StoredRun], cutoff: datetime) -> PruneSelection:
    """Split those of `runs` (the newest first) that ended before `cutoff`, the oldest first.

    A run is retained if it is running, was renamed or linked, is the latest full reconcile of its
    scope (the next one continues its first-seen dates), or is required by a retained run.
    """
    runs = runs[::-1]
    latest_reconciles = {
        get_scope(run.result): run.name
        for run in runs
        if run.result.whole and run.result.status in FINISHED_STATUSES
    }
    link_targets = [path.resolve() for path in root.rglob("*") if path.is_symlink()]
    linked_paths = {path for target in link_targets for path in (target, target.parent)}
    added_runs = [
        run
        for run in runs
        if run.ended_at >= cutoff
        or run.status == "running"
        or run.name != run.result.run
        or run.name in latest_reconciles.values()
        or run.directory.path.resolve() in linked_paths
    ]
    retained_names: set[str] = set()
    while added_runs:
        retained_names.update(name for run in added_runs for name in run.aliases)
        required_names = {name for run in added_runs for name in _list_required_names(run)}
        added_runs = [
            run
            for run in runs
            if run.name not in retained_names
            # Without its undo, a retained run would read as still in effect.
            and (
                run.name in required_names
                or run.result.related_runs.get("undoes") in retained_names
            )
        ]
    return PruneSelection(
        [run for run in runs if run.name not in retained_names],
        [run for run in runs if run.name in retained_names and run.ended_at < cutoff],
    )


def delete_run(run: StoredRun) -> None:
    """Delete the run, and record it as pruned so that it is not reported as missing."""
    path = run.directory.path
    try:
        shutil.rmtree(path)  # first, because a full disk has no space for the name
        with path.with_name(PRUNED_RUNS_FILE_NAME).open("a", encoding="utf-8") as file:
            file.write(f"{run.name}\n")
    except OSError as error:
        raise OpsError(f"Cannot change {error.filename or path}: {error.strerror}.") from None


def _list_required_names(run: StoredRun) -> list[str]:
    related_runs = run.result.related_runs
    names = [name for relation, name in related_runs.items() if relation != "previous"]
    return [*names, *run.result.child_runs]
