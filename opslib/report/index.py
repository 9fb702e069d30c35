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
from opslib.runs.listing import FINISHED_STATUSES, StoredRun, get_scope, list_stored_runs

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
            rows=[_build_row(run) for run in runs[:MAX_LISTED_RUNS]],
            run_count=len(runs),
        )
        write_atomically(path, page)
    except OSError as error:
        if not quiet:
            log.warning("[opslib] %s was not updated: %s", path, error.strerror)


def _build_row(run: StoredRun) -> dict[str, object]:
    result, status = run.result, run.status
    is_complete = result.drift is not None and "incomplete" not in result.coverage.values()
    return {
        "name": run.name,
        "result": result,
        "started": format_display_time(result.started_at),
        "mode": format_mode(result),
        "status": format_status(result, status),
        "style": get_status_style(result, status),
        "drift": f"{result.drift:,}" if is_complete else "",
        "parameters": format_parameters(result, omitted_names=("live",)),
        "has_report": run.directory.report_file.exists(),
    }


def _build_charts(runs: list[StoredRun]) -> Iterator[dict[str, object]]:
    """Yield a chart for each of the scopes that ran last. `runs` has the newest first."""
    runs_by_scope: defaultdict[Hashable, list[StoredRun]] = defaultdict(list)
    for run in runs:
        if run.result.whole and run.result.status in FINISHED_STATUSES:
            runs_by_scope[get_scope(run.result)].append(run)
    for reconciles in list(runs_by_scope.values())[:MAX_CHARTS]:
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
