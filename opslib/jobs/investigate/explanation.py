"""Groups an investigation's root causes, and describes each group in a sentence."""

from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter

from more_itertools import map_reduce

from opslib.demi.public_client import PublicAnswer, PublicCheck, PublicRoute
from opslib.jobs.investigate.tree import RecordNode, RecordTree
from opslib.model.access import AccessLevel, get_access_level
from opslib.model.comparison import SkipReason
from opslib.model.finding_details import (
    Condition,
    FindingDetail,
    MissingParent,
    WrongParent,
    WrongProject,
)
from opslib.model.findings import (
    ACTIONABLE_FINDINGS,
    DESCRIPTIONS,
    SEVERITY_RANK,
    AbsenceReason,
    Finding,
    RootCause,
)
from opslib.model.kinds import COMMENTS, PERIODS
from opslib.report.text import (
    format_count,
    format_detail,
    format_kind_counts,
    format_list,
    format_name,
)

_UNGROUPED_DETAILS = (Finding.STALE, Finding.DUPLICATE)
"""Root causes with these findings form one group, even if their details differ."""

MAX_DESCRIBED_CAUSES = 3
_MANUAL_STEPS = frozendict(
    {
        Finding.HELD: "No command overrides a decision made in DEMI. Ask DEMI's staff about {}.",
        Finding.HIDDEN: "No command is needed. To show {}, staff must first publish in Eagle.",
        Finding.UNRESOLVED: "No command can copy {} until Eagle publishes every ancestor.",
        Finding.TRACK_ONLY: "No command is needed. DEMI shows {} only once Eagle publishes it too.",
    }
)


@dataclass
class CauseGroup:
    """The root causes that have the same finding and detail."""

    finding: Finding
    is_possible_takedown: bool
    unpublished_ancestor: RecordNode | None
    """The highest ancestor of the roots that Eagle does not return."""
    roots: list[RecordNode] = field(default_factory=list)
    dependents: list[RecordNode] = field(default_factory=list)
    """The descendants whose findings follow from the roots'."""
    not_visible: list[RecordNode] = field(default_factory=list)
    """The roots and their descendants that Eagle shows the public and DEMI does not."""

    @property
    def is_actionable(self) -> bool:
        return self.finding in ACTIONABLE_FINDINGS


def group_root_causes(tree: RecordTree) -> list[CauseGroup]:
    """Return leaks first, then what hides the most records, other drift, and expected states."""
    groups: dict[object, CauseGroup] = {}
    nodes = {(node.kind, node.key): node for node in tree.nodes}
    relevant_nodes = {*tree.subject.path, *tree.descendants}
    for node in tree.nodes:
        roots = (
            (nodes[cause.kind, cause.key], cause.finding)
            if (cause.kind, cause.key) in nodes
            else (node, finding)
            for finding, cause in node.root_causes.items()
        )
        for root, finding in dict.fromkeys(roots):
            if finding not in ACTIONABLE_FINDINGS and root not in relevant_nodes:
                continue  # for example a private Track project that shares a notification's id
            detail = None if finding in _UNGROUPED_DETAILS else root.findings.get(finding)
            is_takedown = finding is Finding.ACL_MISMATCH and _is_possible_takedown(root)
            ancestor = next((n for n in root.path[:-1] if n.record is None), None)
            group = groups.setdefault(
                (finding, detail, is_takedown, ancestor), CauseGroup(finding, is_takedown, ancestor)
            )
            if root is node:
                group.roots.append(node)
            elif node.needs_attention or not group.is_actionable:
                group.dependents.append(node)
    for group in groups.values():
        causes = {RootCause(root.kind, root.key, group.finding) for root in group.roots}
        group.not_visible = [node for node in tree.nodes if node.hiding_cause in causes]
    return sorted((group for group in groups.values() if group.roots), key=_get_sort_key)


def _is_possible_takedown(node: RecordNode) -> bool:
    return node.result is not None and node.result.skip_reason is SkipReason.TAKEDOWN


def _get_sort_key(group: CauseGroup) -> tuple[bool, bool, int, int]:
    has_leak = any(root.result and root.result.is_leak for root in group.roots)
    rank = SEVERITY_RANK[group.finding]
    return not group.is_actionable, not has_leak, -len(group.not_visible), rank


