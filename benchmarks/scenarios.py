"""What is measured, and at which sizes."""

from dataclasses import replace
from functools import partial

from benchmarks.harness import ROOT, Scenario, Workload
from benchmarks.mirror import (
    build_all_stale,
    build_in_sync,
    build_just_pushed,
    build_projects_only,
    build_some_stale,
    build_with_id_collision,
)
from tests.support.large_corpus import PRODUCTION, scale_size, skew_partitions

_NO_DELAYS = {"is_rate_limited": False, "eagle_latency": 0, "cosmos_latency": 0}
WORKLOADS = {
    "quick": Workload(scale_size(PRODUCTION, 0.02)),
    "production": Workload(PRODUCTION),
    "skewed": Workload(skew_partitions(PRODUCTION), seed=2, is_rate_limited=False),
    "onefold": Workload(PRODUCTION, store="sqlite", **_NO_DELAYS),
    "tenfold": Workload(scale_size(PRODUCTION, 10), store="sqlite", **_NO_DELAYS),
}


def call_baseline(arguments):
    return ["-m", "benchmarks.baseline", *arguments.split()]


def call_cli(arguments):
    return ["-m", "opslib", *arguments.split()]


def call_floor(arguments):
    return ["-m", "benchmarks.floor", *arguments.split()]


def call_notebook(job, *parameters):
    """Plain papermill on a copy of the job's notebook."""
    options = [text for pair in parameters for text in ("-p", *pair)]
    return ["-m", "papermill", str(ROOT / "notebooks" / f"{job}.ipynb"), "out.ipynb", *options]


def call_python(expression):
    return ["-c", f"import opslib; exit(opslib.{expression}.result.exit_code)"]


build_100_stale = partial(build_some_stale, stale_count=100)
build_50000_stale = partial(build_some_stale, stale_count=50_000)

PAPERMILL = call_floor("papermill")
BACKFILL = call_cli("backfill --live")
RECONCILE = call_cli("reconcile --comments")
APPLY_PLAN = call_cli("repair --plan {run} --live")
FULL_REPAIR = [call_cli("repair"), APPLY_PLAN]
SNAPSHOT = call_cli("snapshot saved.snapshot")
START_SANDBOX = [
    "-c",
    "import pathlib, opslib.cli, opslib.sandbox.environment as module\n"
    "with module.open_snapshot_sandbox(pathlib.Path('saved.snapshot')): pass",
]
WRITE_INDEX = [
    "-c",
    "import pathlib, opslib.report.index as module\nmodule.write_index(pathlib.Path('runs'))",
]


def define_history_scenario(command):
    return Scenario(
        build_100_stale,
        [command],
        setup_commands=[RECONCILE],
        source="mongodb",
        has_year_of_runs=True,
    )


