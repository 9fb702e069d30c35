"""What a job reports to its `RunContext`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opslib.runs.result import Coverage, NextStep, RunRelation, Status


@dataclass(frozen=True, kw_only=True)
class RunProgress:
    """What a job has done so far. It is saved however the run ends."""

    summary: Sequence[str] = ()
    causes: Sequence[str] = ()
    """One sentence per incident, the most severe first."""
    next_steps: Sequence[NextStep] = ()
    """Used only if the run fails or is interrupted."""
    counts: Mapping[str, Mapping[str, int]] = frozendict()
    coverage: Mapping[str, Coverage] = frozendict()
    finding_counts: Mapping[str, Mapping[str, int]] = frozendict()
    drift_count: int | None = None
    leak_count: int | None = None
    is_full_scan: bool = False
    related_runs: Mapping[RunRelation, str] = frozendict()


@dataclass(frozen=True)
class RunOutcome:
    status: Status
    message: str
    next_steps: Sequence[NextStep] | None = None
    """None keeps those of the `RunProgress`."""
    exit_code: int = 1
    """Used only if `status` is `failed` or `interrupted`."""
