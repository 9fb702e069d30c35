"""Display text: counts, findings, summary lines and the facts of a run."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache

import humanize

from opslib.model import finding_details as details
from opslib.model.comparison import RECENT_PUSH_SECONDS, ApplyStatus, RecordResult, SkipReason
from opslib.model.finding_details import Condition, FindingDetail
from opslib.model.findings import AbsenceReason, Finding, Incident
from opslib.model.kinds import KINDS, Kind
from opslib.model.parents import ParentEntry, ParentResolution
from opslib.runs.result import Coverage, Result

_CACHE_SIZE = 4096
"""Sibling records share most texts, so a cache keeps one string for all of them."""
_CONDITION_TEXTS: frozendict[Condition | AbsenceReason, str] = frozendict(
    {
        Condition.PUBLISHED_FLAG_MISMATCH: "isPublished disagrees with read",
        Condition.ANCESTOR_UNPUBLISHED: "an ancestor is unpublished or gone",
        Condition.ANCESTOR_SEALED: "an ancestor is sealed",
        Condition.ANCESTOR_OWNED: "DEMI owns an ancestor that Eagle does not publish",
        Condition.CREATED_IN_DEMI: "created in DEMI",
        Condition.TAKEN_OVER: "taken over by DEMI",
        Condition.DELETED_IN_DEMI: "deleted in DEMI",
        Condition.DELETE_NOT_CLEARED: "marked as deleted by Eagle, which publishes it again",
        Condition.SHARED_BY_LINK: "its notification is not public, and its link still works",
        Condition.REPUBLISHED: "public again since opslib hid it, so opslibHidden is out of date",
        Condition.TAKEN_DOWN: "held by a takedown",
        Condition.PUBLISHED_IN_EAGLE: "Eagle still publishes it",
        Condition.MAYBE_PUBLISHED_IN_EAGLE: "Eagle omits it, but its own read may be public",
        Condition.SEALED: "sealed",
        Condition.DELETED: "marked as deleted",
        Condition.TRACK_ONLY: "only Track knows it",
        AbsenceReason.UNPUBLISHED: "unpublished in Eagle",
        AbsenceReason.DELETED: "deleted in Eagle",
        AbsenceReason.MOVED: "moved in Eagle to a parent that is not published",
    }
)
_REASON_TEXTS: frozendict[SkipReason | ApplyStatus, str] = frozendict(
    {
        SkipReason.UNPUBLISHED: "it needs --hide-unpublished, or a repush",
        SkipReason.TAKEDOWN: "it may be a staff takedown, so it needs --allow-widen",
        SkipReason.OWNED: "DEMI owns the row, so only a takedown hides it",
        SkipReason.REOPENABLE: "it must be unpublished in Eagle",
        SkipReason.SEEDED_ELSEWHERE: "projects are written by DEMI's seed and by Eagle's push",
        SkipReason.NO_PARENT: "Eagle publishes its parent, but the mirror lacks it",
        SkipReason.JUST_PUSHED: f"Eagle pushed it less than {RECENT_PUSH_SECONDS} s ago",
        SkipReason.OLDER_RECORD: "Eagle's record is older than the mirror's copy of it",
        SkipReason.UNCLAIMED_ROW: "it needs a repush, which links it to its ENGAGE row",
        SkipReason.PLAN_STALE: "planStale, as it or its parent changed after the plan was made",
        SkipReason.OVER_LIMIT: "the run is over a change limit, so it needs --plan",
        SkipReason.STOPPED: "the run stopped before it was written",
        ApplyStatus.CONFLICT: "another writer changed it during every attempt",
        ApplyStatus.REJECTED: "the write failed",
    }
)
_COMMON_FINDINGS = (Finding.LEAK, Finding.EAGLE_ONLY, Finding.ACL_MISMATCH)
_CHILD_FINDINGS = (Finding.STALE, Finding.MISFILED, Finding.DUPLICATE)
_SEGMENTS: dict[str, tuple[Finding, ...]] = {
    "projects": _COMMON_FINDINGS,
    "documents": (
        *_COMMON_FINDINGS[:2],
        Finding.UNRESOLVED,
        *_COMMON_FINDINGS[2:],
        *_CHILD_FINDINGS,
    ),
    "commentPeriods": (*_COMMON_FINDINGS, *_CHILD_FINDINGS),
    "lists": (*_COMMON_FINDINGS, Finding.STALE),
    "notifications": (*_COMMON_FINDINGS, Finding.STALE),
    "updates": (*_COMMON_FINDINGS, Finding.STALE),
    **dict.fromkeys(
        ("users", "groups", "inspections", "inspectionElements", "inspectionItems"), ()
    ),
    "comments": (*_COMMON_FINDINGS, *_CHILD_FINDINGS),
}
"""By container, in the order that DEMI's own reconcile prints them. Those without a kind are
checked only by DEMI's timer."""
_SYSTEM_LABELS = frozendict(
    public="Public site", eagle="Eagle", mirror="Mirror", mongodb="MongoDB", gateway="Gateway"
)
_STATUS_LABELS = frozendict(
    clean="Clean",
    attention="Needs attention",
    failed="Failed",
    interrupted="Interrupted",
    running="Not finished",
    killed="Killed",
)
_MAX_LISTED_VALUES = 10
_MAX_CAUSES = 8
_MAX_NAME_LENGTH = 60
FINDING_LABELS: dict[str, str] = {
    Finding.LEAK: "Leaked",
    Finding.ACL_MISMATCH: "Wrong access",
    Finding.MISFILED: "Wrong parent",
    Finding.DUPLICATE: "Stored twice",
    Finding.EAGLE_ONLY: "Missing",
    Finding.STALE: "Out of date",
    Finding.PENDING: "Search chunks stale",
    Finding.TAKEDOWN: "Takedown",
    Finding.REOPENABLE: "A push can reopen it",
    Finding.PLAN_STALE: "Changed since the plan",
    Finding.UNRESOLVED: "No public parent",
    Finding.HELD: "Held on purpose",
    Finding.HIDDEN: "Correctly hidden",
    Finding.TRACK_ONLY: "Only in Track",
}
"""For readers who do not know the findings' names."""


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(words: Sequence[str], *, at_most: int = 8) -> str:
    if len(words) > at_most:
        words = [*words[:at_most], f"{len(words) - at_most:,} more"]
    return humanize.natural_list(list(words)) if words else ""


