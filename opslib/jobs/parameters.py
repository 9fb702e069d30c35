"""Every job's parameters. The command line imports this module, so it imports little."""

from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, date, datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from opslib.common.durations import parse_duration_seconds
from opslib.common.redaction import sanitize_text
from opslib.errors import UsageError
from opslib.model.ids import is_record_id, parse_kinds, parse_record_id, parse_record_ids
from opslib.model.kinds import DOCUMENTS, KINDS, NOTIFICATIONS, PROJECTS, PUSH_KINDS, UPDATES, Kind

BACKFILL_STAGES = {name: kind for name, kind in KINDS.items() if kind not in (PROJECTS, DOCUMENTS)}


DEFAULT_KIND = "project"

MAX_REASON_LENGTH = 500
MAX_WAIT_SECONDS = 2 * 3600


RunName = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1), BeforeValidator(str)
]
MAX_NAME_LENGTH = 300


def _require_not_blank(value: object) -> object:
    # A blank value is an unset shell variable. Reading it as "no filter" would widen the scope.
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is blank")
    return value.strip() if isinstance(value, str) else value


def _parse_since(value: object) -> datetime:
    text = value.isoformat() if isinstance(value, date) else str(_require_not_blank(value)).upper()
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("give a date as 2026-01-31, or a time as 2026-01-31T08:00:00Z") from None
    # As in JavaScript, a date is UTC and a time without an offset is local.
    return parsed.astimezone(UTC) if ":" in text else parsed.replace(tzinfo=UTC)


def _parse_path(value: object) -> object:
    value = _require_not_blank(value)
    return Path(value).expanduser().absolute() if isinstance(value, str | Path) else value


