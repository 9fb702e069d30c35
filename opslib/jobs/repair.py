"""Repair: find the drift, mend it in the order that keeps every step safe, and check the result."""

from collections import Counter
from dataclasses import replace

from opslib.errors import OpsError
from opslib.jobs.base import Step, step
from opslib.jobs.options import BACKFILL_STAGES, RepairParameters
from opslib.jobs.remedies import remedies
from opslib.jobs.syncing import SyncJob, kind_named, kinds_in, kinds_in_family
from opslib.report.findings import Findings, frame_of, totals
from opslib.report.lines import stage_line
from opslib.report.plan import Applied, Plan, left_table
from opslib.report.view import Code, View
from opslib.report.wording import by_kind, counted
from opslib.rules.findings import Finding
from opslib.rules.kinds import COMMENTS, KINDS, PROJECTS, Kind
from opslib.runs.result import Status
from opslib.sync.backlog import Backlog
from opslib.sync.plan import Policy
from opslib.sync.settle import recheck, settle
from opslib.sync.stages import Mode, stages, take_through
from opslib.sync.verdict import Item, Obstacle, Verdict

_LONGEST_PAUSE = 30 * 60
"""Seconds that a plan may sit in an open notebook before it is too old to apply."""


class Repair(SyncJob[RepairParameters]):
    """Steps: `survey()`, `plan()`, `apply(kind)` for each kind in order, `verify()`, `finish()`."""

    name = "repair"
    parameters_model = RepairParameters

    @step
    def survey(self) -> Findings:
        """Read both sides, and keep what differs. Nothing is written."""
        for stage in self._queue:
            kind = stage.kind
            self._announce("reading", kind)
            for batch in self._pipeline.plan(stage, trust_creates=True):
                self._periods += batch.periods
                self._compared[kind.name] += len(batch.items)
                for item in batch.items:
                    self._keep(kind, item)
            if kind is PROJECTS:
                self._pipeline.seeded_projects(force=self.parameters.force)
            if stage.mode is Mode.MEND:
                self.result.coverage[kind.name] = "swept"
        if self._pipeline.survey.problem:
            self.result.coverage[COMMENTS.name] = "incomplete"
        self._rested_at = self.clock.monotonic()
        self.findings = frame_of(self._before.values())
        return self._findings(list(self._before.values()))

    @step
    def plan(self) -> Plan:
        """Every write that the live run would make, and what it would leave."""
        return Plan(self._before.values())

    @step
    def apply(self, kind: str) -> View:
        """Mend one kind, and whatever must follow it. Without `live`, show what it would write."""
        chosen, live = kind_named(kind, KINDS), self.parameters.live
        if chosen not in self._selected:
            return View(f"This run leaves out {kind}.")
        due = [stage.kind for stage in take_through(self._queue, chosen)]
        for one in due if live else ():
            self._write(one)
        verdicts = [verdict for verdict in self._before.values() if verdict.kind in due]
        counters = self.result.counts[kind] = {
            "compared": self._compared[kind],
            "written": sum(v.done if live else v.action is not None for v in verdicts),
            "left": sum(v.obstacle is not None for v in verdicts),
        }
        line = stage_line(self.name, kind, counters, live=live)
        if counters["written"] or counters["left"]:
            self.result.summary.append(line)
        self._record_stage(chosen, verdicts)
        return Applied(Code(line), verdicts, live=live, rows=False)

    @step
    def verify(self) -> View:
        """Read again every row that was to be written, and judge it afresh."""
        if not self.parameters.live:
            return View("This is a dry run: nothing was written, so there is nothing to check.")
        for kind in KINDS.values():
            for pairs in self._backlog.chunks(kind):
                for item in recheck(self._pipeline, kind, pairs):
                    self._after[kind, item.pair.key] = self._still(kind, item)
        left = self._left()
        note = f"Read {counted(len(self._after), 'record')} again. The rest stand as surveyed."
        return View(note, *self._findings(left).parts, *left_table(left, "What is left"))

    def _prepare(self) -> None:
        given = self.parameters
        policy = Policy(hide_unpublished=given.hide_unpublished, allow_widen=given.allow_widen)
        self._selected = kinds_in_family(kinds_in(given.only, KINDS.values()), given.project)
        self._queue = stages(
            self._selected, cascade=True, hide=given.hide_unpublished, scoped=bool(given.project)
        )
        self._pipeline = self._connect(policy=policy, project=given.project)
        self._writer = self._take_mirror() if given.live else None
        self._state = given.state and self._checkpoint(given.state, since=None, live=given.live)
        self._backlog = Backlog()
        self._before: dict[tuple[Kind, str], Verdict] = {}
        self._after: dict[tuple[Kind, str], Verdict | None] = {}
        self._compared: Counter[str] = Counter()
        self._periods: list[str] = []
        self._rested_at = 0.0
        self.result.coverage = dict.fromkeys(KINDS, "skipped")

    def _steps(self) -> list[Step]:
        applies = (("apply", kind.name) for kind in self._selected)
        return [("survey",), ("plan",), *applies, ("verify",)]

    def _keep(self, kind: Kind, item: Item) -> None:
        if item.verdict:
            self._before[kind, item.pair.key] = item.verdict
        if item.change:
            self._backlog.put(kind, item)

    def _write(self, kind: Kind) -> None:
        if self.clock.monotonic() - self._rested_at > _LONGEST_PAUSE:
            raise OpsError("The survey is over 30 minutes old. Start again, for a fresh plan.")
        for item in self._pipeline.stragglers(
            kind, self._written_parents(kind), self._backlog.keys(kind)
        ):
            self._keep(kind, item)
        done, total = 0, len(self._backlog.keys(kind))
        if total:
            self._announce("writing", kind)
        for pairs in self._backlog.chunks(kind):
            assert self._writer
            for item in settle(
                self._pipeline, self._writer, kind, self._pipeline.judge(kind, pairs)
            ):
                verdict = self._before[kind, item.pair.key]
                verdict.done = item.written
                if item.verdict:
                    verdict.action = item.verdict.action or verdict.action
                    verdict.obstacle, verdict.refusal = item.verdict.obstacle, item.verdict.refusal
                self._backlog.put(kind, item)  # its record may have been read again
            done += len(pairs)
            self.progress(f"Writing {kind.name}", done, total)
        self._rested_at = self.clock.monotonic()

    def _written_parents(self, child: Kind) -> list[str]:
        """The parents that this run has written. Our writes do not cascade."""
        return [
            verdict.key
            for verdict in self._before.values()
            if verdict.kind in child.parents and verdict.done
        ]

    def _record_stage(self, kind: Kind, verdicts: list[Verdict]) -> None:
        """Note a stage that left nothing undone, so that a later backfill can skip it."""
        whole = self._writer and not self.parameters.project and kind.name in BACKFILL_STAGES
        if self._state and whole:
            self._state.forget(kind.name)
            dropped = any(v.is_owed or Finding.UNRESOLVED in v.findings for v in verdicts)
            if not dropped and self.result.coverage[kind.name] == "swept":
                if not kind.dataset:
                    self._state.add_periods(kind.name, self._periods)
                self._state.complete(kind.name, self.clock.now(), self.result.counts[kind.name])
            self._state.save()

    def _still(self, kind: Kind, item: Item) -> Verdict | None:
        """The closing verdict on a row, which says why if it is still not right."""
        verdict, before = item.verdict, self._before[kind, item.pair.key]
        if verdict and verdict.action and not verdict.obstacle:
            refused = before.obstacle is Obstacle.REFUSED
            verdict.obstacle = Obstacle.REFUSED if refused else Obstacle.RACED
            verdict.refusal = before.refusal
        return verdict

    def _left(self) -> list[Verdict]:
        return list(filter(None, (self._before | self._after).values()))

    def _findings(self, verdicts: list[Verdict]) -> Findings:
        compared = {kind.name: self._compared[kind.name] for kind in self._selected}
        found = Findings(verdicts, compared=compared, coverage=self.result.coverage)
        self.result.findings, self.result.drift = totals(verdicts), found.drift
        return found

    def _mended(self) -> list[Verdict]:
        """What was found and is now gone."""
        gone = []
        for key, after in self._after.items():
            before = self._before[key]
            still = after.findings if after else {}
            findings = {f: detail for f, detail in before.findings.items() if f not in still}
            # If the write was not ours, a push mended the row first.
            action = before.action if before.done else None
            gone.append(replace(before, findings=findings, action=action, obstacle=None))
        return gone

    def _conclude(self) -> tuple[Status, str]:
        given, found = self.parameters, self._before.values()
        live = given.live
        problem = self._pipeline.survey.problem
        left = [v for v in self._left() if v.needs_attention and (live or v.obstacle)]
        written = [v.kind for v in found if (v.done if live else v.action)]
        self.findings = frame_of([*self._mended(), *self._left()])
        if written and not live:
            self._suggest(
                "If the plan looks right, carry it out.", self.name, "--live", *given.flags()
            )
        self.result.next_steps += remedies(
            left, self.folder, given.project, given.only, force=given.force
        )
        drift = f"before={sum(verdict.is_drift for verdict in found)}"
        if live:
            drift += f" drift={self.result.drift or ('incomplete' if problem else 0)}"
        self.result.summary.append(f"[repair] {drift}")
        verb = "Mended" if live else "Dry run: would mend"
        said = f"{verb} {by_kind(written)}." if written else f"{verb} nothing."
        if problem:
            return "failed", f"{said} {problem}"
        if left:
            said += f" Left: {by_kind(verdict.kind for verdict in left)}."
        elif not written:
            said = f"No drift in {counted(self._compared.total(), 'record')}. Nothing to mend."
        elif live:
            said += " The closing check found no drift."
        return "attention" if left and live else "clean", said
