"""Reconcile: compare Eagle with the mirror, and write to neither."""

import pandas as pd

from opslib.errors import ReadError, StoreError
from opslib.jobs.base import Job, StepKey, register_step
from opslib.jobs.next_steps import build_next_steps
from opslib.jobs.outcome import RunOutcome, RunProgress
from opslib.jobs.parameters import ReconcileParameters
from opslib.jobs.selection import create_selection, select_kinds
from opslib.jobs.sync_run import SyncRun
from opslib.model.findings import SEVERITY_RANK, Finding
from opslib.model.kinds import COMMENTS, KINDS, Kind
from opslib.report.elements import LineChart, Metrics, Table, View
from opslib.report.text import format_count, format_list, format_reconcile_line
from opslib.report.views import FindingsView, count_findings, format_incidents
from opslib.runs.listing import get_scope
from opslib.runs.open_findings import Baseline, FindingHistory, compare_with_history
from opslib.runs.result import Result
from opslib.sync.stages import Stage


class Reconcile(Job[ReconcileParameters]):
    """Steps: `survey()`, `history()`, `finish()`."""

    name = "reconcile"
    parameters_model = ReconcileParameters

    @register_step
    def survey(self) -> FindingsView:
        """Read both sides, kind by kind, and recheck whatever differs."""
        for stage in self._selection.stages:
            self._compare_stage(stage)
        self._is_compared = True
        view = self._run.build_findings_view(self._run.log.list_remaining())
        self.findings = view.findings
        self.context.save_progress(self._build_progress())
        return view

    @register_step
    def history(self) -> View:
        """Show what is new, still open and resolved since the last comparable run."""
        history = compare_with_history(self.folder, self.result, self.findings)
        history.open_findings.write(self.folder)
        if history.baselines:
            self._selection.related_runs["previous"] = history.baselines[0].result.run
        return build_history_view(history, self.result)

    def _prepare_run(self) -> None:
        parameters = self.parameters
        kinds = select_kinds(parameters.only, (k for k in KINDS.values() if k is not COMMENTS))
        # In a small scope, comments cost few requests, and an incident is often about them.
        is_small_scope = (parameters.project or parameters.is_targeted) and not parameters.only
        if COMMENTS not in kinds and (parameters.comments or is_small_scope):
            kinds.append(COMMENTS)
        self._engine = self.context.create_engine(project=parameters.project)
        self._selection = create_selection(self._engine, kinds, parameters, self.context)
        self._pairing_warning = self.context.check_pairing()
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

    def _build_progress(self) -> RunProgress:
        is_full_scan, related_runs = not self.parameters.scope, self._selection.related_runs
        if not self._is_compared:
            return RunProgress(
                coverage=self._run.log.coverage,
                is_full_scan=is_full_scan,
                related_runs=related_runs,
            )
        finding_counts = count_findings(self._run.log.list_remaining())
        drift_count = sum(result.is_drift for result in self._run.log.list_remaining())
        line = format_reconcile_line(
            finding_counts,
            self._run.log.coverage,
            drift_count=drift_count,
            is_full_scan=is_full_scan,
        )
        return RunProgress(
            summary=[line],
            causes=format_incidents(self._engine.root_causes.list_incidents()),
            counts={
                name: {"compared": count}
                for name, count in self._run.log.compared_counts.items()
                if self._run.log.coverage[name] != "skipped"
            },
            coverage=self._run.log.coverage,
            finding_counts=finding_counts,
            drift_count=drift_count,
            leak_count=sum(result.is_leak for result in self._run.log.list_remaining()),
            is_full_scan=is_full_scan,
            related_runs=related_runs,
        )

    def _build_outcome(self) -> RunOutcome:
        next_steps = build_next_steps(self._run.log.list_remaining(), self.folder)
        if self._read_errors:
            kinds = format_list([kind.name for kind in self._read_errors])
            message = f"Could not read {kinds} in full. {next(iter(self._read_errors.values()))}"
            return RunOutcome("failed", f"{self._pairing_warning} {message}".strip(), next_steps)
        sentences = (self._pairing_warning, self._describe_drift(), self._describe_omissions())
        message = " ".join(filter(None, sentences))
        if any(result.needs_attention for result in self._run.log.list_remaining()):
            return RunOutcome("attention", message, next_steps)
        if not self.parameters.scope:
            self.context.save_pairing()
        return RunOutcome("clean", message, next_steps)

    def _describe_drift(self) -> str:
        compared = format_count(sum(self._run.log.compared_counts.values()), "record")
        if drift_count := sum(result.is_drift for result in self._run.log.list_remaining()):
            leak_count = sum(result.is_leak for result in self._run.log.list_remaining())
            leaks = f"{format_count(leak_count, 'leak')} among them" if leak_count else ""
            sentence = f"Drift in {drift_count:,} of {compared}, {leaks or 'none of them a leak'}."
            if hidden_count := sum(
                i.hidden_count for i in self._engine.root_causes.list_incidents()
            ):
                hidden = format_count(hidden_count, "published record")
                sentence += f" It hides {hidden} from the public."
            return sentence
        if pending_count := sum(
            Finding.PENDING in result.findings for result in self._run.log.list_remaining()
        ):
            documents = format_count(pending_count, "document")
            return f"No drift, but the search chunks of {documents} await a restamp."
        return f"No drift in {compared}."

    def _describe_omissions(self) -> str:
        if not self._selection.is_scan:
            return "Only the given records were compared."
        names = [
            kind.name
            for kind in KINDS.values()
            if kind not in self._selection.kinds
            and (kind.parents or kind.children or not self.parameters.project)
        ]
        sentence = f"{format_list(names)} were not compared."
        return sentence[0].upper() + sentence[1:] if names else ""


def build_history_view(history: FindingHistory, result: Result) -> View:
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
        _build_drift_chart(history.earlier_results, result),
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
