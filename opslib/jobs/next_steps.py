"""The commands that deal with a run's unresolved findings."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator

from opslib.model.comparison import ApplyStatus, RecordDiff, SkipReason
from opslib.model.findings import Finding
from opslib.model.kinds import PROJECTS
from opslib.report.formatting import format_count, format_kind_counts, format_list
from opslib.runs.directory import RunDirectory
from opslib.runs.ids_file import write_ids
from opslib.runs.result import NextStep
from opslib.sync.guards import SEED_PROJECTS_COMMAND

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
    diffs: Collection[RecordDiff], directory: RunDirectory, *, force: bool = False
) -> list[NextStep]:
    """Return the steps for `diffs`, which must be in the run's findings.csv.

    Each repair command is a dry run, targeted at those findings. Writes the ids files that the
    commands name.
    """
    builder = _NextStepBuilder([diff for diff in diffs if diff.needs_attention], directory, force)
    return list(builder.iterate_steps())


def build_seed_steps(diffs: Collection[RecordDiff]) -> list[NextStep]:
    """Return the step that seeds the projects which Eagle publishes and the mirror lacks."""
    parents = filter(None, (diff.missing_parent for diff in diffs))
    keys = {parent.key for parent in parents if parent.kind is PROJECTS}
    keys |= {d.key for d in diffs if d.kind is PROJECTS and Finding.EAGLE_ONLY in d.findings}
    description = (
        f"The mirror lacks {format_count(len(keys), 'project')} that Eagle publishes "
        f"({format_list(sorted(keys), at_most=5)}). Seed them from DEMI's checkout, then run "
        "this again."
    )
    return [NextStep(what=description, command=SEED_PROJECTS_COMMAND)] if keys else []


def build_rejection_steps(diffs: Collection[RecordDiff]) -> list[NextStep]:
    """Return the step that names the records whose write the mirror rejected, if any."""
    rejected = [diff for diff in diffs if diff.apply_status is ApplyStatus.REJECTED]
    keys = format_list([diff.key for diff in rejected], at_most=MAX_INLINE_IDS)
    description = (
        f"The mirror refused {_format_kinds(rejected)} ({keys}). findings.csv gives the reason. "
        "A rerun retries the write."
    )
    return [build_step(description)] if rejected else []


class _NextStepBuilder:
    def __init__(self, diffs: list[RecordDiff], directory: RunDirectory, force: bool) -> None:
        self._diffs = diffs
        self._directory = directory
        self._force_flags = ["--force"] if force else []

    def iterate_steps(self) -> Iterator[NextStep]:
        yield from self._iterate_repair_steps()
        repush_steps = list(self._iterate_repush_steps())
        yield from (step for step in repush_steps if step.is_alternative)
        yield from build_seed_steps(self._diffs)
        if older := [d for d in self._diffs if d.skip_reason is SkipReason.OLDER_RECORD]:
            yield build_step(
                f"The mirror has a newer copy of {_format_kinds(older)} than the source returned. "
                "Check that the source is not an old copy of Eagle."
            )
        yield from (step for step in repush_steps if not step.is_alternative)
        yield from self._iterate_takedown_steps()
        yield from build_rejection_steps(self._diffs)

    def _iterate_repair_steps(self) -> Iterator[NextStep]:
        leaks = [diff for diff in self._diffs if Finding.LEAK in diff.findings]
        others = [diff for diff in self._diffs if _is_fixed_by_plain_repair(diff)]
        missing_parents = filter(None, (diff.missing_parent for diff in others))
        parent_keys = {parent.key for parent in missing_parents} - {d.key for d in self._diffs}
        command = [
            *("repair", "--from-run", self._directory.path.name),
            *self._build_id_flags(parent_keys, "missing-parents.txt"),
            *self._force_flags,
        ]
        clauses = [
            *([f"hides {_format_kinds(leaks)} that Eagle does not publish"] if leaks else []),
            *([f"fixes {_format_kinds(others)}"] if others else []),
        ]
        if any(diff.skip_reason is SkipReason.JUST_PUSHED for diff in self._diffs):
            delay = " Wait two minutes first: Eagle has only just pushed there."
        else:
            delay = ""
        if clauses:
            description = f"Plan a repair that {', and '.join(clauses)}.{delay}"
            yield build_step(description, *command, *(["--hide-unpublished"] if leaks else []))
        if leaks and others:
            description = "Plan it without hiding what Eagle does not publish."
            yield build_step(description, *command, is_alternative=True)

    def _iterate_repush_steps(self) -> Iterator[NextStep]:
        pushable = [diff for diff in self._diffs if diff.is_fixed_by_repush]
        keys_by_kind = defaultdict(list)
        for diff in pushable:
            keys_by_kind[str(diff.kind.push_kind)].append(diff.key)
        for push_kind, keys in keys_by_kind.items():
            write_ids(self._directory.get_ids_file(push_kind), keys)
        reasons = {diff.skip_reason for diff in pushable}
        subject = f"{format_count(len(pushable), 'record')} from MongoDB"
        command = ("repush", "--from-run", self._directory.path.name, "--live")
        if reasons - {None, *_REPAIR_REASONS}:
            yield build_step(f"Resend {subject}. A repair cannot fix all of them.", *command)
        elif SkipReason.UNPUBLISHED in reasons:
            description = f"Resend {subject}. That cannot reach a record that Eagle deleted."
            yield build_step(description, *command, is_alternative=True)

    def _iterate_takedown_steps(self) -> Iterator[NextStep]:
        takedowns = [diff for diff in self._diffs if diff.skip_reason is SkipReason.TAKEDOWN]
        question = "Ask staff whether they took down {} on purpose. Only if they did not, {}."
        if projects := [diff for diff in takedowns if diff.kind is PROJECTS]:
            path = self._directory.path / "possible-takedowns-project.txt"
            write_ids(path, [diff.key for diff in projects])
            yield build_step(
                question.format(_format_kinds(projects), "push it to widen access"),
                *("repush", "--kind", "project", "--ids-file", path, "--live", "--allow-widen"),
            )
        if others := [diff for diff in takedowns if diff.kind is not PROJECTS]:
            id_flags = self._build_id_flags({d.key for d in others}, "possible-takedowns.txt")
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


def _is_fixed_by_plain_repair(diff: RecordDiff) -> bool:
    if Finding.LEAK in diff.findings or diff.apply_status is ApplyStatus.REJECTED:
        return False
    if parent := diff.missing_parent:
        return parent.kind is not PROJECTS
    return diff.action is not None or diff.skip_reason in _RETRY_REASONS


def _format_kinds(diffs: list[RecordDiff]) -> str:
    return format_kind_counts(diff.kind for diff in diffs)
