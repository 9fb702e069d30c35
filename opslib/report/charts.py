"""The labels and colours of findings, and the data of bar charts."""

from itertools import cycle

lazy import pandas as pd

from opslib.model.findings import Finding

FINDING_LABELS: dict[str, str] = {
    Finding.LEAK: "Leaked",
    Finding.ACL_MISMATCH: "Wrong access",
    Finding.MISFILED: "Wrong parent",
    Finding.DUPLICATE: "Stored twice",
    Finding.EAGLE_ONLY: "Missing",
    Finding.STALE: "Out of date",
    Finding.PENDING: "Search chunks stale",
    Finding.PLAN_STALE: "Changed since the plan",
    Finding.UNRESOLVED: "No public parent",
    Finding.HELD: "Held on purpose",
    Finding.HIDDEN: "Correctly hidden",
    Finding.TRACK_ONLY: "Only in Track",
}
"""For readers who do not know the findings' names."""

# A finding has one colour everywhere: warm if the public is affected, grey if it is not drift.
_FINDING_COLOURS: dict[str, str] = {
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
_COUNTER_COLOURS = {"unchanged": "#c9cfd6", "skipped": "#939ca6", "errors": "#b3382c"}
_OTHER_COLOURS = ("#2f6a9e", "#e3b23c", "#4f9a82", "#8a63a8", "#e07b39", "#6db1c9")


def build_bar_rows(frame: pd.DataFrame) -> dict[str, object]:
    """Return the legend and the bars. They are drawn in HTML, which fits any width and theme."""
    counts = frame.fillna(0)
    counts = counts.loc[:, counts.any()]
    known_colours, other_colours = _FINDING_COLOURS | _COUNTER_COLOURS, cycle(_OTHER_COLOURS)
    legend = {
        str(name): known_colours.get(str(name)) or next(other_colours) for name in counts.columns
    }
    legend = {FINDING_LABELS.get(name, name): colour for name, colour in legend.items()}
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
