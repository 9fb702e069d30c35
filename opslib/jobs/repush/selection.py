"""Selects the records to push, orders them, and keeps their results."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from itertools import batched, chain
from pathlib import Path

from opslib.demi.push_client import PushResult
from opslib.eagle.mongo.casts import parse_bson_date
from opslib.eagle.mongo.repository import PAGE_SIZE, MongoRepository, get_record_key
from opslib.eagle.mongo.schemas import MODELS
from opslib.eagle.source import Source
from opslib.errors import UsageError
from opslib.jobs.outcome import RecordState
from opslib.jobs.parameters import DEFAULT_KIND, RepushParameters
from opslib.jobs.repush.exclusions import Exclusion, ExclusionChecker
from opslib.model.kinds import PUSH_KINDS, Kind
from opslib.model.values import Record
from opslib.runs.checkpoints import RepushCheckpoint
from opslib.runs.directory import RunDirectory
from opslib.runs.ids_file import read_ids
from opslib.runs.listing import FINISHED_STATUSES
from opslib.runs.manifest import require_unaltered
from opslib.runs.result import COMPARING_JOBS
from opslib.runs.tables import FindingRow


class RepushFinding(StrEnum):
    NOT_ACCEPTED = "notAccepted"
    EXCLUDED = "held"
    NOT_IN_MONGO = "notInMongo"
    NO_ACL = "noRead"


@dataclass
class RepushKindState:
    """One kind's selected records and their results."""

    kind: Kind
    queue: list[str] = field(default_factory=list)
    """The ids to push, in order."""
    retry_count: int = 0
    undated_count: int = 0
    over_limit_count: int = 0
    ids_without_acl: set[str] = field(default_factory=set)
    missing_ids: set[str] = field(default_factory=set)
    exclusions: dict[str, Exclusion] = field(default_factory=dict)
    results: dict[str, PushResult] = field(default_factory=dict)
    """By id, for each record that was sent."""
    in_flight_ids: set[str] = field(default_factory=set)
    """The records that were sent, and have no result."""
    names: Mapping[str, str] = field(default_factory=dict)

    @property
    def push_kind(self) -> str:
        return str(self.kind.push_kind)

    @property
    def failures(self) -> dict[str, PushResult]:
        return {key: result for key, result in self.results.items() if result.error_message}

    @property
    def unconfirmed_ids(self) -> list[str]:
        """The records that DEMI may have written, although it did not say so."""
        transient_ids = (key for key, result in self.results.items() if result.is_transient)
        return sorted({*self.in_flight_ids, *transient_ids})

    @property
    def overridable_ids(self) -> list[str]:
        """The excluded ids that a flag would push."""
        return sorted(key for key, exclusion in self.exclusions.items() if exclusion.override_flag)

    def build_counters(self, *, live: bool) -> dict[str, int]:
        unsent = {"held": len(self.exclusions), "notInMongo": len(self.missing_ids)}
        if not live:
            return {"would-push": len(self.queue), **unsent}
        statuses = Counter(result.status for result in self.results.values())
        return {
            "planned": len(self.queue),
            "accepted": statuses["accepted"],
            "stale": statuses["stale"],
            "sealed": statuses["sealed"],
            "failed": len(self.failures),
            **unsent,
            **({"ignored": statuses["ignored"]} if statuses["ignored"] else {}),
        }

    def iterate_records(self, *, live: bool) -> Iterator[RecordState]:
        unsent_ids = (
            key for key in self.queue if key not in self.results and key not in self.exclusions
        )
        for key in (key for key in unsent_ids if key not in self.missing_ids):
            yield RecordState(self.kind, key, is_written=not live, is_unresolved=live)
        for key, result in self.results.items():
            is_accepted = result.status == "accepted"
            yield RecordState(self.kind, key, is_accepted, is_unresolved=bool(result.error_message))
        for key in (*self.overridable_ids, *self.missing_ids):
            yield RecordState(self.kind, key, is_unresolved=True)

    def iterate_findings(self) -> Iterator[FindingRow]:
        def build_row(key: str, finding: RepushFinding, detail: str, action: str) -> FindingRow:
            name = self.names.get(key, "")
            return FindingRow(key, self.kind.name, finding.value, name, "", detail, action)

        for key, result in sorted(self.failures.items()):
            action = "resume the repush" if result.status == "failed" else "correct it in Eagle"
            yield build_row(key, RepushFinding.NOT_ACCEPTED, result.error_message, action)
        for key, exclusion in sorted(self.exclusions.items()):
            flag = exclusion.override_flag
            action = f"check it, then push with {flag}" if flag else "none"
            yield build_row(key, RepushFinding.EXCLUDED, exclusion.reason, action)
        for key in sorted(self.missing_ids):
            detail = f"MongoDB has no such {self.kind.noun}, and a deleted record cannot be pushed"
            action = "if DEMI shows it: repair --hide-unpublished"
            yield build_row(key, RepushFinding.NOT_IN_MONGO, detail, action)
        for key in sorted(self.ids_without_acl):
            detail = "it has no read, and is pushed with an empty one, which DEMI hides"
            yield build_row(key, RepushFinding.NO_ACL, detail, "reconcile afterwards")


type IdsByKind = dict[str, list[str] | None]
"""By push kind, parents first: the ids to push, or None for every record."""


