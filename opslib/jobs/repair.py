"""Repair: find the drift, plan its fix, apply the plan parents first, and verify the result."""

from collections.abc import Sequence

from opslib.errors import OpsError
from opslib.jobs.base import Job, StepKey, register_step
from opslib.jobs.next_steps import build_apply_step, build_next_steps, build_undo_steps
from opslib.jobs.outcome import RunOutcome, RunProgress
from opslib.jobs.parameters import BACKFILL_STAGES, RepairParameters
from opslib.jobs.result_log import ResultLog
from opslib.jobs.selection import (
    PlanSelection,
    Selection,
    create_selection,
    get_stage_kind,
    select_kinds,
)
from opslib.jobs.sync_run import SyncRun
from opslib.model.comparison import AccessPolicy, RecordResult, SkipReason
from opslib.model.findings import Finding
from opslib.model.kinds import KINDS, PROJECTS, Kind
from opslib.model.plan import LimitViolation
from opslib.report.elements import CodeBlock, View
from opslib.report.text import format_count, format_kind_counts, format_stage_line
from opslib.report.views import (
    ApplyView,
    FindingsView,
    PlanView,
    build_findings_frame,
    build_unresolved_table,
    count_findings,
    format_incidents,
    format_limit_violations,
    format_visibility_changes,
)
from opslib.runs.directory import RunDirectory
from opslib.runs.plan import read_plan
from opslib.runs.result import Status

MAX_IDLE_SECONDS = 30 * 60
"""How long a plan may wait in an open notebook before it is too old to apply."""


class Repair(Job[RepairParameters]):
    """Steps: `survey()`, `plan()`, `apply(kind)` for each kind in order, `verify()`, `finish()`."""

    name = "repair"
    parameters_model = RepairParameters
    _idle_since: float | None
    """When the last comparison or write ended, or None before `survey` has."""

    @register_step
    def survey(self) -> FindingsView:
        """Read both sides, and keep what differs. Nothing is written."""
        run = self._run
        for stage in run.selection.stages:
            run.compare_stage(stage, run.plan_batch)
            if stage.kind is PROJECTS:
                run.engine.check_project_coverage(force=self.parameters.force)
        self._idle_since = self.context.clock.monotonic()
        view = run.build_findings_view(run.log.list_found())
        self.findings = view.findings
        return view

    @register_step
    def plan(self) -> PlanView:
        """Save and show every write that the live run would make, and what it would leave."""
        run = self._run
        run.save_plan(self._scope, self._policy)
        run.check_limits(() if self.parameters.plan else KINDS.values())
        if run.writer and not run.violations:
            self.context.save_pairing(force=self.parameters.force)
        return PlanView(run.log.list_found(), run.violations, self.context.diffs)

    @register_step
    def apply(self, kind: str) -> View:
        """Write one kind, and the kinds that must follow it. Without `live`, only count."""
        run, step_kind, clock = self._run, get_stage_kind(kind, KINDS), self.context.clock
        if step_kind not in run.selection.kinds:
            return View(f"This run leaves out {kind}.")
        is_writing = run.writer is not None and not run.violations
        if is_writing and clock.monotonic() - (self._idle_since or 0) > MAX_IDLE_SECONDS:
            raise OpsError("The comparison is over 30 minutes old. Start again, for a fresh plan.")
        for stage in run.take_stages(step_kind):
            run.apply_kind(stage.kind)
        self._idle_since = clock.monotonic()
        counts = self._count_step(step_kind)
        is_full_scan = run.selection.is_scan and not self.parameters.project
        if self._checkpoint and is_writing and is_full_scan and kind in BACKFILL_STAGES:
            self._checkpoint.reset_stage(kind)
            run.save_completed_step(self._checkpoint, step_kind, counts)
        return ApplyView(
            CodeBlock(format_stage_line(self.name, kind, counts, live=self.parameters.live)),
            written=run.list_written(run.step_kinds[step_kind]),
            unresolved=run.log.list_remaining(run.step_kinds[step_kind]),
            diff_spool=self.context.diffs,
        )

    @register_step
    def verify(self) -> View:
        """Read every planned record again, and compare it."""
        run = self._run
        if not run.writer or run.violations:
            return View("Nothing was written, so there is nothing to verify.")
        verified = format_count(run.verify_changes(), "record")
        remaining = run.log.list_remaining()
        totals = FindingsView(
            remaining, compared=run.log.compared_counts, coverage=run.log.coverage
        )
        return View(
            f"Read {verified} again. The others are as they were first compared.",
            *totals.parts,
            *build_unresolved_table(remaining, "What is left"),
        )

    def _prepare_run(self) -> None:
        parameters, context = self.parameters, self.context
        self._scope = parameters.scope
        self._policy = AccessPolicy(
            hide_unpublished=parameters.hide_unpublished, allow_widen=parameters.allow_widen
        )
        selection: Selection
        if parameters.plan:
            plan = read_plan(RunDirectory.find_run(parameters.plan))
            self._scope, self._policy = plan.header.scope, plan.header.policy
            context.record_parameters(**vars(self._policy))
            selection = PlanSelection(context.create_engine(policy=self._policy), plan, context)
        else:
            selection = create_selection(
                context.create_engine(policy=self._policy, project=parameters.project),
                select_kinds(parameters.only, KINDS.values()),
                parameters,
                context,
                for_writing=True,
                hide=parameters.hide_unpublished,
            )
        self._pairing_warning = context.check_pairing(live=parameters.live, force=parameters.force)
        self._run = SyncRun(context, selection, context.open_writer() if parameters.live else None)
        self._checkpoint = parameters.state and context.open_checkpoint(
            parameters.state, since=None, live=parameters.live
        )
        self._idle_since = None

    def _list_steps(self) -> list[StepKey]:
        apply_steps = (("apply", kind.name) for kind in self._run.selection.kinds)
        return [("survey",), ("plan",), *apply_steps, ("verify",)]

    def _count_step(self, kind: Kind) -> dict[str, int]:
        counts, stale = self._run.count_step(kind), Finding.PLAN_STALE.value
        return {
            "compared": counts["compared"],
            "written": len(self._run.list_written(self._run.step_kinds[kind])),
            "left": counts["left"],
            **({stale: counts[stale]} if counts[stale] else {}),
        }

    def _build_progress(self) -> RunProgress:
        related_runs = self._run.selection.related_runs
        if self._idle_since is None:
            return RunProgress(coverage=self._run.log.coverage, related_runs=related_runs)
        live, remaining = self.parameters.live, self._run.log.list_remaining()
        counts = {kind.name: self._count_step(kind) for kind in self._run.step_kinds}
        summary = [
            format_stage_line(self.name, name, stage_counts, live=live)
            for name, stage_counts in counts.items()
            if stage_counts["written"] or stage_counts["left"]
        ]
        drift_count = sum(result.is_drift for result in remaining)
        if ("verify",) in self._step_results:
            line = (
                f"[repair] before={sum(result.is_drift for result in self._run.log.list_found())}"
            )
            zero = "incomplete" if self._run.engine.read_error else 0
            summary.append(f"{line} drift={drift_count or zero}" if live else line)
        return RunProgress(
            summary=summary,
            causes=format_incidents(self._run.engine.root_causes.list_incidents()),
            next_steps=build_undo_steps(self.folder),
            counts=counts,
            coverage=self._run.log.coverage,
            finding_counts=count_findings(remaining),
            drift_count=drift_count,
            leak_count=sum(result.is_leak for result in remaining),
            related_runs=related_runs,
        )

    def _build_outcome(self) -> RunOutcome:
        result_log = self._run.log
        self.findings = build_findings_frame(
            [*result_log.list_resolved(), *result_log.list_remaining()]
        )
        return build_outcome(
            result_log,
            self.parameters,
            self.folder,
            violations=self._run.violations,
            compared_count=self._run.log.compared_counts.total(),
            pairing_warning=self._pairing_warning,
            read_error=self._run.engine.read_error,
        )


