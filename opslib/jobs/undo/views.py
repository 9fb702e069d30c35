"""The tables and findings of an undo: what it restores, and what it skips."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

import pandas as pd

from opslib.jobs.undo.items import Placements, UndoItem, UndoSkipReason
from opslib.report.elements import CodeBlock, Metrics, Table, View, ViewElement
from opslib.report.record_tables import UNDO_HEADINGS
from opslib.report.views import build_diff_elements
from opslib.runs.listing import StoredRun, find_undone_runs
from opslib.runs.tables import DiffSpool, FindingRow, create_findings_frame

SKIP_DESCRIPTIONS = frozendict(
    {
        UndoSkipReason.MODIFIED_SINCE_RUN: "it has changed since the run",
        UndoSkipReason.WIDENS_ACCESS: "restoring it would widen access",
        UndoSkipReason.REVEALS_AUTHOR: "restoring it would reveal an author",
        UndoSkipReason.REPUBLISHES_TEXT: "restoring it would publish text that Eagle has removed",
        UndoSkipReason.MAY_SEND_EMAIL: "without a notify claim, DEMI could email subscribers",
        UndoSkipReason.WIDER_THAN_PARENT: "it would be wider than its parent now allows",
        UndoSkipReason.PARENT_MISSING: "its original parent is not in the mirror",
        UndoSkipReason.HAS_CHILDREN: "its children would lose their parent",
        UndoSkipReason.CHILD_CONFLICT: "its children would be inconsistent with it",
        UndoSkipReason.PARENT_SKIPPED: "its comment period is not undone",
        UndoSkipReason.WRITE_CONFLICT: "every write attempt conflicted with another writer",
        UndoSkipReason.WRITE_REJECTED: "the write failed",
        UndoSkipReason.STOPPED: "the run stopped before it was written",
    }
)

_MAX_LISTED_RUNS = 15
_REASON_COLUMN = "why it is left"


class _DiffsView(View):
    def __init__(self, spool: DiffSpool, *parts: ViewElement) -> None:
        self._spool = spool
        super().__init__(*parts)

    @property
    def diffs(self) -> pd.DataFrame:
        """A row for each restored field: `eagle` is the value to write, `demi` the stored one."""
        return self._spool.frame


class UndoPlanView(_DiffsView):
    """`changes` has a row for each write, and `left` one for each skipped record."""

    def __init__(self, items: Collection[UndoItem], spool: DiffSpool) -> None:
        undone = sorted(
            (item for item in items if item.is_undone),
            key=lambda item: (item.is_public == item.will_be_public, item.is_public),
        )
        self.changes = pd.DataFrame(
            [(_format_visibility(i), i.action, i.kind.name, i.name, i.key) for i in undone],
            columns=["visibility", "action", "kind", "name", "id"],
            dtype=str,
        )
        self.left = _build_skipped_frame(items)
        published_count, hidden_count = count_visibility_changes(undone)
        metrics = {
            "Become public": published_count,
            "Stop being public": hidden_count,
            "Other writes": len(undone) - published_count - hidden_count,
            "Already restored": len(items) - len(undone) - len(self.left),
            "Skipped": len(self.left),
        }
        super().__init__(
            spool,
            Metrics(metrics, alarms=["Become public"], is_repeated=True),
            *([Table("What goes back", self.changes, is_repeated=True)] if undone else []),
            *build_diff_elements(spool, headings=UNDO_HEADINGS),
            *_build_skipped_tables(self.left),
        )


class UndoResultView(_DiffsView):
    """Each kind's counters. `left` has a row, and `skip_reasons` an entry, per skipped record."""

    def __init__(self, lines: list[str], items: Collection[UndoItem], spool: DiffSpool) -> None:
        self.left = _build_skipped_frame(items)
        self.skip_reasons = {item.key: item.skip_reason for item in items if item.skip_reason}
        super().__init__(spool, CodeBlock("\n".join(lines)), *_build_skipped_tables(self.left))


def build_runs_view(runs: Sequence[StoredRun]) -> View:
    undone_runs = find_undone_runs(runs)
    rows = [
        (
            run.directory.path.name,
            undone_runs[run.name].label if run.name in undone_runs else run.status,
            run.result.operator,
            run.result.write_count,
            run.result.environment.get("mirror", ""),
            run.result.verdict,
        )
        for run in runs
    ]
    columns = ["run_id", "status", "operator", "writes", "mirror", "result"]
    note = "The newest first. Set run_id to one of them, and start again."
    return View(Table("Live runs", pd.DataFrame(rows, columns=columns), note))


def format_run_lines(runs: Sequence[StoredRun]) -> list[str]:
    return [
        f"[undo] {run.directory.path.name} {run.status} written={run.result.write_count}"
        for run in runs[:_MAX_LISTED_RUNS]
    ]


def count_visibility_changes(items: Iterable[UndoItem]) -> tuple[int, int]:
    """Return how many of the undone `items` become public, and how many stop being public."""
    counts = Counter((item.is_public, item.will_be_public) for item in items if item.is_undone)
    return counts[False, True], counts[True, False]


def count_items(items: Iterable[UndoItem]) -> dict[str, dict[str, int]]:
    """Return the counters by kind. In a dry run, `written` counts the planned writes."""
    counts: dict[str, dict[str, int]] = {}
    for item in items:
        counters = counts.setdefault(item.kind.name, {"written": 0, "already": 0, "left": 0})
        counters["left" if item.skip_reason else "written" if item.action else "already"] += 1
    return counts


def build_undo_findings(items: Collection[UndoItem]) -> pd.DataFrame:
    """Return a row for each skipped record, then one for each restored record."""
    skipped = (item for item in items if item.skip_reason)
    undone = (item for item in items if item.is_undone)
    return create_findings_frame(map(_build_finding_row, chain(skipped, undone)))


def _build_finding_row(item: UndoItem) -> FindingRow:
    placements = (*item.current, *item.target) if item.kind.parents else ()
    parent_id = placements[0].parent_id if placements else ""
    return FindingRow(
        id=item.key,
        kind=item.kind.name,
        finding="left" if item.skip_reason else "undo",
        name=item.name,
        parent=parent_id,
        detail=_describe_skip(item) if item.skip_reason else _format_visibility(item),
        action="" if item.skip_reason else f"{'done:' if item.is_done else 'would'} {item.action}",
        parent_id=parent_id,
        visibility="" if item.skip_reason else _format_visibility(item),
        demi_access=_format_level(item.current),
        expected_access=_format_level(item.target),
    )


def _format_level(placements: Placements) -> str:
    return str(max(placement.level for placement in placements)) if placements else ""


def _format_visibility(item: UndoItem) -> str:
    if item.is_public == item.will_be_public:
        return ""
    return "stops being public" if item.is_public else "becomes public"


def _describe_skip(item: UndoItem) -> str:
    description = SKIP_DESCRIPTIONS[item.skip_reason] if item.skip_reason else ""
    return f"{description}: {item.error_message}" if item.error_message else description


def _build_skipped_frame(items: Iterable[UndoItem]) -> pd.DataFrame:
    rows = [(i.kind.name, i.name, i.key, _describe_skip(i)) for i in items if i.skip_reason]
    return pd.DataFrame(rows, columns=["kind", "name", "id", _REASON_COLUMN], dtype=str)


def _build_skipped_tables(skipped: pd.DataFrame) -> list[ViewElement]:
    if skipped.empty:
        return []
    totals = skipped.groupby(["kind", _REASON_COLUMN], sort=False).size().reset_index(name="rows")
    return [Table("Why rows are left", totals), Table("What is left", skipped, is_repeated=True)]
