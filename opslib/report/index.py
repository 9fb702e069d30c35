"""index.html: every run in OPSLIB_RUNS, and drift over time."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from opslib.common.redaction import cache_secrets
from opslib.report.charts import render_line_chart
from opslib.report.templating import render_template
from opslib.report.text import (
    format_display_time,
    format_list,
    format_mode,
    format_parameters,
    format_status,
    get_status_style,
)
from opslib.runs.files import write_atomically
from opslib.runs.listing import (
    FINISHED_STATUSES,
    StoredRun,
    find_undone_runs,
    get_scope,
    has_record_filter,
    list_stored_runs,
)
from opslib.runs.result import RunRelation

log = logging.getLogger(__name__)

MAX_LISTED_RUNS = 2000
MAX_CHARTS = 4


@cache_secrets()
def write_index(root: Path, *, quiet: bool = False) -> None:
    """Rewrite index.html. A failure is not raised, and is logged unless `quiet`."""
    path = root / "index.html"
    try:
        runs = list_stored_runs(root)
        page = render_template(
            "index.html.j2",
            updated=format_display_time(datetime.now(UTC)),
            charts=list(_build_charts(runs)),
            rows=list(_build_rows(runs)),
            run_count=len(runs),
        )
        write_atomically(path, page)
    except OSError as error:
        if not quiet:
            log.warning("[opslib] %s was not updated: %s", path, error.strerror)


def _build_rows(runs: list[StoredRun]) -> Iterator[dict[str, object]]:
    later_runs: defaultdict[str, list[tuple[str, StoredRun]]] = defaultdict(list)
    for run in reversed(runs):
        for relation, name in run.result.related_runs.items():
            if label := _format_relation(relation, run):
                later_runs[name].append((label, run))
    undone_runs = find_undone_runs(runs)
    for run in runs[:MAX_LISTED_RUNS]:
        result, status = run.result, run.status
        is_complete = result.drift is not None and "incomplete" not in result.coverage.values()
        undo_label = undone_runs[run.name].label.capitalize() if run.name in undone_runs else None
        yield {
            "run": run,
            "result": result,
            "started": format_display_time(result.started_at),
            "mode": format_mode(result),
            "status": undo_label or format_status(result, status),
            "style": "undone" if undo_label else get_status_style(result, status),
            "drift": f"{result.drift:,}" if is_complete else "",
            "parameters": format_parameters(result, omitted_names=("live",)),
            "later_runs": later_runs[result.run],
        }


def _format_relation(relation: RunRelation, later_run: StoredRun) -> str:
    """Return what `later_run` did with the run that it names, or "" if that is not a follow-up."""
    result = later_run.result
    has_written = result.is_live and later_run.directory.journal_file.exists()
    is_complete = later_run.status == "clean"
    match relation:
        case "plan" if has_written:
            return "Applied by" if later_run.status in FINISHED_STATUSES else "Partly applied by"
        case "plan":
            return "Attempted by" if result.is_live else "Previewed by"
        case "undoes" if has_written:
            return (
                "Undone by" if is_complete and not has_record_filter(result) else "Partly undone by"
            )
        case "undoes":
            return "Undo attempted by" if result.is_live else "Undo planned by"
        case "from_run":
            return "Followed by"
    return ""


def _build_charts(runs: list[StoredRun]) -> Iterator[dict[str, object]]:
    """Yield a chart for each of the scopes that ran last. `runs` has the newest first."""
    runs_by_scope: defaultdict[Hashable, list[StoredRun]] = defaultdict(list)
    for run in runs:
        if run.result.whole and run.result.status in FINISHED_STATUSES:
            runs_by_scope[get_scope(run.result)].append(run)
    for reconciles in [r for r in runs_by_scope.values() if len(r) > 1][:MAX_CHARTS]:
        latest = reconciles[0].result
        mirror = latest.environment.get("mirror", "")
        skipped_kinds = [kind for kind, state in latest.coverage.items() if state != "swept"]
        drift_counts = {run.result.started_at: run.result.drift or 0 for run in reconciles}
        live_run_times = [
            run.result.started_at
            for run in runs
            if run.result.is_live
            and run.result.environment.get("mirror") == mirror
            and run.result.started_at > reconciles[-1].result.started_at
        ]
        yield {
            "title": f"Without {format_list(skipped_kinds)}" if skipped_kinds else "Every kind",
            "mirror": mirror,
            "latest_drift": latest.drift or 0,
            "image": render_line_chart(drift_counts, live_run_times),
        }
