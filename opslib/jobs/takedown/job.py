"""Takedown: hide one record from the public, hold it, and check that from the public's side."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from opslib.common.durations import parse_duration_seconds
from opslib.demi.public_client import PublicAnswer, PublicCheck, PublicRoute
from opslib.errors import UsageError
from opslib.jobs.base import Job, StepKey, register_step
from opslib.jobs.next_steps import MAX_INLINE_IDS, build_manual_step, build_step
from opslib.jobs.outcome import RecordState, RunState
from opslib.jobs.parameters import TakedownParameters
from opslib.jobs.sync_run import SyncRun
from opslib.jobs.takedown import views
from opslib.jobs.takedown.selection import TakedownSelection
from opslib.model.comparison import RecordPair
from opslib.model.findings import Finding
from opslib.model.kinds import COMMENTS, KINDS
from opslib.report.elements import View
from opslib.report.public_check import (
    NOT_CHECKED,
    build_public_check_view,
    describe_sample,
    select_records,
)
from opslib.report.text import format_list
from opslib.report.views import ApplyView, PlanView
from opslib.runs.exposure import read_exposure
from opslib.runs.listing import StoredRun
from opslib.runs.result import NextStep, StepPurpose
from opslib.runs.tables import write_findings
from opslib.sync.compare.takedown import TakedownComparator


class Takedown(Job[TakedownParameters]):
    """Steps: `plan()`, `apply()`, `check_public()`, `describe_incident()`, `finish()`."""

    name = "takedown"
    parameters_model = TakedownParameters
    _public_check: PublicCheck | None = None
    _purge_command: str | None = None

    @register_step
    def plan(self) -> PlanView:
        """Find the record, its descendants and its attachments. Nothing is written."""
        for stage in self._selection.stages:
            self._run.compare_stage(stage, self._run.plan_batch)
        return PlanView(self._run.log.list_found(), (), self.context.diffs)

    @register_step
    def apply(self) -> View:
        """Narrow and hold the rows, parents first, and read them again. It needs `live`."""
        run = self._run
        if not run.writer:
            return View("This is a dry run, so nothing was written.")
        for kind in KINDS.values():
            run.apply_kind(kind)
        run.verify_changes()
        return ApplyView(
            views.describe_writes(run.list_written(), live=True),
            written=run.list_written(),
            unresolved=run.log.list_remaining(),
            diff_spool=self.context.diffs,
        )

    @register_step
    def check_public(self) -> View:
        """Ask DEMI, as the public would, whether it serves any of the rows."""
        rows, parameters = self._selection.read_rows(), self.parameters
        self._purge_command = views.format_purge_command(rows)
        if self._public_client:
            wait_seconds = parameters.live and parse_duration_seconds(parameters.wait or "")
            self._public_check = self._public_client.check_rows(
                rows, wait_seconds=wait_seconds or 0
            )
        return build_public_check_view(self._public_check)

    @register_step
    def describe_incident(self) -> View:
        """Show how long the record was exposed, what to purge, and what cannot be recalled."""
        context, (kind, key) = self.context, self._selection.subject
        write_findings(self.folder.findings_file, self._run.log.build_findings())
        result = self.result.model_copy(update={"finished_at": context.clock.now()})
        exposure = read_exposure(
            self.folder.path.parent,
            context.environment["mirror"],
            key,
            current_run=StoredRun(self.folder, result),
        )
        pair = self._selection.subject_pair or RecordPair(key, [], None)
        return views.build_incident_view(kind, pair, exposure, self._purge_command)

    def _prepare_run(self) -> None:
        context, parameters = self.context, self.parameters
        context.record_parameters(reason=parameters.ticket)
        engine = context.create_engine(comparator_type=TakedownComparator)
        self._public_client = context.open_public_client()
        if parameters.wait and not self._public_client:
            raise UsageError("--wait polls the public search, so it needs DEMI_PUBLIC_BASE.")
        self._selection = TakedownSelection(engine, context.source, parameters.record_id)
        self._run = SyncRun(context, self._selection, live=parameters.live)

    def _list_steps(self) -> list[StepKey]:
        return [("plan",), ("apply",), ("check_public",), ("describe_incident",)]

    def _get_state(self) -> RunState:
        run, check, live = self._run, self._public_check, self.parameters.live
        is_planned = ("plan",) in self._step_results
        state = run.get_state(is_compared=is_planned)
        if not is_planned:
            return RunState(description="It wrote nothing.")
        # A dry run leaves the record public, so it must not exit 0 either.
        records = {
            (r.kind, r.key): r._replace(
                is_unresolved=r.is_unresolved or (r.is_written and not live)
            )
            for r in state.records
        }
        for probe in check.probes if check else ():
            if probe.answer is not PublicAnswer.NOT_SERVED:
                record = records.get((probe.kind, probe.key), RecordState(probe.kind, probe.key))
                records[probe.kind, probe.key] = record._replace(is_unresolved=True)
        is_checked = ("check_public",) in self._step_results and not state.problem
        is_complete = is_checked and not any(r.is_unresolved for r in records.values())
        subject, written = views.format_records([self._selection.subject]), run.list_written()
        heading = "COMPLETE" if is_complete else "NOT COMPLETE" if live else "DRY RUN"
        sentences = [
            f"{heading}: the takedown of {subject}.",
            *views.iterate_problems(run.log.list_remaining(), check, live=live),
            views.describe_writes(written, live=live),
        ]
        if is_complete:
            sentences.append("No row is public, and no push can reopen one.")
        if is_checked and check is None:
            sentences += [NOT_CHECKED, run.describe_caches()]
        elif check and is_complete:
            sentences += ["The public site serves none of it.", describe_sample(check)]
        written_counts = Counter(result.kind for result in written)
        return replace(
            state,
            records=list(records.values()),
            description=" ".join(filter(None, sentences)),
            causes=(),
            fixed_causes=(),
            counts={
                kind.name: {"compared": len(keys), "written": written_counts[kind]}
                for kind, keys in self._selection.keys.items()
                if keys
            },
        )

    def _close_records(self) -> pd.DataFrame:
        return self._run.close_records()

    def _list_next_steps(self, *, is_finished: bool) -> Iterator[NextStep]:
        if not is_finished:
            return
        remaining, check = self._run.log.list_remaining(), self._public_check
        given_values = self.parameters.given_values
        parameters: dict[str, Any]
        if reopenable := [r.key for r in remaining if Finding.REOPENABLE in r.findings]:
            keys = format_list(reopenable, at_most=MAX_INLINE_IDS)
            yield build_manual_step(f"Have Eagle's staff unpublish {keys} in Eagle.")
        if not self.parameters.live and any(result.action for result in remaining):
            parameters = {"ticket": "TICKET"} | given_values | {"live": True}
            yield build_step(StepPurpose.APPLY, "Take it down.", self.name, **parameters)
        elif any(record.is_unresolved for record in self._get_state().records):
            is_listed = check and select_records(check, PublicAnswer.SERVED, PublicRoute.SEARCH)
            parameters = ({"wait": "15m"} if is_listed else {}) | given_values
            description = (
                f"{'Then run' if reopenable else 'Run'} it again, to confirm. That is harmless."
            )
            yield build_step(StepPurpose.RESUME, description, self.name, **parameters)
        if self.parameters.live and self._purge_command:
            yield build_manual_step("Have the edge's cache purged: the report lists the paths.")
        kind, pair = self._selection.subject[0], self._selection.subject_pair
        if (
            pair
            and kind is not COMMENTS
            and (
                document_ids := {
                    key for row in pair.rows for key in kind.iterate_attachment_ids(row)
                }
            )
        ):
            keys = format_list(sorted(document_ids), at_most=MAX_INLINE_IDS)
            yield build_manual_step(
                f"Its documents keep their access ({keys}). Take down any that must go."
            )
