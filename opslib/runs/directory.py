"""A run directory, and the names of the files in it."""

import getpass
import os
import re
import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Self

from opslib.errors import OpsError, UsageError
from opslib.runs.files import read_model, write_model
from opslib.runs.result import Result
from opslib.settings import RunSettings

RUN_DIRECTORY_VARIABLE = "OPSLIB_LAUNCHED_DIRECTORY"
"""The launcher sets this variable for its kernel, whose job then uses that directory."""

PARENT_RUN_VARIABLE = "OPSLIB_PARENT_RUN"
"""`opslib run` sets this variable to its run's name. Each job of the notebook refers to it."""

_RESERVED_BYTES = 64 * 1024
_RUN_NAME = re.compile(r"\d{8}T\d{6}Z-\w+-[0-9a-f]{6}")
_RUN_FILE_NAME = re.compile(
    r"(result|manifest)\.json|(plan|journal)\.jsonl|(findings|diffs)\.csv|report\.html|\w+\.ipynb"
)


def get_runs_root() -> Path:
    return RunSettings.load().opslib_runs.absolute()


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def create_for_job(cls, job: str, now: datetime) -> Self:
        path = get_runs_root() / f"{now:%Y%m%dT%H%M%SZ}-{job}-{secrets.token_hex(3)}"
        try:
            path.mkdir(parents=True)
        except OSError as error:
            raise UsageError(
                f"Cannot create a run directory in {path.parent}: {error.strerror}. "
                "Set OPSLIB_RUNS to a writable directory."
            ) from None
        return cls(path)

    @classmethod
    def find_run(cls, run: str | Path) -> Self:
        """Return the run with this name or path, or the run that saved the file at this path."""
        text = str(run).strip().strip("\"'`")
        with suppress(RuntimeError):  # `~name` of an unknown user
            path = Path(text).expanduser()
            for candidate in (path.parent if path.is_file() else path, get_runs_root() / path):
                directory = cls(candidate.resolve())
                if text and directory.has_run_files:
                    if path.is_file() and not _RUN_FILE_NAME.fullmatch(path.name):
                        raise UsageError(
                            f"Run {directory.path.name} did not save {path}. Name the run itself "
                            "or, to select some of its records, use --ids-file."
                        )
                    return directory
        raise UsageError(f'No run named "{run}", here or in {get_runs_root()}. See "opslib runs".')

    @property
    def has_run_files(self) -> bool:
        files = (self.result_file, self.journal_file, self.manifest_file)
        return any(file.is_file() for file in files)

    @property
    def is_run(self) -> bool:
        """Whether this entry of OPSLIB_RUNS is a run, even one whose files are lost."""
        path = self.path
        is_broken_link = path.is_symlink() and not path.exists()
        is_match = self.has_run_files or is_broken_link or _RUN_NAME.fullmatch(path.name)
        return bool(is_match) and not path.name.startswith(".")

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def findings_file(self) -> Path:
        return self.path / "findings.csv"

    @property
    def diffs_file(self) -> Path:
        return self.path / "diffs.csv"

    @property
    def plan_file(self) -> Path:
        return self.path / "plan.jsonl"

    @property
    def pushes_file(self) -> Path:
        return self.path / "pushes.csv"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    @property
    def journal_file(self) -> Path:
        return self.path / "journal.jsonl"

    @property
    def manifest_file(self) -> Path:
        return self.path / "manifest.json"

    def get_notebook_file(self, job: str) -> Path:
        return self.path / f"{job}.ipynb"

    def get_ids_file(self, push_kind: str) -> Path:
        """Return the file of ids, one per line, that this run saved for a repush of that kind."""
        return self.path / f"repush-{push_kind}.txt"

    def begin_run(self, job: str, now: datetime) -> Result:
        """Write and return a result with the status `running`."""
        result = Result(
            job=job,
            run=self.path.name,
            started_at=now,
            operator=_get_operator(),
            host=socket.gethostname(),
            pid=os.getpid(),
            opslib_version=version("opslib"),
        )
        if parent_run := os.environ.get(PARENT_RUN_VARIABLE):
            result.related_runs["notebook"] = parent_run
        try:
            self._reserve_file.write_bytes(b" " * _RESERVED_BYTES)
            write_model(self.result_file, result)
        except OSError as error:
            self.release_reserved_space()
            raise OpsError(f"Cannot write in {self.path}: {error.strerror}.") from None
        return result

    def write_result(self, result: Result) -> None:
        """Replace result.json. On a full disk, use the space that `begin_run` reserved."""
        try:
            write_model(self.result_file, result)
        except OSError:
            self.release_reserved_space()
            write_model(self.result_file, result)

    def read_result(self) -> Result:
        advice = "It is corrupt, or a later opslib wrote it."
        result = read_model(self.result_file, Result, advice=advice)
        if not all(time.tzinfo for time in (result.started_at, result.finished_at) if time):
            raise OpsError(f"{self.result_file} has a time without an offset. {advice}")
        return result

    def release_reserved_space(self) -> None:
        with suppress(OSError):
            self._reserve_file.unlink()

    @property
    def _reserve_file(self) -> Path:
        return self.path / ".reserved-space"


def _get_operator() -> str:
    if operator := RunSettings.load().opslib_operator:
        return operator.encode(errors="replace").decode()
    try:
        return getpass.getuser()
    except KeyError, OSError:  # a container's user often has no name
        return f"uid {os.getuid()}"