def format_duration(seconds: float) -> str:
    """Such as "0.4 seconds" or "2 minutes and 5 seconds"."""
    duration = timedelta(seconds=round(seconds, 1 if seconds < 10 else 0))
    return humanize.precisedelta(duration, format="%0.1f")


def format_kind_counts(kinds: Iterable[Kind]) -> str:
    """Such as "1 project and 12 documents"."""
    return format_list([format_count(count, kind.noun) for kind, count in Counter(kinds).items()])


@lru_cache(_CACHE_SIZE)
def format_detail(detail: FindingDetail) -> str:
    match detail:
        case None:
            return ""
        case Condition() | AbsenceReason():
            return _CONDITION_TEXTS[detail]
        case details.AccessMismatch(stored_level, expected_level) if stored_level is expected_level:
            return f"stored as {stored_level}, but with other roles than expected"
        case details.AccessMismatch(stored_level, expected_level):
            return f"stored as {stored_level}, expected {expected_level}"
        case details.StaffRestriction(mismatch):
            return f"narrowed by staff: {format_detail(mismatch)}"
        case details.WrongParent(partition_key, stored_parent, expected_parent):
            unknown = f'"{partition_key}", which is unknown' if partition_key else "no parent"
            return f"stored under {stored_parent or unknown}, but its parent is {expected_parent}"
        case details.WrongProject(project_id, parent):
            return (
                f"its projectId is {project_id}, "
                f"but its {parent.kind.noun} belongs to {parent.project_id}"
            )
        case details.MissingParent(kind, key):
            return f"the mirror lacks its {kind.noun} {key}"
        case details.StaleFields(fields):
            return f"differs in {', '.join(fields)}"
        case details.DuplicateCopies(partition_keys):
            return f"stored under {' and '.join(partition_keys)}"
        case details.UnclaimedRow(row_id):
            return f"it matches the unclaimed ENGAGE row {row_id}"
        case details.ExternalOwner(source_system):
            return f"its source is {source_system or 'not Eagle'}"


