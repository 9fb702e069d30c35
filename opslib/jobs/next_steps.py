"""The steps that deal with what a run leaves. Only a step that applies or resumes can be live."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from more_itertools import map_reduce
from pydantic_core import to_jsonable_python

from opslib.common.redaction import sanitize_text
from opslib.model.comparison import RECENT_PUSH_SECONDS, ApplyStatus, RecordResult, SkipReason
from opslib.model.findings import Finding
from opslib.model.kinds import PROJECTS
from opslib.model.values import is_object_id
from opslib.report.text import format_count, format_kind_counts, format_list
from opslib.runs.directory import RunDirectory
from opslib.runs.ids_file import write_ids
from opslib.runs.result import NextStep, StepPurpose
from opslib.sync.change_limits import SEED_PROJECTS_COMMAND

MAX_INLINE_IDS = 3
"""A command with more ids names a file."""

_POSITIONAL_PARAMETERS = frozendict(undo="run_id", investigate="id", takedown="record_id")
_RETRY_REASONS = frozenset({SkipReason.JUST_PUSHED, SkipReason.PLAN_STALE})
_REPAIR_REASONS = frozenset(
    {
        *_RETRY_REASONS,
        *(SkipReason.UNPUBLISHED, SkipReason.NO_PARENT, SkipReason.OVER_LIMIT, SkipReason.STOPPED),
    }
)
"""The skip reasons that a later repair, or DEMI's seed, can resolve."""


def build_step(
    purpose: StepPurpose,
    description: str,
    job: str,
    /,
    *,
    is_alternative: bool = False,
    **parameters: object,
) -> NextStep:
    """Return a step that runs `job`. A parameter that is None or False is left out."""
    values = {
        name: ",".join(value) if isinstance(value, list) else to_jsonable_python(value)
        for name, value in parameters.items()
        if value is not None and value is not False
    }
    positional = _POSITIONAL_PARAMETERS.get(job)
    arguments = [values[positional]] if positional in values else []
    for name, value in values.items():
        if name != positional:
            arguments += _format_flag(name, value)
    return NextStep(
        what=sanitize_text(description),
        command=shlex.join(["opslib", job, *arguments]),
        is_alternative=is_alternative,
        purpose=purpose,
        job=job,
        parameters=values,
    )


def build_manual_step(description: str, command: str | None = None) -> NextStep:
    return NextStep(what=sanitize_text(description), command=command)


def build_apply_step(plan_run: str, *, force: bool, reason: str | None) -> NextStep:
    description = "Review the plan in the report, then apply it."
    return build_step(
        StepPurpose.APPLY,
        description,
        "repair",
        plan=plan_run,
        live=True,
        force=force,
        reason=reason,
    )


def build_finding_steps(
    results: Iterable[RecordResult],
    directory: RunDirectory,
    *,
    is_finished: bool,
    force: bool = False,
) -> list[NextStep]:
    """Return the dry runs for `results`, which must be in the run's findings.csv.

    Writes the ids files that the commands name. The findings of a run that did not finish may be
    incomplete, so a command then names the file, and not the run.
    """
    actionable = [result for result in results if result.needs_attention]
    return list(_FindingSteps(actionable, directory, is_finished, force).iterate_steps())