def format_label(node: RecordNode) -> str:
    """Return a label such as `project "Site C"`, or the id if the record has no public name."""
    if node.kind in (PERIODS, COMMENTS) or not node.name:
        return f"{node.kind.noun} {node.key}"
    return f'{node.kind.noun} "{format_name(node.name)}"'


def build_message(tree: RecordTree, groups: list[CauseGroup], now: datetime) -> str:
    has_drift = any(group.is_actionable for group in groups)
    # Next to drift, a correctly hidden document or comment is not described.
    groups = [g for g in groups if not has_drift or g.is_actionable or _is_reportable(tree, g)]
    sentences = [_describe_group(tree, group) for group in groups[:MAX_DESCRIBED_CAUSES]]
    if omitted := groups[MAX_DESCRIBED_CAUSES:]:
        sentences.append(f"The report has {format_count(len(omitted), 'more cause')}.")
    if has_drift:
        return " ".join(sentences)
    scope = format_label(tree.subject)
    if tree.descendants:
        scope += f" or its {format_count(len(tree.descendants), 'descendant')}"
    return " ".join(
        [f"No drift in {scope}.", *(sentences or _explain_not_public(tree.subject, now))]
    )


def list_manual_steps(tree: RecordTree, groups: list[CauseGroup]) -> list[str]:
    """Return why no command applies, for each expected state that can be mistaken for drift."""
    return [
        _MANUAL_STEPS[group.finding].format(_format_roots(tree, group))
        for group in groups[:MAX_DESCRIBED_CAUSES]
        if not group.is_actionable and _is_reportable(tree, group)
    ]


def _explain_not_public(subject: RecordNode, now: datetime) -> list[str]:
    """Return why the public cannot see a record on which both sides agree, if it cannot."""
    if not subject.rows or subject.kind.is_any_public(subject.rows, now):
        return []
    level = get_access_level(subject.rows[0].get("read"))
    reason = "it is not live" if level is AccessLevel.PUBLIC else f"its expected access is {level}"
    return [f"The public cannot see it in DEMI, because {reason}."]


def _is_reportable(tree: RecordTree, group: CauseGroup) -> bool:
    return bool(group.not_visible) or any(n in tree.chain or n.kind.children for n in group.roots)


def _describe_group(tree: RecordTree, group: CauseGroup) -> str:
    finding = _describe_finding(group, _format_roots(tree, group))
    sentences = [finding[0].upper() + finding[1:]]
    pronoun = "it" if len(group.roots) == 1 else "them"
    is_implied = group.finding in (Finding.EAGLE_ONLY, Finding.UNRESOLVED)
    if len(group.not_visible) > (len(group.roots) if is_implied else 0):
        records = pronoun if group.not_visible == group.roots else _format_kinds(group.not_visible)
        opening = "The wrong parent is private, so" if _has_private_parent(group) else "So"
        sentences.append(f"{opening} the public cannot see {records}.")
    elif group.dependents:
        sentences.append(f"That also affects {_format_kinds(group.dependents)}.")
    if group.is_possible_takedown:
        sentences.append(f"Staff may have taken {pronoun} down on purpose.")
    return " ".join(sentences)


def _get_common_detail(group: CauseGroup) -> FindingDetail:
    details = {root.findings[group.finding] for root in group.roots}
    return details.pop() if len(details) == 1 else None


def _has_private_parent(group: CauseGroup) -> bool:
    detail = _get_common_detail(group)
    parent = detail.stored_parent if isinstance(detail, WrongParent) else None
    return parent is not None and not parent.is_public


