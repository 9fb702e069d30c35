"""The views that several jobs share: findings, plans and field diffs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from sys import intern

import pandas as pd

from opslib.model.access import AccessLevel
from opslib.model.comparison import Action, RecordResult
from opslib.model.findings import (
    ACTIONABLE_FINDINGS,
    DESCRIPTIONS,
    SEVERITY_RANK,
    Finding,
    Incident,
)
from opslib.model.kinds import KINDS, Kind
from opslib.model.plan import ChangeLimit, LimitViolation
from opslib.report.coverage import format_coverage_gaps
from opslib.report.elements import (
    MAX_ROWS,
    BarChart,
    Metrics,
    Table,
    View,
    ViewElement,
)
from opslib.report.record_tables import VISIBILITY_LABELS
from opslib.report.text import (
    format_action,
    format_count,
    format_detail,
    format_findings,
    format_parent,
    format_unresolved_reason,
)
from opslib.runs.result import Coverage
from opslib.runs.tables import (
    DiffRow,
    DiffSpool,
    FindingRow,
    create_diffs_frame,
    create_findings_frame,
)

_LEVEL_NAMES = {level: "" if level is None else str(level) for level in (None, *AccessLevel)}
_KIND_RANK = frozendict((name, rank) for rank, name in enumerate(KINDS))
_VISIBILITY_RANK = {change: rank for rank, change in enumerate((*VISIBILITY_LABELS, None))}
_DETAIL_COLUMNS = ("kind", "name", "id", "parent", "detail", "action")

INCIDENTS_TITLE = "Root causes"
_NOTE = (
    "Exposed: the public can read what it should not. Hidden: Eagle publishes it, and the public "
    "cannot read it in DEMI. Descendants: records whose findings follow from the cause."
)
_COLUMNS = ["visibility", "action", "kind", "name", "id", "parent", "why"]
_LIMIT_TEXTS = frozendict(
    {
        ChangeLimit.ACCESS: "change the access of {}",
        ChangeLimit.ALL_HIDDEN: "hide {}, which is every public one in its scope",
        ChangeLimit.PUBLIC_ROWS: "take {} from the public, counting those that follow a parent",
        ChangeLimit.VALUES: "replace or empty a stored value in {}",
    }
)
FIELD_COUNTS_TITLE = "Records that differ, by field"
FIELD_VALUES_TITLE = "Field values"
_MASKING_NOTE = "Private text is masked, or shown only as its length. diffs.csv has every row."


class FindingsView(View):
    """What a comparison found. It displays the totals; `findings` has a row for each finding."""

    detail_names = ("leaks", "other_drift")

    def __init__(
        self,
        results: Collection[RecordResult],
        *,
        compared: Mapping[str, int],
        coverage: Mapping[str, Coverage],
        incidents: Sequence[Incident] = (),
        diff_spool: DiffSpool | None = None,
    ) -> None:
        self._diff_spool = diff_spool or DiffSpool()
        self.findings = build_findings_frame(results)
        self.drift = sum(result.is_drift for result in results)
        kind_names = [name for name, state in coverage.items() if state != "skipped"]
        self.totals = _build_counts_frame(count_findings(results), kind_names)
        if incomplete_kinds := [name for name in kind_names if coverage[name] == "incomplete"]:
            self.totals = self.totals.astype("Int64")
            self.totals.loc[incomplete_kinds] = self.totals.loc[incomplete_kinds].replace(0, pd.NA)
        metrics = {
            "Leaks": sum(result.is_leak for result in results),
            "Drifted records": self.drift,
            "Records compared": sum(compared.values()),
        }
        self._coverage_gaps = format_coverage_gaps(coverage)
        self._is_incomplete = bool(incomplete_kinds)
        self._compared_count = sum(compared.values())
        super().__init__(
            *([] if incomplete_kinds else [Metrics(metrics, alarms={"Leaks"})]),
            *filter(None, [self._coverage_gaps]),
            *build_incident_tables(incidents),
            *_build_drift_chart(results),
            _build_coverage_table(results, compared, coverage),
            *build_diff_elements(self._diff_spool),
        )

    @property
    def diffs(self) -> pd.DataFrame:
        return self._diff_spool.frame

    @property
    def leaks(self) -> View:
        return self._build_details(Finding, "No leak was found", is_leak=True)

    @property
    def other_drift(self) -> View:
        return self._build_details(ACTIONABLE_FINDINGS, "No other drift was found")

    @property
    def not_drift(self) -> View:
        return self._build_details(set(Finding) - ACTIONABLE_FINDINGS, "None was found")

    def _build_details(
        self, findings: Iterable[Finding], empty_message: str, *, is_leak: bool = False
    ) -> View:
        frame = self.findings[self.findings["is_leak"] == is_leak]
        tables = build_details_view(frame, set(findings)).parts
        if self._is_incomplete:
            return View(self._coverage_gaps, *tables)
        records = format_count(self._compared_count, "compared record")
        return View(*tables or [f"{empty_message} in {records}. {self._coverage_gaps}".strip()])


def build_findings_frame(results: Iterable[RecordResult]) -> pd.DataFrame:
    """Return one row per finding, leaks first."""
    rows = [row for result in results for row in _build_rows(result)]
    rows.sort(key=_get_sort_key)
    return create_findings_frame(rows)


def count_findings(results: Iterable[RecordResult]) -> dict[str, dict[str, int]]:
    """Return the counts by kind, then by finding."""
    counts = Counter((result.kind, finding) for result in results for finding in result.findings)
    nested_counts: dict[str, dict[str, int]] = {}
    for (kind, finding), count in counts.items():
        nested_counts.setdefault(kind.name, {})[finding.value] = count
    return nested_counts


def build_details_view(
    frame: pd.DataFrame, findings: Collection[Finding], empty_message: str = ""
) -> View:
    """Return a table for each of `findings` that occurs in `frame`, or else `empty_message`."""
    tables: list[ViewElement] = []
    for finding in (finding for finding in Finding if finding in findings):
        rows = frame[frame["finding"] == finding]
        if len(rows):
            columns = [name for name in _DETAIL_COLUMNS if name == "name" or any(rows[name])]
            description = DESCRIPTIONS[finding]
            note = f"{description[0].upper()}{description[1:]}."
            rows = rows[columns].reset_index(drop=True)
            tables.append(Table(finding.value, rows, note, is_repeated=True))
    return View(*(tables or filter(None, [empty_message])))


def _get_sort_key(row: FindingRow) -> tuple[bool, int, int, str, str]:
    return not row.is_leak, SEVERITY_RANK[row.finding], _KIND_RANK[row.kind], row.parent, row.id


def _build_rows(result: RecordResult) -> Iterator[FindingRow]:
    for finding, detail in result.findings.items():
        yield FindingRow(
            result.key,
            result.kind.name,
            finding.value,
            result.name,
            format_parent(result.resolution),
            format_detail(detail),
            intern(format_action(result)),
            parent_id=result.resolution.key or "",
            root_cause=result.root_cause.key if result.root_cause else "",
            demi_access=_LEVEL_NAMES[result.stored_level],
            expected_access=_LEVEL_NAMES[result.expected_level],
            is_leak=result.is_leak,
            row_ids=result.row_ids,
            visibility=result.visibility_change or "",
        )


def _build_counts_frame(
    counts: Mapping[str, Mapping[str, int]], kind_names: list[str]
) -> pd.DataFrame:
    """Return a row per kind, and a column per finding that occurs."""
    columns = [name for name in SEVERITY_RANK if any(name in row for row in counts.values())]
    rows = [[counts.get(kind, {}).get(name, 0) for name in columns] for kind in kind_names]
    return pd.DataFrame(rows, index=pd.Index(kind_names, name="kind"), columns=columns)


def _build_drift_chart(results: Iterable[RecordResult]) -> list[BarChart]:
    """Count each record once, so that a bar's total equals the kind's drifted records."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        if result.is_drift:
            counts[result.kind.name][result.most_severe_finding.value] += 1
    frame = _build_counts_frame(counts, [name for name in KINDS if name in counts])
    note = "Each record is counted once, under its most severe finding."
    return [BarChart("Drifted records", frame, note)] if counts else []


