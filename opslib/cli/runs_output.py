"""What the `opslib runs` commands print. The text forms fit a remote shell that shows 4 KB."""

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

from opslib.cli.console import format_summary
from opslib.report.exposure import format_exposure
from opslib.report.text import (
    build_run_facts,
    format_count,
    format_list,
    format_mode,
    format_status,
    list_related_runs,
)
from opslib.runs.exposure import Exposure, LeakEpisode
from opslib.runs.history import HistoryEntry
from opslib.runs.listing import PRUNED_RUNS_FILE_NAME, StoredRun, UndoRecord
from opslib.runs.manifest import Integrity, Verification
from opslib.runs.pruning import PruneSelection

_MAX_HISTORY_BYTES = 3500
_MAX_FACT_BYTES = 1000
_MAX_LISTED_LINES = 20
_MAX_DIFF_LINES = 4


def build_run_json(run: StoredRun, undone_runs: Mapping[str, UndoRecord]) -> dict[str, Any]:
    undo_names, is_undone = undone_runs.get(run.name, ([], False))
    return run.result.model_dump(mode="json") | {
        "status": run.status,
        "directory": str(run.directory.path),
        "undone_by": undo_names,
        "is_undone": is_undone,
    }


def format_run_table(runs: list[StoredRun], undone_runs: Mapping[str, UndoRecord]) -> list[str]:
    rows = [("RUN", "STATUS", "MODE", "OPERATOR", "MIRROR", "REASON", "RESULT")]
    for run in runs:
        result = run.result
        status = "dry-run" if result.is_dry_run and run.status == "clean" else run.status
        if undo_record := undone_runs.get(run.name):
            status = undo_record.label.replace(" ", "-")
        mode = format_mode(result) if result.is_live or result.is_dry_run else "-"
        operator = _shorten_text(result.operator, 16)
        reason = _shorten_text(str(result.parameters.get("reason") or "-"), 24)
        verdict = _shorten_text(result.verdict, 48)
        rows.append((run.name, status, mode, operator, run.mirror or "-", reason, verdict))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def format_run_details(
    run: StoredRun, verification: Verification, undone_runs: Mapping[str, UndoRecord]
) -> list[str]:
    facts = [
        ("Status", format_status(run.result, run.status)),
        ("Integrity", verification.integrity),
        *build_run_facts(run.result).items(),
        *list_related_runs(run.result),
    ]
    if undo_record := undone_runs.get(run.name):
        facts.insert(1, (f"{undo_record.label.capitalize()} by", ", ".join(undo_record.undo_names)))
    text = "\n".join(f"{label}: {_shorten_text(value, 200)}" for label, value in facts)
    facts_text = text.encode(errors="replace")[:_MAX_FACT_BYTES].decode(errors="ignore")
    return [facts_text, format_summary(run.directory, run.result)]


def format_verifications(verifications: list[Verification]) -> list[str]:
    lines = [
        f"{verification.run}/{name}: {change}"
        for verification in verifications
        for name, change in verification.changed_files.items()
    ]
    lines += [f"{v.run}: {v.integrity}" for v in verifications if v.integrity is Integrity.MISSING]
    if len(lines) > _MAX_LISTED_LINES:
        omitted_count = len(lines) - _MAX_LISTED_LINES
        lines[_MAX_LISTED_LINES:] = [f"... and {omitted_count:,} more. --json lists every one."]
    counts = Counter(verification.integrity for verification in verifications)
    if len(verifications) == 1:
        lines.append(f"{verifications[0].run}: {verifications[0].integrity}")
        if digest := verifications[0].manifest_digest:
            lines.append(f"Manifest SHA-256: {digest}")
    else:
        totals = ", ".join(f"{counts[integrity]:,} {integrity}" for integrity in Integrity)
        lines.append(f"{format_count(len(verifications), 'run')}: {totals}.")
    if counts[Integrity.UNVERIFIED]:
        lines.append(
            "An unverified run never had a manifest: it has not ended, was killed, "
            "or opslib 0.1.0 wrote it."
        )
    if counts[Integrity.MISSING]:
        lines.append(
            "Another run names each missing run. Restore it or, if it was deleted on purpose, "
            f"add its name to {PRUNED_RUNS_FILE_NAME} in OPSLIB_RUNS."
        )
    return lines


def build_history_json(record_id: str, exposure: Exposure) -> dict[str, Any]:
    return {
        "format": 1,
        "id": record_id,
        "mirror": exposure.mirror,
        "runs": [
            {
                "run": entry.run.name,
                "job": entry.run.result.job,
                "started_at": entry.run.result.started_at.isoformat(),
                "live": entry.run.result.is_live,
                "operator": entry.run.result.operator,
                "mirror": entry.run.mirror,
                "findings": [row._asdict() for row in entry.findings],
                "diffs": [row._asdict() for row in entry.diffs],
            }
            for entry in exposure.history.entries
        ],
        "leaks": list(map(_build_episode_json, exposure.episodes)),
        "unreadable_runs": exposure.unreadable_names,
        "missing_runs": exposure.missing_names,
    }


