"""Undo: restore the rows that a live run changed, wherever that is still safe."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from opslib.common.clock import ServerClock
from opslib.demi.rows import RowReader
from opslib.errors import OpsError, UsageError
from opslib.jobs.base import Job, StepKey, register_step
from opslib.jobs.next_steps import build_manual_step, build_step
from opslib.jobs.outcome import RunState
from opslib.jobs.parameters import UndoParameters
from opslib.jobs.undo import views
from opslib.jobs.undo.items import EXPOSURE_REASONS, UndoItem, UndoSkipReason
from opslib.jobs.undo.planner import UndoPlanner
from opslib.model.values import parse_timestamp
from opslib.report.elements import View
from opslib.report.text import format_count, format_kind_counts, format_stage_line
from opslib.runs.checkpoints import BackfillCheckpoint
from opslib.runs.directory import RunDirectory, get_runs_root
from opslib.runs.journal import JournalHeader, count_entries, has_partial_line, read_header
from opslib.runs.listing import FINISHED_STATUSES, StoredRun, list_stored_runs
from opslib.runs.lock import acquire_state_lock
from opslib.runs.manifest import require_unaltered
from opslib.runs.result import NextStep, Result, StepPurpose

MAX_PLAN_AGE_SECONDS = 60
"""An older plan, as in an open notebook, is rechecked before the first write."""
_WRITE_FAILURES = (UndoSkipReason.WRITE_CONFLICT, UndoSkipReason.WRITE_REJECTED)


class Undo(Job[UndoParameters]):
    """Steps: `plan()`, `apply()`, `finish()`."""

    name = "undo"
    parameters_model = UndoParameters

    def _prepare_run(self) -> None:
        context, run_id = self.context, self.parameters.run_id
        self._target = target = open_target_run(run_id) if run_id else None
        if target is None:
            self._undoable_runs = list_undoable_runs()
            return
        self._planner = UndoPlanner(
            journal_file=target.directory.journal_file,
            store=context.store,
            row_reader=RowReader(context.store),
            clock=ServerClock(context.clock, context.store),
            progress=context.progress,
            diffs=context.diffs,
            allow_widen=self.parameters.allow_widen,
        )
        mirror = context.environment["mirror"]
        if target.header and target.header.mirror != mirror:
            raise UsageError(
                f"Run {target.name} wrote to {target.header.mirror}, but the environment names "
                f"{mirror}. Set COSMOS_ENDPOINT and COSMOS_NOSQL_DATABASE as for that run."
            )
        self._writer = context.open_writer() if self.parameters.live else None

    @register_step
    def plan(self) -> View:
        """Compare the run's journal with the stored rows. Without `run_id`, list the live runs."""
        if self._target is None:
            return views.build_runs_view(self._undoable_runs)
        self._planner.load_journal(self.parameters.id)
        self._planner.plan_changes()
        self._planned_at = self.context.clock.monotonic()
        return views.UndoPlanView(self._planner.items, self.context.diffs)

    @register_step
    def apply(self) -> View:
        """Restore the rows. Without `live`, only count them."""
        if self._target is None:
            return View("No run was named, so there is nothing to apply.")
        if self._writer:
            if self.context.clock.monotonic() - self._planned_at > MAX_PLAN_AGE_SECONDS:
                self._planner.plan_changes()
            self._reset_backfill_stages(self._target)
            self._planner.apply_changes(self._writer)
        if not (items := self._planner.items):
            return View(_format_no_writes(self._target))
        return views.UndoResultView(self._format_summary(), items, self.context.diffs)

    def _list_steps(self) -> list[StepKey]:
        return [("plan",), ("apply",)]

    def _reset_backfill_stages(self, target: TargetRun) -> None:
        """Remove the undone kinds from the run's state file, or a backfill would skip them."""
        result = target.result
        path = result and result.parameters.get("state")
        if not (result and path and Path(path).is_file()):
            return
        with acquire_state_lock(Path(path), run=self.folder.path):
            since = parse_timestamp(result.parameters.get("since"))
            checkpoint = BackfillCheckpoint(Path(path), result.environment, since)
            if not checkpoint.mismatch_warning:
                for kind in {item.kind for item in self._planner.items if item.is_pending}:
                    checkpoint.reset_stage(kind.name)
                checkpoint.save_state()

    def _list_items(self) -> list[UndoItem]:
        """Return none until the plan is complete: an item without an action reads as restored."""
        return self._planner.items if self._target and ("plan",) in self._step_results else []

    def _format_summary(self) -> list[str]:
        return [
            format_stage_line(self.name, kind_name, counters, live=self.parameters.live)
            for kind_name, counters in views.count_items(self._list_items()).items()
        ]

    def _get_state(self) -> RunState:
        if self._target is None:
            runs = self._undoable_runs
            note = f"{format_count(len(runs), 'live run')} wrote. Set run_id to one of them."
            return RunState(notes=[note], summary=views.format_run_lines(runs))
        items, notes = self._list_items(), []
        if any(item.skip_reason for item in items):
            notes.append("findings.csv gives the reasons.")
        elif items and not any(item.action for item in items):
            notes.append(f"The mirror stores {format_count(len(items), 'row')} as before the run.")
        elif not items and ("plan",) in self._step_results:
            notes.append(_format_no_writes(self._target))
        return RunState(
            records=[item.get_state() for item in items if item.action or item.skip_reason],
            notes=notes,
            summary=self._format_summary(),
            counts=views.count_items(items),
            related_runs={"undoes": self._target.name},
        )

    def _close_records(self) -> pd.DataFrame:
        for item in self._list_items():
            if item.is_pending and self.parameters.live:
                item.skip_reason = UndoSkipReason.STOPPED
        return views.build_undo_findings(self._list_items())

    def _list_next_steps(self, *, is_finished: bool) -> Iterator[NextStep]:
        items, live = self._list_items(), self.parameters.live
        if not (is_finished and self._target):
            return

        def build_undo_step(purpose: StepPurpose, description: str, **overrides: Any) -> NextStep:
            return build_step(
                purpose, description, self.name, **self.parameters.given_values | overrides
            )

        has_writes = any(item.is_undone for item in items)
        if has_writes and not live:
            yield build_undo_step(StepPurpose.APPLY, "If the plan is correct, apply it.", live=True)
        if any(item.skip_reason in _WRITE_FAILURES for item in items):
            yield build_undo_step(StepPurpose.RESUME, "Retry the rows whose writes failed.")
        if exposing := [item.kind for item in items if item.skip_reason in EXPOSURE_REASONS]:
            yield build_undo_step(
                StepPurpose.PLAN,
                "Only if Eagle did not withdraw or redact them on purpose, plan an undo that also "
                f"restores {format_kind_counts(exposing)}.",
                is_alternative=has_writes and not live,
                live=False,
                allow_widen=True,
            )
        if has_writes and live:
            if self._target.result is None:
                yield build_manual_step(
                    "That run's result.json is unreadable, so its state file was not updated. "
                    "If it had one, delete it before the next backfill."
                )
            description = "See how the mirror now differs from Eagle."
            yield build_step(StepPurpose.INVESTIGATE, description, "reconcile", comments=True)


