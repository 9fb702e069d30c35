"""Each record's latest state in a run. A write enters it when it commits."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from itertools import chain

import pandas as pd

from opslib.jobs.outcome import RecordState
from opslib.model.comparison import ApplyStatus, Comparison, RecordResult, SkipReason
from opslib.model.findings import RootCause
from opslib.model.kinds import KINDS, PROJECTS, Kind
from opslib.model.plan import ApplyResult
from opslib.report.views import build_findings_frame
from opslib.rules.masking import build_comparison_diffs
from opslib.runs.result import Coverage
from opslib.runs.tables import DiffSpool

type _ResultsByKind = dict[Kind, dict[str, RecordResult]]
_RESOLVED = RecordResult(PROJECTS, "", {})
"""The state of any record that has no finding any more."""


class ResultLog:
    """It is correct at any moment. A record on which both sides always agreed is only counted."""

    def __init__(self, diff_spool: DiffSpool) -> None:
        self.diff_spool = diff_spool
        self.coverage: dict[str, Coverage] = dict.fromkeys(KINDS, "skipped")
        self.compared_counts: Counter[str] = Counter()
        self._found: _ResultsByKind = {kind: {} for kind in KINDS.values()}
        """As each record was first compared, with the write that this run made to it."""
        self._remaining: _ResultsByKind = {kind: {} for kind in KINDS.values()}
        """As it is now, if it still has a finding."""
        self.watched_keys: Collection[str] = ()
        self.agreeing_records: set[tuple[str, str]] = set()
        """The kind's name and the key of each watched record that has no finding."""

    def add_comparisons(self, kind: Kind, comparisons: Iterable[Comparison], now: datetime) -> None:
        field_diffs = {}
        for comparison in comparisons:
            if result := comparison.result:
                self._found[kind][result.key] = self._remaining[kind][result.key] = result
                field_diffs[result.key] = build_comparison_diffs(kind, comparison, now)
            elif comparison.pair.key in self.watched_keys:
                self.agreeing_records.add((kind.name, comparison.pair.key))
        self.diff_spool.put_diffs(kind, field_diffs)

    def add_apply_result(self, kind: Kind, applied: ApplyResult, now: datetime) -> None:
        key, latest = applied.comparison.pair.key, applied.comparison.result
        if key not in self._found[kind]:  # a push added it after the comparison
            self.add_comparisons(kind, [applied.comparison], now)
        if latest and applied.is_written:
            found = self._found[kind][key]
            self._found[kind][key] = found._replace(
                action=found.action if found.is_applied else latest.action,
                will_be_public=latest.will_be_public,
                apply_status=ApplyStatus.APPLIED,
            )
            latest = applied.remaining
        if latest and applied.status is not ApplyStatus.APPLIED:
            latest = latest._replace(
                apply_status=applied.status, error_message=applied.error_message
            )
        self._set_remaining(kind, key, latest)

    def add_verified(self, kind: Kind, comparisons: Iterable[Comparison]) -> None:
        """Add what a second read shows, with the reason why a record still differs."""
        for comparison in comparisons:
            key, result = comparison.pair.key, comparison.result
            previous = self._remaining[kind].get(key)
            reason = previous and previous.unresolved_reason
            if result and result.needs_attention and reason is SkipReason.PLAN_STALE:
                result = result.mark_stale()
            elif result and previous and reason is ApplyStatus.REJECTED:
                result = result._replace(apply_status=reason, error_message=previous.error_message)
            elif result and result.action and not result.skip_reason:
                result = result._replace(apply_status=ApplyStatus.CONFLICT)
            self._set_remaining(kind, key, result)

    def skip_planned_changes(self, reason: SkipReason) -> None:
        """Record that the run will not write the changes that are still planned."""
        for results in self._remaining.values():
            for key, result in results.items():
                if result.action and not result.unresolved_reason:
                    results[key] = result._replace(skip_reason=reason)

    def list_found(self, kinds: Iterable[Kind] = KINDS.values()) -> list[RecordResult]:
        return [result for kind in kinds for result in self._found[kind].values()]

    def list_remaining(self, kinds: Iterable[Kind] = KINDS.values()) -> list[RecordResult]:
        return [result for kind in kinds for result in self._remaining[kind].values()]

    def get_remaining(self, found: RecordResult) -> RecordResult | None:
        return self._remaining[found.kind].get(found.key)

    def iterate_resolved(self) -> Iterator[RecordResult]:
        """Yield the found results, reduced to the findings that a write or a push has fixed."""
        for found in self.list_found():
            remaining = self.get_remaining(found)
            open_findings = remaining.findings if remaining else {}
            fixed = {f: detail for f, detail in found.findings.items() if f not in open_findings}
            if found.is_applied:  # it is listed even if its write fixed no finding entirely
                yield found._replace(findings=fixed or found.findings, skip_reason=None)
            elif fixed:
                yield found._replace(findings=fixed, action=None, skip_reason=None)

    def list_states(self, *, is_dry_run: bool) -> list[RecordState]:
        states = []
        for found in self.list_found():
            latest = self.get_remaining(found) or _RESOLVED
            is_written = found.action is not None if is_dry_run else found.is_applied
            is_fixed_by_plan = is_dry_run and is_written and not latest.skip_reason
            states.append(
                RecordState(
                    found.kind,
                    found.key,
                    is_written,
                    found.visibility_change,
                    latest.needs_attention and not is_fixed_by_plan,
                    latest.is_drift,
                    latest.is_leak,
                    latest.is_possible_redaction,
                )
            )
        return states

    def build_findings(self) -> pd.DataFrame:
        """Return the rows of findings.csv: what is fixed, and what remains."""
        return build_findings_frame(chain(self.iterate_resolved(), self.list_remaining()))

    def _set_remaining(self, kind: Kind, key: str, result: RecordResult | None) -> None:
        if result is None:
            self._remaining[kind].pop(key, None)
            return
        found, finding = self._found[kind][key], result.most_severe_finding
        # A write can leave another finding, which the first one's cause does not explain.
        has_new_cause = result.needs_attention and finding is not found.most_severe_finding
        root_cause = RootCause(kind, key, finding) if has_new_cause else found.root_cause
        self._remaining[kind][key] = result._replace(root_cause=root_cause)