@dataclass
class _FindingSteps:
    results: list[RecordResult]
    directory: RunDirectory
    is_finished: bool
    force: bool

    def iterate_steps(self) -> Iterator[NextStep]:
        # After a store failure such a write may have committed, and the first step retries it.
        if self.is_finished and (rejected := self._select_results(ApplyStatus.REJECTED)):
            keys = format_list([result.key for result in rejected], at_most=MAX_INLINE_IDS)
            yield build_manual_step(
                f"The mirror refused {_format_kinds(rejected)} ({keys}). findings.csv gives the "
                "reason."
            )
        yield from self._iterate_repair_steps()
        repush_steps = list(self._iterate_repush_steps()) if self.is_finished else []
        yield from (step for step in repush_steps if step.is_alternative)
        yield from self._iterate_seed_steps()
        if older := self._select_results(SkipReason.OLDER_RECORD):
            yield build_manual_step(
                f"The mirror has a newer copy of {_format_kinds(older)} than the source returned. "
                "Check that the source is not an old copy of Eagle."
            )
        yield from (step for step in repush_steps if not step.is_alternative)
        yield from self._iterate_takedown_steps()
        if owned := self._select_results(SkipReason.OWNED):
            description = "DEMI owns {}, so no push or repair removes what Eagle has withdrawn."
            yield from _iterate_takedown_commands(owned, description)

    def _iterate_repair_steps(self) -> Iterator[NextStep]:
        leaks = [
            result
            for result in self.results
            if Finding.LEAK in result.findings and result.skip_reason is not SkipReason.OWNED
        ]
        unseeded = {r.key for r in self.results if (p := r.missing_parent) and p.kind is PROJECTS}
        others = [result for result in self.results if _is_fixed_by_plain_repair(result, unseeded)]
        missing_parents = filter(None, (result.missing_parent for result in others))
        parent_keys = {parent.key for parent in missing_parents} - {r.key for r in self.results}
        targets: dict[str, Any] = {"ids_file": self.directory.findings_file}
        if self.is_finished:
            targets = {"from_run": self.directory.path.name}
            targets |= self._select_ids(parent_keys, "missing-parents.txt")
        clauses = [
            *([f"hides {_format_kinds(leaks)} that Eagle does not publish"] if leaks else []),
            *([f"fixes {_format_kinds(others)}"] if others else []),
        ]
        description = f"Plan a repair that {', and '.join(clauses)}."
        if self._select_results(SkipReason.JUST_PUSHED):
            description += f" Wait first: Eagle pushed one less than {RECENT_PUSH_SECONDS} s ago."
        if clauses:
            yield self._build_repair_step(description, **targets, hide_unpublished=bool(leaks))
        if leaks and others:
            description = "Plan it without hiding what Eagle does not publish."
            yield self._build_repair_step(description, **targets, is_alternative=True)

    def _iterate_repush_steps(self) -> Iterator[NextStep]:
        pushable = [r for r in self.results if r.is_fixed_by_repush and is_object_id(r.key)]
        for kind, keys in map_reduce(pushable, attrgetter("kind"), attrgetter("key")).items():
            write_ids(self.directory.get_ids_file(kind.push_kind), keys)
        reasons = {result.skip_reason for result in pushable}
        needs_push = bool(reasons - {None, *_REPAIR_REASONS})
        if needs_push or SkipReason.UNPUBLISHED in reasons:
            caveat = (
                "A repair cannot fix all of them."
                if needs_push
                else "That cannot reach a record that Eagle deleted."
            )
            yield build_step(
                StepPurpose.PLAN,
                f"Plan a repush of {format_count(len(pushable), 'record')} from MongoDB. {caveat}",
                "repush",
                from_run=self.directory.path.name,
                is_alternative=not needs_push,
            )

    def _iterate_seed_steps(self) -> Iterator[NextStep]:
        parents = filter(None, (result.missing_parent for result in self.results))
        projects = (result for result in self.results if result.kind is PROJECTS)
        keys = {parent.key for parent in parents if parent.kind is PROJECTS}
        if keys := keys | {p.key for p in projects if Finding.EAGLE_ONLY in p.findings}:
            yield build_manual_step(
                f"The mirror lacks {format_count(len(keys), 'project')} that Eagle publishes "
                f"({format_list(sorted(keys), at_most=5)}). Seed them from DEMI's checkout, then "
                "run this again.",
                SEED_PROJECTS_COMMAND,
            )

    def _iterate_takedown_steps(self) -> Iterator[NextStep]:
        takedowns = self._select_results(SkipReason.TAKEDOWN)
        question = "Ask staff whether they took down {} on purpose. Only if they did not, {}."
        if projects := [result for result in takedowns if result.kind is PROJECTS]:
            path = self.directory.path / "possible-takedowns-project.txt"
            write_ids(path, [result.key for result in projects])
            description = question.format(_format_kinds(projects), "plan a push that widens access")
            yield build_step(
                StepPurpose.PLAN,
                description,
                "repush",
                kind="project",
                ids_file=path,
                allow_widen=True,
            )
        if others := [result for result in takedowns if result.kind is not PROJECTS]:
            yield self._build_repair_step(
                question.format(_format_kinds(others), "plan a repair that widens access"),
                **self._select_ids({result.key for result in others}, "possible-takedowns.txt"),
                allow_widen=True,
            )
        description = "If they did take down {}, record that, so that it is held and not drift."
        yield from _iterate_takedown_commands(takedowns, description, is_alternative=True)

    def _select_results(self, reason: SkipReason | ApplyStatus) -> list[RecordResult]:
        return [result for result in self.results if result.unresolved_reason is reason]

    def _build_repair_step(self, description: str, **parameters: Any) -> NextStep:
        return build_step(StepPurpose.PLAN, description, "repair", **parameters, force=self.force)

    def _select_ids(self, keys: set[str], file_name: str) -> dict[str, Any]:
        """Return the parameter that selects `keys`, after writing the file that it may name."""
        if len(keys) <= MAX_INLINE_IDS:
            return {"id": sorted(keys) or None}
        write_ids(self.directory.path / file_name, keys)
        return {"ids_file": self.directory.path / file_name}


def _iterate_takedown_commands(
    results: list[RecordResult], description: str, *, is_alternative: bool = False
) -> Iterator[NextStep]:
    """`description` has a `{}` for the record. A takedown names one, so only a few are listed."""
    listed = results[:MAX_INLINE_IDS]
    for result in listed:
        text = f"{description.format(f'{result.kind.noun} {result.key}')} Plan its takedown."
        if result is listed[-1] and (other_count := len(results) - len(listed)):
            text += f" findings.csv has {other_count:,} more."
        yield build_step(
            StepPurpose.PLAN, text, "takedown", record_id=result.key, is_alternative=is_alternative
        )


def _is_fixed_by_plain_repair(result: RecordResult, unseeded: set[str]) -> bool:
    """`unseeded` are the keys of the records that wait for a project to be seeded."""
    if Finding.LEAK in result.findings:
        return False
    if parent := result.missing_parent:
        return parent.kind is not PROJECTS and parent.key not in unseeded
    return result.action is not None or result.skip_reason in _RETRY_REASONS


def _format_flag(name: str, value: object) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if value is True:
        return [flag]
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    return [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _format_kinds(results: list[RecordResult]) -> str:
    return format_kind_counts(result.kind for result in results)
