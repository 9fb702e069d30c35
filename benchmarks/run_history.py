"""Builds a long run history from one run."""

import shutil
from datetime import timedelta

from opslib.runs.directory import RunDirectory
from opslib.runs.manifest import write_manifest

NIGHT_COUNT = 365


def get_latest_run(runs_root):
    """Return the directory of the run that finished last, or None."""
    results = runs_root.glob("*/result.json")
    latest = max(results, key=lambda path: path.stat().st_mtime_ns, default=None)
    return latest and latest.parent


def copy_to_earlier_nights(run_path):
    """Copy a run directory to each of the NIGHT_COUNT nights before it."""
    result = RunDirectory(run_path).read_result()
    for days in range(1, NIGHT_COUNT + 1):
        timestamp = result.started_at - timedelta(days=days)
        copy_path = run_path.with_name(f"{timestamp:%Y%m%d}{run_path.name[8:]}")
        directory = RunDirectory(shutil.copytree(run_path, copy_path))
        changes = {"run": copy_path.name, "started_at": timestamp, "finished_at": timestamp}
        directory.write_result(result.model_copy(update=changes))
        directory.manifest_file.unlink()
        write_manifest(directory)
