"""Bar charts as HTML, and line charts as SVG. No user configuration can affect them."""

import math
from base64 import b64encode
from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta
from itertools import cycle

lazy import pandas as pd

from opslib.model.findings import Finding
from opslib.report.templating import render_template
from opslib.report.text import FINDING_LABELS

# A finding has one color everywhere: warm if the public is affected, grey if it is not drift.
_FINDING_COLORS: dict[str, str] = {
    Finding.LEAK: "#b3382c",
    Finding.ACL_MISMATCH: "#e07b39",
    Finding.MISFILED: "#e3b23c",
    Finding.DUPLICATE: "#8a63a8",
    Finding.EAGLE_ONLY: "#2f6a9e",
    Finding.STALE: "#6db1c9",
    Finding.PENDING: "#4f9a82",
    Finding.PLAN_STALE: "#a8864f",
    Finding.UNRESOLVED: "#6f7a86",
    Finding.HELD: "#939ca6",
    Finding.HIDDEN: "#b9c0c8",
    Finding.TRACK_ONLY: "#d8dce1",
}
_COUNTER_COLORS = {"unchanged": "#c9cfd6", "skipped": "#939ca6", "errors": "#b3382c"}
_OTHER_COLORS = ("#2f6a9e", "#e3b23c", "#4f9a82", "#8a63a8", "#e07b39", "#6db1c9")

_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 1040, 14, 150
_MAX_POINTS_WITH_DOTS = 60
_TIME_TICK_COUNT = 5


def build_bar_rows(frame: pd.DataFrame) -> dict[str, object]:
    """Return the legend and the bars. They are drawn in HTML, which fits any width and theme."""
    counts = frame.fillna(0)
    counts = counts.loc[:, counts.any()]
    known_colors, other_colors = _FINDING_COLORS | _COUNTER_COLORS, cycle(_OTHER_COLORS)
    legend = {
        str(name): known_colors.get(str(name)) or next(other_colors) for name in counts.columns
    }
    legend = {FINDING_LABELS.get(name, name): color for name, color in legend.items()}
    counts = counts.rename(columns=FINDING_LABELS)
    max_total = max(counts.sum(axis="columns"), default=0)
    bars = [
        {
            "label": str(label),
            "total": row.sum(),
            "segments": [
                {"name": str(name), "count": count, "percent": 100 * count / max_total}
                for name, count in row.items()
                if count
            ],
        }
        for label, row in counts.iterrows()
    ]
    return {"legend": legend, "bars": bars}


def render_line_chart(counts: Mapping[datetime, int], markers: Collection[datetime] = ()) -> str:
    """Return a data URL of the chart. Each of `markers` is drawn as a vertical line."""
    timestamps = [*counts, *markers] or [datetime.now(UTC)]
    start, span = min(timestamps), max(timestamps) - min(timestamps)
    step = _compute_tick_step(max(counts.values(), default=0))
    top_count = step * max(1, math.ceil(max(counts.values(), default=0) / step))

    def compute_x(timestamp: datetime) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * ((timestamp - start) / span if span else 0.5), 1)

    def compute_y(count: int) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * count / top_count, 1)

    ticks = (start + span * index / (_TIME_TICK_COUNT - 1) for index in range(_TIME_TICK_COUNT))
    time_format = _select_time_format(span)
    image = render_template(
        "line_chart.svg.j2",
        frame={"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM},
        points=[(compute_x(time), compute_y(count)) for time, count in sorted(counts.items())],
        has_dots=len(counts) <= _MAX_POINTS_WITH_DOTS,
        markers=sorted({compute_x(marker) for marker in markers}),
        count_ticks={count: compute_y(count) for count in range(0, top_count + 1, step)},
        time_ticks={f"{tick.astimezone(UTC):{time_format}}": compute_x(tick) for tick in ticks},
    )
    return "data:image/svg+xml;base64," + b64encode(image.encode()).decode()


def _compute_tick_step(max_count: int) -> int:
    """Return the lowest step of 1, 2 or 5 times a power of ten that gives at most 4 intervals."""
    steps = (factor * 10**power for power in range(len(str(max_count))) for factor in (1, 2, 5))
    return int(next(step for step in steps if step * 4 >= max_count))


def _select_time_format(span: timedelta) -> str:
    if span >= timedelta(days=_TIME_TICK_COUNT):
        return "%Y-%m-%d"
    return "%b %d %H:%M" if span >= timedelta(minutes=_TIME_TICK_COUNT) else "%b %d %H:%M:%S"
