"""Reconcile: compare Eagle with the mirror, and write nothing to either."""

from opslib.errors import ReadError, StoreError
from opslib.jobs.base import Step, step
from opslib.jobs.options import ReconcileParameters
from opslib.jobs.remedies import remedies
from opslib.jobs.syncing import SyncJob, kinds_in, kinds_in_family
from opslib.report.findings import Findings, totals
from opslib.report.history import history_view
from opslib.report.lines import reconcile_line
from opslib.report.view import View
from opslib.report.wording import counted, listed
from opslib.rules.findings import Finding
from opslib.rules.kinds import COMMENTS, KINDS, Kind
from opslib.runs.result import Status
from opslib.sync.stages import Mode, Stage, stages
from opslib.sync.verdict import Verdict


class Reconcile(SyncJob[ReconcileParameters]):
    """Steps: `survey()`, `history()`, `finish()`."""

    name = "reconcile"
    parameters_model = ReconcileParameters

    @step
    def survey(self) -> Findings:
        """Read both sides, kind by kind, and look a second time at whatever differs."""
        result = self.result
        for stage in self._stages:
            self._sweep(stage)
        for kind in self._selected:
            result.coverage[kind.name] = "incomplete" if kind in self._unread else "swept"
        found = Findings(self._verdicts, compared=self._compared, coverage=result.coverage)
        self.findings = found.findings
        result.findings, result.drift = totals(self._verdicts), found.drift
        result.counts = {kind: {"compared": count} for kind, count in self._compared.items()}
        result.summary = [reconcile_line(result)]
        return found

    @step
    def history(self) -> View:
        """What is new, still open and resolved since the last comparable run."""
        return history_view(self.folder, self.result, self.findings)

    def _prepare(self) -> None:
        given = self.parameters
        chosen = kinds_in(given.only, (kind for kind in KINDS.values() if kind is not COMMENTS))
        # One family's comments cost a request or two, and are what an incident is often about.
        if COMMENTS not in chosen and (given.comments or (given.project and not given.only)):
            chosen.append(COMMENTS)
        self._selected = kinds_in_family(chosen, given.project)
        self._stages = stages(self._selected, cascade=False, scoped=bool(given.project))
        self._pipeline = self._connect(project=given.project)
        self._verdicts: list[Verdict] = []
        self._compared: dict[str, int] = {}
        self._unread: dict[Kind, str] = {}
        self.result.whole = not (given.only or given.project)
        self.result.coverage = dict.fromkeys(KINDS, "skipped")

    def _steps(self) -> list[Step]:
        return [("survey",), ("history",)]

    def _sweep(self, stage: Stage) -> None:
        kind = stage.kind
        if unread := [self._unread[above] for above in kind.ancestors if above in self._unread]:
            self._unread[kind] = unread[0]
            return
        self._announce("reading", kind)
        verdicts, compared = [], 0
        try:
            for batch in self._pipeline.plan(stage):
                verdicts += [item.verdict for item in batch.items if item.verdict]
                compared += len(batch.items)
        except (ReadError, StoreError) as error:
            self._unread[kind] = str(error)
            return
        if stage.mode is Mode.MEND:
            self._verdicts += verdicts
            self._compared[kind.name] = compared
        if problem := self._pipeline.survey.problem:
            self._unread[kind] = problem

    def _conclude(self) -> tuple[Status, str]:
        result, given = self.result, self.parameters
        result.next_steps = remedies(self._verdicts, self.folder, given.project, given.only)
        if self._unread:
            kinds = listed([kind.name for kind in self._unread])
            return "failed", f"Could not read {kinds} in full. {next(iter(self._unread.values()))}"
        leaks, pending = (
            sum(finding in verdict.findings for verdict in self._verdicts)
            for finding in (Finding.LEAK, Finding.PENDING)
        )
        compared = counted(sum(self._compared.values()), "record")
        if result.drift:
            leaking = f"{counted(leaks, 'leak')} among them" if leaks else "none of them a leak"
            return "attention", f"Drift in {result.drift:,} of {compared}, {leaking}."
        if pending:
            behind = counted(pending, "document")
            return "attention", f"No drift, but the search chunks of {behind} await a restamp."
        unswept = "" if COMMENTS in self._selected else " Comments were not compared."
        return "clean", f"No drift in {compared}.{unswept}"