def build_outcome(
    result_log: ResultLog,
    parameters: RepairParameters,
    directory: RunDirectory,
    *,
    violations: Sequence[LimitViolation],
    compared_count: int,
    pairing_warning: str,
    read_error: str,
) -> RunOutcome:
    has_applied = parameters.live and not violations
    changed = [d for d in result_log.list_found() if (d.is_applied if has_applied else d.action)]
    unresolved = [
        result
        for result in result_log.list_remaining()
        if result.needs_attention
        and (has_applied or result.skip_reason not in (None, SkipReason.OVER_LIMIT))
    ]
    next_steps = build_next_steps(unresolved, directory, force=parameters.force)
    if changed and not has_applied:
        apply_step = build_apply_step(directory, force=parameters.force, reason=parameters.reason)
        next_steps.insert(0, apply_step)
    next_steps += build_undo_steps(directory)

    if changed or unresolved or read_error:
        sentences = _describe_changes(changed, violations, live=parameters.live)
        sentences.append(read_error or _describe_unresolved(unresolved, has_applied))
    else:
        sentences = [f"No drift in {format_count(compared_count, 'record')}. Nothing to repair."]
    status: Status = "attention" if parameters.live and (unresolved or violations) else "clean"
    message = " ".join(filter(None, (pairing_warning, *sentences)))
    return RunOutcome("failed" if read_error else status, message, next_steps)


def _describe_changes(
    changed: list[RecordResult], violations: Sequence[LimitViolation], *, live: bool
) -> list[str]:
    records = format_kind_counts(result.kind for result in changed) or "nothing"
    visibility = format_visibility_changes(changed, is_applied=live and not violations)
    limits = format_limit_violations(violations)
    if not live:
        return [f"Dry run: would repair {records}.", visibility, limits]
    if violations:
        return ["Nothing was written.", limits, f"In all, it repairs {records}.", visibility]
    return [f"Repaired {records}.", visibility]


def _describe_unresolved(unresolved: list[RecordResult], has_applied: bool) -> str:
    if not unresolved:
        return "The verification found no drift." if has_applied else ""
    sentence = f"Not repaired: {format_kind_counts(result.kind for result in unresolved)}."
    if stale_count := sum(result.skip_reason is SkipReason.PLAN_STALE for result in unresolved):
        sentence += f" {stale_count:,} changed after the plan was made (planStale)."
    return sentence