def _parse_reason(value: object) -> str:
    # Papermill reads a JSON file as YAML, which leaves an escaped emoji as two surrogates.
    text = str(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return str(_require_not_blank(" ".join(sanitize_text(text).split())))


def _parse_push_kind(value: object) -> str | None:
    if value is None:
        return None
    kind, *other_kinds = parse_kinds(value, PUSH_KINDS)
    if other_kinds:
        raise ValueError("give one kind per run")
    return kind.push_kind


def _build_kind_list_validator(choices: Mapping[str, Kind]) -> BeforeValidator:
    def join_names(value: object) -> str | None:
        return None if value is None else ",".join(k.name for k in parse_kinds(value, choices))

    return BeforeValidator(join_names)


PushKindName = Annotated[str | None, BeforeValidator(_parse_push_kind)]
StageNames = Annotated[str | None, _build_kind_list_validator(BACKFILL_STAGES)]
KindNames = Annotated[str | None, _build_kind_list_validator(KINDS)]
Reason = Annotated[
    str, StringConstraints(max_length=MAX_REASON_LENGTH), BeforeValidator(_parse_reason)
]
Since = Annotated[datetime, BeforeValidator(_parse_since)]
FilePath = Annotated[Path, BeforeValidator(_parse_path)]
RecordId = Annotated[str, BeforeValidator(parse_record_id)]
"""An Eagle id or one of DEMI's, in lower case."""
RecordIds = Annotated[tuple[str, ...], BeforeValidator(parse_record_ids)]
"""One or more record ids: a repeated flag, a comma-separated value or a list. Never empty."""


class Parameters(BaseModel):
    """A job's one typed model: its flags, its notebook's parameters and its keyword arguments."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @classmethod
    def validate_values(
        cls,
        values: Mapping[str, Any],
        *,
        injected: Collection[str] = (),
        declared: Collection[str] = (),
    ) -> Self:
        """Validate `values`, or raise UsageError.

        `injected` are the names that papermill assigned, and `declared` are the names in the
        notebook's parameters cell.
        """
        require_known_names(values, cls.model_fields)
        require_known_names(injected, [*declared, *values])
        for name in injected:
            # YAML reads `project:` as None, which would otherwise mean "no filter".
            if name in values and values[name] is None:
                raise UsageError(f"Invalid {name}: it is blank. Give it a value, or leave it out.")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UsageError(_format_validation_error(error)) from None

    @property
    def given_values(self) -> dict[str, Any]:
        """The parameters that differ from their defaults, as JSON values."""
        return self.model_dump(mode="json", exclude_defaults=True)


class WriteParameters(Parameters):
    """The parameters of every job that can write."""

    live: bool = False
    """Write. Without it, only show what would be written."""
    reason: Reason | None = None
    """Why this run is made, such as a ticket number. It is saved in the audit record."""


def require_known_names(names: Iterable[str], known_names: Iterable[str]) -> None:
    """Raise UsageError for the first of `names` that is not in `known_names`."""
    known_names = list(dict.fromkeys(known_names))
    for name in names:
        if name not in known_names:
            matches = get_close_matches(name.lower(), known_names, n=1)
            hint = f' Did you mean "{matches[0]}"?' if matches else ""
            known = ", ".join(known_names) or "none"
            raise UsageError(f'Unknown parameter "{name}" (known: {known}).{hint}')


def _format_validation_error(error: ValidationError) -> str:
    """Return one sentence per problem, without the input values."""
    sentences = []
    for problem in error.errors():
        prefix = f"Invalid {problem['loc'][0]}: " if problem["loc"] else ""
        sentences.append(f"{prefix}{problem['msg'].removeprefix('Value error, ').rstrip('.')}.")
    return " ".join(sentences)


class SelectionParameters(Parameters):
    only: KindNames = None
    """Kinds, comma-separated: projects, lists, organizations, notifications, updates, documents,
    commentPeriods, comments. The order is fixed."""
    project: RecordId | None = None
    """One project or notification and all its descendants: its Eagle or Track id."""
    id: RecordIds | None = None
    """Only these records, and the descendants that must follow them. Repeat the flag, or separate
    the ids with commas."""
    ids_file: FilePath | None = None
    """Like --id, from a text or CSV file."""
    from_run: RunName | None = None
    """Like --id, for the records in an earlier run's findings."""

    @property
    def is_targeted(self) -> bool:
        return bool(self.id or self.ids_file or self.from_run)

    @property
    def scope(self) -> dict[str, str]:
        """The selection parameters that are set, as text."""
        values = {name: getattr(self, name) for name in SelectionParameters.model_fields}
        return {
            name: ",".join(value) if isinstance(value, tuple) else str(value)
            for name, value in values.items()
            if value
        }

    @model_validator(mode="after")
    def _check_scope(self) -> Self:
        if self.project and self.is_targeted:
            raise ValueError("--project cannot be combined with --id, --ids-file or --from-run")
        return self


class BackfillParameters(WriteParameters):
    only: StageNames = None
    """Stages to run, comma-separated, whatever the state file says: lists, organizations,
    notifications, updates, commentPeriods, comments."""
    since: Since | None = None
    """Skip records last changed before this date or time."""
    state: FilePath | None = None
    """The checkpoint file. Default: OPSLIB_BACKFILL_STATE, or ./seed-public-reads.state.json."""
    summary: FilePath | None = None
    """Write each stage's counters to this JSON file, however the run ends."""
    force: bool = False
    """Continue although the source and the mirror seem to be different environments."""

    @field_validator("summary")
    @classmethod
    def _check_summary(cls, path: Path | None) -> Path | None:
        if path and path.name.startswith("--"):
            raise ValueError(f"{path.name} is a flag, not a file name")
        return path


class ReconcileParameters(SelectionParameters):
    comments: bool = False
    """Compare comments too."""


class RepairParameters(SelectionParameters, WriteParameters):
    plan: RunName | None = None
    """Apply the plan that this run saved, and nothing else. It lifts the change limits."""
    state: FilePath | None = None
    """A checkpoint file to record the completed stages in, for a later backfill. A repair itself
    never skips what it lists."""
    hide_unpublished: bool = False
    """Narrow to staff what Eagle no longer publishes but DEMI still shows."""
    allow_widen: bool = False
    """Widen rows that look like a staff takedown."""
    force: bool = False
    """Continue although the source and the mirror seem to be different environments."""

    @model_validator(mode="after")
    def _check_plan(self) -> Self:
        policy_names = (name for name in ("hide_unpublished", "allow_widen") if getattr(self, name))
        names = [*self.scope, *policy_names]
        if self.plan and names:
            flag = "--" + names[0].replace("_", "-")
            raise ValueError(f"--plan takes its scope and policy from the plan: leave out {flag}")
        return self


class RepushParameters(WriteParameters):
    kind: PushKindName = None
    """What to push: project (the default), document, commentPeriod, comment, organization,
    projectNotification or recentActivity."""
    since: Since | None = None
    """Skip records last changed before this date or time."""
    concurrency: Annotated[int, Field(ge=1, le=64)] | None = None
    """Pushes in flight. Default: 4, or 1 for projects."""
    state: FilePath | None = None
    """The checkpoint file to resume from and write to. Default: a new one in the run directory."""
    rate: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 150
    """Requests a minute, retries included."""
    ids_file: FilePath | None = None
    """Push only the ids in this file: a list of ids, or a run's findings.csv."""
    limit: Annotated[int, Field(ge=1)] | None = None
    """Push at most this many records of a kind."""
    from_run: RunName | None = None
    """Push the records that this reconcile, repair, backfill or investigation listed."""
    allow_email: bool = False
    """Push Updates, although DEMI may then email their subscribers."""
    allow_widen: bool = False
    """Push records although that may revert a staff takedown or show what Eagle hides."""
    force: bool = False
    """Pair the gateway with this MongoDB, although it is paired with another."""

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.from_run and (self.ids_file or self.since):
            raise ValueError("--from-run selects the records: remove --ids-file and --since")
        if self.since and self.kind == NOTIFICATIONS.push_kind:
            raise ValueError("A projectNotification has no update time: remove --since")
        if self.live and self.kind == UPDATES.push_kind and not self.allow_email:
            raise ValueError(
                "DEMI emails subscribers about a pushed Update that has no notification yet. "
                "Add --allow-email to accept that"
            )
        return self


class UndoParameters(WriteParameters):
    run_id: RunName | None = None
    """The run to undo: its directory's name or path. Without it, list the runs that wrote."""
    id: RecordIds | None = None
    """Undo only these records, and the descendants that must follow them."""
    allow_widen: bool = False
    """Also restore wider access, an author or earlier text. This can publish what Eagle removed."""

    @model_validator(mode="after")
    def _require_run_id(self) -> Self:
        if self.run_id is None and (self.live or self.id):
            raise ValueError('Name the run to undo. "opslib undo" lists the runs that wrote')
        return self


def _parse_takedown_id(value: object) -> str:
    if value is None:
        raise ValueError("give the record's id, or its URL on the public site")
    return parse_record_id(value)


def _check_wait(value: object) -> str:
    if not 0 < (parse_duration_seconds(str(value)) or 0) <= MAX_WAIT_SECONDS:
        raise ValueError("give a number and a unit, such as 90s or 15m, of at most 2h")
    return str(value).strip()


class TakedownParameters(Parameters):
    record_id: Annotated[str, BeforeValidator(_parse_takedown_id)]
    """The record to take down: an Eagle, DEMI or Track id, or a site URL that has one."""
    ticket: Reason | None = None
    """The request for the takedown. It is saved as the run's reason, and --live requires it."""
    live: bool = False
    """Write. Without it, only show what would be written."""
    wait: Annotated[str, BeforeValidator(_check_wait)] | None = None
    """Ask the public search again for up to this long, such as 15m, until it agrees."""

    @model_validator(mode="after")
    def _require_ticket(self) -> Self:
        if self.live and not self.ticket:
            raise ValueError("A live takedown needs --ticket, for the audit record")
        return self


def _parse_id_or_name(value: object) -> str:
    if value is None:
        raise ValueError("give an id, a site URL or a name")
    try:
        parse_record_ids(value)
    except ValueError:
        if not isinstance(value, str) or "://" in value or not any(map(str.isalnum, value)):
            raise
        if len(value) > MAX_NAME_LENGTH:
            raise ValueError(f"a name has at most {MAX_NAME_LENGTH} characters") from None
        return " ".join(value.split())
    return parse_record_id(value)


class InvestigateParameters(Parameters):
    id: Annotated[str, BeforeValidator(_parse_id_or_name)]
    """An Eagle, DEMI or Track id, a site URL that has one, or part of a name."""

    @property
    def is_name(self) -> bool:
        return not is_record_id(self.id)


class DoctorParameters(Parameters):
    sample: int = Field(default=200, ge=1, le=2000)
    """How many pushed rows of each kind to test the rules against, up to 2,000."""
