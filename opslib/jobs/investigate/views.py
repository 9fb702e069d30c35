"""An investigation's tables: its ancestors, fields, descendants, attachments and history."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime

import pandas as pd

from opslib.jobs.investigate.tree import Attachment, RecordNode, RecordTree
from opslib.model.access import get_access_level, is_sealed
from opslib.model.comparison import MASKED, SkipReason
from opslib.model.findings import Finding
from opslib.model.kinds import PROJECTS
from opslib.model.rows import HIDE_MARKER, MOVED_FROM, PENDING, get_push_time
from opslib.model.values import ABSENT, Labels, Row, get_raw_record, parse_timestamp
from opslib.report.elements import Table, View
from opslib.report.text import (
    FINDING_LABELS,
    format_kind_counts,
    format_name,
)
from opslib.report.views import build_details_view, build_diff_elements, build_findings_frame
from opslib.rules.mappings import map_content
from opslib.rules.masking import build_field_diffs
from opslib.rules.parents import build_parent_entry
from opslib.rules.rows import build_content, find_differing_fields
from opslib.rules.staleness import COPIED_READ, find_stale_fields
from opslib.runs.history import RecordHistory
from opslib.runs.open_findings import get_run_date
from opslib.runs.tables import DiffSpool

_COLUMNS = ["field", "comparison", "Eagle", "DEMI"]
_MARKER_FIELDS = ("sourceSystem", "sealedAt", "levelHeldAt", "demiOwnedAt", PENDING, MOVED_FROM)
_DIFFERS, _SAME = "differs", "same"


def build_chain_view(tree: RecordTree) -> View:
    """Return a row for each stored copy of the subject and its ancestors, the root first."""
    rows = [
        (
            _get_role(tree, node, row),
            _format_noun(node, row),
            node.name,
            row.get("id", node.key),
            _format_eagle_state(node),
            _format_stored_level(row),
            _format_expected_level(node),
            "; ".join(FINDING_LABELS[finding] for finding in node.findings),
        )
        for node, row in _iterate_chain_rows(tree)
    ]
    columns = ["role", "kind", "name", "id", "in Eagle", "in DEMI", "should be", "finding"]
    return View(Table("From the top down", pd.DataFrame(rows, columns=columns)))


def build_children_view(tree: RecordTree, diff_spool: DiffSpool, now: datetime) -> View:
    if not tree.descendants:
        return View(f"This {tree.subject.kind.noun} has no descendants.")
    counts: dict[str, Counter[str]] = {}
    for node in tree.descendants:
        counts.setdefault(node.kind.name, Counter()).update(
            {
                "Eagle returns": int(node.record is not None),
                "DEMI stores": int(bool(node.rows)),
                "DEMI shows": int(node.kind.is_any_public(node.rows, now)),
                "need attention": int(node.needs_attention),
            }
        )
    findings = build_findings_frame(node.result for node in tree.descendants if node.result)
    return View(
        Table(
            "By kind",
            pd.DataFrame([{"kind": name, **counters} for name, counters in counts.items()]),
        ),
        *build_details_view(findings, set(Finding), "None of them has a finding.").parts,
        *build_diff_elements(diff_spool, {node.kind for node in tree.descendants}),
    )


def build_attachments_view(attachments: Sequence[Attachment]) -> View:
    if not attachments:
        return View("It has no attachments.")
    frame = pd.DataFrame(
        attachments, columns=["id", "name", "public in DEMI", "published in Eagle"]
    )
    note = "Each is a document with its own access: hiding the record does not hide them."
    return View(Table("Attachments", frame, note))


def iterate_summary_lines(tree: RecordTree) -> Iterator[str]:
    for node, row in _iterate_chain_rows(tree):
        name = f" ({format_name(node.name)})" if node.name else ""
        yield (
            f"{_format_noun(node, row)} {row.get('id', node.key)}{name}: "
            f"{_format_eagle_state(node)} in Eagle, {_format_stored_level(row)} in DEMI"
        )
    if tree.descendants:
        attention_count = sum(node.needs_attention for node in tree.descendants)
        kinds = format_kind_counts(node.kind for node in tree.descendants)
        yield f"descendants: {kinds}; {attention_count:,} to repair"


def _iterate_chain_rows(tree: RecordTree) -> Iterator[tuple[RecordNode, Row]]:
    return ((node, row) for node in tree.chain for row in node.rows or [{}])


def _format_noun(node: RecordNode, row: Row) -> str:
    is_from_track = row and build_parent_entry(node.kind, row).is_from_track
    return f"{'Track ' if is_from_track else ''}{node.kind.noun}"


def _get_role(tree: RecordTree, node: RecordNode, row: Row) -> str:
    if node is tree.subject:
        return "this record"
    if node in tree.subject.path:
        return "ancestor"
    partition_keys = (
        other.kind.get_partition_key(child_row)
        for other in tree.nodes
        if other.kind.placement_fields
        for child_row in other.rows
    )
    return "wrong parent" if row and row["id"] in partition_keys else "related"


def _format_eagle_state(node: RecordNode) -> str:
    if node.record:
        return "published"
    return "not published" if node.comparison.pair.source_queried else "unread"


def _format_stored_level(row: Row) -> str:
    if not row:
        return "missing"
    return "sealed" if is_sealed(row) else str(get_access_level(row.get("read")))


def _format_expected_level(node: RecordNode) -> str:
    result = node.result
    if result is None or not result.needs_attention:
        return "as it is"
    if Finding.LEAK in result.findings:
        return "not public"
    if result.skip_reason is SkipReason.TAKEDOWN:
        return "ask staff"
    return "" if result.expected_level is None else str(result.expected_level)


type _FieldState = tuple[str, str, object]
"""A field, the result of its comparison, and Eagle's value."""