SCENARIOS = {
    "baseline-backfill-first": Scenario(build_projects_only, [call_baseline("backfill")]),
    "baseline-backfill-unchanged": Scenario(build_in_sync, [call_baseline("backfill")]),
    "baseline-reconcile": Scenario(build_in_sync, [call_baseline("reconcile")]),
    "baseline-reconcile-comments": Scenario(build_in_sync, [call_baseline("reconcile --comments")]),
    "baseline-repair": Scenario(
        build_with_id_collision,
        [call_baseline("documents"), call_baseline("backfill commentPeriods,comments")],
    ),
    "floor": Scenario(build_in_sync, [call_floor("--comments"), PAPERMILL], source="mongodb"),
    "floor-nightly": Scenario(build_in_sync, [call_floor(""), PAPERMILL], source="mongodb"),
    "floor-papermill": Scenario(build_in_sync, [PAPERMILL], source="mongodb"),
    "reconcile-comments-python": Scenario(
        build_in_sync, [call_python("Reconcile.run(comments=True)")], source="mongodb"
    ),
    "reconcile-comments-notebook": Scenario(
        build_in_sync, [call_notebook("reconcile", ("comments", "True"))], source="mongodb"
    ),
    "investigate-document": Scenario(
        build_in_sync, [call_cli("investigate {document}")], source="mongodb"
    ),
    "takedown-document": Scenario(
        build_in_sync, [call_cli("takedown {document} --ticket 1 --live")], source="mongodb"
    ),
    "takedown-document-python": Scenario(
        build_in_sync,
        [call_python("Takedown.run(record_id='{document}', ticket='1', live=True)")],
        source="mongodb",
    ),
    "takedown-period": Scenario(
        build_in_sync,
        [call_cli("takedown {largest_period} --ticket 1 --live")],
        [3],
        source="mongodb",
    ),
    "backfill-first": Scenario(build_projects_only, [BACKFILL]),
    "backfill-first-python": Scenario(
        build_projects_only, [call_python("Backfill.run(live=True)")]
    ),
    "backfill-unchanged": Scenario(build_in_sync, [BACKFILL]),
    "reconcile": Scenario(build_in_sync, [call_cli("reconcile")]),
    "reconcile-comments": Scenario(build_in_sync, [RECONCILE]),
    "reconcile-drifted": Scenario(build_all_stale, [RECONCILE], [3]),
    "repair": Scenario(
        build_with_id_collision, [call_cli("repair --live --project {notification}")]
    ),
    "repair-drifted": Scenario(build_all_stale, FULL_REPAIR, [0, 3]),
    "repair-scattered": Scenario(
        build_100_stale, [call_cli("repair --from-run {run}"), APPLY_PLAN], [0], [RECONCILE]
    ),
    "repair-scattered-by-scan": Scenario(
        build_100_stale, [call_cli("repair"), call_cli("repair --live")], [0, 3]
    ),
    "investigate": Scenario(build_in_sync, [call_cli("investigate {largest_period}")]),
    "investigate-project": Scenario(build_in_sync, [call_cli("investigate {largest_project}")]),
    "undo": Scenario(build_projects_only, [call_cli("undo {run} --live")], [3], [BACKFILL]),
    "undo-drifted": Scenario(
        build_all_stale, [call_cli("undo {run} --live --allow-widen")], [0], FULL_REPAIR
    ),
    "doctor": Scenario(build_just_pushed, [call_cli("doctor")]),
    "snapshot": Scenario(build_in_sync, [SNAPSHOT]),
    "snapshot-sandbox": Scenario(build_in_sync, [START_SANDBOX], [0], [SNAPSHOT], "mongodb"),
    "report-50000": Scenario(build_50000_stale, [RECONCILE], [3], source="mongodb"),
    "report-50000-python": Scenario(
        build_50000_stale, [call_python("Reconcile.run(comments=True)")], [3], source="mongodb"
    ),
    "runs-history": define_history_scenario(call_cli("runs history {largest_period}")),
    "runs-verify": define_history_scenario(call_cli("runs verify")),
    "runs-index": define_history_scenario(WRITE_INDEX),
}
_MONGODB = ["reconcile", "reconcile-comments", "reconcile-drifted", "repair-scattered", "snapshot"]
SCENARIOS |= {f"{name}-mongodb": replace(SCENARIOS[name], source="mongodb") for name in _MONGODB}

_MAIN = ["backfill-first", "backfill-unchanged", "reconcile", "reconcile-comments", "repair"]
_COMPARED = [
    *_MAIN,
    *("floor", "floor-nightly", "floor-papermill", "investigate-document", "takedown-document"),
    *("repair-scattered", "repair-scattered-by-scan", "snapshot", "snapshot-sandbox"),
    *(f"{name}-mongodb" for name in _MONGODB),
    *(f"baseline-{name}" for name in _MAIN),
]
_GROWTH = [
    *("backfill-first", "backfill-unchanged", "reconcile-comments", "reconcile-drifted"),
    *("repair-drifted", "undo-drifted"),
]
DEFAULT_SCENARIOS = {
    "quick": _COMPARED,
    "production": _COMPARED,
    "skewed": [
        name
        for name in SCENARIOS
        if not name.startswith(("baseline-", "floor", "snapshot", "repair-scattered"))
    ],
    "onefold": _GROWTH,
    "tenfold": _GROWTH,
}
"""By size: the scenarios that run unless others are named."""
