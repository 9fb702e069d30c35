"""An investigation's tables and summary lines: its ancestors, descendants and attachments."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime

import pandas as pd

from opslib.jobs.investigate.attachments import Attachment
from opslib.jobs.investigate.tree import RecordNode, RecordTree, format_name
from opslib.model.access import get_access_level, is_sealed
from opslib.model.comparison import SkipReason
from opslib.model.findings import Finding
from opslib.model.values import Row
from opslib.report.charts import FINDING_LABELS
from opslib.report.diffs_view import build_diff_elements
from opslib.report.elements import Table, View
from opslib.report.findings_view import build_details_view, build_findings_frame
from opslib.report.formatting import format_kind_counts
from opslib.rules.parent_index import build_parent_entry
from opslib.runs.diffs import DiffSpool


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
                "DEMI shows": int(any(node.kind.is_public(row, now) for row in node.rows)),
                "need attention": int(node.needs_attention),
            }
        )
    findings = build_findings_frame(node.diff for node in tree.descendants if node.diff)
    return View(
        Table("By kind", pd.DataFrame([{"kind": name, **own} for name, own in counts.items()])),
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
        each.kind.get_partition_key(child_row)
        for each in tree.nodes
        if each.kind.placement_fields
        for child_row in each.rows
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
    diff = node.diff
    if diff is None or not diff.needs_attention:
        return "as it is"
    if Finding.LEAK in diff.findings:
        return "not public"
    if diff.skip_reason is SkipReason.TAKEDOWN:
        return "ask staff"
    return "" if diff.expected_level is None else str(diff.expected_level)
