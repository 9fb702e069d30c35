"""What the jobs of one `opslib run` leave. For each record, the last that compared it decides."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path

from pydantic import BaseModel

from opslib.errors import OpsError, UsageError
from opslib.jobs.outcome import RecordState, RunInterrupted, RunState
from opslib.model.kinds import KINDS, PROJECTS
from opslib.report.text import format_count, format_status
from opslib.runs.files import read_model, write_model
from opslib.runs.listing import FINISHED_STATUSES
from opslib.runs.result import COMPARING_JOBS, MAX_LISTED_LEAKS, FindingChanges, NextStep, Result


class _OpenRecord(BaseModel):
    mirror: str
    kind: str
    key: str
    run: str
    """The last run that compared it."""
    is_unresolved: bool
    """False while only dry runs have seen it, because a dry run exits 0."""
    is_drift: bool
    is_leak: bool
    is_possible_redaction: bool


class _OpenRecords(BaseModel):
    records: list[_OpenRecord] = []


class NotebookRecords:
    """A temporary file in the directory of the notebook's run, which each job updates."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / ".open-records.json"

    def list_keys(self) -> set[str]:
        return {record.key for record in self._read_records()}

    def update_records(
        self, result: Result, states: Iterable[RecordState], agreeing: Collection[tuple[str, str]]
    ) -> None:
        """Apply what the run `result` compared. `agreeing` are kind names, each with a key."""
        mirror = result.environment["mirror"]
        records = {(r.mirror, r.kind, r.key): r for r in self._read_records()}
        for kind_name, key in agreeing:
            records.pop((mirror, kind_name, key), None)
        for state in states:
            address = mirror, state.kind.name, state.key
            previous = records.pop(address, None)
            if state.is_drift or state.is_unresolved:
                records[address] = _OpenRecord(
                    mirror=mirror,
                    kind=state.kind.name,
                    key=state.key,
                    run=result.run,
                    is_unresolved=not result.is_dry_run
                    or bool(previous and previous.is_unresolved),
                    is_drift=state.is_drift,
                    is_leak=state.is_leak,
                    is_possible_redaction=state.is_possible_redaction,
                )
        write_model(self._path, _OpenRecords(records=list(records.values())))

    def pop_states(self) -> dict[str, list[RecordState]]:
        """Return the open records by the name of their last run, and delete the file."""
        states = defaultdict(list)
        for record in self._read_records():
            flags = record.model_dump(exclude={"mirror", "kind", "key", "run"})
            states[record.run].append(RecordState(KINDS[record.kind], record.key, **flags))
        self._path.unlink(missing_ok=True)
        return states

    def _read_records(self) -> list[_OpenRecord]:
        if not self._path.exists():
            return []
        return read_model(self._path, _OpenRecords, advice="Run the notebook again.").records


def summarize_jobs(
    jobs: Sequence[Result], open_records: Mapping[str, list[RecordState]]
) -> tuple[RunState, list[NextStep]]:
    """Return the state and the next steps of a notebook that ran `jobs`, the oldest first."""
    if not jobs:
        return RunState(description="The notebook started no job."), []
    last, records = jobs[-1], list(chain.from_iterable(open_records.values()))
    # No later job can compare what an undo, a repush or a doctor leaves, so their status stands.
    # A takedown's stands unless a later one names the same record.
    latest_jobs = {j.parameters.get("record_id", j.run): j for j in jobs}.values()
    unchecked = [j for j in latest_jobs if j.status == "attention" and j.job not in COMPARING_JOBS]
    open_jobs = [
        j for j in jobs if j.run in open_records or j in unchecked or j.exit_code in (1, 2)
    ]
    leak_ids = {record.key for record in records if record.is_leak}
    sentences = [
        f"The mirror still has {format_count(len(leak_ids), 'leak')}." if leak_ids else "",
        f"The notebook ran {format_count(len(jobs), 'job')}.",
        *(f"Its {j.job}: {j.verdict}" for j in open_jobs[:1] if j is not last),
        f"The last was {last.job}: {last.verdict}",
    ]
    changes = [job.changes for job in jobs if job.changes]
    new_ids = [key for change in changes for key in change.new_leak_ids if key in leak_ids]
    state = RunState(
        # An unchecked job's records are represented by one of no particular kind.
        records=[*records, *(RecordState(PROJECTS, j.run, is_unresolved=True) for j in unchecked)],
        compared_count=len(records) if any(job.drift is not None for job in jobs) else None,
        description=" ".join(filter(None, sentences)),
        summary=[f"[{j.job}] {format_status(j)}, exit {j.exit_code}: {j.run}" for j in jobs],
        changes=FindingChanges(
            new=sum(change.new for change in changes),
            open=sum(change.open for change in changes),
            resolved=sum(change.resolved for change in changes),
            new_leaks=min(sum(change.new_leaks for change in changes), len(leak_ids)),
            new_leak_ids=list(dict.fromkeys(new_ids))[:MAX_LISTED_LEAKS],
        )
        if changes
        else None,
    )
    return state, [step for job in open_jobs or [last] for step in job.next_steps]


def select_error(jobs: Sequence[Result], cell_error: OpsError | None) -> OpsError | None:
    """Return the most severe failure of the notebook or of one of its jobs."""
    errors = [cell_error] if cell_error else []
    for job in jobs:
        if job.status not in FINISHED_STATUSES:
            error_type = UsageError if job.exit_code == UsageError.exit_code else OpsError
            error_type = RunInterrupted if job.status == "interrupted" else error_type
            errors.append(error_type(f"Its {job.job} exited {job.exit_code}."))
    return min(errors, key=attrgetter("exit_code"), default=None)
