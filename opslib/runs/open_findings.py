"""Compares a run's findings with those of the runs before it.

open-findings.json says since when each has been open. Each reconcile copies the dates
from the previous one, so none has to read a year of CSV files.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, date
from pathlib import Path
from sys import intern
from typing import Literal, NamedTuple, Self

import pandas as pd
from pydantic import BaseModel

from opslib.errors import OpsError
from opslib.model.findings import ACTIONABLE_FINDINGS
from opslib.runs.directory import RunDirectory
from opslib.runs.files import read_model, write_model
from opslib.runs.listing import StoredRun, list_comparable_runs
from opslib.runs.result import MAX_LISTED_LEAKS, FindingChanges, Result
from opslib.runs.tables import read_findings

KEY_COLUMNS = ["kind", "finding", "id"]

_COLUMNS = ["finding", "kind", "name", "id"]
_RECORD_COLUMNS = ["kind", "id"]


def select_actionable_findings(findings: pd.DataFrame) -> pd.DataFrame:
    is_actionable = findings["finding"].isin(ACTIONABLE_FINDINGS)
    return findings.loc[is_actionable, [*_COLUMNS, "is_leak"]].drop_duplicates(KEY_COLUMNS)


def get_run_date(result: Result) -> date:
    return result.started_at.astimezone(UTC).date()


class OpenFindings(BaseModel):
    format: Literal[1] = 1
    since: dict[str, dict[str, dict[str, date]]] = {}
    """By kind, then finding, then id."""

    @classmethod
    def read(cls, directory: RunDirectory) -> Self:
        """Return the dates that the run saved, or none if its file is missing or unreadable."""
        try:
            return read_model(_get_path(directory), cls, advice="")
        except OpsError:
            return cls()

    def write(self, directory: RunDirectory) -> None:
        write_model(_get_path(directory), self)

    def advance_to_run(self, result: Result, findings: pd.DataFrame) -> Self:
        """Return the dates after the run `result` has reported `findings`."""
        since: dict[str, dict[str, dict[str, date]]] = {}
        run_date = get_run_date(result)
        for kind, finding, row_id in findings[KEY_COLUMNS].to_numpy():
            first_seen = self._get_date(kind, finding, row_id) or run_date
            since.setdefault(kind, {}).setdefault(finding, {})[row_id] = first_seen
        return self.model_copy(update={"since": since})

    def format_dates(self, findings: pd.DataFrame) -> list[str]:
        """Return each finding's date, or "" for one that is not open."""
        return [intern(str(self._get_date(*key) or "")) for key in findings[KEY_COLUMNS].to_numpy()]

    def _get_date(self, kind: str, finding: str, row_id: str) -> date | None:
        return self.since.get(kind, {}).get(finding, {}).get(row_id)


def _get_path(directory: RunDirectory) -> Path:
    return directory.path / "open-findings.json"


class Baseline(NamedTuple):
    """An earlier run, with its open findings in the kinds that no later run has scanned."""

    result: Result
    kinds: list[str]
    findings: pd.DataFrame
    open_findings: OpenFindings


class FindingHistory(NamedTuple):
    earlier_results: list[Result]
    """The comparable runs, the newest first."""
    baselines: list[Baseline]
    open_findings: OpenFindings
    """The date on which each current finding was first seen."""
    new: pd.DataFrame
    still_open: pd.DataFrame
    resolved: pd.DataFrame
    new_leak_ids: list[str]

    def count_changes(self) -> FindingChanges:
        new_count, open_count, resolved_count = (
            len(frame.drop_duplicates(_RECORD_COLUMNS))
            for frame in (self.new, self.still_open, self.resolved)
        )
        return FindingChanges(
            new=new_count,
            open=open_count,
            resolved=resolved_count,
            new_leaks=len(self.new_leak_ids),
            new_leak_ids=self.new_leak_ids[:MAX_LISTED_LEAKS],
        )

    def add_first_seen(self, findings: pd.DataFrame) -> pd.DataFrame:
        dates = pd.Series(self.open_findings.format_dates(findings), findings.index, dtype="str")
        return findings.assign(first_seen=dates)


def compare_with_history(
    directory: RunDirectory, result: Result, findings: pd.DataFrame
) -> FindingHistory:
    """A finding is new unless the last run that scanned its kind had it, and so is a leak."""
    current = select_actionable_findings(findings)
    earlier_runs = list_comparable_runs(directory, result)
    read_kinds = [kind for kind, state in result.coverage.items() if state != "skipped"]
    baselines = list(_iterate_baselines(earlier_runs, read_kinds))
    first_seen = OpenFindings(
        since={
            kind: baseline.open_findings.since.get(kind, {})
            for baseline in baselines
            for kind in baseline.kinds
        }
    )
    previous = pd.concat([current[:0], *(b.findings for b in baselines)], ignore_index=True)
    is_new_leak = current["is_leak"] & ~_is_in(
        current, previous[previous["is_leak"]], _RECORD_COLUMNS
    )
    is_old = _is_in(current, previous, KEY_COLUMNS) & ~is_new_leak
    is_resolved = ~_is_in(previous, current, KEY_COLUMNS) & previous["kind"].isin(
        result.scanned_kinds
    )
    still_open, resolved = current.loc[is_old, _COLUMNS], previous.loc[is_resolved, _COLUMNS]
    return FindingHistory(
        [run.result for run in earlier_runs],
        baselines,
        first_seen.advance_to_run(result, current),
        new=current.loc[~is_old, _COLUMNS],
        still_open=still_open.assign(since=first_seen.format_dates(still_open)),
        resolved=resolved.assign(since=first_seen.format_dates(resolved)),
        new_leak_ids=list(current[is_new_leak].drop_duplicates(_RECORD_COLUMNS)["id"]),
    )


def _iterate_baselines(runs: Iterable[StoredRun], kinds: list[str]) -> Iterator[Baseline]:
    """Yield, for each kind, the newest run that scanned it: comments may be scanned weekly."""
    for run in runs:
        if not (shared_kinds := [kind for kind in kinds if kind in run.result.scanned_kinds]):
            continue
        try:
            findings = read_findings(run.directory.findings_file)
        except OpsError:
            continue
        findings = select_actionable_findings(findings)
        findings = findings[findings["kind"].isin(shared_kinds)]
        open_findings = OpenFindings.read(run.directory).advance_to_run(run.result, findings)
        yield Baseline(run.result, shared_kinds, findings, open_findings)
        kinds = [kind for kind in kinds if kind not in shared_kinds]


def _is_in(rows: pd.DataFrame, other_rows: pd.DataFrame, columns: list[str]) -> pd.Series[bool]:
    keys = set(map(tuple, other_rows[columns].to_numpy()))
    return pd.Series(
        [tuple(key) in keys for key in rows[columns].to_numpy()], rows.index, dtype=bool
    )