def format_parent(resolution: ParentResolution) -> str:
    parent = resolution.parent
    return _format_parent_entry(parent, parent.title) if parent else resolution.key or ""


@lru_cache(_CACHE_SIZE)
def _format_parent_entry(parent: ParentEntry, title: str) -> str:
    """`title` is part of the cache key, because entries are compared without it."""
    return f"{title} ({parent})" if title else str(parent)


def format_findings(result: RecordResult) -> str:
    """Return each finding's label with its detail."""
    return "; ".join(
        ": ".join(filter(None, (FINDING_LABELS[finding], format_detail(detail))))
        for finding, detail in result.findings.items()
    )


def format_unresolved_reason(result: RecordResult) -> str:
    reason = result.unresolved_reason
    return ": ".join(filter(None, (_REASON_TEXTS[reason], result.error_message))) if reason else ""


def format_action(result: RecordResult) -> str:
    """Return the `action` column of findings.csv, with its `would`, `done:` or `left:` prefix."""
    prefixes: dict[ApplyStatus | None, str] = {
        ApplyStatus.APPLIED: "done:",
        ApplyStatus.PENDING: "planned:",
    }
    action = result.action and f"{prefixes.get(result.apply_status, 'would')} {result.action}"
    reason = format_unresolved_reason(result)
    return "; ".join(filter(None, (action, reason and f"left: {reason}")))


def format_stage_line(job: str, stage: str, counts: Mapping[str, int], *, live: bool) -> str:
    names = {} if live else {"written": "would-write"}
    counters = " ".join(f"{names.get(name, name)}={count}" for name, count in counts.items())
    return f"[{job}] {stage} (this run): {counters}"


def format_reconcile_line(
    finding_counts: Mapping[str, Mapping[str, int]],
    coverage: Mapping[str, Coverage],
    *,
    drift_count: int,
    is_full_scan: bool,
) -> str:
    """Return the alert line. A partial run's has another prefix, so that no alert matches it."""
    segments = ["[reconcile]" if is_full_scan else "[partial reconcile]"]
    for container, findings in _SEGMENTS.items():
        kinds = [name for name, kind in KINDS.items() if kind.container == container]
        counts = sum((Counter(finding_counts.get(kind, {})) for kind in kinds), Counter[str]())
        state = _combine_coverage([coverage[kind] for kind in kinds])
        counters = " ".join(f"{finding}={counts[finding]}" for finding in findings)
        if is_full_scan or state != "skipped":
            segments.append(f"{container}: {counters if state == 'swept' else state}")
    if is_full_scan:
        segments.append("engageOrphans: skipped")
    pending_count = finding_counts.get("documents", {}).get(Finding.PENDING, 0)
    state = coverage["documents"]
    segments.append(f"{Finding.PENDING}={pending_count if state == 'swept' else state}")
    is_incomplete = "incomplete" in coverage.values()
    segments.append(f"drift={drift_count or ('incomplete' if is_incomplete else 0)}")
    return " ".join(segments)


def _combine_coverage(states: list[Coverage]) -> Coverage:
    return "incomplete" if "incomplete" in states else "swept" if "swept" in states else "skipped"


def format_mode(result: Result) -> str:
    """Return "live", "dry run" or "read only", or "" if the parameters were never accepted."""
    if result.is_live or result.is_dry_run:
        return "live" if result.is_live else "dry run"
    return "read only" if result.parameters else ""


def format_status(result: Result, status: str | None = None) -> str:
    """Return the label of `status`, or of the result's. A dry run is never labelled "Clean"."""
    label = _STATUS_LABELS[status or result.status]
    if not result.is_dry_run:
        return label
    return "Dry run" if result.status == "clean" else f"{label} (dry run)"