def _build_coverage_table(
    results: Iterable[RecordResult],
    compared: Mapping[str, int],
    coverage: Mapping[str, Coverage],
) -> Table:
    drift_counts = Counter(result.kind.name for result in results if result.is_drift)
    rows = [
        (
            name,
            state,
            *(
                count if count or state == "swept" else ""
                for count in (compared.get(name, 0), drift_counts[name])
            ),
        )
        for name, state in coverage.items()
    ]
    columns = ["kind", "read", "records compared", "drifted"]
    return Table("By kind", pd.DataFrame(rows, columns=columns))


def build_incident_tables(incidents: Sequence[Incident]) -> list[Table]:
    """Return one table with a row per incident, or no table without incidents."""
    rows = [
        {
            "finding": incident.finding.value,
            "kind": incident.kind.name,
            "records": incident.root_count,
            "descendants": incident.descendant_count,
            "exposed": incident.exposed_count,
            "hidden": incident.hidden_count,
            "examples": "; ".join(
                f"{name} ({key})" if name else key for key, name in incident.example_names.items()
            ),
        }
        for incident in incidents
    ]
    return [Table(INCIDENTS_TITLE, pd.DataFrame(rows), _NOTE)] if rows else []


def build_changes_frame(results: Iterable[RecordResult]) -> pd.DataFrame:
    """Return one row per write. Those that become public come first, and new private rows last."""
    sorted_results = sorted(
        (result for result in results if result.action),
        key=lambda result: (
            _VISIBILITY_RANK[result.visibility_change],
            result.will_be_public and not result.visibility_change,
            result.action is Action.CREATE,
        ),
    )
    rows = [
        (
            str(result.visibility_change or ""),
            result.action,
            result.kind.name,
            result.name,
            result.key,
            format_parent(result.resolution),
            intern(format_findings(result)),
        )
        for result in sorted_results
    ]
    return pd.DataFrame(rows, columns=_COLUMNS, dtype=str)


