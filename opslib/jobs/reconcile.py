"""Reconcile: compare Eagle with the mirror, and write to neither."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from opslib.errors import ReadError, StoreError
from opslib.jobs.base import Job, StepKey, register_step
from opslib.jobs.outcome import RunState
from opslib.jobs.parameters import ReconcileParameters
from opslib.jobs.selection import create_selection, select_kinds
from opslib.jobs.sync_run import SyncRun
from opslib.model.findings import SEVERITY_RANK
from opslib.model.kinds import COMMENTS, KINDS, Kind
from opslib.report.elements import LineChart, Metrics, Table, View
from opslib.report.text import format_count, format_list, format_reconcile_line
from opslib.report.views import FindingsView
from opslib.runs.alerts import format_finding_changes
from opslib.runs.listing import get_scope
from opslib.runs.open_findings import Baseline, FindingHistory, compare_with_history
from opslib.runs.result import NextStep, Result
from opslib.sync.stages import Stage


class Reconcile(Job[ReconcileParameters]):
    """Steps: `survey()`, `history()`, `finish()`."""

    name = "reconcile"
    parameters_model = ReconcileParameters
    _history: FindingHistory | None = None
    _surveyed_findings: pd.DataFrame | None = None

    @register_step
    def survey(self) -> FindingsView:
        """Read both sides, kind by kind, and recheck whatever differs."""
        for stage in self._selection.stages:
            self._compare_stage(stage)
        self._is_compared = True
        view = self._run.build_findings_view()
        # A user may edit the frame, which must not change the record.
        self.findings, self._surveyed_findings = view.findings, view.findings.copy(deep=False)
        self._save_progress()
        return view

    @register_step
    def history(self) -> View:
        """Show what is new, still open and resolved since the last comparable run."""
        history = self._history = compare_with_history(self.folder, self.result, self.findings)
        history.open_findings.write(self.folder)
        if history.baselines:
            self._selection.related_runs["previous"] = history.baselines[0].result.run
        state = self._get_state()
        if state.is_full_scan and not (
            state.problem or any(r.is_unresolved for r in state.records)
        ):
            self.context.save_pairing()
        return build_history_view(history, self.result, sum(r.is_drift for r in state.records))

    def _prepare_run(self) -> None:
        parameters = self.parameters
        kinds = select_kinds(parameters.only, (k for k in KINDS.values() if k is not COMMENTS))
        # In a small scope, comments cost few requests, and an incident is often about them.
        is_small_scope = (parameters.project or parameters.is_targeted) and not parameters.only
        if COMMENTS not in kinds and (parameters.comments or is_small_scope):
            kinds.append(COMMENTS)
        self._engine = self.context.create_engine(project=parameters.project)
        self._selection = create_selection(self._engine, kinds, parameters, self.context)
        self._run = SyncRun(self.context, self._selection)
        self._read_errors: dict[Kind, str] = {}
        self._is_compared = False

    def _list_steps(self) -> list[StepKey]:
        return [("survey",), ("history",)]

    def _compare_stage(self, stage: Stage) -> None:
        """An unreadable kind does not stop the comparison of those that are not below it."""
        kind = stage.kind
        error = next(filter(None, map(self._read_errors.get, kind.ancestors)), "")
        try:
            if not error:
                self._run.compare_stage(stage)
        except (ReadError, StoreError) as raised_error:
            error = str(raised_error)
        if error := error or self._engine.read_error:
            self._read_errors[kind] = error
            if kind in self._selection.kinds:
                self._run.log.coverage[kind.name] = "incomplete"

    def _get_state(self) -> RunState:
        state, result_log = self._run.get_state(is_compared=self._is_compared), self._run.log
        state = replace(state, is_full_scan=not self.parameters.scope)
        if not self._is_compared:
            return state
        line = format_reconcile_line(
            state.finding_counts,
            state.coverage,
            drift_count=sum(record.is_drift for record in state.records),
            is_full_scan=state.is_full_scan,
        )
        problem = None
        if self._read_errors:
            kinds = format_list([kind.name for kind in self._read_errors])
            cause = next(iter(self._read_errors.values()))
            problem = ReadError(f"Could not read {kinds} in full. {cause}")
        return replace(
            state,
            problem=problem,
            notes=[*self._iterate_notes(), *state.notes],
            summary=[line],
            counts={
                name: {"compared": count}
                for name, count in result_log.compared_counts.items()
                if state.coverage[name] != "skipped"
            },
            changes=self._history and self._history.count_changes(),
        )

    def _iterate_notes(self) -> Iterator[str]:
        if hidden_count := self._engine.root_causes.hidden_counts.total():
            hidden = format_count(hidden_count, "published record")
            yield f"The drift hides {hidden} from the public."
        yield self._selection.describe_omissions()
        changes = self._history and self._history.baselines and self._history.count_changes()
        if changes and (changes.new or changes.open or changes.resolved):
            yield format_finding_changes(changes)

    def _close_records(self) -> pd.DataFrame:
        if (findings := self._surveyed_findings) is None:
            return self._run.close_records()
        return self._history.add_first_seen(findings) if self._history else findings

    def _list_next_steps(self, *, is_finished: bool) -> Iterator[NextStep]:
        return self._run.list_next_steps(is_finished=is_finished)


def build_history_view(history: FindingHistory, result: Result, drift_count: int) -> View:
    """Return what is new, still open and resolved, with drift over time."""
    if not result.scanned_kinds:
        return View("Nothing was read in full, so nothing is compared.")
    if not history.baselines:
        return View("There is no earlier run of this scope on this mirror to compare with.")
    frames = {"New": history.new, "Still open": history.still_open, "Resolved": history.resolved}
    record_counts = {
        title: len(frame.drop_duplicates(["kind", "id"])) for title, frame in frames.items()
    }
    note = "One row per finding. A record can have more than one."
    return View(
        _describe_baselines(history.baselines, result),
        Metrics(record_counts),
        _build_drift_chart(
            history.earlier_results, result.model_copy(update={"drift": drift_count})
        ),
        *(
            Table(title, _sort_by_severity(frame), note * (len(frame) > record_counts[title]))
            for title, frame in frames.items()
            if len(frame)
        ),
    )


def _sort_by_severity(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values("finding", key=lambda names: names.map(SEVERITY_RANK), kind="stable")


def _describe_baselines(baselines: list[Baseline], result: Result) -> str:
    first_time, *other_times = (f"{b.result.started_at:%Y-%m-%d %H:%M} UTC" for b in baselines)
    sentence = f"Records are compared with those of the run of {first_time}"
    for baseline, time in zip(baselines[1:], other_times, strict=True):
        sentence += f", and for {', '.join(baseline.kinds)} with those of {time}"
    baseline_kinds = {kind for baseline in baselines for kind in baseline.kinds}
    if new_kinds := [kind for kind in result.scanned_kinds if kind not in baseline_kinds]:
        sentence += f". No earlier run compared {', '.join(new_kinds)}"
    return sentence + "."


def _build_drift_chart(earlier_results: list[Result], result: Result) -> LineChart:
    """Plot only complete runs that compared the same kinds: other counts are not comparable."""
    drift_counts = {
        run.started_at: run.drift
        for run in (*reversed(earlier_results), result)
        if get_scope(run) == get_scope(result)
        and run.drift is not None
        and "incomplete" not in run.coverage.values()
    }
    return LineChart("Drifted records, run by run", pd.Series(drift_counts).astype(int))
