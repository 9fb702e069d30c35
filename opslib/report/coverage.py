"""The sentences that keep a count from reading as if it covered the whole mirror."""

from collections.abc import Mapping

from opslib.report.text import format_list
from opslib.runs.result import Coverage


def format_coverage_gaps(coverage: Mapping[str, Coverage]) -> str:
    """Name the kinds that are `incomplete` or `skipped`, or return "" if there are none."""
    templates = {
        "incomplete": "Not read in full: {}. There may be more.",
        "skipped": "Not compared: {}.",
    }
    return " ".join(
        template.format(format_list(names))
        for state, template in templates.items()
        if (names := [name for name in coverage if coverage[name] == state])
    )
