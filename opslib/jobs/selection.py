"""Selects the records that a reconcile or a repair compares: a scan, given ids, or a saved plan."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from more_itertools import partition

from opslib.errors import UsageError
from opslib.jobs.context import RunContext
from opslib.jobs.parameters import SelectionParameters
from opslib.model.comparison import ComparisonBatch
from opslib.model.findings import ACTIONABLE_FINDINGS
from opslib.model.ids import parse_kinds
from opslib.model.kinds import KINDS, PROJECTS, ROOT_KINDS, Kind
from opslib.model.plan import Plan, PlannedChange
from opslib.report.text import format_list
from opslib.runs.directory import RunDirectory
from opslib.runs.ids_file import read_ids
from opslib.runs.listing import FINISHED_STATUSES, find_undone_runs, list_stored_runs
from opslib.runs.result import COMPARING_JOBS, RunRelation
from opslib.runs.tables import read_run_findings
from opslib.sync.engine import SyncEngine
from opslib.sync.recheck import (
    ComparisonFilter,
    affects_stored_row,
    is_absent_but_public,
    needs_attention,
)
from opslib.sync.stages import Stage, StageMode, build_stages


def select_kinds(only: str | None, default: Iterable[Kind]) -> list[Kind]:
    return parse_kinds(only) if only else list(default)


def get_stage_kind(name: str, choices: Iterable[str]) -> Kind:
    if name not in choices:
        raise UsageError(f'There is no stage "{name}". Choose from {", ".join(choices)}.')
    return KINDS[name]


class Selection:
    """Every record of `kinds`, or those under the engine's project."""

    is_scan = True

    def __init__(
        self,
        engine: SyncEngine,
        kinds: list[Kind],
        stages: list[Stage],
        needs_recheck: ComparisonFilter = needs_attention,
    ) -> None:
        self.engine = engine
        self.kinds = kinds
        self.stages = stages
        self.related_runs: dict[RunRelation, str] = {}
        self._needs_recheck = needs_recheck

    def compare_stage(self, stage: Stage) -> Iterator[ComparisonBatch]:
        return self.engine.compare_stage(stage, self._needs_recheck)

    def has_covered(self, stage: Stage, compared_count: int) -> bool:
        """Return whether the stage's kind counts as compared, rather than as skipped."""
        return stage.mode is StageMode.SYNC if self.is_scan else compared_count > 0

    def describe_omissions(self) -> str:
        """Return a sentence on what the selection does not compare, or "" if that is nothing."""
        if not self.is_scan:
            return "Only the given records were compared."
        names = [
            kind.name
            for kind in KINDS.values()
            if kind not in self.kinds
            and (kind.parents or kind.children or not self.engine.scope_key)
        ]
        sentence = f"{format_list(names)} were not compared."
        return sentence[0].upper() + sentence[1:] if names else ""


class TargetSelection(Selection):
    """The records that the parameters name, and the descendants that must follow them."""

    is_scan = False

    def __init__(
        self,
        engine: SyncEngine,
        kinds: list[Kind],
        parameters: SelectionParameters,
        context: RunContext,
    ) -> None:
        super().__init__(engine, kinds, build_stages(kinds, cascade=True, hide=True))
        self._record_ids = list(parameters.id or ())
        if parameters.ids_file:
            self._record_ids += read_ids(parameters.ids_file, None)
        self._finding_hints: defaultdict[Kind, dict[str, tuple[str, ...]]] = defaultdict(dict)
        if parameters.from_run:
            self._load_findings(RunDirectory.find_run(parameters.from_run), context)

    def compare_stage(self, stage: Stage) -> Iterator[ComparisonBatch]:
        kind, engine = stage.kind, self.engine
        given_keys, finding_hints = self._given_keys.get(kind, set()), self._finding_hints[kind]
        parent_hints = {}
        if stage.mode is StageMode.SYNC:
            parent_hints = dict.fromkeys(given_keys, ()) | finding_hints
            # An earlier run has seen the drift in its findings, so this is their second read.
            needs_recheck = needs_attention if given_keys else is_absent_but_public
            yield from map(ComparisonBatch, engine.compare_keys(kind, parent_hints, needs_recheck))
        if stage.mode is not StageMode.READ_ONLY:
            yield from map(ComparisonBatch, engine.compare_descendants(kind, parent_hints))

    @cached_property
    def _given_keys(self) -> dict[Kind, set[str]]:
        keys_by_kind = self.engine.locate_ids(self._record_ids)
        selected_keys = set().union(*(keys_by_kind[kind] for kind in self.kinds))
        for kind, keys in keys_by_kind.items():
            for key in keys - selected_keys:
                raise UsageError(f"{key} is one of the {kind.name}, which --only leaves out.")
        return keys_by_kind

    def _load_findings(self, directory: RunDirectory, context: RunContext) -> None:
        result = directory.read_result()
        if result.job not in COMPARING_JOBS:
            raise UsageError(
                f"Run {result.run} is a {result.job}. --from-run needs a reconcile, an "
                "investigation, a repair or a backfill."
            )
        rows = read_run_findings(directory)
        if result.status not in FINISHED_STATUSES:
            raise UsageError(
                f"Run {result.run} did not finish, so its findings may be incomplete. Run it "
                f"again, or pass {directory.findings_file} with --ids-file."
            )
        _require_same_system("mirror", result.run, result.environment.get("mirror"), context)
        for row in rows:
            if row.finding in ACTIONABLE_FINDINGS and row.kind in KINDS:
                hints = (row.parent_id,) if row.parent_id else ()
                self._finding_hints[KINDS[row.kind]][row.id] = hints
        self.related_runs["from_run"] = result.run


