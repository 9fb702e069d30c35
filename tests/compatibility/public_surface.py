"""Runs every job step by step, and lists the attributes, tables, files and keys that it exposes.

It uses documented names only. A release's `public-surface.json` is its output on that release.
"""

import csv
import json
from contextlib import suppress
from pathlib import Path

import opslib

KIND_NAMES = (
    *("projects", "lists", "organizations", "notifications"),
    *("updates", "documents", "commentPeriods", "comments"),
)
BACKFILL_STAGES = [name for name in KIND_NAMES if name not in ("projects", "documents")]
STEP_ATTRIBUTES = (
    *("findings", "totals", "leaks", "other_drift", "not_drift"),
    *("changes", "visibility_changes", "left", "diffs"),
)
SCALAR_ATTRIBUTES = ("drift", "results")
RENDERED_SUFFIXES = (".html", ".ipynb")
"""The tests of reports and notebooks cover these files, so this module does not need them."""


def list_view_names(view):
    for title, frame in view.tables.items():
        yield from (f"tables[{title}][{column}]" for column in frame.columns)
    yield from (attribute for attribute in SCALAR_ATTRIBUTES if hasattr(view, attribute))
    for attribute in STEP_ATTRIBUTES:
        value = getattr(view, attribute, None)
        if hasattr(value, "tables"):
            yield attribute
            yield from (f"{attribute}.{name}" for name in list_view_names(value))
        elif hasattr(value, "columns"):
            yield from (f"{attribute}[{column}]" for column in value.columns)


def list_file_keys(path):
    """Return the columns of a CSV file, or the keys of a JSON file or of a JSON Lines file."""
    text = path.read_text("utf-8-sig")
    match path.suffix:
        case ".csv":
            return next(csv.reader(text.splitlines()))
        case ".json":
            return list(json.loads(text))
        case ".jsonl":
            return [key for line in text.splitlines() for key in json.loads(line)]
    return []


def list_file_names(*paths):
    for path in paths:
        if path.suffix not in RENDERED_SUFFIXES and not path.name.startswith("."):
            yield f"files[{path.name}]"
            yield from (f"files[{path.name}][{key}]" for key in list_file_keys(path))


def run_steps(run, steps):
    """Return the sorted public names of `run` and of each step's result."""
    names = {f"opening.{name}" for name in list_view_names(run.opening)}
    for step, *arguments in map(str.split, steps):
        names.update(f"{step}.{name}" for name in list_view_names(getattr(run, step)(*arguments)))
    with suppress(opslib.NotCleanError):
        run.finish()
    result = run.result.model_dump(mode="json")
    names.update(f"findings[{column}]" for column in run.findings.columns)
    names.update(f"diffs[{column}]" for column in run.diffs.columns)
    names.update(list_file_names(*run.folder.path.iterdir()))
    names.update(f"result.{key}" for key in result)
    for key in ("cost", "environment", "parameters", "related_runs"):
        names.update(f"result.{key}.{name}" for name in result[key])
    names.update(f"result.next_steps.{key}" for step in result["next_steps"] for key in step)
    names.update(f"result.coverage={value}" for value in result["coverage"].values())
    for stage, counters in result["counts"].items():
        names.update(f"result.counts.{stage}.{counter}" for counter in counters)
    names.add(f"result.status={result['status']}")
    return sorted(names)


def collect_public_surface(project_id):
    """Return the names by job. The environment must select a drifted mirror and a MongoDB."""
    surface = {}
    surface["reconcile"] = run_steps(opslib.Reconcile.start(comments=True), ["survey", "history"])
    surface["investigate"] = run_steps(
        opslib.Investigate.start(id=project_id),
        ["survey", "chain", "fields", "children", "history"],
    )
    surface["backfill"] = run_steps(
        opslib.Backfill.start(summary="summary.json"),
        ["check_projects", *(f"apply {name}" for name in BACKFILL_STAGES)],
    )
    repair = opslib.Repair.start(live=True, hide_unpublished=True)
    surface["repair"] = run_steps(
        repair, ["survey", "plan", *(f"apply {name}" for name in KIND_NAMES), "verify"]
    )
    surface["undo"] = run_steps(
        opslib.Undo.start(run_id=repair.folder.path.name, live=True), ["plan", "apply"]
    )
    surface["repush"] = run_steps(
        opslib.Repush.start(kind="comment", live=True, rate=6000), ["survey", "plan", "push"]
    )
    surface["doctor"] = run_steps(
        opslib.Doctor.start(),
        ["check_settings", "check_eagle", "check_mirror", "check_repush", "check_rules"],
    )
    pairings_file = repair.folder.path.parent / "pairings.json"
    surface["shared"] = sorted(list_file_names(Path("summary.json"), pairings_file))
    return surface
