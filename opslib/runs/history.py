"""What stored runs found on a few records, and what they wrote to them. It reads only files."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter

from more_itertools import map_reduce

from opslib.errors import OpsError, UsageError
from opslib.model.values import is_object_id
from opslib.runs.journal import find_journaled_records
from opslib.runs.listing import FINISHED_STATUSES, StoredRun
from opslib.runs.manifest import require_unaltered
from opslib.runs.result import NOTEBOOK_JOB
from opslib.runs.tables import DiffRow, FindingRow, iterate_diffs, iterate_findings, iterate_pushes

INTERRUPTED_WRITE = "began to write it, and did not finish the run"
JOURNALED_WRITE = "journaled a write to it"


@dataclass(frozen=True)
class HistoryEntry:
    """One run's findings and field diffs for one record."""

    run: StoredRun
    findings: list[FindingRow]
    diffs: list[DiffRow]

    @property
    def record(self) -> tuple[str, str]:
        """The kind's name and the id."""
        return self.findings[0].kind, self.findings[0].id

    @property
    def is_leak(self) -> bool:
        return any(row.is_leak for row in self.findings)

    @property
    def writes(self) -> list[FindingRow]:
        """The prefix `done:` is part of the format of findings.csv."""
        prefixes = ("done:", INTERRUPTED_WRITE, JOURNALED_WRITE)
        return [row for row in self.findings if row.action.startswith(prefixes)]


@dataclass
class RecordHistory:
    """Each list has the oldest first."""

    entries: list[HistoryEntry] = field(default_factory=list)
    readable_runs: list[StoredRun] = field(default_factory=list)
    unreadable_runs: list[StoredRun] = field(default_factory=list)

    def group_entries(self) -> list[list[HistoryEntry]]:
        """Group the equal entries of a record that no live run separates."""
        groups: list[list[HistoryEntry]] = []
        open_groups: defaultdict[object, dict[object, list[HistoryEntry]]] = defaultdict(dict)
        for entry in self.entries:
            result, record_groups = entry.run.result, open_groups[entry.record]
            key = (result.job, entry.run.mirror, *entry.findings, *entry.diffs)
            if result.is_live:
                record_groups.clear()
                groups.append([entry])
            elif key in record_groups:
                record_groups[key].append(entry)
            else:
                groups.append(record_groups.setdefault(key, [entry]))
        return groups


def read_record_history(runs: Sequence[StoredRun], keys: Collection[str]) -> RecordHistory:
    """Return what `runs`, which have the newest first, recorded about `keys`."""
    history = RecordHistory()
    for run in reversed(runs):
        try:
            history.entries += _read_entries(run, keys)
        except OSError, OpsError:
            history.unreadable_runs.append(run)
        else:
            history.readable_runs.append(run)
    return history


def find_recorded_key(runs: Iterable[StoredRun], record_id: str) -> str:
    """Return the key by which `runs` name a record. Raises UsageError if they cannot tell."""
    if is_object_id(record_id):
        return record_id
    for run in runs:
        with suppress(OpsError):
            for row in iterate_findings(run.directory.findings_file):
                if record_id in (row.id, *row.row_ids.split()):
                    return row.id
    raise UsageError(
        f"No readable run has the id {record_id}, but one may name the record by its Eagle id. "
        f'Give that id, or run "opslib investigate {record_id}".'
    )


def _read_entries(run: StoredRun, keys: Collection[str]) -> list[HistoryEntry]:
    if run.result.job == NOTEBOOK_JOB:  # its child runs have the findings
        return []
    directory = run.directory
    require_unaltered(directory, directory.result_file, directory.findings_file)
    if run.result.findings and run.result.status in FINISHED_STATUSES:
        directory.findings_file.stat()  # a deleted file must not read as "no finding"
    has_findings = directory.findings_file.exists()
    rows = list(iterate_findings(directory.findings_file, record_ids=keys)) if has_findings else []
    for push in iterate_pushes(directory, record_ids=keys):
        action = "done: pushed" if push.status == "accepted" else "sent"
        rows.append(FindingRow(push.id, push.kind, "", action=f"{action} ({push.status})"))
    action = JOURNALED_WRITE if has_findings else INTERRUPTED_WRITE
    unlisted_keys = set(keys).difference(row.id for row in rows)
    for kind_name, key in find_journaled_records(directory.journal_file, unlisted_keys):
        rows.append(FindingRow(key, kind_name, "", action=action))
    if rows:
        require_unaltered(directory, directory.diffs_file, directory.pushes_file)
    has_diffs = rows and directory.diffs_file.exists()
    diffs = iterate_diffs(directory.diffs_file, record_ids=keys) if has_diffs else ()
    get_record = attrgetter("kind", "id")
    diffs_by_record = map_reduce(diffs, get_record)
    return [
        HistoryEntry(run, findings, diffs_by_record.get(record, []))
        for record, findings in map_reduce(rows, get_record).items()
    ]
