"""Run directories as earlier runs would have saved them."""

from datetime import UTC, datetime, timedelta

from opslib.runs.directory import RunDirectory
from opslib.runs.manifest import write_manifest
from opslib.runs.tables import create_findings_frame, write_findings

SYSTEMS = {"eagle": "http://127.0.0.1:1/api/public", "mirror": "sqlite:////nowhere/demi.db"}


def create_stored_run(
    *, hours_ago=1.0, job="reconcile", status="clean", lines=(), hours=0, **fields
):
    """Return the directory and the result of a run without a manifest.

    It started `hours_ago`, and took `hours`. `lines` are its findings.
    """
    timestamp = datetime.now(UTC) - timedelta(hours=hours_ago)
    directory = RunDirectory.create_for_job(job, timestamp)
    defaults = {
        "environment": SYSTEMS,
        "whole": job == "reconcile",
        "coverage": {"documents": "swept"},
        "drift": len(lines),
    }
    result = directory.begin_run(job, timestamp).model_copy(update=defaults | fields)
    if status != "running":
        result.mark_finished(status, f"It ended {status}.", at=timestamp + timedelta(hours=hours))
    directory.write_result(result)
    directory.release_reserved_space()
    write_findings(directory.findings_file, create_findings_frame(lines))
    return directory, result


def create_run_with_manifest(**fields):
    directory, _ = create_stored_run(has_manifest=True, **fields)
    write_manifest(directory)
    return directory


def read_files(directory):
    """Return the content of each file in a run directory, by name."""
    return {path.name: path.read_bytes() for path in directory.path.iterdir()}
