"""Backfill: copy what Eagle publishes into the mirror, stage by stage, with checkpoints."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from pathlib import Path

from more_itertools import partition

from opslib.errors import UsageError
from opslib.jobs.base import Job, StepKey, register_step
from opslib.jobs.next_steps import (
    build_apply_step,
    build_next_steps,
    build_rejection_steps,
    build_seed_steps,
    build_step,
    build_undo_steps,
)
from opslib.jobs.outcome import RunOutcome, RunProgress
from opslib.jobs.parameters import BACKFILL_STAGES, BackfillParameters
from opslib.jobs.selection import Selection, get_stage_kind, select_kinds
from opslib.jobs.sync_run import SyncRun
from opslib.model.comparison import (
    AccessPolicy,
    ApplyStatus,
    Comparison,
    ComparisonBatch,
    RecordResult,
    SkipReason,
)
from opslib.model.findings import Finding
from opslib.model.kinds import COMMENTS, KINDS, PROJECTS, Kind
from opslib.model.plan import LimitViolation
from opslib.report.elements import CodeBlock, View
from opslib.report.text import format_count, format_kind_counts, format_list, format_stage_line
from opslib.report.views import (
    ApplyView,
    build_findings_frame,
    format_limit_violations,
    format_visibility_changes,
)
from opslib.runs.checkpoints import DEFAULT_STATE_FILE
from opslib.runs.directory import RunDirectory
from opslib.runs.files import write_atomically
from opslib.runs.result import NextStep, Status
from opslib.sync.plan import APPLY_BATCH_SIZE
from opslib.sync.recheck import affects_stored_row
from opslib.sync.stages import Stage, StageMode, build_stages

_SOURCE_REASONS = (SkipReason.OLDER_RECORD, SkipReason.UNCLAIMED_ROW)
"""A rerun does not resolve these."""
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
            *filter(None, (self._pairing_warning, self._checkpoint.mismatch_warning)),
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
        self._pairing_warning = context.check_pairing(live=parameters.live, force=parameters.force)
        writer = context.open_writer() if parameters.live else None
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
        self._run = SyncRun(context, Selection(engine, kinds, stages, affects_stored_row), writer)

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

    def _build_progress(self) -> RunProgress:
        kinds = [
            kind
            for kind in self._kinds
            if kind in self._run.step_kinds
            or (kind.name in self._completion_times and ("apply", kind.name) in self._step_results)
        ]
        return RunProgress(
            summary=list(map(self._format_stage_line, kinds)),
            next_steps=build_undo_steps(self.folder),
            counts={kind.name: self._count_step(kind) for kind in self._run.step_kinds},
        )

    def _build_outcome(self) -> RunOutcome:
        parameters, run = self.parameters, self._run
        self.findings = build_findings_frame([*run.log.list_resolved(), *run.log.list_remaining()])
        if run.violations or not parameters.live:
            scope = parameters.model_dump(mode="json", include={"only", "since"}, exclude_none=True)
            run.save_plan(scope, AccessPolicy())
        has_skipped = self._completion_times or self._has_skipped_periods
        return build_outcome(
            run,
            self._build_progress().counts,
            parameters,
            self.folder,
            violations=run.violations,
            skipped_by=self._checkpoint.path if has_skipped else None,
            pairing_warning=self._pairing_warning,
            read_error=run.engine.read_error,
        )


def _require_writable(path: Path) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}. Name another file with --summary.")


def _is_create(comparison: Comparison) -> bool:
    return comparison.change is not None and not comparison.change.before


def build_outcome(
    run: SyncRun,
    counts: Mapping[str, Mapping[str, int]],
    parameters: BackfillParameters,
    directory: RunDirectory,
    *,
    violations: Sequence[LimitViolation],
    skipped_by: Path | None,
    pairing_warning: str,
    read_error: str,
) -> RunOutcome:
    """`skipped_by` is the state file, if the run skipped work that it records as done."""
    live = parameters.live
    results, changed = run.log.list_remaining(), run.list_written()
    unwritten = [result for result in results if result.is_retryable]
    sentences = [
        pairing_warning,
        f"{'Wrote' if live else 'Dry run: would write'} {_describe_writes(counts)}.",
        format_visibility_changes(changed, is_applied=live),
        f"Skipped what {skipped_by.name} records as done." if skipped_by else "",
        format_limit_violations(violations),
        "The backfill stopped after that stage." if violations and live else "",
        read_error,
        f"Not written: {format_kind_counts(r.kind for r in unwritten)}." if unwritten else "",
    ]
    next_steps = [
        *_iterate_plan_steps(parameters, directory, violations, has_changes=bool(changed)),
        *_iterate_leak_steps(results, parameters, directory),
        *build_seed_steps(unwritten),
        *build_rejection_steps(unwritten),
        *(_iterate_retry_steps(unwritten, parameters) if live else ()),
        *build_next_steps(
            [result for result in unwritten if result.skip_reason in _SOURCE_REASONS], directory
        ),
        *build_undo_steps(directory),
    ]
    status: Status = "attention" if live and (unwritten or violations) else "clean"
    message = " ".join(filter(None, sentences))
    return RunOutcome("failed" if read_error else status, message, next_steps)


def _describe_writes(counts: Mapping[str, Mapping[str, int]]) -> str:
    kinds = (k for name, step in counts.items() for k in repeat(KINDS[name], step["written"]))
    clauses = [format_kind_counts(kinds)]
    if cascaded_count := sum(step.get("cascaded", 0) for step in counts.values()):
        clauses.append(f"{format_count(cascaded_count, 'row')} to follow a parent")
    return ", and ".join(filter(None, clauses)) or "nothing"


def _iterate_plan_steps(
    parameters: BackfillParameters,
    directory: RunDirectory,
    violations: Sequence[LimitViolation],
    *,
    has_changes: bool,
) -> Iterator[NextStep]:
    if not (violations or (has_changes and not parameters.live)):
        return
    yield build_apply_step(directory, force=parameters.force, reason=parameters.reason)
    command = ("backfill", *parameters.format_flags(live=True))
    if not violations:
        description = "Copy what Eagle has at that time, with checkpoints."
        yield build_step(description, *command, is_alternative=True)
    elif parameters.live:
        yield build_step("Then run the remaining stages.", *command)


def _iterate_leak_steps(
    results: list[RecordResult], parameters: BackfillParameters, directory: RunDirectory
) -> Iterator[NextStep]:
    if leaks := [
        result for result in results if Finding.LEAK in result.findings and result.will_be_public
    ]:
        yield build_step(
            f"The public still sees {format_kind_counts(r.kind for r in leaks)} that Eagle "
            "does not publish. Plan a repair of this run's findings that hides them.",
            *("repair", "--from-run", directory.path.name, "--hide-unpublished"),
            *(["--force"] if parameters.force else []),
        )


def _iterate_retry_steps(
    unwritten: list[RecordResult], parameters: BackfillParameters
) -> Iterator[NextStep]:
    missing_parents = {result.missing_parent for result in unwritten if result.missing_parent}
    if missing_parents and all(parent.kind is not PROJECTS for parent in missing_parents):
        names = format_list(sorted(f"{p.kind.noun} {p.key}" for p in missing_parents), at_most=5)
        kinds = {
            *(parent.kind for parent in missing_parents),
            *(result.kind for result in unwritten),
        }
        only = ",".join(name for name, kind in KINDS.items() if kind in kinds)
        yield build_step(
            f"The mirror lacks {names}. Copy the parents first.",
            *("backfill", *parameters.format_flags(only=only, since=None)),
        )
    reasons = {result.unresolved_reason for result in unwritten}
    if reasons - {
        ApplyStatus.REJECTED,
        SkipReason.NO_PARENT,
        SkipReason.OVER_LIMIT,
        *_SOURCE_REASONS,
    }:
        yield build_step("findings.csv says why each row was not written. A rerun retries them.")
