"""When a record leaked on one mirror, as far as the stored runs can show. It reads only files.

A run saw the record at an unknown instant between its start and its end, so each bound uses
whichever of the two keeps it true.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from more_itertools import map_reduce

from opslib.model.comparison import VisibilityChange
from opslib.model.findings import ACTIONABLE_FINDINGS, Finding
from opslib.model.kinds import COMMENTS
from opslib.runs.history import HistoryEntry, RecordHistory, read_record_history
from opslib.runs.listing import FINISHED_STATUSES, StoredRun, has_record_filter, read_run_listing

_PARENT_TRACK_ID = re.compile(r"project (\d+)\)?$")
"""Only the `parent` column of findings.csv has the Track id of a record's project."""


@dataclass(frozen=True)
class LeakEpisode:
    """One leak of one record. It is assumed to have had no gap between two sightings."""

    kind_name: str
    last_run_without_leak: StoredRun | None
    first_run_with_leak: StoredRun
    last_run_with_leak: StoredRun
    ending_run: StoredRun | None = None
    """The run that fixed the leak, or that first saw it gone. None if it may still be open."""
    is_ended_by_write: bool = False

    @property
    def is_started_by_undo(self) -> bool:
        return self.first_run_with_leak.result.job == "undo"

    @property
    def earliest_start(self) -> datetime | None:
        """None if no earlier run compared the record."""
        run = self.first_run_with_leak if self.is_started_by_undo else self.last_run_without_leak
        return run.result.started_at if run else None

    @property
    def latest_start(self) -> datetime:
        return self.first_run_with_leak.ended_at

    @property
    def earliest_end(self) -> datetime:
        return self.last_run_with_leak.result.started_at

    @property
    def latest_end(self) -> datetime | None:
        return self.ending_run.ended_at if self.ending_run else None

    @property
    def shortest_duration(self) -> timedelta:
        return max(self.earliest_end - self.latest_start, timedelta())

    @property
    def longest_duration(self) -> timedelta | None:
        """None if the start or the end has no bound."""
        start, end = self.earliest_start, self.latest_end
        return end - start if start and end else None


@dataclass(frozen=True)
class Exposure:
    mirror: str
    history: RecordHistory
    episodes: list[LeakEpisode]
    """The oldest first."""
    unreadable_names: list[str]
    """Runs with a corrupt or altered file. Like missing runs, they may have seen another leak."""
    missing_names: list[str]


def read_exposure(
    root: Path, mirror: str, key: str, *, current_run: StoredRun | None = None
) -> Exposure:
    """Return every leak that the runs in `root` show for the record `key` on `mirror`.

    `key` is the record's `id` in findings.csv. `current_run` replaces its stored, unfinished
    result. Raises UsageError if `root` cannot be listed.
    """
    listing = read_run_listing(root, mirror=mirror)
    runs = [
        current_run if current_run and run.name == current_run.name else run for run in listing.runs
    ]
    history = read_record_history(runs, [key])
    episodes = [
        episode
        for (kind_name, _), entries in map_reduce(history.entries, lambda e: e.record).items()
        for episode in _build_episodes(kind_name, _list_observations(history, entries))
    ]
    episodes.sort(key=lambda episode: episode.latest_start)
    unreadable_names = [*listing.unreadable_names, *(run.name for run in history.unreadable_runs)]
    return Exposure(mirror, history, episodes, unreadable_names, listing.missing_names)


class _Observation(NamedTuple):
    run: StoredRun
    has_leak: bool
    """Whether the record leaked at some time during the run."""
    is_fix: bool = False
    """Whether a write of the run left the record without a leak."""


def _build_episodes(kind_name: str, observations: Sequence[_Observation]) -> list[LeakEpisode]:
    episodes: list[LeakEpisode] = []
    sightings = [observation.run for observation in observations if observation.has_leak]
    run_without_leak = None
    for run, has_leak, is_fix in observations:
        latest = episodes[-1] if episodes else None
        if not is_fix:
            # Which of two concurrent runs read the record first is unknown.
            if has_leak and latest and latest.ending_run and _is_concurrent(run, latest.ending_run):
                continue
            if not has_leak and any(_is_concurrent(run, sighting) for sighting in sightings):
                continue
        if has_leak and latest and not latest.ending_run:
            episodes[-1] = replace(latest, last_run_with_leak=run)
        elif has_leak:
            episodes.append(LeakEpisode(kind_name, run_without_leak, run, run))
        if is_fix or not has_leak:
            run_without_leak = run
            if episodes and not episodes[-1].ending_run:
                episodes[-1] = replace(episodes[-1], ending_run=run, is_ended_by_write=is_fix)
    return episodes