def _format_no_writes(target: TargetRun) -> str:
    return f"Run {target.name} wrote nothing."


@dataclass(frozen=True)
class TargetRun:
    directory: RunDirectory
    header: JournalHeader | None
    """None if the run wrote nothing."""
    result: Result | None
    """None if result.json is corrupt or altered. The journal alone is enough for an undo."""

    @property
    def name(self) -> str:
        return self.directory.path.name


def open_target_run(run_id: str) -> TargetRun:
    """Return the run `run_id`. Raise OpsError if its journal is missing, altered or truncated."""
    directory = RunDirectory.find_run(run_id)
    require_unaltered(directory, directory.journal_file)
    header, result = read_header(directory.journal_file), None
    try:
        require_unaltered(directory, directory.result_file)
        result = directory.read_result()
    except OpsError:
        if header is None:  # only the result can show that the run wrote nothing
            raise
    if result and result.is_live:
        _require_complete_journal(directory, result)
    return TargetRun(directory, header, result)


def list_undoable_runs() -> list[StoredRun]:
    """Return the runs that have a journal, the newest first."""
    return [run for run in list_stored_runs(get_runs_root()) if run.directory.journal_file.exists()]


def _require_complete_journal(directory: RunDirectory, result: Result) -> None:
    """Compare the journal with the result's counters: a run may have no manifest."""
    if result.job == "repush":
        raise UsageError(
            f"Run {result.run} is a repush. DEMI made those writes, and they cannot be undone."
        )
    path, write_count = directory.journal_file, result.write_count
    entry_count = count_entries(path)
    if write_count and not entry_count:
        raise OpsError(
            f"Run {result.run} wrote to the mirror, but {path} is missing or empty. "
            "Restore it from a backup: an undo needs it."
        )
    if entry_count < write_count or (result.status in FINISHED_STATUSES and has_partial_line(path)):
        raise OpsError(
            f"{path} is truncated: it has {entry_count:,} complete entries, and run {result.run} "
            f"made {write_count:,} writes. Restore it from a backup. Nothing was written."
        )