def get_requested_ids(
    parameters: RepushParameters,
    mirror: str | None,
    resolve_keys: Callable[[list[str]], list[str]],
) -> IdsByKind:
    """Return the ids that `parameters` select. `mirror` is the configured mirror's identity."""
    if parameters.from_run:
        return _read_run_ids(RunDirectory.find_run(parameters.from_run), parameters.kind, mirror)
    push_kind, path = parameters.kind or DEFAULT_KIND, parameters.ids_file
    return {push_kind: resolve_keys(read_ids(path, PUSH_KINDS[push_kind])) if path else None}


def get_state_path(state: Path, push_kind: str, parameters: RepushParameters) -> Path:
    """With `from_run` each kind has its own state file, named as the Node script names it."""
    return state.with_stem(f"{state.stem}.{push_kind}") if parameters.from_run else state


def select_records(
    state: RepushKindState,
    checkpoint: RepushCheckpoint,
    repository: MongoRepository,
    *,
    requested_ids: list[str] | None,
    since: datetime | None,
) -> None:
    """Fill `state.queue`: the checkpoint's retries, then the records after its last id."""
    push_kind, retry_ids = state.push_kind, checkpoint.retry_ids
    date_paths = MODELS[push_kind].update_time_paths if since else ()
    fields = ("read", *date_paths)
    if requested_ids is None:
        earlier_ids = (key for key in retry_ids if not checkpoint.is_after_last_id(key))
        records: Iterable[Record] = chain(
            repository.get_records(push_kind, fields, earlier_ids),
            repository.scan_records(push_kind, fields, after=checkpoint.last_id),
        )
    else:
        records = repository.get_records(push_kind, fields, {*requested_ids, *retry_ids})
    state.missing_ids = {*(requested_ids or ()), *retry_ids}
    for record in records:
        record_id = get_record_key(record)
        state.missing_ids.discard(record_id)
        if record_id not in retry_ids:
            if not checkpoint.is_after_last_id(record_id):
                continue
            changed_at = _get_last_change_time(record, date_paths)
            if since and not (changed_at and changed_at >= since):
                state.undated_count += changed_at is None
                continue
        state.queue.append(record_id)
        if "read" not in record:
            state.ids_without_acl.add(record_id)
    state.queue.sort(key=lambda record_id: (record_id not in retry_ids, record_id))
    state.retry_count = len(retry_ids - state.missing_ids)


def apply_exclusions_and_limit(
    state: RepushKindState, checker: ExclusionChecker, limit: int | None
) -> None:
    """Remove the excluded records from `state.queue`, then truncate it to `limit`."""
    selected_ids, state.queue = state.queue, []
    for batch in batched(selected_ids, PAGE_SIZE, strict=False):
        if len(state.queue) == limit:
            break
        exclusions = checker.find_exclusions(state.kind, batch)
        for record_id in batch:
            if len(state.queue) == limit:
                break
            if record_id in exclusions:
                state.exclusions[record_id] = exclusions[record_id]
            else:
                state.queue.append(record_id)
    state.over_limit_count = len(selected_ids) - len(state.queue) - len(state.exclusions)
    state.ids_without_acl.intersection_update(state.queue)


def read_display_names(state: RepushKindState, source: Source) -> dict[str, str]:
    """Return the names for the findings: only of records that Eagle publishes, unrestricted."""
    restricted_ids = {key for key, item in state.exclusions.items() if item.is_restricted_by_staff}
    record_ids = {*state.exclusions, *state.failures, *state.ids_without_acl} - restricted_ids
    batches = source.get_records(state.kind, dict.fromkeys(record_ids, ())) if record_ids else ()
    records = (record for batch in batches for record in batch.records)
    return {record["_id"]: state.kind.get_title(record) for record in records}


def _get_last_change_time(record: Record, date_paths: Iterable[str]) -> datetime | None:
    """A query could not apply this filter, because it would miss a date that is stored as text."""
    dates = []
    for path in date_paths:
        value: object = record
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        dates.append(parse_bson_date(value))
    return max(filter(None, dates), default=None)


def _read_run_ids(directory: RunDirectory, only_kind: str | None, mirror: str | None) -> IdsByKind:
    paths = {push_kind: directory.get_ids_file(push_kind) for push_kind in PUSH_KINDS}
    require_unaltered(directory, directory.result_file, *paths.values())
    result = directory.read_result()
    if result.job not in COMPARING_JOBS:
        raise UsageError(
            f"{result.run} is a {result.job}, and --from-run needs a reconcile, a repair, a "
            "backfill or an investigation. To resume a repush, give its --state."
        )
    run_mirror = result.environment.get("mirror")
    if mirror and run_mirror and mirror != run_mirror:
        raise UsageError(f"{result.run} ran against {run_mirror}, but this mirror is {mirror}.")
    paths = {push_kind: path for push_kind, path in paths.items() if path.is_file()}
    if result.status not in FINISHED_STATUSES:
        raise UsageError(f"{result.run} did not finish, so it may lack ids. Run it again first.")
    return {
        push_kind: read_ids(path, PUSH_KINDS[push_kind])
        for push_kind, path in paths.items()
        if only_kind in (None, push_kind) and path.stat().st_size
    }