def _is_concurrent(run: StoredRun, other: StoredRun) -> bool:
    return run.result.started_at < other.ended_at and other.result.started_at < run.ended_at


def _list_observations(history: RecordHistory, entries: list[HistoryEntry]) -> list[_Observation]:
    """Return what each run shows about the one record of `entries`, the oldest first."""
    entries_by_run = {name: entry for entry in entries for name in entry.run.aliases}
    record_ids, scope_ids = set(_iterate_record_ids(entries)), set(_iterate_ancestor_ids(entries))
    observations: list[_Observation] = []
    fixing_names: set[str] = set()
    for run in history.readable_runs:
        if entry := entries_by_run.get(run.name):
            observation = _interpret_entry(entry, fixing_names)
        elif _has_compared(run, entries[0].record[0], record_ids, scope_ids, entries_by_run):
            observation = _Observation(run, has_leak=False)
        else:
            continue
        if observation and not run.result.finished_at:  # its end, and so a bound, is unknown
            observation = observation._replace(is_fix=False) if observation.has_leak else None
        if observation:
            observations.append(observation)
            if observation.is_fix and (observation.has_leak or _is_leaking(observations[-2:-1])):
                fixing_names |= run.aliases
    return observations


def _is_leaking(observations: list[_Observation]) -> bool:
    return any(observation.has_leak and not observation.is_fix for observation in observations)


def _interpret_entry(entry: HistoryEntry, fixing_names: set[str]) -> _Observation | None:
    """`fixing_names` are the earlier runs whose write ended a leak of the record."""
    run = entry.run
    rows = [row for row in entry.findings if row.finding]  # a push or a journal entry has none
    done_rows = [row for row in rows if row.action.startswith("done:")]
    if run.result.job == "undo":  # it does not read Eagle, and opslib 0.2.0 filled in only `detail`
        if any(VisibilityChange.HIDDEN in (row.visibility, row.detail) for row in done_rows):
            return _Observation(run, has_leak=False, is_fix=True)
        is_restored = done_rows and run.result.related_runs.get("undoes") in fixing_names
        return _Observation(run, has_leak=True) if is_restored else None
    if entry.is_leak:
        is_fix = all(row in done_rows for row in rows if row.is_leak)
        return _Observation(run, has_leak=True, is_fix=is_fix)
    # Only MongoDB can show that a public row which DEMI owns is private in Eagle.
    is_unknown = any(row.finding == Finding.HELD and row.demi_access == "public" for row in rows)
    return _Observation(run, has_leak=False) if rows and not is_unknown else None


def _iterate_record_ids(entries: list[HistoryEntry]) -> Iterator[str]:
    for row in (row for entry in entries for row in entry.findings):
        yield from (row.id, *row.row_ids.split())


def _iterate_ancestor_ids(entries: list[HistoryEntry]) -> Iterator[str]:
    for row in (row for entry in entries for row in entry.findings):
        yield from filter(None, (row.parent_id, row.root_cause))
        yield from _PARENT_TRACK_ID.findall(row.parent)


def _has_compared(
    run: StoredRun,
    kind_name: str,
    record_ids: set[str],
    ancestor_ids: set[str],
    entries_by_run: Mapping[str, HistoryEntry],
) -> bool:
    """Return whether the run's files prove that it compared a record on which it has no finding."""
    result, parameters = run.result, run.result.parameters
    if not run.directory.findings_file.exists():
        return False
    if result.job == "investigate":
        is_in_tree = parameters.get("id") in record_ids | ancestor_ids
        return is_in_tree and result.status in FINISHED_STATUSES
    if result.job not in ("backfill", "reconcile", "repair"):
        return False
    if kind_name not in result.scanned_kinds:
        return False
    if result.job == "backfill":  # without --only, it skips the periods in its checkpoint
        is_resumable = kind_name == COMMENTS.name and not parameters.get("only")
        return not (parameters.get("since") or is_resumable)
    if plan_name := result.related_runs.get("plan"):
        entry = entries_by_run.get(plan_name)
        return bool(entry and any(row.action.startswith("would ") for row in entry.findings))
    entry = entries_by_run.get(result.related_runs.get("from_run", ""))
    return (
        not has_record_filter(result)
        or parameters.get("project") in record_ids | ancestor_ids
        or not record_ids.isdisjoint(parameters.get("id") or ())
        or bool(entry and any(row.finding in ACTIONABLE_FINDINGS for row in entry.findings))
    )
