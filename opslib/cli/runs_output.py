"""What the `opslib runs` commands print. The text forms fit a remote shell that shows 4 KB."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from opslib.cli.console import format_summary
from opslib.report.text import (
    build_run_facts,
    format_count,
    format_display_time,
    format_list,
    format_mode,
    format_status,
    format_unreadable_runs,
    list_related_runs,
)
from opslib.runs.history import HistoryEntry, LeakWindow, RecordHistory
from opslib.runs.listing import PruneSelection, StoredRun
from opslib.runs.manifest import Integrity, Verification

_MAX_HISTORY_BYTES = 2800
_MAX_FACT_BYTES = 1000
_MAX_PRUNE_LINES = 20
_MAX_DIFF_LINES = 4


def build_run_json(run: StoredRun) -> dict[str, Any]:
    extra_fields = {"status": run.status, "directory": str(run.directory.path)}
    return run.result.model_dump(mode="json") | extra_fields


def format_run_table(runs: list[StoredRun]) -> list[str]:
    rows = [("RUN", "STATUS", "MODE", "RESULT")]
    for run in runs:
        result = run.result
        status = "dry-run" if result.is_dry_run and run.status == "clean" else run.status
        mode = format_mode(result) if result.is_live or result.is_dry_run else "-"
        rows.append((run.name, status, mode, _shorten_text(result.verdict, 70)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def format_run_details(run: StoredRun, verification: Verification) -> list[str]:
    facts = [
        ("Status", format_status(run.result, run.status)),
        ("Integrity", verification.integrity),
        *build_run_facts(run.result).items(),
        *list_related_runs(run.result),
    ]
    text = "\n".join(f"{label}: {_shorten_text(value, 200)}" for label, value in facts)
    facts_text = text.encode(errors="replace")[:_MAX_FACT_BYTES].decode(errors="ignore")
    return [facts_text, format_summary(run.directory, run.result)]


def format_verifications(verifications: list[Verification]) -> list[str]:
    lines = [
        f"{verification.run}/{name}: {change}"
        for verification in verifications
        for name, change in verification.changed_files.items()
    ]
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
    return lines


def build_history_json(record_id: str, history: RecordHistory) -> dict[str, Any]:
    return {
        "format": 1,
        "id": record_id,
        "runs": [
            {
                "run": entry.run.name,
                "job": entry.run.result.job,
                "started_at": entry.run.result.started_at.isoformat(),
                "live": entry.run.result.is_live,
                "operator": entry.run.result.operator,
                "mirror": entry.run.result.environment.get("mirror"),
                "findings": [row._asdict() for row in entry.findings],
                "diffs": [row._asdict() for row in entry.diffs],
            }
            for entry in history.entries
        ],
        "leaks": [
            {name: run and run.name for name, run in vars(window).items()}
            for window in history.find_leak_windows()
        ],
        "unreadable_runs": [run.name for run in history.unreadable_runs],
    }


def format_history(record_id: str, history: RecordHistory) -> list[str]:
    """Return the latest entries that fit. Repeats of one entry are counted, not listed."""
    scope = format_count(len(history.readable_runs), "stored run")
    rows = [row for entry in history.entries for row in entry.findings]
    if rows:
        name = next((f' "{_shorten_text(row.name, 80)}"' for row in rows[::-1] if row.name), "")
        title = f"{rows[-1].kind} {record_id}{name}, in {len(history.entries):,} of {scope}:"
    else:
        title = f"{record_id} is in none of {scope}: none found drift in it or wrote to it."
    blocks = ["\n".join(_format_entry_group(group)) for group in history.group_entries()]
    omitted_count = 0
    while len("\n".join(blocks[omitted_count:]).encode(errors="replace")) > _MAX_HISTORY_BYTES:
        omitted_count += 1
    lines = [title]
    if omitted_count:
        lines.append(f"... {omitted_count:,} earlier entries are omitted. --json lists every run.")
    lines += [*blocks[omitted_count:], *map(_format_leak_window, history.find_leak_windows()[-2:])]
    return [*lines, *format_unreadable_runs(history.unreadable_runs)]


def format_prune_selection(selection: PruneSelection, *, is_live: bool) -> list[str]:
    runs = selection.expired_runs
    lines = [run.name for run in runs[:_MAX_PRUNE_LINES]]
    if len(runs) > _MAX_PRUNE_LINES:
        lines.append(f"... and {len(runs) - _MAX_PRUNE_LINES:,} more, up to {runs[-1].name}")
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
        yield f"    {diff.field}: Eagle {eagle}, DEMI {demi}"
    if len(entry.diffs) > _MAX_DIFF_LINES:
        yield f"    and {format_count(len(entry.diffs) - _MAX_DIFF_LINES, 'more field')}"


def _format_leak_window(window: LeakWindow) -> str:
    first_run, last_run = window.first_run_with_leak, window.last_run_with_leak
    message = f"Leak: first seen by {first_run.name}, last by {last_run.name}."
    if run := window.last_run_without_leak:
        timestamp = format_display_time(run.result.started_at)
        return f"{message} The last reconcile that did not see it was {run.name} ({timestamp})."
    return f"{message} No earlier stored reconcile compared it."


def _shorten_text(text: str, width: int) -> str:
    """Return `text` on one line, in at most `width` characters."""
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 3] + "..."
