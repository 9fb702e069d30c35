"""A record's leaks as display text, for a breach report."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

import humanize

from opslib.report.text import format_count, format_list
from opslib.runs.exposure import Exposure, LeakEpisode

_MAX_EPISODES = 3


def format_exposure(exposure: Exposure) -> list[str]:
    """Return the lines for the latest episodes, and for the runs that could not be read."""
    episodes, lines = exposure.episodes, []
    omitted_count = max(len(episodes) - _MAX_EPISODES, 0)
    if not episodes:
        lines.append("No run that could be read saw it leak.")
    if omitted_count:
        leaks = format_count(omitted_count, "earlier leak")
        lines.append(f'... {leaks} omitted. "opslib runs history ID --json" lists every one.')
    for number, episode in enumerate(episodes[omitted_count:], omitted_count + 1):
        lines.append(f"Leak {number} of {len(episodes)}: {_format_durations(episode)}.")
        lines += _format_bounds(episode)
    return [*lines, *format_unread_runs(exposure.unreadable_names, exposure.missing_names)]


def format_unread_runs(unreadable_names: Sequence[str], missing_names: Sequence[str]) -> list[str]:
    """Return a sentence for each of the two lists that is not empty."""
    reasons = {
        "a file is unreadable or altered": unreadable_names,
        "another run names it but it is missing": missing_names,
    }
    return [
        f"Incomplete: {format_count(len(names), 'run')} not read, because {reason}: "
        f"{format_list(names, at_most=3)}."
        for reason, names in reasons.items()
        if names
    ]


def _format_durations(episode: LeakEpisode) -> str:
    # The bounds are rounded outwards, so that both stay true.
    second = timedelta(seconds=1)
    shortest = f"at least {humanize.precisedelta(episode.shortest_duration // second)}"
    if (longest := episode.longest_duration) is not None:
        return f"{shortest}, at most {humanize.precisedelta(-(-longest // second))}"
    return f"{shortest}, with no upper bound{'' if episode.ending_run else '; it may be open'}"


def _format_bounds(episode: LeakEpisode) -> Iterator[str]:
    first_name, earlier_run = episode.first_run_with_leak.name, episode.last_run_without_leak
    start = _format_interval(episode.earliest_start, episode.latest_start)
    if episode.is_started_by_undo:
        yield f"  Began {start}: {first_name} undid its fix."
    elif earlier_run:
        yield f"  Began {start}: absent after {earlier_run.name}, first seen by {first_name}."
    else:
        yield f"  Began {start}: first seen by {first_name}. No earlier run compared it."
    last_name = episode.last_run_with_leak.name
    if not (episode.ending_run and episode.latest_end):
        last_seen = _format_time(episode.earliest_end)
        yield f"  Last seen {last_seen}, by {last_name}. No later run saw it gone."
        return
    end, name = _format_interval(episode.earliest_end, episode.latest_end), episode.ending_run.name
    if episode.is_ended_by_write:
        yield f"  Ended {end}: fixed by {name}."
    else:
        yield f"  Ended {end}: last seen by {last_name}, first seen gone by {name}."


def _format_interval(start: datetime | None, end: datetime) -> str:
    if start is None:
        return f"before {_format_time(end)}"
    return f"between {_format_time(start)} and {_format_time(end)}"


def _format_time(timestamp: datetime) -> str:
    return f"{timestamp.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
