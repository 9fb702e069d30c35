"""Doctor: check the settings, the systems, and opslib's rules against the deployed DEMI."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

import pandas as pd

from opslib.common.clock import ServerClock
from opslib.demi.rows import RowReader
from opslib.errors import OpsError, UsageError
from opslib.jobs.base import Job, StepKey, register_step
from opslib.jobs.doctor import checks, views
from opslib.jobs.doctor.checks import Check, CheckResult, CheckState, run_check
from opslib.jobs.doctor.conformance import (
    RuleConformance,
    check_conformance,
    sample_pushed_rows,
)
from opslib.jobs.doctor.views import ChecksView, OwnedCounts
from opslib.jobs.next_steps import build_manual_step
from opslib.jobs.outcome import RecordState, RunState
from opslib.jobs.parameters import DoctorParameters
from opslib.model.kinds import DOCUMENTS, KINDS, PROJECTS, Kind
from opslib.runs.result import NextStep
from opslib.runs.tables import create_findings_frame
from opslib.settings import (
    EagleSettings,
    MirrorSettings,
    MongoSettings,
    PushSettings,
    SourceSettings,
    get_source_settings_type,
    require_settings,
)

_NOT_SET_FOR_REPUSH = "Not set. This host can run only a repush."
_NEEDS_SETTINGS = "Its settings are missing or invalid."


class Doctor(Job[DoctorParameters]):
    """Steps: `check_settings()`, `check_eagle()`, `check_mirror()`, `check_repush()`,
    `check_rules()`, `finish()`. A problem does not end the run: `finish()` names them all."""

    name = "doctor"
    parameters_model = DoctorParameters

    def _prepare_run(self) -> None:
        if not checks.is_configured(EagleSettings, MirrorSettings, MongoSettings, PushSettings):
            require_settings(get_source_settings_type(), MirrorSettings)
        self._results: list[CheckResult] = []
        self._conformances: list[RuleConformance] = []
        self._owned_counts: OwnedCounts = {}

    @register_step
    def check_settings(self) -> ChecksView:
        """Show the systems that the environment names."""
        return ChecksView(self._collect_results(self._iterate_settings_checks()))

    @register_step
    def check_eagle(self) -> ChecksView:
        """Read each dataset's total and some comments, and check the rate limit and the clock."""
        return ChecksView(self._collect_results(self._iterate_source_checks()))

    @register_step
    def check_mirror(self) -> ChecksView:
        """Check each container and its partition key, and that the mirror is this Eagle's."""
        return ChecksView(self._collect_results(self._iterate_mirror_checks()))

    @register_step
    def check_repush(self) -> ChecksView:
        """Connect to MongoDB and to DEMI's gateway, each only if one of its variables is set."""
        return ChecksView(self._collect_results(self._iterate_repush_checks()))

    @register_step
    def check_rules(self) -> ChecksView:
        """Map the records in the latest pushed rows, and compare with what DEMI stored."""
        results = self._collect_results(self._iterate_rule_checks())
        return ChecksView(
            results,
            *views.iterate_conformance_tables(self._conformances),
            *views.iterate_ownership_tables(self._owned_counts),
        )

    def _list_steps(self) -> list[StepKey]:
        return [(f"check_{part}",) for part in ("settings", "eagle", "mirror", "repush", "rules")]

    def _collect_results(self, results: Iterable[CheckResult]) -> list[CheckResult]:
        start_index = len(self._results)
        for result in results:  # one at a time, because a check can depend on the previous one
            self._results.append(result)
        return self._results[start_index:]

    def _has_passed(self, check: Check, subject: str | None = "") -> bool:
        return any(
            (result.check, result.subject, result.state) == (check, subject, CheckState.OK)
            for result in self._results
        )

    def _can_read(self, kind: Kind) -> bool:
        containers = (needed.container for needed in (kind, *kind.parents))
        return all(self._has_passed(Check.CONTAINER, container) for container in containers)

    def _iterate_settings_checks(self) -> Iterator[CheckResult]:
        is_repush_host = checks.is_configured(MongoSettings) and checks.is_configured(PushSettings)
        if is_repush_host and not checks.is_configured(EagleSettings, SourceSettings):
            yield CheckResult(Check.SOURCE_SETTINGS, CheckState.SKIPPED, _NOT_SET_FOR_REPUSH)
        else:
            yield run_check(
                Check.SOURCE_SETTINGS, lambda: get_source_settings_type().load().identity
            )
        if is_repush_host and not checks.is_configured(MirrorSettings):
            yield CheckResult(Check.MIRROR_SETTINGS, CheckState.SKIPPED, _NOT_SET_FOR_REPUSH)
        else:
            yield run_check(Check.MIRROR_SETTINGS, checks.describe_mirror_settings)

    def _iterate_source_checks(self) -> Iterator[CheckResult]:
        if not self._has_passed(Check.SOURCE_SETTINGS):
            yield CheckResult(Check.SOURCE, CheckState.SKIPPED, _NEEDS_SETTINGS)
            return
        # Opening an eagle-api sends no request, so only a failure to open it is a result.
        result = run_check(Check.SOURCE, lambda: self.context.source.info.identity)
        is_open = result.state is CheckState.OK
        yield from checks.check_source(self.context.source) if is_open else [result]

    def _iterate_mirror_checks(self) -> Iterator[CheckResult]:
        context = self.context
        if not self._has_passed(Check.MIRROR_SETTINGS):
            yield CheckResult(Check.MIRROR_CONNECTION, CheckState.SKIPPED, _NEEDS_SETTINGS)
            return
        yield run_check(Check.MIRROR_CONNECTION, lambda: f"opened a {type(context.store).__name__}")
        if self._has_passed(Check.MIRROR_CONNECTION):
            yield from checks.check_containers(context.store)
        if self._can_read(PROJECTS) and self._has_passed(Check.DATASET, PROJECTS.dataset):
            yield run_check(
                Check.PROJECT_COVERAGE,
                lambda: checks.describe_project_coverage(context.create_engine()),
            )
            info, mirror = context.source.info, context.environment["mirror"]
            yield run_check(
                Check.MIRROR_PAIRING,
                partial(checks.describe_pairing, mirror, info.name, info.identity),
            )
        if self._can_read(PROJECTS):
            yield checks.check_public_site(context.open_public_client)

    def _iterate_repush_checks(self) -> Iterator[CheckResult]:
        for check, settings_type, describe in (
            (Check.MONGODB, MongoSettings, checks.describe_mongodb),
            (Check.GATEWAY, PushSettings, partial(checks.describe_gateway, self.context.clock)),
        ):
            if checks.is_configured(settings_type):
                yield run_check(check, describe)
            else:
                yield CheckResult(check, CheckState.SKIPPED, "Not set. A repush needs it.")
        if self._has_passed(Check.MONGODB) and self._has_passed(Check.GATEWAY):
            yield run_check(
                Check.GATEWAY_PAIRING,
                lambda: checks.describe_pairing(
                    PushSettings.load().identity, "mongodb", checks.read_mongo_identity()
                ),
            )

    def _iterate_rule_checks(self) -> Iterator[CheckResult]:
        """Test each kind's rules, and yield a result only for a problem or a warning."""
        kinds = [kind for kind in KINDS.values() if kind.push_kind]
        if unreadable := [kind.name for kind in kinds if not self._can_read(kind)]:
            yield CheckResult(
                Check.RULES, CheckState.SKIPPED, f"Not read: {', '.join(unreadable)}."
            )
        for kind in filter(self._can_read, kinds):
            result = run_check(Check.RULES, partial(self._check_kind, kind), f"for {kind.name}")
            if result.state is CheckState.PROBLEM:
                yield result
            elif result.detail:
                yield result._replace(state=CheckState.WARNING)
        if untested := [c.kind.name for c in self._conformances if not c.row_count]:
            detail = f"Untested, as no push wrote any of their latest rows: {', '.join(untested)}."
            yield CheckResult(Check.RULES, CheckState.WARNING, detail)

    def _check_kind(self, kind: Kind) -> str:
        """Test the rules of `kind` and count its owned rows. Return a warning, or ""."""
        context = self.context
        source = context.source if self._has_passed(Check.DATASET, DOCUMENTS.dataset) else None
        samples = sample_pushed_rows(kind, context.store, source, self.parameters.sample)
        now = ServerClock(context.clock, context.store).now()
        conformance = check_conformance(kind, samples, now)
        self._conformances.append(conformance)
        context.diffs.put_diffs(kind, conformance.group_field_diffs())
        self._owned_counts[kind] = Counter(
            "engage" if row.get("sourceSystem") == "engage" else "demi"
            for row in RowReader(context.store).scan_owned_rows(kind)
        )
        fields = ", ".join(sorted(conformance.unknown_fields))
        return fields and f"DEMI adds fields that a row created by opslib lacks: {fields}."

    def _get_state(self) -> RunState:
        conformances = self._conformances
        if not self._results:
            return RunState()
        records = [
            RecordState(conformance.kind, row_id, is_unresolved=True)
            for conformance in conformances
            for row_id in conformance.group_field_diffs()
        ]
        problems = [result for result in self._results if result.state is CheckState.PROBLEM]
        is_usage_error = any(result.exit_code == UsageError.exit_code for result in problems)
        message = f"Problems with: {', '.join(map(views.format_check_title, problems))}."
        return RunState(
            records=records,
            problem=(UsageError if is_usage_error else OpsError)(message) if problems else None,
            description=views.describe_rules(conformances),
            summary=views.format_summary(self._results, conformances, self._owned_counts),
            counts={c.kind.name: c.build_counters() for c in conformances},
        )

    def _close_records(self) -> pd.DataFrame:
        return create_findings_frame(
            row for c in self._conformances for row in views.iterate_findings(c)
        )

    def _list_next_steps(self, *, is_finished: bool) -> Iterator[NextStep]:
        if any(conformance.mismatches for conformance in self._conformances):
            yield build_manual_step(
                "Update opslib's rules before the next live backfill or repair. Until then, fix "
                "rows with a repush, which DEMI maps itself."
            )
