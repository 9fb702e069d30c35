"""The doctor's tables, summary lines and findings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import pandas as pd

from opslib.jobs.doctor.checks import Check, CheckResult, CheckState
from opslib.jobs.doctor.conformance import RuleConformance
from opslib.model.kinds import Kind
from opslib.report.elements import Table, View, ViewElement
from opslib.report.text import format_count
from opslib.runs.tables import FindingRow

MISMATCH_FINDING = "ruleMismatch"

type OwnedCounts = dict[Kind, Counter[str]]
"""By kind, then by owner: `demi` or `engage`."""

_MAX_SUMMARY_FIELDS = 6
_STATE_LABELS = frozendict(
    {
        CheckState.PROBLEM: "✗ PROBLEM",
        CheckState.WARNING: "! warning",
        CheckState.SKIPPED: "skipped",
        CheckState.OK: "ok",
    }
)
"""In the order of the table's rows."""
_CHECK_TITLES = frozendict(
    {
        Check.SOURCE_SETTINGS: "Eagle's settings",
        Check.MIRROR_SETTINGS: "the mirror's settings",
        Check.SOURCE: "Eagle",
        Check.DATASET: "Eagle's {}",
        Check.RATE_LIMIT: "rate limit",
        Check.CLOCK: "clock",
        Check.MIRROR_CONNECTION: "connection",
        Check.CONTAINER: "{}",
        Check.PROJECT_COVERAGE: "same environment",
        Check.MIRROR_PAIRING: "the mirror's pairing",
        Check.MONGODB: "MongoDB",
        Check.GATEWAY: "gateway",
        Check.PUBLIC_SITE: "the public site",
        Check.GATEWAY_PAIRING: "the gateway's pairing",
        Check.RULES: "rules {}",
    }
)


def format_check_title(result: CheckResult) -> str:
    return _CHECK_TITLES[result.check].format(result.subject).strip()


class ChecksView(View):
    """`results` are the typed results of the step's checks."""

    def __init__(self, results: Sequence[CheckResult], *parts: ViewElement) -> None:
        self.results = list(results)
        state_counts = Counter(result.state for result in results)
        title = "Checks: " + ", ".join(f"{count} {state}" for state, count in state_counts.items())
        rows = [
            (format_check_title(r), _STATE_LABELS[r.state], r.detail)
            for r in sorted(results, key=lambda r: list(_STATE_LABELS).index(r.state))
        ]
        table = Table(title, pd.DataFrame(rows, columns=["check", "result", "detail"]))
        super().__init__(*parts, *([table] if results else []))


def iterate_conformance_tables(conformances: Sequence[RuleConformance]) -> Iterator[Table]:
    if conformances:
        by_kind = pd.DataFrame({"kind": c.kind.name, **c.build_counters()} for c in conformances)
        note = "The rows that DEMI's push wrote most recently, and that nothing has changed since."
        yield Table("Agreement by kind", by_kind, note)
    if field_rows := [
        row for conformance in conformances for row in _iterate_field_rows(conformance)
    ]:
        by_field = pd.DataFrame(field_rows).sort_values("differ", ascending=False, kind="stable")
        yield Table("Agreement by field", by_field.reset_index(drop=True))
    if rows := [
        (conformance.kind.name, row_id, diff.field, _format_time(push_time), diff.demi, diff.eagle)
        for conformance in conformances
        for row_id, push_time, diff in conformance.mismatches
    ]:
        frame = pd.DataFrame(rows, columns=["kind", "id", "field", "pushed", "DEMI", "our rules"])
        yield Table("Disagreements", frame, "Free text is masked, or shown only as its length.")


def iterate_ownership_tables(owned_counts: OwnedCounts) -> Iterator[Table]:
    if rows := [(k.name, counts["demi"], counts["engage"]) for k, counts in owned_counts.items()]:
        yield Table("Rows that DEMI owns", pd.DataFrame(rows, columns=["kind", "DEMI", "ENGAGE"]))


def iterate_findings(conformance: RuleConformance) -> Iterator[FindingRow]:
    for row_id, field_diffs in conformance.group_field_diffs().items():
        detail = ", ".join(diff.field for diff in field_diffs)
        yield FindingRow(row_id, conformance.kind.name, MISMATCH_FINDING, detail=detail)


def describe_rules(conformances: Sequence[RuleConformance]) -> str:
    tested_count = sum(conformance.row_count for conformance in conformances)
    differing_count = sum(len(conformance.group_field_diffs()) for conformance in conformances)
    tested_rows = format_count(tested_count, "pushed row")
    if differing_count:
        return f"The rules disagree with DEMI on {differing_count:,} of {tested_rows}."
    if tested_count:
        return f"The rules agree with DEMI on the {tested_rows} tested."
    return "No rule was tested, because no recently pushed row was read."


def format_summary(
    results: Sequence[CheckResult],
    conformances: Sequence[RuleConformance],
    owned_counts: OwnedCounts,
) -> list[str]:
    """Return the summary lines, problems first, because a long summary is truncated."""
    state_counts = Counter(result.state for result in results)
    lines = ["checks: " + " ".join(f"{state}={state_counts[state]}" for state in CheckState)]
    lines += (
        f"{state}: {format_check_title(result)}: {result.detail}"
        for state in (CheckState.PROBLEM, CheckState.WARNING, CheckState.SKIPPED)
        for result in results
        if result.state is state
    )
    if owned_counts:
        owned = " ".join(f"{kind.name}={counts.total()}" for kind, counts in owned_counts.items())
        lines.append(f"owned by DEMI or ENGAGE: {owned}")
    lines += (
        _format_conformance(conformance) for conformance in conformances if conformance.row_count
    )
    return [f"[doctor] {line}" for line in lines]


def _iterate_field_rows(conformance: RuleConformance) -> Iterator[dict[str, object]]:
    mismatch_counts = conformance.mismatch_counts
    for field, tested_count in conformance.tested_counts.items():
        times = (m.push_time for m in conformance.mismatches if m.field_diff.field == field)
        yield {
            "kind": conformance.kind.name,
            "field": field,
            "agree": tested_count - mismatch_counts[field],
            "differ": mismatch_counts[field],
            "last agreed": _format_time(conformance.last_match_times.get(field)),
            "last differed": _format_time(max(times, default=None)),
        }


def _format_conformance(conformance: RuleConformance) -> str:
    counters = " ".join(f"{name}={count}" for name, count in conformance.build_counters().items())
    fields = [field for field, _ in conformance.mismatch_counts.most_common()]
    if len(fields) > _MAX_SUMMARY_FIELDS:
        fields = [*fields[:_MAX_SUMMARY_FIELDS], "..."]
    return f"{conformance.kind.name}: {counters}" + (f" ({', '.join(fields)})" if fields else "")


def _format_time(epoch_seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(epoch_seconds, UTC):%Y-%m-%d %H:%M}" if epoch_seconds else ""
