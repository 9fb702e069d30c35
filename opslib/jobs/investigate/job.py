"""Investigate: explain one record with its ancestors and descendants, and plan its repair."""

from collections.abc import Iterator

from opslib.demi.public_client import PublicCheck
from opslib.errors import ReadError, StepOrderError
from opslib.jobs.base import Job, StepKey, register_step
from opslib.jobs.investigate import views
from opslib.jobs.investigate.explanation import (
    CauseGroup,
    build_message,
    describe_public_check,
    format_label,
    group_root_causes,
    list_manual_steps,
)
from opslib.jobs.investigate.name_search import find_key_by_name
from opslib.jobs.investigate.tree import Attachment, RecordTree, load_tree, read_attachments
from opslib.jobs.investigate.views import (
    build_field_tables,
    build_history_view,
    format_history_lines,
)
from opslib.jobs.next_steps import build_finding_steps, build_manual_step, build_step
from opslib.jobs.outcome import RunState, compute_outcome
from opslib.jobs.parameters import InvestigateParameters
from opslib.model.finding_details import StaleFields
from opslib.model.findings import Finding
from opslib.model.kinds import DOCUMENTS, LISTS
from opslib.report.elements import RunView, View
from opslib.report.exposure import format_unread_runs
from opslib.report.public_check import build_public_check_view
from opslib.report.views import build_findings_frame, count_findings
from opslib.runs.history import RecordHistory, read_record_history
from opslib.runs.listing import read_run_listing
from opslib.runs.result import NextStep, StepPurpose

MAX_HISTORY_DESCENDANTS = 30
"""The number of descendants that are looked up in earlier runs."""
_HISTORY_ROOTS_PER_CAUSE = 3