def build_field_tables(node: RecordNode, labels: Labels, now: datetime) -> Iterator[Table]:
    """Yield a table for each stored row, with the differing fields first."""
    kind = node.kind
    for row in node.rows or [{}]:
        states = [
            *_iterate_structure_states(node, row),
            *_iterate_content_states(node, row, labels),
            *((field, "", None) for field in _MARKER_FIELDS if row.get(field)),
        ]
        field_diffs = build_field_diffs(
            kind,
            # Eagle's own ACL must not make the values count as public.
            {field: value for field, _, value in states if field != "read"},
            row,
            record=node.published_record,
            now=now,
            fields=[field for field, _, _ in states],
        )
        [acl_diff] = build_field_diffs(
            kind, node.record or {}, row, record=None, now=now, fields=["read"]
        )
        diffs = (acl_diff if diff.field == "read" else diff for diff in field_diffs)
        lines: list[tuple[str, ...]] = [
            (field, state, diff.eagle, diff.demi)
            for (field, state, _), diff in zip(states, diffs, strict=True)
            if diff.eagle or diff.demi or state == _DIFFERS
        ]
        lines += _iterate_copy_lines(node, row, labels)
        lines.sort(key=lambda line: line[1] != _DIFFERS)
        title = f"{kind.noun.capitalize()} {row.get('id', node.key)}"
        if len(node.rows) > 1 and kind.placement_fields:
            title += f", the copy under {row.get(kind.partition_field) or 'no parent'}"
        note = " ".join(_iterate_notes(node, row))
        yield Table(title, pd.DataFrame(lines, columns=_COLUMNS), note)


def _iterate_notes(node: RecordNode, row: Row) -> Iterator[str]:
    if node.record is None:
        yield "Eagle does not publish it, so its content is omitted."
    elif node.kind is PROJECTS:
        yield "Its content is compared only where it is Eagle's name or description."
    if row.get("isDeleted"):
        yield "DEMI marks it as deleted."
    if HIDE_MARKER in row:
        yield "opslib hid it."
    if row:
        pushed_at, written_at = _format_time(get_push_time(row)), _format_time(row.get("_ts", 0))
        yield f"Last pushed: {pushed_at}. Last written: {written_at}."
    else:
        yield "DEMI has no row for it."


