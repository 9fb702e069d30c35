"""Formats saved results as the comparisons in docs/development/performance.md."""

import math

from opslib.settings import MirrorSettings

UNITS_PER_SECOND = MirrorSettings.model_fields["opslib_ru_per_second"].default
_SINGLE_ROW_PARTITIONS = ("updates", "notifications")


def get_seconds(result):
    return result["wallSeconds"]


def get_cpu_seconds(result):
    return result["cpuSeconds"]


def get_mongod_cpu_seconds(result):
    return round(result["eagle"]["cpuSeconds"], 2)


def count_eagle_requests(result):
    return result["eagle"]["requests"]


def count_comment_requests(result):
    return result["eagle"]["commentRequests"]


def count_cosmos_requests(result):
    return result["cosmos"].get("requests", 0)


def count_batchable_requests(result):
    containers = result["cosmos"].get("containers", {})
    excluded = sum(c["requests"] for n, c in containers.items() if n in _SINGLE_ROW_PARTITIONS)
    return count_cosmos_requests(result) - excluded


COMPARISONS = (
    ("backfill-first", "baseline-backfill-first", count_comment_requests, 10),
    ("backfill-first", "baseline-backfill-first", count_batchable_requests, 50),
    ("backfill-first", "baseline-backfill-first", get_seconds, 20),
    ("backfill-unchanged", "baseline-backfill-unchanged", get_seconds, 40),
    ("reconcile-comments", "baseline-reconcile-comments", get_seconds, 3),
    ("reconcile", "baseline-reconcile", count_eagle_requests, 1),
    ("reconcile", "baseline-reconcile", count_cosmos_requests, 5),
    ("repair", "baseline-repair", get_seconds, 100),
    ("reconcile-comments-mongodb", "baseline-reconcile-comments", get_seconds, 60),
    ("reconcile-mongodb", "baseline-reconcile", get_seconds, 30),
    ("floor", "reconcile-comments-mongodb", get_seconds, 1.4),
    ("floor-nightly", "reconcile-mongodb", get_mongod_cpu_seconds, 3),
    ("floor-papermill", "investigate-document", get_seconds, 1.3),
    ("floor-papermill", "takedown-document", get_seconds, 1.3),
    ("reconcile-comments-mongodb", "reconcile-drifted-mongodb", get_cpu_seconds, 2.5),
    ("repair-scattered", "repair-scattered-by-scan", get_seconds, 20),
    ("snapshot", "reconcile-comments", get_seconds, 0.5),
    ("snapshot-mongodb", "reconcile-comments-mongodb", get_seconds, 0.5),
    ("snapshot-sandbox", "reconcile-comments-mongodb", get_seconds, 0.5),
)
"""A scenario, its reference, the metric, and the target for the reference's value over its own.

Where the scenario is a floor or a clean run, the target is a maximum.
"""


def format_comparisons(results):
    """Yield a line for each comparison whose two results are in `results`."""
    for name, reference_name, get_metric, target in COMPARISONS:
        if name in results and reference_name in results and (value := get_metric(results[name])):
            reference = get_metric(results[reference_name])
            metric = get_metric.__name__.partition("_")[2].replace("_", " ")
            yield (
                f"{name}, {metric}: {value:,} against {reference:,} for {reference_name} "
                f"({reference / value:.1f}x, target {target}x)"
            )


def format_summary(name, result):
    request_count, cosmos = count_eagle_requests(result), result["cosmos"]
    line = (
        f"{name}: {result['wallSeconds']} s, {result['cpuSeconds']} s of CPU, "
        f"{result['peakMegabytes']} MB, a report of {result['reportMegabytes']} MB, "
    )
    if result["source"] == "mongodb":
        line += f"{request_count} MongoDB queries ({result['eagle']['cpuSeconds']:.1f} s of CPU)"
    else:
        line += f"{request_count} eagle-api requests"
        floor_seconds = 60 * (math.ceil(request_count / 200) - 1)
        if result["workload"]["is_rate_limited"] and floor_seconds > 0:
            line += f" ({result['wallSeconds'] / floor_seconds:.2f}x the rate limit's floor)"
    if not cosmos:
        return line
    units = estimate_request_units(cosmos)
    write_count = _sum_counters(cosmos, "rowsCreated", "rowsReplaced", "rowsDeleted")
    return (
        f"{line}, {cosmos['requests']} Cosmos requests, {write_count} rows written, an estimated "
        f"{units:,.0f} RU ({units / UNITS_PER_SECOND:.0f} s of the budget)"
    )


def estimate_request_units(cosmos):
    """Price the test server's counters at published costs: see the performance page."""
    unit_costs = {
        "bytesCreated": 5.5 / 1024,
        "bytesReplaced": 11 / 1024,
        "rowsDeleted": 5.5,
        "pointReads": 1,
        "queries": 2.8,
        "rowsRead": 0.07,
    }
    return sum(cost * _sum_counters(cosmos, counter) for counter, cost in unit_costs.items())


def _sum_counters(cosmos, *counters):
    return sum(container[name] for container in cosmos["containers"].values() for name in counters)
