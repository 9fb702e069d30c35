"""The commands that deal with a run's unresolved findings."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator

from opslib.model.comparison import RECENT_PUSH_SECONDS, ApplyStatus, RecordResult, SkipReason
from opslib.model.findings import Finding
from opslib.model.kinds import PROJECTS
from opslib.model.values import is_object_id
from opslib.report.text import format_count, format_kind_counts, format_list
from opslib.runs.directory import RunDirectory
from opslib.runs.ids_file import write_ids
from opslib.runs.result import NextStep
from opslib.sync.change_limits import SEED_PROJECTS_COMMAND

MAX_INLINE_IDS = 3
"""A command with more ids names a file."""


def build_step(description: str, *arguments: object, is_alternative: bool = False) -> NextStep:
    """Return a next step. `arguments` are those of its opslib command, if it has one."""
    command = shlex.join(["opslib", *map(str, arguments)]) if arguments else None
    return NextStep(what=description, command=command, is_alternative=is_alternative)


def build_apply_step(directory: RunDirectory, *, force: bool, reason: str | None) -> NextStep:
    flags = [*(["--force"] if force else []), *([f"--reason={reason}"] if reason else [])]
    description = "Review the plan in the report, then apply it."
    return build_step(description, "repair", "--plan", directory.path.name, "--live", *flags)


def build_undo_steps(directory: RunDirectory) -> list[NextStep]:
    """Return the undo step of a live run, or none if the run wrote nothing."""
    description = "Only if this run was a mistake, plan its undo."
    has_written = directory.journal_file.exists()
    return [build_step(description, "undo", directory.path.name)] if has_written else []


def build_next_steps(
    results: Collection[RecordResult], directory: RunDirectory, *, force: bool = False
) -> list[NextStep]:
    """Return the steps for `results`, which must be in the run's findings.csv.

    Each repair command is a dry run, targeted at those findings. Writes the ids files that the
    commands name.
    """
    builder = _NextStepBuilder(
        [result for result in results if result.needs_attention], directory, force
    )
    return list(builder.iterate_steps())


def build_seed_steps(results: Collection[RecordResult]) -> list[NextStep]:
    """Return the step that seeds the projects which Eagle publishes and the mirror lacks."""
    parents = filter(None, (result.missing_parent for result in results))
    keys = {parent.key for parent in parents if parent.kind is PROJECTS}
    keys |= {r.key for r in results if r.kind is PROJECTS and Finding.EAGLE_ONLY in r.findings}
    description = (
        f"The mirror lacks {format_count(len(keys), 'project')} that Eagle publishes "
        f"({format_list(sorted(keys), at_most=5)}). Seed them from DEMI's checkout, then run "
        "this again."
    )
    return [NextStep(what=description, command=SEED_PROJECTS_COMMAND)] if keys else []


def build_rejection_steps(results: Collection[RecordResult]) -> list[NextStep]:
    """Return the step that names the records whose write the mirror rejected, if any."""
    rejected = [result for result in results if result.apply_status is ApplyStatus.REJECTED]
    keys = format_list([result.key for result in rejected], at_most=MAX_INLINE_IDS)
    description = (
        f"The mirror refused {_format_kinds(rejected)} ({keys}). findings.csv gives the reason. "
        "A rerun retries the write."
    )
    return [build_step(description)] if rejected else []


class _NextStepBuilder:
    def __init__(self, results: list[RecordResult], directory: RunDirectory, force: bool) -> None:
        self._results = results
        self._directory = directory
        self._force_flags = ["--force"] if force else []

    def iterate_steps(self) -> Iterator[NextStep]:
        yield from self._iterate_repair_steps()
        repush_steps = list(self._iterate_repush_steps())
        yield from (step for step in repush_steps if step.is_alternative)
        yield from build_seed_steps(self._results)
        if older := [r for r in self._results if r.skip_reason is SkipReason.OLDER_RECORD]:
            yield build_step(
                f"The mirror has a newer copy of {_format_kinds(older)} than the source returned. "
                "Check that the source is not an old copy of Eagle."
            )
        yield from (step for step in repush_steps if not step.is_alternative)
        yield from self._iterate_takedown_steps()
        yield from build_rejection_steps(self._results)

    def _iterate_repair_steps(self) -> Iterator[NextStep]:
        leaks = [result for result in self._results if Finding.LEAK in result.findings]
        others = [result for result in self._results if _is_fixed_by_plain_repair(result)]
        missing_parents = filter(None, (result.missing_parent for result in others))
        parent_keys = {parent.key for parent in missing_parents} - {r.key for r in self._results}
        command = [
            *("repair", "--from-run", self._directory.path.name),
            *self._build_id_flags(parent_keys, "missing-parents.txt"),
            *self._force_flags,
        ]
        clauses = [
            *([f"hides {_format_kinds(leaks)} that Eagle does not publish"] if leaks else []),
            *([f"fixes {_format_kinds(others)}"] if others else []),
        ]
        if any(result.skip_reason is SkipReason.JUST_PUSHED for result in self._results):
            delay = f" Wait first: Eagle pushed a record less than {RECENT_PUSH_SECONDS} s ago."
        else:
            delay = ""
        if clauses:
            description = f"Plan a repair that {', and '.join(clauses)}.{delay}"
            yield build_step(description, *command, *(["--hide-unpublished"] if leaks else []))
        if leaks and others:
            description = "Plan it without hiding what Eagle does not publish."
            yield build_step(description, *command, is_alternative=True)

    def _iterate_repush_steps(self) -> Iterator[NextStep]:
        pushable = [r for r in self._results if r.is_fixed_by_repush and is_object_id(r.key)]
        keys_by_kind = defaultdict(list)
        for result in pushable:
            keys_by_kind[str(result.kind.push_kind)].append(result.key)
        for push_kind, keys in keys_by_kind.items():
            write_ids(self._directory.get_ids_file(push_kind), keys)
        reasons = {result.skip_reason for result in pushable}
        subject = f"{format_count(len(pushable), 'record')} from MongoDB"
        command = ("repush", "--from-run", self._directory.path.name, "--live")
        if reasons - {None, *_REPAIR_REASONS}:
            yield build_step(f"Resend {subject}. A repair cannot fix all of them.", *command)
        elif SkipReason.UNPUBLISHED in reasons:
            description = f"Resend {subject}. That cannot reach a record that Eagle deleted."
            yield build_step(description, *command, is_alternative=True)

    def _iterate_takedown_steps(self) -> Iterator[NextStep]:
        takedowns = [
            result for result in self._results if result.skip_reason is SkipReason.TAKEDOWN
        ]
        question = "Ask staff whether they took down {} on purpose. Only if they did not, {}."
        if projects := [result for result in takedowns if result.kind is PROJECTS]:
            path = self._directory.path / "possible-takedowns-project.txt"
            write_ids(path, [result.key for result in projects])
            yield build_step(
                question.format(_format_kinds(projects), "push it to widen access"),
                *("repush", "--kind", "project", "--ids-file", path, "--live", "--allow-widen"),
            )
        if others := [result for result in takedowns if result.kind is not PROJECTS]:
            id_flags = self._build_id_flags({r.key for r in others}, "possible-takedowns.txt")
            yield build_step(
                question.format(_format_kinds(others), "plan a repair that widens access"),
                *("repair", *id_flags, "--allow-widen", *self._force_flags),
            )

    def _build_id_flags(self, keys: set[str], file_name: str) -> list[str]:
        if len(keys) <= MAX_INLINE_IDS:
            return ["--id", ",".join(sorted(keys))] if keys else []
        path = self._directory.path / file_name
        write_ids(path, sorted(keys))
        return ["--ids-file", str(path)]


_RETRY_REASONS = frozenset({SkipReason.JUST_PUSHED, SkipReason.PLAN_STALE})
_REPAIR_REASONS = frozenset({*_RETRY_REASONS, SkipReason.UNPUBLISHED, SkipReason.NO_PARENT})
"""The skip reasons that a later repair, or DEMI's seed, can resolve."""


def _is_fixed_by_plain_repair(result: RecordResult) -> bool:
    if Finding.LEAK in result.findings or result.apply_status is ApplyStatus.REJECTED:
        return False
    if parent := result.missing_parent:
        return parent.kind is not PROJECTS
    return result.action is not None or result.skip_reason in _RETRY_REASONS


def _format_kinds(results: list[RecordResult]) -> str:
    return format_kind_counts(result.kind for result in results)