def build_unresolved_table(results: Iterable[RecordResult], title: str) -> list[ViewElement]:
    rows = [
        (
            result.kind.name,
            result.name,
            result.key,
            format_findings(result),
            format_unresolved_reason(result),
        )
        for result in results
        if result.unresolved_reason
    ]
    frame = pd.DataFrame(rows, columns=["kind", "name", "id", "finding", "why it is left"])
    return [Table(title, frame, is_repeated=True)] if rows else []


def format_limit_violations(violations: Sequence[LimitViolation]) -> str:
    """Return one sentence per violation, with its count and its limit."""
    return " ".join(
        f"The plan would {_LIMIT_TEXTS[limit].format(format_count(row_count, kind.noun))}; "
        f"the limit is {max_row_count:,}."
        for kind, limit, row_count, max_row_count in violations
    )


class _ChangesView(View):
    def __init__(
        self, *parts: ViewElement, diff_spool: DiffSpool, kinds: Collection[Kind] | None = None
    ) -> None:
        super().__init__(*parts)
        self._diff_spool, self._kinds = diff_spool, kinds

    @property
    def diffs(self) -> pd.DataFrame:
        """Both sides' values for each field that differs in a record of `changes`."""
        keys = set(self.changes["id"])
        return create_diffs_frame(self._diff_spool.iterate_rows(self._kinds, keys=keys))

    changes: pd.DataFrame


class PlanView(_ChangesView):
    """`changes` has a row per write. `visibility_changes` has those that the public will see."""

    def __init__(
        self,
        results: Collection[RecordResult],
        violations: Sequence[LimitViolation],
        diff_spool: DiffSpool,
    ) -> None:
        self.changes = build_changes_frame(results)
        is_visible = self.changes["visibility"] != ""
        self.visibility_changes = self.changes[is_visible]
        other_changes = self.changes[~is_visible].drop(columns="visibility")
        counts = self.changes["visibility"].value_counts()
        metrics = {
            **{
                label: int(counts.get(change, 0))
                for change, (label, _) in VISIBILITY_LABELS.items()
            },
            "Other writes": len(other_changes),
            "Left as found": sum(result.unresolved_reason is not None for result in results),
        }
        frames = {
            "What the public will see change": self.visibility_changes,
            "Other writes": other_changes,
        }
        notes = [f"{format_limit_violations(violations)} It needs --plan."] if violations else []
        super().__init__(
            *notes,
            Metrics(metrics, is_repeated=True),
            *(Table(title, rows, is_repeated=True) for title, rows in frames.items() if len(rows)),
            *build_unresolved_table(results, "What this run will leave"),
            diff_spool=diff_spool,
        )


class ApplyView(_ChangesView):
    """One stage's counters. `changes` has a row per write that was made, or planned if dry."""

    def __init__(
        self,
        *header: ViewElement,
        written: Collection[RecordResult],
        unresolved: Collection[RecordResult],
        diff_spool: DiffSpool,
        changes_title: str | None = None,
    ) -> None:
        """Without `changes_title`, the changes are not displayed: a `PlanView` has shown them."""
        self.changes = build_changes_frame(written)
        results = [*written, *unresolved]
        kinds = {result.kind for result in results}
        details: list[ViewElement] = []
        if changes_title:
            details += [Table(changes_title, self.changes, is_repeated=True)] if written else []
            details += build_diff_elements(diff_spool, kinds, {result.key for result in results})
        super().__init__(
            *header,
            *details,
            *build_unresolved_table(unresolved, "Left"),
            diff_spool=diff_spool,
            kinds=kinds,
        )


def build_diff_elements(
    spool: DiffSpool,
    kinds: Iterable[Kind] | None = None,
    keys: Collection[str] | None = None,
    *,
    headings: Mapping[str, str] = frozendict(),
) -> list[ViewElement]:
    """Return the counts per field and the values, or no element if nothing differs.

    The spool is streamed. If the values do not fit in one table, each field gets an equal share
    of it, so that a rare field is not displaced by a mapping change in thousands of records.
    """
    counts: Counter[tuple[str, str]] = Counter()
    ranked_rows: list[tuple[int, int, DiffRow]] = []
    for index, row in enumerate(spool.iterate_rows(kinds, keys=keys)):
        counts[row.kind, row.field] += 1
        if (rank := counts[row.kind, row.field]) <= MAX_ROWS:
            ranked_rows.append((rank, index, row))
    if not counts:
        return []
    sample = sorted(sorted(ranked_rows)[:MAX_ROWS], key=lambda item: item[1])
    note = _MASKING_NOTE
    if len(sample) < counts.total():
        note = f"A sample of {len(sample)} of the {counts.total():,} values. {note}"
    count_rows = [(*key, count) for key, count in counts.most_common()]
    return [
        Table(FIELD_COUNTS_TITLE, pd.DataFrame(count_rows, columns=["kind", "field", "records"])),
        Table(
            FIELD_VALUES_TITLE,
            create_diffs_frame(row for *_, row in sample),
            note,
            headings,
            is_repeated=True,
        ),
    ]
