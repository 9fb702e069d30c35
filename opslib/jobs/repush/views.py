"""The tables, summary lines and result message of a repush."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from opslib.eagle.mongo.push_payloads import ENRICHED_FIELDS
from opslib.jobs.repush.selection import RepushFinding, RepushKindState
from opslib.report.elements import CodeBlock, Metrics, Table, View, ViewElement
from opslib.report.text import format_duration, format_list
from opslib.runs.tables import create_findings_frame

_MAX_SUMMARY_IDS = 5
_COUNTER_DESCRIPTIONS = frozendict(
    stale="ignored as stale, since DEMI has a newer push",
    sealed="ignored as sealed",
    ignored="ignored, since DEMI owns the row",
    failed="not accepted",
    held="excluded",
    notInMongo="not in MongoDB",
)


def format_counts_line(state: RepushKindState, *, live: bool) -> str:
    counters = state.build_counters(live=live)
    return f"[repush] {state.push_kind}: {' '.join(f'{k}={v}' for k, v in counters.items())}"


def format_summary(states: Sequence[RepushKindState], *, live: bool) -> list[str]:
    lines = [format_counts_line(state, live=live) for state in states]
    for state in states:
        prefix = f"[repush] {state.push_kind}"
        if not live and state.push_kind in ENRICHED_FIELDS:
            lines.append(f"{prefix} enrichment adds: {', '.join(ENRICHED_FIELDS[state.push_kind])}")
        ids_by_label = {
            "failed": sorted(state.failures),
            "excluded": sorted(state.exclusions),
            "not in MongoDB": sorted(state.missing_ids),
            "with no read, so not public in DEMI": sorted(state.ids_without_acl),
        }
        for label, ids in ids_by_label.items():
            if ids:
                omitted_count = len(ids) - _MAX_SUMMARY_IDS
                suffix = f" and {omitted_count:,} more in findings.csv" if omitted_count > 0 else ""
                lines.append(f"{prefix} {label}: {', '.join(ids[:_MAX_SUMMARY_IDS])}{suffix}")
    return lines


def describe_counters(
    states: Sequence[RepushKindState], *, live: bool, rate: float
) -> Iterator[str]:
    """Yield a sentence on the records that were not accepted, and one on a dry run's duration."""
    totals: Counter[str] = Counter()
    for state in states:
        totals.update(state.build_counters(live=live))
    if clauses := [
        f"{totals[c]:,} {text}" for c, text in _COUNTER_DESCRIPTIONS.items() if totals[c]
    ]:
        yield f"Not pushed: {'; '.join(clauses)}."
    if keys := [key for state in states for key in state.unconfirmed_ids]:
        yield f"Not confirmed as written: {format_list(keys, at_most=_MAX_SUMMARY_IDS)}."
    if totals["would-push"]:
        yield format_estimate(states, rate)


def format_estimate(states: Sequence[RepushKindState], rate: float) -> str:
    """Return a sentence with the time that the queues take at `rate` requests a minute."""
    seconds = math.ceil(sum(len(state.queue) for state in states) * 60 / rate)
    duration = format_duration(seconds if seconds < 60 else math.ceil(seconds / 60) * 60)
    return f"At {rate:g} a minute the live run takes {duration}, or more if DEMI is slow."


def build_survey_view(states: Sequence[RepushKindState], notes: Sequence[str]) -> View:
    rows = [(s.push_kind, len(s.queue), s.retry_count, len(s.missing_ids)) for s in states]
    frame = pd.DataFrame(rows, columns=["kind", "selected", "of those, retries", "not in MongoDB"])
    return View(
        Table("Selected", frame),
        *notes,
        *_build_findings_table("Not in MongoDB", states, RepushFinding.NOT_IN_MONGO),
    )


def build_plan_view(states: Sequence[RepushKindState], rate: float) -> View:
    enriched_fields = [
        (state.push_kind, field, description)
        for state in states
        for field, description in ENRICHED_FIELDS.get(state.push_kind, {}).items()
    ]
    metrics = {
        "to push": sum(len(state.queue) for state in states),
        "excluded": sum(len(state.exclusions) for state in states),
        "over the limit": sum(state.over_limit_count for state in states),
    }
    return View(
        Metrics(metrics),
        format_estimate(states, rate),
        *_build_findings_table("Held back", states, RepushFinding.EXCLUDED),
        *_build_findings_table("Without a read", states, RepushFinding.NO_ACL),
        Table(
            "Fields that enrichment adds",
            pd.DataFrame(enriched_fields, columns=["kind", "field", "is"]),
        ),
    )


def build_push_view(states: Sequence[RepushKindState], *, live: bool) -> View:
    counters = CodeBlock("\n".join(format_counts_line(state, live=live) for state in states))
    if not live:
        return View("Dry run: nothing was sent.", counters)
    rows = [
        (record_id, state.kind.name, result.status)
        for state in states
        for record_id, result in sorted(state.results.items())
    ]
    sent = pd.DataFrame(rows, columns=["id", "kind", "status"])
    return View(
        counters,
        *_build_findings_table("Not accepted", states, RepushFinding.NOT_ACCEPTED),
        Table("Sent", sent, "pushes.csv has every id, with the time of its response."),
    )


def _build_findings_table(
    title: str, states: Sequence[RepushKindState], finding: RepushFinding
) -> list[ViewElement]:
    rows = [row for state in states for row in state.iterate_findings() if row.finding == finding]
    frame = create_findings_frame(rows)[["id", "kind", "name", "detail"]]
    return [Table(title, frame)] if rows else []