class PlanSelection(Selection):
    """The records of a saved plan, each compared with its planned change, and those it leaves."""

    is_scan = False

    def __init__(self, engine: SyncEngine, plan: Plan, context: RunContext) -> None:
        header = plan.header
        _require_same_system("mirror", header.run, header.mirror, context)
        _require_same_system("eagle", header.run, header.source, context)
        # An unplanned child of a hidden parent can be of any kind.
        super().__init__(engine, list(KINDS.values()), build_stages(KINDS.values(), cascade=False))
        self._changes: defaultdict[Kind, dict[str, PlannedChange]] = defaultdict(dict)
        self._unplanned = defaultdict(dict, {k: dict(v) for k, v in header.unplanned.items()})
        written = _find_written_records(plan, context)
        for change in plan.changes:
            if (change.kind.name, change.key) in written:  # staff may have reverted it since
                self._unplanned[change.kind.name][change.key] = change.parent_keys
            else:
                self._changes[change.kind][change.key] = change
        self.related_runs["plan"] = header.run

    def compare_stage(self, stage: Stage) -> Iterator[ComparisonBatch]:
        if stage.kind in ROOT_KINDS:
            self.engine.index_kind(stage.kind)
        changes, unplanned = (
            self._changes.pop(stage.kind, {}),
            self._unplanned.get(stage.kind.name, {}),
        )
        batches = self.engine.compare_planned(stage.kind, changes, unplanned)
        return map(ComparisonBatch, batches)


def _find_written_records(plan: Plan, context: RunContext) -> set[tuple[str, str]]:
    """Return the records that earlier runs of `plan` finished. Raise if the plan is used up."""
    stored_runs, name = list_stored_runs(context.directory.path.parent), plan.header.run
    runs = [
        run
        for run in stored_runs
        if run.result.is_live and name in (run.result.run, run.result.related_runs.get("plan"))
    ]
    undone_names, written = find_undone_runs(stored_runs), set[tuple[str, str]]()
    for run in runs:
        if run.name in undone_names:
            raise UsageError(f"Run {run.name} applied this plan, and was undone. Make a new plan.")
        rows = read_run_findings(run.directory) if run.directory.findings_file.exists() else []
        left, done = partition(lambda row: row.action.startswith("done:"), rows)
        written |= {(r.kind, r.id) for r in done} - {(r.kind, r.id) for r in left if r.action}
    is_finished = runs and runs[0].result.status in FINISHED_STATUSES
    keys = {(change.kind.name, change.key) for change in plan.changes}
    if is_finished and keys and keys <= written:
        raise UsageError(f"Run {runs[0].name} applied this plan in full. Make a new plan.")
    return written


def create_selection(
    engine: SyncEngine,
    kinds: list[Kind],
    parameters: SelectionParameters,
    context: RunContext,
    *,
    for_writing: bool = False,
    hide: bool = False,
) -> Selection:
    """With `for_writing`, a scan includes the projects, and the kinds that follow `kinds`."""
    if parameters.is_targeted:
        return TargetSelection(engine, kinds, parameters, context)
    indexed_kinds: tuple[Kind, ...] = (PROJECTS,) if for_writing else ()
    if parameters.project:
        indexed_kinds = ROOT_KINDS
        kinds = [kind for kind in kinds if kind.parents or kind.children]
        if not kinds:
            raise UsageError("Lists and organizations belong to no project. Leave out --project.")
    stages = build_stages(kinds, cascade=for_writing, hide=hide, indexed_kinds=indexed_kinds)
    return Selection(engine, kinds, stages, affects_stored_row if for_writing else needs_attention)


def _require_same_system(name: str, run: str, identity: str | None, context: RunContext) -> None:
    if identity != context.environment[name]:
        noun = "source" if name == "eagle" else name
        raise UsageError(
            f"Run {run} used the {noun} {identity}, but the environment names "
            f"{context.environment[name]}."
        )
