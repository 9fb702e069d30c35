"""Backfill: copy what Eagle publishes into the mirror, stage by stage, with checkpoints."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd
from more_itertools import partition

from opslib.errors import UsageError
from opslib.jobs.base import Job, StepKey, register_step
from opslib.jobs.next_steps import build_step
from opslib.jobs.outcome import RunState
from opslib.jobs.parameters import BACKFILL_STAGES, BackfillParameters
from opslib.jobs.selection import Selection, get_stage_kind, select_kinds
from opslib.jobs.sync_run import SyncRun
from opslib.model.comparison import (
    AccessPolicy,
    Comparison,
    ComparisonBatch,
)
from opslib.model.kinds import COMMENTS, KINDS, PROJECTS, Kind
from opslib.report.elements import CodeBlock, View
from opslib.report.text import format_stage_line
from opslib.report.views import (
    ApplyView,
    format_limit_violations,
)
from opslib.runs.checkpoints import DEFAULT_STATE_FILE
from opslib.runs.files import write_atomically
from opslib.runs.result import NextStep, StepPurpose
from opslib.sync.plan import APPLY_BATCH_SIZE
from opslib.sync.recheck import affects_stored_row
from opslib.sync.stages import Stage, StageMode, build_stages

_COUNTER_NAMES = ("written", "unchanged", "skipped", "dropped", "errors")


class Backfill(Job[BackfillParameters]):
    """Steps: `check_projects()`, `apply(stage)` for each selected stage in order, `finish()`."""

    name = "backfill"
    parameters_model = BackfillParameters

    @register_step
    def check_projects(self) -> View:
        """Stop before any write if the mirror's projects are not seeded, or not this Eagle's."""
        published_count, stored_count = self._run.engine.check_project_coverage(
            force=self.parameters.force
        )
        if self.parameters.live:
            self.context.save_pairing(force=self.parameters.force)
        return View(
            *filter(None, (self._run.pairing_warning, self._checkpoint.mismatch_warning)),
            f"Eagle publishes {published_count:,} projects. The mirror stores {stored_count:,}.",
        )

    @register_step
    def apply(self, stage: str) -> View:
        """Run one stage. Without `live`, show what it would write."""
        run, kind = self._run, get_stage_kind(stage, BACKFILL_STAGES)
        if kind not in self._kinds:
            return View(f"This run leaves out {stage}.")
        if stage in self._completion_times:
            return View(CodeBlock(self._format_stage_line(kind)))
        if run.writer and run.violations:
            return View(f"{stage} was not run: an earlier stage is over a change limit.")
        if self.parameters.only:
            self._checkpoint.reset_stage(stage)
        if run.writer:
            self._checkpoint.save_state()
        violation_count = len(run.violations)
        for step_stage in run.take_stages(kind):
            self._run_stage(step_stage)
        if run.writer:
            run.save_completed_step(self._checkpoint, kind, self._count_step(kind))
        remaining = run.log.list_remaining(run.step_kinds[kind])
        return ApplyView(
            CodeBlock(self._format_stage_line(kind)),
            *filter(None, [format_limit_violations(run.violations[violation_count:])]),
            written=run.list_written(run.step_kinds[kind]),
            unresolved=[result for result in remaining if result.is_retryable],
            diff_spool=self.context.diffs,
            changes_title="Written" if run.writer else "Would be written",
        )

    def _prepare_run(self) -> None:
        parameters, context = self.parameters, self.context
        if parameters.summary:
            _require_writable(parameters.summary)
            context.resources.callback(self._write_summary, parameters.summary)
        self._completion_times: dict[str, str] = {}
        self._has_skipped_periods = False
        self._creates: list[Comparison] = []
        engine = context.create_engine()
        state_path = parameters.state or Path(DEFAULT_STATE_FILE).absolute()
        context.record_parameters(state=str(state_path))  # an undo must find it from any directory
        self._checkpoint = context.open_checkpoint(
            state_path, since=parameters.since, live=parameters.live
        )
        self._kinds = select_kinds(parameters.only, BACKFILL_STAGES.values())
        # Comments are checkpointed by period, so that a period added later is still read.
        for kind in self._kinds if not parameters.only else ():
            if kind is not COMMENTS and (time := self._checkpoint.get_completion_time(kind.name)):
                self._completion_times[kind.name] = time
        kinds = [kind for kind in self._kinds if kind.name not in self._completion_times]
        stages = [
            stage for stage in build_stages(kinds, cascade=True) if stage.kind is not PROJECTS
        ]
        selection = Selection(engine, kinds, stages, affects_stored_row)
        self._run = SyncRun(context, selection, live=parameters.live, force=parameters.force)

    def _list_steps(self) -> list[StepKey]:
        return [("check_projects",), *(("apply", kind.name) for kind in self._kinds)]

    def _run_stage(self, stage: Stage) -> None:
        run, kind = self._run, stage.kind
        if stage.mode is StageMode.SYNC:
            periods = self._checkpoint.get_periods(kind.name)
            self._has_skipped_periods |= bool(periods)
            stage = replace(stage, since=self.parameters.since, skipped_parents=periods)
        run.compare_stage(stage, self._write_creates if run.writer else run.plan_batch)
        self._flush_creates(kind)
        run.check_limits([kind])
        run.apply_kind(kind)

    def _write_creates(self, kind: Kind, batch: ComparisonBatch) -> None:
        """Write the new rows as they come. The other changes wait until the limits are checked."""
        others, creates = partition(_is_create, batch.comparisons)
        self._run.plan_batch(kind, ComparisonBatch(list(others)))
        self._creates += creates
        if batch.completed_parents or len(self._creates) >= APPLY_BATCH_SIZE:
            self._flush_creates(kind)
        if batch.completed_parents:
            self._run.save_completed_periods(self._checkpoint)

    def _flush_creates(self, kind: Kind) -> None:
        creates, self._creates = self._creates, []
        self._run.apply_creates(kind, creates)

    def _count_step(self, kind: Kind) -> dict[str, int]:
        counts = self._run.count_step(kind)
        counts["errors"] += len(self._run.engine.failed_parents)
        record_counts = {name: counts[name] for name in _COUNTER_NAMES}
        cascaded = {"cascaded": counts["cascaded"]} if counts["cascaded"] else {}
        return {"fetched": sum(record_counts.values()), **record_counts, **cascaded}

    def _format_stage_line(self, kind: Kind) -> str:
        if time := self._completion_times.get(kind.name):
            return f"[backfill] {kind.name}: already done at {time}, skipping"
        counts = self._count_step(kind)
        return format_stage_line(self.name, kind.name, counts, live=self.parameters.live)

    def _write_summary(self, path: Path) -> None:
        """Write the format of DEMI's own backfill script, in which an unchanged row is skipped."""
        kinds = list(self._run.step_kinds) if self._is_prepared else []
        stages = {kind.name: self._count_step(kind) for kind in kinds}
        for counts in stages.values():
            counts["skipped"] += counts.pop("unchanged")
            counts.pop("cascaded", None)
        summary = {
            "eagle": self.context.environment.get("eagle", ""),
            "live": self.parameters.live,
            "stages": stages,
            "skipped": list(self._completion_times),
            "unfinished": [kind.name for kind in kinds if not self._run.is_step_complete(kind)],
        }
        write_atomically(path, json.dumps(summary, indent=2) + "\n")

    def _get_state(self) -> RunState:
        run, parameters = self._run, self.parameters
        is_compared = all(step in self._step_results for step in self._list_steps())
        is_partial = (
            parameters.since or self._has_skipped_periods or (run.writer and run.violations)
        )
        state = run.get_state(is_compared=bool(is_compared and run.step_kinds and not is_partial))
        notes = list(state.notes)
        if run.writer and run.violations:
            notes.append("The backfill stopped after that stage.")
        if self._completion_times or self._has_skipped_periods:
            notes.append(f"Skipped what {self._checkpoint.path.name} records as done.")
        kinds = [
            kind
            for kind in self._kinds
            if kind in run.step_kinds
            or (kind.name in self._completion_times and ("apply", kind.name) in self._step_results)
        ]
        # A kind of which --since or the state file left out a part must not read as compared.
        partial_kinds = KINDS if parameters.since else [COMMENTS.name] * self._has_skipped_periods
        coverage = dict(state.coverage)
        coverage.update((name, "skipped") for name in partial_kinds if coverage[name] == "swept")
        return replace(
            state,
            coverage=coverage,
            notes=notes,
            summary=list(map(self._format_stage_line, kinds)),
            counts={kind.name: self._count_step(kind) for kind in run.step_kinds},
        )

    def _close_records(self) -> pd.DataFrame:
        return self._run.close_records()

    def _list_next_steps(self, *, is_finished: bool) -> Iterator[NextStep]:
        run, parameters = self._run, self.parameters
        has_plan = bool(run.violations) or not parameters.live
        if has_plan and is_finished:
            scope = parameters.model_dump(mode="json", include={"only", "since"}, exclude_none=True)
            run.save_plan(scope, AccessPolicy())
        plan_run = self.context.run_name if has_plan else None
        for step in run.list_next_steps(
            is_finished=is_finished, force=parameters.force, plan_run=plan_run
        ):
            yield step
            if step.purpose is not StepPurpose.APPLY:
                continue
            live_parameters = self._get_resume_parameters() | {"live": True}
            if not run.violations:
                description = "Copy what Eagle has at that time, with checkpoints."
                yield build_step(
                    step.purpose, description, self.name, is_alternative=True, **live_parameters
                )
            elif parameters.live:
                description = "Then run the remaining stages."
                yield build_step(StepPurpose.RESUME, description, self.name, **live_parameters)


def _require_writable(path: Path) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}. Name another file with --summary.")


def _is_create(comparison: Comparison) -> bool:
    return comparison.change is not None and not comparison.change.before