def _iterate_structure_states(node: RecordNode, row: Row) -> Iterator[_FieldState]:
    """Yield the name, the parent and the access, with the engine's findings on them."""
    kind, record, parent = node.kind, node.record or {}, node.comparison.resolution.parent
    if kind is PROJECTS:
        yield "name", "", record.get("name")
    if kind.placement_fields and parent:
        for field, value in parent.build_placement(kind).items():
            yield field, "" if not row else _SAME if row.get(field) == value else _DIFFERS, value
    elif kind.placement_fields:
        yield kind.partition_field, "", kind.get_parent_key(record)
    if Finding.ACL_MISMATCH in node.findings or Finding.LEAK in node.findings:
        state = _DIFFERS
    elif not (record and row) or Finding.HELD in node.findings:
        state = ""
    else:
        is_same_level = get_access_level(record.get("read")) == get_access_level(row.get("read"))
        state = "same level" if is_same_level else "as expected"
    yield "read", state, record.get("read")
    yield "isPublished", "", None


def _iterate_content_states(node: RecordNode, row: Row, labels: Labels) -> Iterator[_FieldState]:
    kind, record = node.kind, node.record
    if record is None:
        return
    differing_fields = (
        find_differing_fields(row, build_content(kind, record, row, labels)) if row else []
    )
    is_owned = bool(row) and kind.is_owned_by_demi(row)
    stale_fields = find_stale_fields(kind, record, row, labels) if row and not is_owned else []
    withheld_fields = {name for field, name in kind.withheld_fields.items() if field not in record}
    for field, value in map_content(kind, record, labels).items():
        if field in stale_fields:
            state = _DIFFERS
        elif field in differing_fields:
            state = "DEMI's value is kept"
        elif field in withheld_fields:
            state, value = "not compared", None
        else:
            state = _SAME if row else ""
        yield field, state, value


def _iterate_copy_lines(node: RecordNode, row: Row, labels: Labels) -> Iterator[tuple[str, ...]]:
    """Yield whether the row's copy of Eagle's record is current. Its values are never shown."""
    kind, record, raw_record = node.kind, node.record, get_raw_record(row)
    if not (record and row and (content := build_content(kind, record, row, labels))):
        return
    if raw_record:
        fields = find_differing_fields(build_content(kind, raw_record, row, labels), content)
        is_stale = any(content[field] is not ABSENT for field in fields)
        yield "sources.eagle", _DIFFERS if is_stale else _SAME, MASKED, MASKED
    if COPIED_READ in find_stale_fields(kind, record, row, labels, content=content):
        yield COPIED_READ, _DIFFERS, MASKED, MASKED


def _format_time(epoch_seconds: float) -> str:
    timestamp = parse_timestamp(epoch_seconds * 1000)
    return f"{timestamp:%Y-%m-%d %H:%M:%S} UTC" if timestamp else "never"


def build_history_view(tree: RecordTree, history: RecordHistory, warnings: list[str]) -> View:
    nodes = {(node.kind.name, node.key): node for node in tree.nodes}
    groups = (group for group in history.group_entries() if group[0].record in nodes)
    rows = []
    for group in sorted(groups, key=lambda group: group[-1].run.result.started_at, reverse=True):
        node, findings = nodes[group[0].record], group[0].findings
        descriptions = ((FINDING_LABELS.get(r.finding, r.finding), r.detail) for r in findings)
        first_date = get_run_date(group[0].run.result)
        rows.append(
            (
                group[-1].run.name,
                f"{len(group):,} runs since {first_date}" if len(group) > 1 else "once",
                node.kind.noun,
                node.name,
                node.key,
                "; ".join(": ".join(filter(None, parts)) for parts in descriptions),
                "; ".join(dict.fromkeys(row.action for row in findings if row.action)),
            )
        )
    columns = ["last run", "seen", "kind", "name", "id", "found", "action"]
    if rows:
        return View(*warnings, Table("Newest first", pd.DataFrame(rows, columns=columns)))
    runs = "other earlier" if warnings else "earlier"
    return View(*warnings, f"No {runs} run against this mirror names it or its ancestors.")


def format_history_lines(history: RecordHistory) -> list[str]:
    """Return the summary lines for the latest write, and for the runs that could not be read."""
    writes = [(entry.run, row) for entry in history.entries for row in entry.writes]
    return [f"earlier: {run.name}, on {r.kind} {r.id}, {r.action}" for run, r in writes[-1:]]
