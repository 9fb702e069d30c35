"""Traces findings to their root causes: 88 hidden comments may be one period's wrong parent."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import islice

from opslib.model.access import AccessLevel, get_access_level, get_level_acl
from opslib.model.comparison import Comparison, RecordResult, SkipReason, VisibilityChange
from opslib.model.finding_details import FindingDetail
from opslib.model.findings import ACTIONABLE_FINDINGS, SEVERITY_RANK, Finding, Incident, RootCause
from opslib.model.kinds import Kind
from opslib.model.parents import ParentResolution, PublicationStatus
from opslib.rules.access import compute_acl

MAX_EXAMPLES = 3

_PARENT_AND_ACCESS = frozenset({Finding.MISFILED, Finding.ACL_MISMATCH})
_UNPUBLISHED = frozenset({Finding.HIDDEN, Finding.UNRESOLVED})
_INHERITED_FINDINGS = frozendict(
    {
        Finding.LEAK: {Finding.LEAK, *_UNPUBLISHED},
        Finding.MISFILED: _PARENT_AND_ACCESS,
        Finding.DUPLICATE: _PARENT_AND_ACCESS,
        Finding.EAGLE_ONLY: {Finding.EAGLE_ONLY, *_PARENT_AND_ACCESS},
        Finding.ACL_MISMATCH: {Finding.ACL_MISMATCH},
        Finding.UNRESOLVED: _UNPUBLISHED,
        Finding.HELD: {Finding.HELD, Finding.UNRESOLVED},
        Finding.HIDDEN: _UNPUBLISHED,
        Finding.TRACK_ONLY: _UNPUBLISHED,
    }
)
"""A parent's finding to the findings of its children that follow from it."""

_HIDING_FINDINGS = frozenset(Finding) - {Finding.LEAK, Finding.STALE, Finding.PENDING}

type _IncidentKey = tuple[Kind, Finding]


