"""How a run ends: one pure function of what it knows about the mirror, and of its error."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from opslib.common.redaction import sanitize_text
from opslib.errors import NotCleanError, OpsError
from opslib.model.comparison import VisibilityChange
from opslib.model.kinds import Kind
from opslib.report.text import format_count, format_kind_counts, format_list
from opslib.runs.result import (
    MAX_LISTED_LEAKS,
    Coverage,
    FindingChanges,
    Result,
    RunRelation,
    Status,
)

_VERBS = frozendict(
    backfill=("write", "Wrote"),
    repair=("repair", "Repaired"),
    repush=("push", "Pushed"),
    undo=("undo", "Undid"),
)
_VISIBILITY_CLAUSES = frozendict(
    {
        VisibilityChange.HIDDEN: ("hides {} from the public", "hid {} from the public"),
        VisibilityChange.PUBLISHED: ("makes {} public", "made {} public"),
        VisibilityChange.AUTHOR_SHOWN: ("shows the author of {}", "showed the author of {}"),
    }
)


class RecordState(NamedTuple):
    """What any job knows about one record, at the moment when it is asked."""

    kind: Kind
    key: str
    is_written: bool = False
    """In a dry run: whether it would be written."""
    visibility: VisibilityChange | None = None
    """What that write changes for the public."""
    is_unresolved: bool = False
    """Whether it needs attention. In a dry run: whether it still would after the writes."""
    is_drift: bool = False
    is_leak: bool = False
    is_possible_redaction: bool = False


@dataclass(frozen=True, kw_only=True)
class RunState:
    """The facts that a job has established so far. It contains no judgement of the run."""

    records: Sequence[RecordState] = ()
    compared_count: int | None = None
    """The number of records that it compared, or None unless its comparison is complete."""
    coverage: Mapping[str, Coverage] = frozendict()
    problem: OpsError | None = None
    """A failure that did not stop the steps, such as a kind that could not be read."""
    description: str = ""
    """What a job that explains or checks has found. It replaces the count of drifted records."""
    notes: Sequence[str] = ()
    """Further sentences of the message. Empty ones are omitted."""
    summary: Sequence[str] = ()
    counts: Mapping[str, Mapping[str, int]] = frozendict()
    finding_counts: Mapping[str, Mapping[str, int]] = frozendict()
    causes: Sequence[str] = ()
    fixed_causes: Sequence[str] = ()
    changes: FindingChanges | None = None
    is_full_scan: bool = False
    related_runs: Mapping[RunRelation, str] = frozendict()


class Outcome(NamedTuple):
    status: Status
    exit_code: int
    verdict: str
    drift: int | None
    leaks: int | None
    leak_ids: list[str]
    possible_redactions: int
    visibility: dict[str, int]


class RunInterrupted(OpsError):  # noqa: N818
    """The reason why a run stopped, if that was a signal or the end of its program."""


def compute_outcome(
    job: str, state: RunState, error: OpsError | None, *, live: bool | None
) -> Outcome:
    """Describe the mirror as the run left it. `error` is why the run stopped early, if it did.

    `live` is False for a dry run, and None for a job that cannot write.
    """
    records, error = state.records, error or state.problem
    leak_ids = [record.key for record in records if record.is_leak]
    drift_count = sum(record.is_drift for record in records)
    redaction_count = sum(record.is_possible_redaction for record in records)
    visibility = Counter(r.visibility for r in records if r.is_written and r.visibility)
    status: Status
    if error:
        status = "interrupted" if isinstance(error, RunInterrupted) else "failed"
    elif any(record.is_unresolved for record in records) and not (live is False and job in _VERBS):
        status = "attention"
    else:
        status = "clean"
    is_complete = state.compared_count is not None and not state.problem
    sentences = [str(error or "")]
    if live is None or job not in _VERBS:
        sentences += [state.description or _describe_drift(state, is_complete=is_complete)]
    elif records or not error:
        sentences += _describe_writes(job, state, visibility, live=live, has_failed=bool(error))
    if redaction_count and live is not False:
        sentences.append(
            f"The public can read text that Eagle has removed from "
            f"{format_count(redaction_count, 'record')}, which may be a redaction."
        )
    return Outcome(
        status,
        error.exit_code if error else NotCleanError.exit_code if status == "attention" else 0,
        " ".join(filter(None, (*sentences, *state.notes))),
        # Without a complete comparison a count is a lower bound, and zero would be untrue.
        drift=drift_count if is_complete else drift_count or None,
        leaks=len(leak_ids) if is_complete else len(leak_ids) or None,
        leak_ids=leak_ids[:MAX_LISTED_LEAKS],
        possible_redactions=redaction_count,
        visibility={change.value: count for change, count in visibility.items()},
    )


def record_state(result: Result, state: RunState) -> None:
    """Copy the facts into `result`."""
    result.summary = list(map(sanitize_text, state.summary))
    result.causes = list(map(sanitize_text, state.causes))
    result.fixed_causes = list(map(sanitize_text, state.fixed_causes))
    result.counts = {name: dict(counts) for name, counts in state.counts.items()}
    result.findings = {name: dict(counts) for name, counts in state.finding_counts.items()}
    result.coverage, result.whole = dict(state.coverage), state.is_full_scan
    result.changes = state.changes
    result.related_runs.update(state.related_runs)


def record_outcome(result: Result, state: RunState, error: OpsError | None, now: datetime) -> None:
    """End `result` with the outcome of `state` and `error`."""
    live = result.is_live if result.is_live or result.is_dry_run else None
    outcome = compute_outcome(result.job, state, error, live=live)
    record_state(result, state)
    result.drift, result.leaks, result.leak_ids = outcome.drift, outcome.leaks, outcome.leak_ids
    result.possible_redactions, result.visibility = outcome.possible_redactions, outcome.visibility
    verdict = sanitize_text(outcome.verdict)
    result.mark_finished(outcome.status, verdict, at=now, exit_code=outcome.exit_code)


def _describe_drift(state: RunState, *, is_complete: bool) -> str:
    drift_count = sum(record.is_drift for record in state.records)
    leak_count = sum(record.is_leak for record in state.records)
    leaks = f"{format_count(leak_count, 'leak')} among them" if leak_count else ""
    if not is_complete:
        found = f"It had found drift in {format_count(drift_count, 'record')}"
        return f"{', '.join(filter(None, (found, leaks)))}." if drift_count else ""
    compared = format_count(state.compared_count or 0, "record")
    if drift_count:
        return f"Drift in {drift_count:,} of {compared}, {leaks or 'none of them a leak'}."
    if pending_count := sum(record.is_unresolved for record in state.records):
        documents = format_count(pending_count, "document")
        return f"No drift, but the search chunks of {documents} await a restamp."
    return f"No drift in {compared}."


def _describe_writes(
    job: str,
    state: RunState,
    visibility: Mapping[VisibilityChange, int],
    *,
    live: bool,
    has_failed: bool,
) -> Iterator[str]:
    verb, past_verb = _VERBS[job]
    written = format_kind_counts(record.kind for record in state.records if record.is_written)
    unresolved = [record for record in state.records if record.is_unresolved]
    leak_count = sum(record.is_leak for record in (state.records if live else unresolved))
    leaks = format_count(leak_count, "leak")
    if live and leak_count:
        yield f"The mirror still has {leaks}."
    if written or unresolved or has_failed:
        yield f"{past_verb if live else f'Dry run: would {verb}'} {written or 'nothing'}."
    else:
        if state.compared_count:
            yield f"No drift in {format_count(state.compared_count, 'record')}."
        yield f"Nothing to {verb}."
    clauses = [
        texts[live].format(format_count(visibility[change], "record"))
        for change, texts in _VISIBILITY_CLAUSES.items()
        if change in visibility
    ]
    if clauses:
        yield f"That {format_list(clauses)}."
    if unresolved:
        kinds = format_kind_counts(record.kind for record in unresolved)
        among = f", {leaks} among them" if leak_count and not live else ""
        yield f"{'Left unresolved' if live else 'It would leave'}: {kinds}{among}."