def _describe_finding(group: CauseGroup, subject: str) -> str:
    first, is_single = group.roots[0], len(group.roots) == 1
    it, its, be, have = (
        ("it", "its", "is", "has") if is_single else ("them", "their", "are", "have")
    )
    detail = _get_common_detail(group)
    detail_text = " ".join(format_detail(detail).split())
    suffix = f" ({detail_text})" if detail_text else ""
    absence = suffix if isinstance(detail, AbsenceReason) else ""
    match group.finding, detail:
        case Finding.LEAK, _ if (
            first.result and not first.result.in_eagle and not first.kind.parents
        ):
            return f"Only Track knows {subject}, but the public can read {it} in DEMI."
        case Finding.LEAK, _ if group.unpublished_ancestor:
            ancestor = format_label(group.unpublished_ancestor)
            return (
                f"Eagle does not publish {ancestor}, "
                f"but the public can still read {subject} under it."
            )
        case Finding.LEAK, Condition():
            return f"The public can still read {subject} in DEMI, although {detail_text}."
        case Finding.LEAK, _ if first.record:
            return f"Eagle publishes no parent of {subject}, but the public can still read {it}."
        case Finding.LEAK, _:
            return (
                f"Eagle no longer publishes {subject}{absence}, "
                f"but the public can still read {it} in DEMI."
            )
        case _, MissingParent(kind, key):
            return f"{subject} cannot be stored, because the mirror lacks {its} {kind.noun} {key}."
        case Finding.MISFILED, WrongParent(partition_key, stored_parent, expected_parent):
            unknown = partition_key and f'"{format_name(partition_key)}", which is unknown'
            return (
                f"{subject} {be} stored under {stored_parent or unknown or 'no parent'}, "
                f"but {its} parent is {expected_parent}."
            )
        case Finding.MISFILED, WrongProject(project_id, parent):
            return (
                f"{subject} {have} projectId {format_name(str(project_id))}, "
                f"but {its} {parent.kind.noun} belongs to {parent.project_id}."
            )
        case Finding.DUPLICATE, _:
            return f"{subject} {have} more than one copy in DEMI{suffix}."
        case Finding.EAGLE_ONLY, _:
            return f"Eagle publishes {subject}, but DEMI lacks {it}{suffix}."
        case Finding.ACL_MISMATCH, _:
            return f"{subject} {have} the wrong access: {detail_text}."
        case Finding.STALE, _:
            return f"{subject} {be} out of date in DEMI{suffix}."
        case Finding.PENDING, _:
            return f"A write to {subject} is incomplete, so the search chunks are stale."
        case Finding.HELD, _:
            return f"DEMI, and not Eagle, decides the access of {subject}{suffix}."
        case Finding.TRACK_ONLY, _:
            return f"Only Track knows {subject}, so DEMI correctly keeps {it} private."
        case Finding.UNRESOLVED, _:
            return f"Eagle returns {subject}, but DEMI correctly lacks {it}{suffix}."
        case Finding.HIDDEN, _ if first.record:
            return f"Eagle publishes no parent of {subject}, so DEMI correctly hides {it}."
        case Finding.HIDDEN, _:
            return f"Eagle does not publish {subject}{absence}, so DEMI correctly hides {it}."
    return f"{subject}: {DESCRIPTIONS[group.finding]}{suffix}."


def _format_roots(tree: RecordTree, group: CauseGroup) -> str:
    if len(group.roots) > 1:
        return _format_kinds(group.roots)
    [root] = group.roots
    label = format_label(root)
    return label if root in tree.chain or root.key in label else f"{label} ({root.key})"


def _format_kinds(nodes: list[RecordNode]) -> str:
    return format_kind_counts(node.kind for node in nodes)


def describe_public_check(subject: RecordNode, check: PublicCheck | None, now: datetime) -> str:
    """Return what the public site answers about `subject`, and whether its row explains that."""
    if check is None:
        return ""
    routes = map_reduce(check.probes, attrgetter("answer"), attrgetter("route"))
    served, is_public = (
        routes.get(PublicAnswer.SERVED),
        subject.kind.is_any_public(subject.rows, now),
    )
    lag = "The indexer's next pass, within about 5 minutes, corrects that."
    if not is_public and served == [PublicRoute.SEARCH]:
        return f"The row is private, and search still lists it. {lag}"
    if is_public and served and routes.get(PublicAnswer.NOT_SERVED) == [PublicRoute.SEARCH]:
        return f"The row is public, and search does not list it yet. {lag}"
    answers = (f"{answer} ({', '.join(names)})" for answer, names in routes.items())
    return f"On the public site it is {format_list(list(answers))}."
