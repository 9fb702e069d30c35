"""Compares a run's findings with those of the runs before it.

open-findings.json says since when each has been open. Each reconcile copies the dates
from the previous one, so none has to read a year of CSV files.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, date
from pathlib import Path
from typing import Literal, NamedTuple, Self

import pandas as pd
from pydantic import BaseModel

from opslib.errors import OpsError
from opslib.model.findings import ACTIONABLE_FINDINGS
from opslib.runs.directory import RunDirectory
from opslib.runs.files import read_model, write_model
from opslib.runs.listing import StoredRun, list_comparable_runs
from opslib.runs.result import Result
from opslib.runs.tables import read_findings

KEY_COLUMNS = ["kind", "finding", "id"]

_COLUMNS = ["finding", "kind", "name", "id"]


def select_actionable_findings(findings: pd.DataFrame) -> pd.DataFrame:
    return findings[findings["finding"].isin(ACTIONABLE_FINDINGS)].drop_duplicates(KEY_COLUMNS)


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
        kinds, today = result.scanned_kinds, get_run_date(result)
        since: dict[str, dict[str, dict[str, date]]] = {}
        for kind, finding, row_id in findings[KEY_COLUMNS].to_numpy():
            if kind in kinds:
                first_seen = self.since.get(kind, {}).get(finding, {}).get(row_id, today)
                since.setdefault(kind, {}).setdefault(finding, {})[row_id] = first_seen
        return self.model_copy(update={"since": since})

    def format_dates(self, findings: pd.DataFrame) -> list[str]:
        rows = findings[KEY_COLUMNS].to_numpy()
        return [self.since[kind][finding][row_id].isoformat() for kind, finding, row_id in rows]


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


def compare_with_history(
    directory: RunDirectory, result: Result, findings: pd.DataFrame
) -> FindingHistory:
    current = select_actionable_findings(findings)[_COLUMNS]
    earlier_runs = list_comparable_runs(directory, result)
    baselines = list(_iterate_baselines(earlier_runs, result.scanned_kinds))
    first_seen = OpenFindings(
        since={
            kind: baseline.open_findings.since.get(kind, {})
            for baseline in baselines
            for kind in baseline.kinds
        }
    )
    open_findings = first_seen.advance_to_run(result, current)
    current = current[current["kind"].isin(list(first_seen.since))]
    previous = pd.concat([current[:0], *(b.findings for b in baselines)], ignore_index=True)
    is_old = _is_in(current, previous)
    still_open, resolved = current[is_old], previous[~_is_in(previous, current)]
    return FindingHistory(
        [run.result for run in earlier_runs],
        baselines,
        open_findings,
        new=current[~is_old],
        still_open=still_open.assign(since=first_seen.format_dates(still_open)),
        resolved=resolved.assign(since=first_seen.format_dates(resolved)),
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
        findings = select_actionable_findings(findings)[_COLUMNS]
        findings = findings[findings["kind"].isin(shared_kinds)]
        open_findings = OpenFindings.read(run.directory).advance_to_run(run.result, findings)
        yield Baseline(run.result, shared_kinds, findings, open_findings)
        kinds = [kind for kind in kinds if kind not in shared_kinds]


def _is_in(rows: pd.DataFrame, other_rows: pd.DataFrame) -> pd.Series[bool]:
    keys = set(map(tuple, other_rows[KEY_COLUMNS].to_numpy()))
    is_member = [tuple(key) in keys for key in rows[KEY_COLUMNS].to_numpy()]
    return pd.Series(is_member, rows.index, dtype=bool)