class Investigate(Job[InvestigateParameters]):
    """Steps: `survey()`, `chain()`, `fields()`, `children()`, `history()`, `finish()`."""

    name = "investigate"
    parameters_model = InvestigateParameters

    def _prepare_run(self) -> None:
        self._engine = self.context.create_engine()
        self._pairing_warning = self.context.check_pairing()
        self._public_client = self.context.open_public_client()
        self._public_check: PublicCheck | None = None
        self._loaded_tree: RecordTree | None = None
        self._attachments: list[Attachment] = []
        self._history = RecordHistory()
        self._history_warnings: list[str] = []
        self._description = ""
        self.causes: list[CauseGroup] = []
        """The root causes, grouped, the most severe first."""

    @register_step
    def survey(self) -> View:
        """Find the record, compare it with its ancestors and descendants, and trace the causes."""
        context, record_id = self.context, self.parameters.id
        if self.parameters.is_name:
            record_id = find_key_by_name(record_id, self._engine, context.source)
        tree = self._loaded_tree = load_tree(record_id, self._engine, context)
        now = self._engine.clock.now()
        self._attachments = read_attachments(tree.subject, self._engine, context.source, now)
        self.causes = group_root_causes(tree)
        self.findings = build_findings_frame(tree.results)
        for node in tree.nodes:
            context.log.add_comparisons(node.kind, [node.comparison], now)
        if self._public_client and (rows := [(tree.subject.kind, r) for r in tree.subject.rows]):
            self._public_check = self._public_client.check_rows(rows)
        self._description = build_message(tree, self.causes, now)
        message = compute_outcome(self.name, self._get_state(), None, live=None).verdict
        return RunView(f"The record is {format_label(tree.subject)}.", message)

    @register_step
    def chain(self) -> View:
        """Show each expected or stored ancestor, with its access on both sides."""
        view, check = views.build_chain_view(self._tree), self._public_check
        return View(*view.parts, *(build_public_check_view(check).parts if check else ()))

    @register_step
    def fields(self) -> View:
        """Show Eagle's fields beside DEMI's. Private text is masked, or shown as its length."""
        subject, now = self._tree.subject, self._engine.clock.now()
        labels = self._engine.labels if subject.kind.label_fields else {}
        nodes = (node for node in self._tree.chain if node.key == subject.key)
        return View(*(table for node in nodes for table in build_field_tables(node, labels, now)))

    @register_step
    def children(self) -> View:
        """Show the findings on the descendants."""
        return views.build_children_view(self._tree, self.context.diffs, self._engine.clock.now())

    @register_step
    def history(self) -> View:
        """Show what earlier runs found and wrote: on the record, its ancestors and its periods."""
        tree = self._tree
        roots = (root for group in self.causes for root in group.roots[:_HISTORY_ROOTS_PER_CAUSE])
        others = [*roots, *(node for node in tree.descendants if node.kind.children)]
        keys = {node.key for node in (*tree.chain, *others[:MAX_HISTORY_DESCENDANTS])}
        listing = read_run_listing(
            self.folder.path.parent, mirror=self.context.environment["mirror"]
        )
        runs = [run for run in listing.runs if run.mirror and run.result.job != self.name]
        self._history = read_record_history(runs, keys)
        unreadable_names = [
            *listing.unreadable_names,
            *(run.name for run in self._history.unreadable_runs),
        ]
        self._history_warnings = format_unread_runs(unreadable_names, listing.missing_names)
        return build_history_view(tree, self._history, self._history_warnings)

    @property
    def attachments(self) -> View:
        """The documents that the record lists, with their access when `survey()` ran."""
        self._require_survey()
        return views.build_attachments_view(self._attachments)

    @property
    def attachment_ids(self) -> list[str]:
        self._require_survey()
        return [attachment.id for attachment in self._attachments]

    @property
    def _tree(self) -> RecordTree:
        return self._require_survey()

    def _require_survey(self) -> RecordTree:
        if self._loaded_tree is None:
            raise StepOrderError("survey() must run first.")
        return self._loaded_tree

    def _list_steps(self) -> list[StepKey]:
        return [("survey",), ("chain",), ("fields",), ("children",), ("history",)]

    def _get_state(self) -> RunState:
        if (tree := self._loaded_tree) is None or not self._description:
            return RunState()
        lines = (
            *views.iterate_summary_lines(tree),
            *format_history_lines(self._history),
            *self._history_warnings,
        )
        records, now = self.context.log.list_states(is_dry_run=False), self._engine.clock.now()
        # After an incomplete read, the message reports drift but never its absence.
        is_described = not tree.read_error or any(record.is_unresolved for record in records)
        return RunState(
            records=records,
            compared_count=len(tree.nodes),
            problem=ReadError(tree.read_error) if tree.read_error else None,
            description=self._description if is_described else "",
            notes=[
                describe_public_check(tree.subject, self._public_check, now),
                self._pairing_warning,
            ],
            summary=[f"[investigate] {line}" for line in lines],
            finding_counts=count_findings(tree.results),
        )

    def _list_next_steps(self, *, is_finished: bool) -> Iterator[NextStep]:
        if not self._description:
            return
        tree = self._tree
        yield from build_finding_steps(tree.results, self.folder, is_finished=is_finished)
        detail = tree.subject.findings.get(Finding.STALE)
        if (
            tree.subject.kind is LISTS
            and isinstance(detail, StaleFields)
            and "name" in detail.fields
        ):
            description = "Documents copy a list item's name. Plan a repair of all documents."
            yield build_step(StepPurpose.PLAN, description, "repair", only=DOCUMENTS.name)
        ancestors = (g.unpublished_ancestor for g in self.causes if g.finding is Finding.LEAK)
        for ancestor in dict.fromkeys(filter(None, ancestors)):
            if ancestor in tree.subject.path[:-1]:
                description = f"Other records under {format_label(ancestor)} may leak too."
                yield build_step(StepPurpose.INVESTIGATE, description, self.name, id=ancestor.key)
        yield from map(build_manual_step, list_manual_steps(tree, self.causes))