def get_status_style(result: Result, status: str | None = None) -> str:
    """Return the CSS classes that color a status."""
    style = "planned" if result.is_dry_run and result.status == "clean" else status or result.status
    return f"{style} leaking" if result.has_leak else style


def format_display_time(timestamp: datetime) -> str:
    return f"{timestamp.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def format_parameters(
    result: Result, *, include_defaults: bool = False, omitted_names: Collection[str] = ()
) -> str:
    """Return `name: value` pairs. Unset and false ones are omitted unless `include_defaults`."""
    return " · ".join(
        f"{name}: {_format_value(value)}"
        for name, value in result.parameters.items()
        if name not in ("reason", *omitted_names)
        and (include_defaults or not (value is None or value is False))
    )


def build_run_facts(result: Result, *, include_defaults: bool = False) -> dict[str, str]:
    """Return the facts that an auditor needs, by label."""
    parameters = format_parameters(result, include_defaults=include_defaults)
    facts = {
        "Run": result.run,
        "Started": format_display_time(result.started_at),
        "Run by": f"{result.operator} on {result.host}",
        "Reason": str(result.parameters.get("reason") or ""),
        "Notebook": result.notebook or "",
        **{_SYSTEM_LABELS.get(name, name): value for name, value in result.environment.items()},
        "Parameters": (parameters or "the defaults") if result.parameters else "",
        "Version": f"opslib {result.opslib_version}",
        "Exit code": "" if result.status == "running" else str(result.exit_code),
    }
    return {label: value for label, value in facts.items() if value}


def list_related_runs(result: Result) -> list[tuple[str, str]]:
    """Return a label and a name for each run that this run follows from or contains."""
    labels = {
        "plan": "Applies the plan of",
        "from_run": "Targets the findings of",
        "undoes": "Undoes",
        "previous": "Compared with",
        "notebook": "Part of",
    }
    related = [(labels[relation], name) for relation, name in result.related_runs.items()]
    return [*related, *(("Includes", name) for name in result.child_runs)]


def _format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        omitted_count = len(value) - _MAX_LISTED_VALUES
        suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        return ", ".join(map(str, value[:_MAX_LISTED_VALUES])) + suffix
    return "unset" if value is None else str(value)


def format_causes(incidents: Sequence[Incident], *, is_fixed: bool = False) -> list[str]:
    """Return a sentence for each of the first incidents, and one that counts the rest."""
    sentences = [_format_cause(incident, is_fixed) for incident in incidents[:_MAX_CAUSES]]
    if remaining_count := len(incidents[_MAX_CAUSES:]):
        sentences.append(f"And {remaining_count:,} more, in the report's table of root causes.")
    return sentences


def _format_cause(incident: Incident, is_fixed: bool) -> str:
    subject = format_count(incident.root_count, incident.kind.noun)
    if incident.root_count == 1:
        [(key, name)] = incident.example_names.items()
        label = f'"{format_name(name)}" ({key})' if name else key
        subject = f"{incident.kind.noun} {label}"
    verbs = ("exposed", "hid") if is_fixed else ("exposing", "hiding")
    counts = zip(verbs, (incident.exposed_count, incident.hidden_count), strict=True)
    effect = format_list([f"{verb} {format_count(n, 'record')}" for verb, n in counts if n])
    label = FINDING_LABELS[incident.finding]
    if is_fixed:
        return f"{subject} ({label.lower()}){f', which {effect}' if effect else ''}."
    return f"{label}: {subject}{f', {effect}' if effect else ''}."


def format_explanation(result: Result) -> list[str]:
    """Return the lines that follow the message: the causes that remain, and the fixed ones."""
    return [*(f"Cause: {c}" for c in result.causes), *(f"Fixed: {c}" for c in result.fixed_causes)]


def format_name(name: str) -> str:
    """Return `name` truncated and on one line, so that it cannot imitate a line of output."""
    name = " ".join(name.split())
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"


def format_undo_command(result: Result) -> str:
    """Releasing a takedown's hold always widens."""
    return f"opslib undo {result.run}{' --allow-widen' * (result.job == 'takedown')}"
