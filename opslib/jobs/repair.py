"""Repair: find the drift, plan its fix, apply the plan parents first, and verify the result."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from opslib.errors import OpsError
from opslib.jobs.base import Job, StepKey, register_step
from opslib.jobs.outcome import RunState
from opslib.jobs.parameters import BACKFILL_STAGES, RepairParameters
from opslib.jobs.selection import (
    PlanSelection,
    Selection,
    create_selection,
    get_stage_kind,
    select_kinds,
)
from opslib.jobs.sync_run import SyncRun
from opslib.model.comparison import AccessPolicy
from opslib.model.findings import Finding
from opslib.model.kinds import KINDS, PROJECTS, Kind
from opslib.report.elements import CodeBlock, View
from opslib.report.text import format_count, format_stage_line
from opslib.report.views import (
    ApplyView,
    FindingsView,
    PlanView,
    build_unresolved_table,
)
from opslib.runs.directory import RunDirectory
from opslib.runs.plan import read_plan
from opslib.runs.result import NextStep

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
        view = run.build_findings_view()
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
            reason = parameters.reason or plan.header.reason
            context.record_parameters(
                **vars(self._policy), reason=reason, planned_by=plan.header.operator
            )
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
        self._run = SyncRun(context, selection, live=parameters.live, force=parameters.force)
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

    def _get_state(self) -> RunState:
        run, live = self._run, self.parameters.live
        state = run.get_state(is_compared=self._idle_since is not None)
        counts = {kind.name: self._count_step(kind) for kind in run.step_kinds}
        summary = [
            format_stage_line(self.name, name, step_counts, live=live)
            for name, step_counts in counts.items()
            if step_counts["written"] or step_counts["left"]
        ]
        if ("verify",) in self._step_results:
            line = f"[repair] before={sum(result.is_drift for result in run.log.list_found())}"
            drift = sum(r.is_drift for r in state.records) or ("incomplete" if state.problem else 0)
            summary.append(f"{line} drift={drift}" if live else line)
        notes = [run.describe_caches(), *state.notes, run.selection.describe_omissions()]
        if stale_count := sum(step.get(Finding.PLAN_STALE, 0) for step in counts.values()):
            notes.insert(0, f"{stale_count:,} changed after the plan was made (planStale).")
        return replace(state, notes=notes, summary=summary, counts=counts)

    def _close_records(self) -> pd.DataFrame:
        return self._run.close_records()

    def _list_next_steps(self, *, is_finished: bool) -> Iterator[NextStep]:
        plan_run = None
        if self._run.violations or not self.parameters.live:
            # A preview of a plan leads to the plan that was approved, and not to its own copy.
            plan_run = self.parameters.plan or self.context.run_name
        force = self.parameters.force
        return self._run.list_next_steps(is_finished=is_finished, force=force, plan_run=plan_run)
