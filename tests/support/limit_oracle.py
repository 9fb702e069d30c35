"""Counts a run's changes against the change limits, from two snapshots and without opslib."""

from collections import Counter

from tests.support.oracle import TEXT_FIELDS, is_row_public

_PARENT_KINDS = ("projects", "notifications", "commentPeriods")
_VALUE_FIELDS = {*TEXT_FIELDS.values(), "projectId", "periodId", "typeId", "milestoneId"}
"""A List item's name in a document follows the item, so only the item's id is here."""


def _index_rows(snapshot):
    return {
        (row.get("kind", container), row["id"]): row
        for (container, _, _), row in snapshot.items()
        if container != "chunks"
    }


def _find_parent(rows, kind, row):
    if kind == "comments":
        return rows.get(("commentPeriods", row["periodId"]))
    parent_id = row.get("projectId")
    if parent := rows.get(("notifications", parent_id)):
        return None if kind == "documents" else parent
    projects = (project for (name, _), project in rows.items() if name == "projects")
    return next((p for p in projects if parent_id and parent_id in (p["id"], p["eagleId"])), None)


def _is_follower(kind, old_row, row, parent):
    """Return whether the stored row and its written parent alone give the row's new access."""
    if parent is None:
        return False
    if not is_row_public(row):
        return not is_row_public(parent)
    own_acl = old_row.get("ownRead") or old_row.get("sources", {}).get("eagle", {}).get("read")
    is_legacy_update = kind == "updates" and own_acl is None
    return is_row_public(parent) and (is_legacy_update or "public" in own_acl)


def find_exceeded_limits(before, after):
    """Return the limits that a run with no project or id exceeded, with their counts."""
    old_rows, rows = _index_rows(before), _index_rows(after)
    counts = Counter()
    for (kind, row_id), old_row in old_rows.items():
        row = rows[kind, row_id]
        counts["stored", kind] += 1
        counts["public before", kind] += is_row_public(old_row)
        counts["public after", kind] += is_row_public(row)
        if is_row_public(row) != is_row_public(old_row):
            counts["hidden", kind] += is_row_public(old_row)
            if not _is_follower(kind, old_row, row, _find_parent(rows, kind, row)):
                counts["access", kind] += 1
                counts["hidden directly", kind] += is_row_public(old_row)
        fields = _VALUE_FIELDS - {"projectId"} if kind == "comments" else _VALUE_FIELDS
        counts["values", kind] += any(old_row.get(f) and old_row[f] != row.get(f) for f in fields)
    exceeded = {}
    for kind in {kind for kind, _ in old_rows}:
        limits = {
            "access": 5 if kind in _PARENT_KINDS else 50,
            "hidden": max(50, counts["public before", kind] / 4),
            "values": max(50, counts["stored", kind] * 0.02),
        }
        if not counts["public after", kind]:
            limits["hidden directly"] = 9
        exceeded |= {(n, kind): counts[n, kind] for n in limits if counts[n, kind] > limits[n]}
    return exceeded
