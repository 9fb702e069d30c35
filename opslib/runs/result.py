"""result.json: what a run was, and how it ended."""

from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, Field

from opslib.model.findings import Finding

NOTEBOOK_JOB = "notebook"
"""The job name of a run that `opslib run` started."""
COMPARING_JOBS = ("backfill", "investigate", "reconcile", "repair")
"""The jobs whose findings are those of a comparison of both sides."""
MAX_LISTED_LEAKS = 5

Status = Literal["running", "clean", "attention", "failed", "interrupted"]
Coverage = Literal["swept", "skipped", "incomplete"]

RunRelation = Literal["plan", "from_run", "undoes", "previous", "notebook"]
"""How a run follows from another: it applies its plan, targets its findings, undoes it, compares
its own findings with it, or is one job of that notebook run."""


class StepPurpose(StrEnum):
    RESUME = "resume"
    """Repeat a run that did not do all that it was asked."""
    PLAN = "plan"
    """Start a dry run."""
    APPLY = "apply"
    """Write what a dry run has shown."""
    INVESTIGATE = "investigate"
    MANUAL = "manual"
    """Something that no job does."""


class NextStep(BaseModel):
    """Unresolved work, and the job that resolves it, if there is one."""

    what: str
    command: str | None = None
    is_alternative: bool = Field(default=False, description="instead of the step before it")
    purpose: StepPurpose = StepPurpose.MANUAL
    job: str | None = None
    parameters: dict[str, Any] = Field(default={}, description="those of `job` that are set")


class Cost(BaseModel):
    eagle_requests: int = 0
    push_requests: int = 0
    throttled: int = Field(default=0, description="HTTP 429 responses")
    waited_seconds: float = 0
    mirror_requests: int = 0
    request_units: float = 0
    seconds: float = 0


class FindingChanges(BaseModel):
    """The number of records whose findings are new, still open and resolved."""

    new: int
    open: int
    resolved: int
    new_leaks: int
    new_leak_ids: list[str] = Field(description="the first few")


class Result(BaseModel):
    """It contains no secret, comment text or comment author."""

    format: Literal[1] = 1
    job: str
    run: str = Field(description="the run directory's name")
    status: Status = "running"
    exit_code: int = 1
    verdict: str = Field(default="The run has not finished.", description="one message")
    started_at: datetime
    finished_at: datetime | None = None
    operator: str
    host: str
    pid: int
    opslib_version: str
    environment: dict[str, str] = Field(default={}, description="system to address")
    parameters: dict[str, Any] = {}
    summary: list[str] = Field(default=[], description="the lines printed on stdout")
    causes: list[str] = Field(default=[], description="one per incident, the most severe first")
    fixed_causes: list[str] = Field(default=[], description="the incidents that the run fixed")
    next_steps: list[NextStep] = []
    whole: bool = Field(default=False, description="a reconcile without a filter")
    coverage: dict[str, Coverage] = Field(default={}, description="by kind")
    findings: dict[str, dict[str, int]] = Field(default={}, description="by kind, then finding")
    drift: int | None = None
    leaks: int | None = Field(default=None, description="records that leak when the run ends")
    leak_ids: list[str] = Field(default=[], description="the first few of those")
    possible_redactions: int = Field(default=0, description="records that show removed text")
    visibility: dict[str, int] = Field(
        default={}, description="records written, or planned in a dry run, by `VisibilityChange`"
    )
    changes: FindingChanges | None = Field(default=None, description="since the earlier runs")
    counts: dict[str, dict[str, int]] = Field(default={}, description="by stage, then counter")
    cost: Cost = Cost()
    related_runs: dict[RunRelation, str] = Field(default={}, description="relation to run name")
    notebook: str | None = Field(default=None, description="the path given to `opslib run`")
    child_runs: list[str] = Field(default=[], description="the runs that this notebook started")
    has_manifest: bool = Field(default=False, description="whether a manifest was written")

    @property
    def is_live(self) -> bool:
        return self.parameters.get("live") is True

    @property
    def is_dry_run(self) -> bool:
        """Whether the job can write, and was run without `live`."""
        return self.parameters.get("live") is False

    @property
    def scanned_kinds(self) -> list[str]:
        """The names of the kinds that the run compared in full, within its scope."""
        return [kind for kind, coverage in self.coverage.items() if coverage == "swept"]

    @property
    def write_count(self) -> int:
        """The number of records that the run wrote or, in a dry run, would write."""
        return sum(c.get("written", 0) + c.get("cascaded", 0) for c in self.counts.values())

    @property
    def has_leak(self) -> bool:
        if self.leaks is not None:
            return self.leaks > 0
        return any(counts.get(Finding.LEAK) for counts in self.findings.values())

    def mark_finished(
        self, status: Status, message: str, *, at: datetime, exit_code: int = 1
    ) -> None:
        self.status, self.verdict, self.finished_at = status, message, at
        self.exit_code = {"clean": 0, "attention": 3}.get(status, exit_code)
        self.cost.seconds = round((at - self.started_at).total_seconds(), 2)
