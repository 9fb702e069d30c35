"""Repush: send records from Eagle's MongoDB to DEMI's push routes."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

import pandas as pd

from opslib.demi.push_client import PushClient
from opslib.demi.rows import RowReader
from opslib.eagle.mongo.repository import MongoRepository
from opslib.eagle.mongo.source import MongoSource
from opslib.eagle.source import SourceUsage
from opslib.errors import UsageError
from opslib.jobs.base import Job, StepKey, register_step
from opslib.jobs.next_steps import build_manual_step, build_step
from opslib.jobs.outcome import RunState
from opslib.jobs.parameters import RepushParameters
from opslib.jobs.repush import selection, views
from opslib.jobs.repush.exclusions import (
    ALLOW_WIDEN,
    MIRROR_CHECKED_KINDS,
    ExclusionChecker,
    list_taken_down_ids,
)
from opslib.jobs.repush.selection import RepushKindState
from opslib.jobs.repush.sender import PushSender
from opslib.model.kinds import DOCUMENTS, PROJECTS, PUSH_KINDS, UPDATES
from opslib.model.values import is_object_id
from opslib.report.elements import View
from opslib.report.text import format_count
from opslib.runs import pairing
from opslib.runs.checkpoints import IdListDigest, RepushCheckpoint, RepushState
from opslib.runs.directory import RunDirectory
from opslib.runs.ids_file import write_ids
from opslib.runs.result import NextStep, StepPurpose
from opslib.runs.tables import create_findings_frame
from opslib.settings import MirrorSettings, MongoSettings, PushSettings, require_settings

log = logging.getLogger(__name__)

DEFAULT_CONCURRENCY = 4

_NO_MIRROR_MESSAGE = (
    "A push of a project, a document or a period can undo what staff did in DEMI, and without "
    "COSMOS_ENDPOINT that cannot be detected. Set it, or accept that with --allow-widen."
)


class Repush(Job[RepushParameters]):
    """Steps: `survey()`, `plan()`, `push()`, `finish()`."""

    name = "repush"
    parameters_model = RepushParameters

    def _prepare_run(self) -> None:
        require_settings(MongoSettings, PushSettings)
        parameters, context = self.parameters, self.context
        mongo_settings, push_settings = MongoSettings.load(), PushSettings.load()
        has_mirror = context.has_given_store or os.environ.get("COSMOS_ENDPOINT", "").strip()
        self._mirror = MirrorSettings.load().identity if has_mirror else None
        self._requested_ids = selection.get_requested_ids(
            parameters, self._mirror, self._resolve_keys
        )
        self._from_run = parameters.from_run and RunDirectory.find_run(parameters.from_run).path
        self._states = [RepushKindState(PUSH_KINDS[name]) for name in self._requested_ids]
        self._notes: list[str] = []
        self._pairing_warnings: list[str] = []
        self._is_planned = False
        register = context.resources.enter_context
        self._repository = register(closing(MongoRepository(mongo_settings)))
        self._source = register(closing(MongoSource(mongo_settings, context.clock)))
        self._client = register(
            closing(PushClient(push_settings, context.clock, rate=parameters.rate))
        )
        limiter = self._client.rate_limiter
        context.track_push_usage(
            lambda: SourceUsage(limiter.requests, limiter.throttled, limiter.waited)
        )
        environment = {"mongodb": self._repository.address, "gateway": push_settings.identity}
        context.record_systems(**environment, **({"mirror": self._mirror} if self._mirror else {}))
        self._checker = self._create_checker()
        self._state_path = parameters.state or self.folder.path / "repush.state.json"
        self._checkpoints = {
            push_kind: self._open_checkpoint(push_kind, environment)
            for push_kind in self._requested_ids
        }
        if parameters.live and self._states:
            log.info("[repush] If this run stops, resume: %s", self._build_resume_step().command)

    @register_step
    def survey(self) -> View:
        """Check the pairing, and select the records in MongoDB."""
        self._check_pairings()
        for state in self._states:
            checkpoint = self._checkpoints[state.push_kind]
            selection.select_records(
                state,
                checkpoint,
                self._repository,
                requested_ids=self._requested_ids[state.push_kind],
                since=self.parameters.since,
            )
            self._notes += self._iterate_selection_notes(state, checkpoint)
        return views.build_survey_view(self._states, [*self._pairing_warnings, *self._notes])

    @register_step
    def plan(self) -> View:
        """Exclude the records whose push is unsafe, and estimate the time for the others."""
        for state in self._states:
            selection.apply_exclusions_and_limit(state, self._checker, self.parameters.limit)
            state.names = selection.read_display_names(state, self._source)
        self._is_planned = True
        return views.build_plan_view(self._states, self.parameters.rate)

    @register_step
    def push(self) -> View:
        """Send the plan, parent kinds before child kinds. Without `live`, send nothing."""
        if self.parameters.live:
            self._save_pairings()
            log.info("[repush] %s", views.format_estimate(self._states, self.parameters.rate))
            for state in self._states:
                # A project's push cascades to all its documents.
                default_concurrency = 1 if state.kind is PROJECTS else DEFAULT_CONCURRENCY
                PushSender(
                    state=state,
                    checkpoint=self._checkpoints[state.push_kind],
                    repository=self._repository,
                    client=self._client,
                    checker=self._checker,
                    directory=self.folder,
                    clock=self.context.clock,
                    progress=self.context.progress,
                ).send_queue(self.parameters.concurrency or default_concurrency)
                state.names = selection.read_display_names(state, self._source)
        return views.build_push_view(self._states, live=self.parameters.live)

    def _list_steps(self) -> list[StepKey]:
        return [("survey",), ("plan",), ("push",)]

    def _resolve_keys(self, record_ids: list[str]) -> list[str]:
        """Return Eagle's ids for `record_ids`. Only the mirror knows those of its own ids."""
        if self._mirror and not all(map(is_object_id, record_ids)):
            record_ids = RowReader(self.context.store).resolve_keys(record_ids)
        for record_id in record_ids:
            if not is_object_id(record_id):
                advice = "The mirror links it to none" if self._mirror else "Set COSMOS_ENDPOINT"
                raise UsageError(f"A repush needs the Eagle id of {record_id}. {advice}.")
        return sorted(set(record_ids))

    def _create_checker(self) -> ExclusionChecker:
        parameters = self.parameters
        needs_mirror = any(state.kind in MIRROR_CHECKED_KINDS for state in self._states)
        is_unverifiable = needs_mirror and not (self._mirror or parameters.allow_widen)
        self._is_live_run_refused = is_unverifiable and not parameters.from_run
        if self._is_live_run_refused and parameters.live:
            raise UsageError(_NO_MIRROR_MESSAGE)
        if is_unverifiable:
            self._notes.append(_NO_MIRROR_MESSAGE)
        # Without --from-run, a live run that lacks a flag is refused. So its dry run excludes
        # nothing for that flag, and shows all that the flag would send.
        return ExclusionChecker(
            repository=self._repository,
            row_reader=RowReader(self.context.store) if self._mirror else None,
            taken_down_ids=() if self._mirror else list_taken_down_ids(self.folder.path.parent),
            allow_widen=parameters.allow_widen,
            allow_email=parameters.allow_email or not parameters.from_run,
            assume_takedowns=is_unverifiable and bool(parameters.from_run),
        )

    def _open_checkpoint(self, push_kind: str, environment: dict[str, str]) -> RepushCheckpoint:
        path = selection.get_state_path(self._state_path, push_kind, self.parameters)
        record_ids = self._requested_ids[push_kind]
        initial_state = RepushState(
            environment=environment,
            kind=push_kind,
            ids=IdListDigest.compute_digest(record_ids) if record_ids else None,
            since=self.parameters.since,
            last_id=None,
        )
        if not self.parameters.live:
            return RepushCheckpoint(path, initial_state)
        self.context.lock_state_file(path)
        checkpoint = RepushCheckpoint(path, initial_state)
        checkpoint.save_state(self.context.clock.now())  # an unwritable path fails before any push
        return checkpoint

    def _build_pairings(self) -> list[pairing.Pairing]:
        """Return the gateway's pairing with this MongoDB, and the mirror's if one is configured."""
        return [
            pairing.Pairing(
                target=target,
                source_name="mongodb",
                source_identity=self._repository.get_identity(),
                run=self.context.run_name,
            )
            for target in filter(None, (self.context.environment["gateway"], self._mirror))
        ]

    def _check_pairings(self) -> None:
        live, force = self.parameters.live, self.parameters.force
        conflicts = (
            pairing.check_pairing(p, live=live, force=force) for p in self._build_pairings()
        )
        self._pairing_warnings = list(filter(None, conflicts))

    def _save_pairings(self) -> None:
        self._check_pairings()  # another run may have paired the gateway since `survey`
        for requested in self._build_pairings():
            # A push does not show that this MongoDB is behind the API that a mirror is paired with.
            if self.parameters.force or not pairing.check_pairing(requested, any_type=True):
                pairing.save_pairing(requested, force=self.parameters.force)

    def _iterate_selection_notes(
        self, state: RepushKindState, checkpoint: RepushCheckpoint
    ) -> Iterator[str]:
        if checkpoint.last_id:
            yield f"Resuming {state.push_kind} after {checkpoint.last_id}, from {checkpoint.path}."
            if checkpoint.lacks_environment:
                yield "That state file names no environment, so it is assumed to be for this one."
        if state.undated_count:
            yield f"--since skipped {format_count(state.undated_count, 'record')} with no date."
        if self.parameters.since and state.kind is PROJECTS:
            yield (
                "--since cannot detect an edit to a project that set no timestamp. "
                "To be sure of one, use --ids-file or push them all."
            )
        if state.kind is DOCUMENTS and state.queue:
            yield "A document's push overwrites any edit that staff made to it in DEMI."

    def _get_state(self) -> RunState:
        live, states = self.parameters.live, self._states if self._is_planned else []
        notes = views.describe_counters(states, live=live, rate=self.parameters.rate)
        return RunState(
            records=[record for state in states for record in state.iterate_records(live=live)],
            notes=[*notes, *self._pairing_warnings],
            summary=[
                *views.format_summary(states, live=live),
                *(f"[repush] {n}" for n in self._notes),
            ],
            counts={state.push_kind: state.build_counters(live=live) for state in states},
            related_runs={"from_run": self._from_run.name} if self._from_run else {},
        )

    def _close_records(self) -> pd.DataFrame:
        return create_findings_frame(
            row for state in self._states for row in state.iterate_findings()
        )

    def _get_resume_parameters(self) -> dict[str, Any]:
        """They work from any directory. `force` is not carried over."""
        state = {"state": self._state_path} if self.parameters.live else {}
        return self.parameters.given_values | {"force": False, "from_run": self._from_run} | state

    def _list_next_steps(self, *, is_finished: bool) -> Iterator[NextStep]:
        states, build_rerun = self._states, partial(self._build_rerun_step, StepPurpose.RESUME)
        if not is_finished:
            return
        results = (result for state in states for result in state.results.values())
        if not self.parameters.live and any(state.queue for state in states):
            yield from self._iterate_live_steps()
        elif any(result.status == "failed" for result in results):
            yield build_rerun("Retry what DEMI did not accept.")
        elif any(state.over_limit_count for state in states):
            yield build_rerun("Continue after the limit.")
        yield from (self._build_override_step(state) for state in states if state.overridable_ids)
        if missing_ids := sorted(key for state in states for key in state.missing_ids):
            path = self.folder.path / "not-in-mongodb.txt"
            write_ids(path, missing_ids)
            description = (
                "A deleted record cannot be pushed. Plan a repair that hides the rows of these."
            )
            yield build_step(
                StepPurpose.PLAN, description, "repair", ids_file=path, hide_unpublished=True
            )

    def _iterate_live_steps(self) -> Iterator[NextStep]:
        build_live = partial(
            self._build_rerun_step, StepPurpose.APPLY, live=True, force=self.parameters.force
        )
        if self._is_live_run_refused:
            yield build_manual_step(
                "Set COSMOS_ENDPOINT, so that takedowns are excluded, and rerun this."
            )
            description = "Send them without it, which reverts any staff takedown."
            yield build_live(description, allow_widen=True, is_alternative=True)
        elif not self.parameters.from_run and self._states[0].kind is UPDATES:
            yield build_live("Send them. DEMI may then email subscribers.", allow_email=True)
        else:
            yield build_live("Send them.")

    def _build_override_step(self, state: RepushKindState) -> NextStep:
        record_ids = state.overridable_ids
        path = self.folder.path / f"held-{state.push_kind}.txt"
        write_ids(path, record_ids)
        flags = {state.exclusions[key].override_flag for key in record_ids}
        return build_step(
            StepPurpose.PLAN,
            f"Check the {format_count(len(record_ids), 'excluded record')} in findings.csv. Only "
            "if all are safe, plan their push; for some, pass an edited copy of this file.",
            self.name,
            kind=state.push_kind,
            ids_file=path,
            allow_email=state.kind is UPDATES,
            allow_widen=ALLOW_WIDEN in flags,
        )

    def _build_rerun_step(
        self, purpose: StepPurpose, description: str, **overrides: Any
    ) -> NextStep:
        return build_step(
            purpose, description, self.name, **self._get_resume_parameters() | overrides
        )
