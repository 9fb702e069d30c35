"""The state files from which a backfill and a repush resume."""

import hashlib
import logging
from collections import deque
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, StringConstraints
from pydantic.alias_generators import to_camel

from opslib.errors import OpsError, UsageError
from opslib.model.values import format_iso_timestamp
from opslib.runs.files import read_model, write_model
from opslib.settings import Settings

log = logging.getLogger(__name__)

DEFAULT_STATE_FILE = "seed-public-reads.state.json"

_ObjectIdText = Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{24}$", to_lower=True)]
_SCOPE_FIELD_LABELS = frozendict(
    kind="kind", since="--since", ids="id list", environment="environment"
)


class _StateSettings(Settings):
    opslib_backfill_state: Path = Path(DEFAULT_STATE_FILE)


def get_default_state_file() -> Path:
    """Return the checkpoint file of a backfill without --state. A sandbox sets its own."""
    return _StateSettings.load().opslib_backfill_state.absolute()


class _StageState(BaseModel):
    """The other keys are the stage's counters."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, int]

    completed_at: str | None = Field(
        default=None, alias="completedAt", exclude_if=lambda value: value is None
    )
    periods: list[str] | None = Field(default=None, exclude_if=lambda value: value is None)


class _BackfillState(BaseModel):
    """The other keys are the stages."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _StageState]

    version: Literal[1] | None = None
    environment: dict[str, str] | None = None
    since: str | None = None


class BackfillCheckpoint:
    """It starts empty unless the file was made for this environment and this `since`."""

    def __init__(self, path: Path, environment: Mapping[str, str], since: datetime | None) -> None:
        self.path = path
        self._state = _BackfillState(
            version=1, environment=dict(environment), since=since and format_iso_timestamp(since)
        )
        self.mismatch_warning = ""
        """Why the existing file was ignored, if it was."""
        if not path.parent.is_dir():
            raise UsageError(f"There is no directory {path.parent} to keep the state file in.")
        if path.exists() and path.stat().st_size:
            saved = _read_state(path)
            if reason := self._describe_mismatch(saved):
                self.mismatch_warning = f"{path} is not trusted, as {reason}. Every stage is run."
                log.warning("[state] %s", self.mismatch_warning)
            else:
                self._state = saved
        self._stages: dict[str, _StageState] = self._state.__pydantic_extra__

    def get_completion_time(self, stage: str) -> str | None:
        return self._stages.get(stage, _StageState()).completed_at

    def get_periods(self, stage: str) -> set[str]:
        return set(self._stages.get(stage, _StageState()).periods or ())

    def reset_stage(self, stage: str) -> None:
        self._stages.pop(stage, None)

    def add_periods(self, stage: str, periods: Iterable[str]) -> None:
        self._stages[stage] = _StageState(periods=sorted({*self.get_periods(stage), *periods}))

    def mark_completed(self, stage: str, now: datetime, counts: Mapping[str, int]) -> None:
        periods = self._stages.get(stage, _StageState()).periods
        self._stages[stage] = _StageState.model_validate(
            {"completedAt": format_iso_timestamp(now), "periods": periods, **counts}
        )

    def save_state(self) -> None:
        write_model(self.path, self._state)

    def _describe_mismatch(self, saved: _BackfillState) -> str:
        if saved.version is None or "since" not in saved.model_fields_set or not saved.environment:
            return "it does not say which environment and --since it was made for"
        if saved.environment != self._state.environment:
            return "it was made for another environment"
        if saved.since != self._state.since:
            return (
                f"it was made {f'with --since {saved.since}' if saved.since else 'without --since'}"
            )
        return ""


def _read_state(path: Path) -> _BackfillState:
    try:
        return read_model(
            path, _BackfillState, advice="Delete it, or name another file with --state."
        )
    except OpsError as error:
        raise UsageError(str(error)) from None


class IdListDigest(BaseModel):
    count: int
    sha256: str

    @classmethod
    def compute_digest(cls, record_ids: list[str]) -> Self:
        digest = hashlib.sha256("\n".join(sorted(record_ids)).encode())
        return cls(count=len(record_ids), sha256=digest.hexdigest())

    def __str__(self) -> str:
        return f"{self.count} ids, digest {self.sha256[:8]}"


class RepushState(BaseModel):
    """The Node script's file has the same keys, except `format`, `environment` and `heldIds`."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)

    format: Literal[1] = 1
    environment: dict[str, str] | None = None
    kind: str
    ids: IdListDigest | None = None
    since: AwareDatetime | None = None
    last_id: _ObjectIdText | None
    """Every selected record up to this id was pushed, or is in one of the two lists."""
    failed_ids: list[_ObjectIdText] = []
    excluded_ids: list[_ObjectIdText] = Field(default=[], alias="heldIds")
    updated_at: datetime | None = None


class RepushCheckpoint:
    """Advances `last_id` as records complete, in any order."""

    def __init__(self, path: Path, initial_state: RepushState) -> None:
        """Resume from `path` if it exists. Raise UsageError if its scope is not this run's."""
        self.path = path
        self._initial_state = initial_state
        state = self._read_state() if path.exists() else initial_state
        self.lacks_environment = state.environment is None
        """The Node script wrote the file, so its environment cannot be checked."""
        self.last_id = state.last_id
        self._failed_ids, self._excluded_ids = set(state.failed_ids), set(state.excluded_ids)
        self._pending_ids: deque[str] = deque()
        self._completed_ids: set[str] = set()

    @property
    def retry_ids(self) -> set[str]:
        return self._failed_ids | self._excluded_ids

    def is_after_last_id(self, record_id: str) -> bool:
        return record_id > (self.last_id or "")

    def set_pending_ids(self, record_ids: Iterable[str]) -> None:
        """Register every selected record, so that `last_id` passes only completed ones."""
        self._pending_ids = deque(sorted(filter(self.is_after_last_id, record_ids)))

    def mark_completed(
        self, record_id: str, *, has_failed: bool = False, is_excluded: bool = False
    ) -> None:
        for ids, is_member in ((self._failed_ids, has_failed), (self._excluded_ids, is_excluded)):
            (ids.add if is_member else ids.discard)(record_id)
        self._completed_ids.add(record_id)
        while self._pending_ids and self._pending_ids[0] in self._completed_ids:
            self.last_id = self._pending_ids.popleft()
            self._completed_ids.remove(self.last_id)

    def save_state(self, now: datetime) -> None:
        progress = {
            "last_id": self.last_id,
            "failed_ids": sorted(self._failed_ids),
            "excluded_ids": sorted(self._excluded_ids),
            "updated_at": now,
        }
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_model(self.path, self._initial_state.model_copy(update=progress))
        except OSError as error:
            raise UsageError(
                f"{self.path} cannot be written ({error.strerror}). Give another --state."
            ) from None

    def _read_state(self) -> RepushState:
        state = read_model(self.path, RepushState, advice="Give another --state to start again.")
        # The Node script never saved its environment, and its early versions did not save --since.
        unsaved_fields = {"environment", "since"} - state.model_fields_set
        for field, label in _SCOPE_FIELD_LABELS.items():
            actual, expected = getattr(state, field), getattr(self._initial_state, field)
            if field not in unsaved_fields and actual != expected:
                raise UsageError(
                    f"{self.path} was made for another {label}: {actual or 'none'}, where this "
                    f"run has {expected or 'none'}. Repeat its flags, or give another --state path."
                )
        return state
