"""open-findings.json: since when each finding that needs attention has been open.

Each reconcile copies the dates from the previous one, so none has to read a year of CSV files.
"""

from datetime import UTC, date
from pathlib import Path
from typing import Literal, Self

import pandas as pd
from pydantic import BaseModel

from opslib.errors import OpsError
from opslib.model.findings import ACTIONABLE_FINDINGS
from opslib.runs.atomic_files import read_model, write_model
from opslib.runs.directory import RunDirectory
from opslib.runs.result import Result

KEY_COLUMNS = ["kind", "finding", "id"]


def select_actionable_findings(findings: pd.DataFrame) -> pd.DataFrame:
    return findings[findings["finding"].isin(ACTIONABLE_FINDINGS)].drop_duplicates(KEY_COLUMNS)


def get_scanned_kinds(result: Result) -> list[str]:
    return [kind for kind, coverage in result.coverage.items() if coverage == "swept"]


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
        kinds, today = get_scanned_kinds(result), get_run_date(result)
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
