"""The one loop over stages, for every job that compares the two sides and may repair one."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import pandas as pd

from opslib.demi.public_client import CACHE_MINUTES
from opslib.errors import ReadError
from opslib.jobs.context import RunContext
from opslib.jobs.next_steps import build_apply_step, build_finding_steps
from opslib.jobs.outcome import RunState
from opslib.jobs.selection import Selection
from opslib.model.comparison import (
    AccessPolicy,
    ApplyStatus,
    Comparison,
    ComparisonBatch,
    RecordResult,
    SkipReason,
    VisibilityChange,
)
from opslib.model.findings import Finding
from opslib.model.kinds import COMMENTS, DOCUMENTS, KINDS, PROJECTS, Kind
from opslib.model.parents import PublicationStatus
from opslib.model.plan import LimitViolation, Plan, PlanHeader
from opslib.report.text import format_causes, format_count
from opslib.report.views import FindingsView, count_findings, format_limit_violations
from opslib.runs.checkpoints import BackfillCheckpoint
from opslib.runs.plan import write_plan
from opslib.runs.result import NextStep
from opslib.sync.apply import ApplyCallback
from opslib.sync.stages import Stage, StageMode, split_stages_at

log = logging.getLogger(__name__)

type BatchHandler = Callable[[Kind, ComparisonBatch], None]


class SyncRun:
    """Compares, plans, applies and verifies a selection, and logs each record's state.

    Without `live` it writes nothing.
    """

    def __init__(
        self, context: RunContext, selection: Selection, *, live: bool = False, force: bool = False
    ) -> None:
        self.pairing_warning = context.check_pairing(live=live, force=force)
        self.selection = selection
        self.engine = selection.engine
        self.writer = context.open_writer(context.source.verify_identity) if live else None
        self.log = context.log
        self.violations: list[LimitViolation] = []
        self.step_kinds: dict[Kind, list[Kind]] = {}
        """For each `apply` step that has started: its kind, and the kinds that it also handles."""
        self._context = context
        self._pending_stages = selection.stages
        self._completed_parents: set[str] = set()
        self._source_counts: Counter[Kind] = Counter()
        self._skipped_counts: Counter[Kind] = Counter()

    def compare_stage(self, stage: Stage, on_batch: BatchHandler | None = None) -> None:
        """Compare and log one stage. If this raises, the kind's coverage is `incomplete`."""
        kind, result_log = stage.kind, self.log
        if self.selection.is_scan:
            log.info("[%s] reading %s", self._context.result.job, kind.name)
        if kind in self.selection.kinds:
            result_log.coverage[kind.name] = "incomplete"
        for batch in self.selection.compare_stage(stage):
            result_log.compared_counts[kind.name] += len(batch.comparisons)
            result_log.add_comparisons(kind, batch.comparisons, self.engine.clock.now())
            if stage.mode is StageMode.SYNC:
                self._completed_parents.update(batch.completed_parents)
                self._source_counts[kind] += sum(bool(c.pair.record) for c in batch.comparisons)
                self._skipped_counts[kind] += batch.skipped_count
            if on_batch:
                on_batch(kind, batch)
        is_covered = self.selection.has_covered(stage, result_log.compared_counts[kind.name])
        result_log.coverage[kind.name] = "swept" if is_covered else "skipped"
        if self.engine.read_error and (is_covered or kind in self.selection.kinds):
            result_log.coverage[kind.name] = "incomplete"

    def plan_batch(self, kind: Kind, batch: ComparisonBatch) -> None:
        self.engine.planner.add_comparisons(kind, batch.comparisons, self.engine.clock.now())

    def check_limits(self, kinds: Iterable[Kind]) -> None:
        """Add the violations of `kinds`. After one, a live run changes no further stored row."""
        has_named_ids = not (self.selection.is_scan or "from_run" in self.selection.related_runs)
        for kind in kinds:
            self.violations += self.engine.find_limit_violations(kind, has_named_ids=has_named_ids)
        if self.writer and self.violations:
            self.log.skip_planned_changes(SkipReason.OVER_LIMIT)

    def save_plan(self, scope: dict[str, str], policy: AccessPolicy) -> None:
        context, changes = self._context, self.engine.planner.list_changes()
        unplanned: dict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)
        for result in self.log.list_remaining():
            if result.needs_attention and not result.action:
                unplanned[result.kind.name][result.key] = tuple(
                    filter(None, [result.resolution.key])
                )
        header = PlanHeader(
            run=context.run_name,
            source=context.environment["eagle"],
            mirror=context.environment["mirror"],
            scope=scope,
            policy=policy,
            change_count=len(changes),
            operator=context.result.operator,
            reason=context.result.parameters.get("reason"),
            unplanned=unplanned,
        )
        write_plan(context.directory, Plan(header, changes))

    def take_stages(self, kind: Kind) -> list[Stage]:
        """Return the stages of the step `apply(kind)`: up to `kind`, and those that follow it."""
        stages, self._pending_stages = split_stages_at(self._pending_stages, kind)
        self.step_kinds[kind] = [stage.kind for stage in stages]
        return stages

    def apply_kind(self, kind: Kind) -> None:
        if self.writer and not self.violations:
            if self.engine.planner.get_changes(kind):
                log.info("[%s] writing %s", self._context.result.job, kind.name)
            self.engine.apply_plan(kind, self.writer, self._create_result_handler(kind))

    def apply_creates(self, kind: Kind, creates: list[Comparison]) -> None:
        if self.writer and creates:
            self.engine.apply_creates(kind, creates, self.writer, self._create_result_handler(kind))

    def verify_changes(self) -> int:
        """Read every planned record again, and return their number."""
        verified_count = 0
        for kind in KINDS.values():
            for comparisons in self.engine.verify_changes(kind):
                self.log.add_verified(kind, comparisons)
                verified_count += len(comparisons)
        return verified_count

    def list_written(self, kinds: Iterable[Kind] = KINDS.values()) -> list[RecordResult]:
        """Return the records that were written or, in a dry run, would be."""
        return list(filter(self._is_written, self.log.list_found(kinds)))

    def count_step(self, kind: Kind) -> Counter[str]:
        """Return the counters of the step `apply(kind)`.

        Each record of `kind` that Eagle returned is counted under exactly one of `written`,
        `unchanged`, `skipped`, `dropped` and `errors`. Any other written row is `cascaded`.
        """
        counts = Counter(
            compared=self.log.compared_counts[kind.name],
            unchanged=self._source_counts[kind],
            skipped=self._skipped_counts[kind],
        )
        for found in self.log.list_found(self.step_kinds[kind]):
            remaining = self.log.get_remaining(found)
            reason = remaining and remaining.unresolved_reason
            is_selected = found.kind is kind and found.has_record
            if reason is ApplyStatus.REJECTED and not found.is_applied:
                name = "errors"
            elif self._is_written(found):
                name = "written" if is_selected else "cascaded"
            elif remaining and is_selected and _is_dropped(remaining):
                name = "dropped"
            else:
                name = "skipped" if Finding.HELD in found.findings else "unchanged"
            if is_selected or name in ("errors", "cascaded"):
                counts[name] += 1
                counts["unchanged"] -= is_selected
            counts["left"] += bool(reason)
            counts[Finding.PLAN_STALE] += reason is SkipReason.PLAN_STALE
        return counts

    def save_completed_periods(self, checkpoint: BackfillCheckpoint) -> None:
        """Record each period that was read in full, and none of whose comments is still due."""
        due_parents = self._find_due_parents([COMMENTS])
        if periods := self._completed_parents - due_parents:
            checkpoint.add_periods(COMMENTS.name, periods)
            checkpoint.save_state()

    def save_completed_step(
        self, checkpoint: BackfillCheckpoint, kind: Kind, counts: Mapping[str, int]
    ) -> None:
        """Record the step `apply(kind)` if it left nothing undone, so that a backfill skips it."""
        if kind is COMMENTS:
            self.save_completed_periods(checkpoint)
        if self.is_step_complete(kind):
            checkpoint.mark_completed(kind.name, self._context.clock.now(), counts)
        checkpoint.save_state()

    def is_step_complete(self, kind: Kind) -> bool:
        is_read = self.log.coverage[kind.name] == "swept"
        return is_read and not self._find_due_parents(self.step_kinds[kind])

    def build_findings_view(self) -> FindingsView:
        """Return the view of the comparison. A live run shows its writes in the later steps."""
        coverage, results = self.log.coverage, self.log.list_found()
        names = (name for name, state in coverage.items() if state != "skipped")
        if self.writer:
            results = [result._replace(apply_status=ApplyStatus.PENDING) for result in results]
        return FindingsView(
            results,
            compared={name: self.log.compared_counts[name] for name in names},
            coverage=coverage,
            incidents=self.engine.root_causes.list_incidents(results),
            diff_spool=self.log.diff_spool,
        )

    def close_records(self) -> pd.DataFrame:
        if self.writer:
            self.log.skip_planned_changes(SkipReason.STOPPED)
        return self.log.build_findings()

    def get_state(self, *, is_compared: bool) -> RunState:
        """`is_compared` says that every stage was compared."""
        result_log, remaining = self.log, self.log.list_remaining()
        root_causes, found = self.engine.root_causes, result_log.list_found()
        unfixed, fixed = (
            root_causes.split_incidents(found, remaining)
            if self.writer
            else (root_causes.list_incidents(found), [])
        )
        read_error = self.engine.read_error
        return RunState(
            records=result_log.list_states(is_dry_run=self._context.result.is_dry_run),
            compared_count=result_log.compared_counts.total() if is_compared else None,
            coverage=result_log.coverage,
            problem=ReadError(read_error) if read_error else None,
            notes=[self.pairing_warning, *self._iterate_notes()],
            finding_counts=count_findings(remaining),
            causes=format_causes(unfixed),
            fixed_causes=format_causes(fixed, is_fixed=True),
            related_runs=self.selection.related_runs,
        )

    def describe_caches(self) -> str:
        """Return how long the public may still see what this run hid, if it is of such a kind."""
        hidden = (
            r.visibility_change is VisibilityChange.HIDDEN
            for r in self.list_written([PROJECTS, DOCUMENTS])
        )
        is_cached = self.writer and any(hidden)
        return (
            f"Search and caches may show them for about {CACHE_MINUTES} more minutes."
            if is_cached
            else ""
        )

    def list_next_steps(
        self, *, is_finished: bool, force: bool = False, plan_run: str | None = None
    ) -> Iterator[NextStep]:
        """`plan_run` is the run whose plan has the changes that this run did not write."""
        result, remaining = self._context.result, self.log.list_remaining()
        if plan_run and is_finished and any(r.action for r in remaining):
            yield build_apply_step(plan_run, force=force, reason=result.parameters.get("reason"))
        # The plan, or the step that resumes the run, covers these.
        covered = {SkipReason.STOPPED, SkipReason.OVER_LIMIT, *([None] if plan_run else [])}
        uncovered = (r for r in remaining if not (r.action and r.unresolved_reason in covered))
        yield from build_finding_steps(
            uncovered, self._context.directory, is_finished=is_finished, force=force
        )

    def _iterate_notes(self) -> Iterator[str]:
        project_count = len(self.list_written([PROJECTS]))
        if project_count and "live" in self._context.result.parameters:
            yield (
                f"The groups and inspections of {format_count(project_count, 'project')} wait for "
                "DEMI's cascade, at the next push."
            )
        yield format_limit_violations(self.violations)

    def _is_written(self, found: RecordResult) -> bool:
        return found.is_applied if self.writer else found.action is not None

    def _find_due_parents(self, kinds: Iterable[Kind]) -> set[str | None]:
        """Return the parents of the records that a later step or run still has to write."""
        return {
            result.resolution.key
            for result in self.log.list_remaining(kinds)
            if _is_dropped(result)
            or (self.writer and result.action)
            # A run that skipped its stage would no longer report the leak.
            or (result.is_leak and not result.action)
        }

    def _create_result_handler(self, kind: Kind) -> ApplyCallback:
        return partial(self.log.add_apply_result, kind, now=self.engine.clock.now())


def _is_dropped(result: RecordResult) -> bool:
    """Return whether Eagle's record is not in the mirror yet, and a later run must write it."""
    is_published = result.resolution.publication_status is PublicationStatus.PUBLISHED
    return result.is_retryable or (result.has_record and not is_published)