def format_history(record_id: str, exposure: Exposure) -> list[str]:
    """Return the leaks, and the latest entries that fit. Repeats of one entry are counted."""
    history, exposure_lines = exposure.history, format_exposure(exposure)
    scope = f"{format_count(len(history.readable_runs), 'readable run')} on {exposure.mirror}"
    rows = [row for entry in history.entries for row in entry.findings]
    if rows:
        name = next((f' "{_shorten_text(row.name, 80)}"' for row in rows[::-1] if row.name), "")
        title = f"{rows[-1].kind} {record_id}{name}, in {len(history.entries):,} of {scope}:"
    else:
        title = f"{record_id} has no finding or write in {scope}."
    blocks = ["\n".join(_format_entry_group(group)) for group in history.group_entries()]
    omitted_count = 0
    while omitted_count < len(blocks):
        text = "\n".join([title, *exposure_lines, *blocks[omitted_count:]])
        if len(text.encode(errors="replace")) <= _MAX_HISTORY_BYTES:
            break
        omitted_count += 1
    lines = [title, *exposure_lines]
    if omitted_count:
        lines.append(f"... {omitted_count:,} earlier entries are omitted. --json lists every run.")
    return [*lines, *blocks[omitted_count:]]


def format_prune_selection(selection: PruneSelection, *, is_live: bool) -> list[str]:
    runs = selection.expired_runs
    lines = [run.name for run in runs[:_MAX_LISTED_LINES]]
    if len(runs) > _MAX_LISTED_LINES:
        lines.append(f"... and {len(runs) - _MAX_LISTED_LINES:,} more, up to {runs[-1].name}")
    journal_count = sum(run.directory.journal_file.exists() for run in runs)
    message = f"{'Deleted' if is_live else 'Would delete'} {format_count(len(runs), 'run')}"
    lines.append(f"{message}, {journal_count:,} of them with a journal for undo.")
    if selection.retained_runs:
        names = format_list([run.name for run in selection.retained_runs], at_most=3)
        lines.append(f"Old, but still needed: {names}.")
    if runs and not is_live:
        lines.append("Nothing was deleted. Add --live to delete them.")
    return lines


def format_reconcile_details(runs: list[StoredRun], now: datetime) -> str:
    """Describe the first of `runs`, and say when each kind that it skipped was last compared."""
    if not runs:
        return "No full reconcile is stored."

    def format_age(run: StoredRun) -> str:
        return f"{max(now - run.ended_at, timedelta()) / timedelta(hours=1):.1f} h ago"

    latest = runs[0]
    sentences = [f"The last one, {latest.name}, ended {format_age(latest)} ({latest.status})."]
    for kind_name, coverage in latest.result.coverage.items():
        if coverage != "swept":
            run = next((run for run in runs if run.result.coverage.get(kind_name) == "swept"), None)
            previous = f"the last that did ended {format_age(run)}" if run else "none has"
            sentences.append(f"It did not compare {kind_name}; {previous}.")
    return " ".join(sentences)


def _format_entry_group(group: list[HistoryEntry]) -> Iterator[str]:
    entry, result = group[0], group[0].run.result
    reason = result.parameters.get("reason")
    heading = f"{entry.run.name} ({format_mode(result) or 'read only'}"
    heading += f", by {result.operator}" + (f": {_shorten_text(reason, 60)})" if reason else ")")
    if len(group) > 1:
        heading += f", and {len(group) - 1:,} more up to {group[-1].run.name}"
    yield heading
    for row in entry.findings:
        finding = f"{row.finding}{' (leak)' if row.is_leak else ''}"
        yield "  " + _shorten_text("; ".join(filter(None, (finding, row.detail, row.action))), 200)
    for diff in entry.diffs[:_MAX_DIFF_LINES]:
        eagle, demi = (_shorten_text(value, 50) or "(none)" for value in (diff.eagle, diff.demi))
        if result.job == "undo":  # its `eagle` column has the journal's value, not Eagle's
            yield f"    {diff.field}: current {demi}, restored {eagle}"
        else:
            yield f"    {diff.field}: Eagle {eagle}, DEMI {demi}"
    if len(entry.diffs) > _MAX_DIFF_LINES:
        yield f"    and {format_count(len(entry.diffs) - _MAX_DIFF_LINES, 'more field')}"


def _build_episode_json(episode: LeakEpisode) -> dict[str, Any]:
    runs = {
        "last_run_without_leak": episode.last_run_without_leak,
        "first_run_with_leak": episode.first_run_with_leak,
        "last_run_with_leak": episode.last_run_with_leak,
        "ending_run": episode.ending_run,
    }
    times = {
        "earliest_start": episode.earliest_start,
        "latest_start": episode.latest_start,
        "earliest_end": episode.earliest_end,
        "latest_end": episode.latest_end,
    }
    longest = episode.longest_duration
    return {
        "kind": episode.kind_name,
        **{name: run and run.name for name, run in runs.items()},
        "is_ended_by_write": episode.is_ended_by_write,
        **{name: time and time.isoformat() for name, time in times.items()},
        "shortest_seconds": episode.shortest_duration.total_seconds(),
        "longest_seconds": None if longest is None else longest.total_seconds(),
    }


def _shorten_text(text: str, max_bytes: int) -> str:
    """Return `text` on one line, in at most `max_bytes` of UTF-8."""
    data = " ".join(text.split()).encode(errors="replace")
    return (data if len(data) <= max_bytes else data[: max_bytes - 3] + b"...").decode(
        errors="ignore"
    )