class RootCauseTracker:
    """Receives every comparison of a run, parents before children."""

    def __init__(self) -> None:
        self._parent_causes: dict[tuple[Kind, str], Mapping[Finding, RootCause]] = {}
        self._hiding_causes: dict[tuple[Kind, str], RootCause] = {}
        """For each parent that Eagle publishes and DEMI does not show."""
        self._parent_names: dict[tuple[Kind, str], str] = {}
        self.hidden_counts: Counter[RootCause] = Counter()
        """The number of published records that each actionable cause hides from the public."""

    def trace_comparison(self, kind: Kind, comparison: Comparison) -> Comparison:
        """Return `comparison` with its root cause, and remember it for the record's children."""
        result = comparison.result
        if result is None and not self._hiding_causes:
            return comparison
        causes = self.trace_findings(result, comparison.resolution) if result else {}
        if result:
            root_cause = causes[result.most_severe_finding]
            comparison = comparison._replace(
                result=result._replace(
                    root_cause=root_cause, findings=_share_findings(tuple(result.findings.items()))
                )
            )
        if kind.children:
            key = kind, comparison.pair.key
            if result:
                self._parent_causes[key], self._parent_names[key] = causes, result.name
            if hiding_cause := self.find_hiding_cause(kind, comparison):
                self._hiding_causes[key] = hiding_cause
        return comparison

    def trace_findings(
        self, result: RecordResult, resolution: ParentResolution
    ) -> dict[Finding, RootCause]:
        """Return the root cause of each of a record's findings."""
        parent_causes = _get_for_parent(self._parent_causes, result.kind, resolution) or {}
        return {
            finding: _trace_finding(result, finding, parent_causes) for finding in result.findings
        }

    def find_hiding_cause(self, kind: Kind, comparison: Comparison) -> RootCause | None:
        """Return why DEMI does not show a traced record that Eagle shows, if that is so."""
        result = comparison.result
        if result and result.root_cause and result.root_cause.finding in _HIDING_FINDINGS:
            cause: RootCause | None = result.root_cause
        else:
            cause = _get_for_parent(self._hiding_causes, kind, comparison.resolution)
        return cause if cause and _is_published_but_hidden(kind, comparison) else None

    def count_hidden_record(self, kind: Kind, comparison: Comparison) -> None:
        """Add a traced comparison to `hidden_counts`, if the public should see its record."""
        if comparison.result or self._hiding_causes:
            cause = self.find_hiding_cause(kind, comparison)
            if cause and cause.finding in ACTIONABLE_FINDINGS:
                self.hidden_counts[cause] += 1

    def list_incidents(self, found: Iterable[RecordResult]) -> list[Incident]:
        """Return the incidents as they were found."""
        return self._build_incidents(found, self.hidden_counts)

    def split_incidents(
        self, found: Sequence[RecordResult], remaining: Sequence[RecordResult]
    ) -> tuple[list[Incident], list[Incident]]:
        """Return the open incidents as they are now, and the fixed ones as they were found."""
        open_causes = {result.root_cause for result in remaining if result.needs_attention}
        published_counts = Counter(
            result.root_cause
            for result in found
            if result.is_applied and result.visibility_change is VisibilityChange.PUBLISHED
        )
        fixed = [result for result in found if result.root_cause not in open_causes]
        fixed_causes = {result.root_cause for result in fixed}
        open_counts, fixed_counts = {}, {}
        for cause, count in self.hidden_counts.items():
            if cause in fixed_causes:
                fixed_counts[cause] = count
            elif count > published_counts[cause]:
                open_counts[cause] = count - published_counts[cause]
        return (
            self._build_incidents(remaining, open_counts),
            self._build_incidents(fixed, fixed_counts),
        )

    def _build_incidents(
        self, results: Iterable[RecordResult], hidden_counts: Mapping[RootCause, int]
    ) -> list[Incident]:
        """Those that expose records come first, then those that hide most."""
        root_names: defaultdict[_IncidentKey, dict[str, str]] = defaultdict(dict)
        counts: defaultdict[_IncidentKey, Counter[str]] = defaultdict(Counter)

        def add_root(cause: RootCause) -> _IncidentKey:
            name = self._parent_names.get((cause.kind, cause.key), "")
            root_names[cause.kind, cause.finding].setdefault(cause.key, name)
            return cause.kind, cause.finding

        for result in results:
            if result.needs_attention and (cause := result.root_cause):
                key = add_root(cause)
                if (cause.kind, cause.key) == (result.kind, result.key):
                    root_names[key][result.key] = result.name
                else:
                    counts[key]["descendants"] += 1
                counts[key]["exposed"] += result.is_leak
        for hiding_cause, count in hidden_counts.items():
            counts[add_root(hiding_cause)]["hidden"] += count
        incidents = (
            Incident(
                *key,
                root_count=len(names),
                example_names=dict(islice(names.items(), MAX_EXAMPLES)),
                descendant_count=counts[key]["descendants"],
                exposed_count=counts[key]["exposed"],
                hidden_count=counts[key]["hidden"],
            )
            for key, names in root_names.items()
        )
        return sorted(
            incidents,
            key=lambda i: (-i.exposed_count, -i.hidden_count, SEVERITY_RANK[i.finding]),
        )


def _is_published_but_hidden(kind: Kind, comparison: Comparison) -> bool:
    """Return whether Eagle shows the record to the public, and DEMI has no public row for it."""
    pair = comparison.pair
    status = comparison.resolution.publication_status
    if pair.record is None or status is PublicationStatus.UNPUBLISHED:
        return False
    if any(get_access_level(row.get("read")) is AccessLevel.PUBLIC for row in pair.rows):
        return False
    acl = compute_acl(kind, pair.record, get_level_acl(AccessLevel.PUBLIC))
    return get_access_level(acl) is AccessLevel.PUBLIC


@lru_cache(4096)
def _share_findings(
    items: tuple[tuple[Finding, FindingDetail], ...],
) -> Mapping[Finding, FindingDetail]:
    """Most drifted records have the same findings, and a run keeps a result for each record."""
    return frozendict(items)


def _trace_finding(
    result: RecordResult, finding: Finding, parent_causes: Mapping[Finding, RootCause]
) -> RootCause:
    if finding is Finding.ACL_MISMATCH:
        if result.skip_reason is SkipReason.TAKEDOWN:
            return RootCause(result.kind, result.key, finding)
        if Finding.MISFILED in result.findings:
            finding = Finding.MISFILED  # the wrong parent gave it its access
    for parent_finding, cause in parent_causes.items():
        if finding in _INHERITED_FINDINGS.get(parent_finding, ()):
            return cause
    return RootCause(result.kind, result.key, finding)


def _get_for_parent[T](
    values: Mapping[tuple[Kind, str], T], kind: Kind, resolution: ParentResolution
) -> T | None:
    if resolution.key is None:
        return None
    for parent_kind in (resolution.parent.kind,) if resolution.parent else kind.parents:
        if (value := values.get((parent_kind, resolution.key))) is not None:
            return value
    return None
