"""What a takedown says: whether it is complete, what remains, and the incident's record."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import quote

from opslib.demi.public_client import CACHE_MINUTES, PublicAnswer, PublicCheck, PublicRoute
from opslib.model.comparison import Action, RecordPair, RecordResult
from opslib.model.finding_details import Condition
from opslib.model.findings import Finding
from opslib.model.kinds import DOCUMENTS, Kind
from opslib.model.values import Row, parse_timestamp
from opslib.report.elements import CodeBlock, View, ViewElement
from opslib.report.exposure import format_exposure
from opslib.report.public_check import select_records
from opslib.report.text import format_kind_counts
from opslib.runs.exposure import Exposure

PURGE_PATH = "/demi-search/documents"
MAX_PURGED_DOCUMENTS = 20
_NOT_RECALLED = (
    "Copies that were already downloaded, crawled or archived cannot be recalled. Neither can an "
    "email that announced an Update. No file is deleted, and staff can still read the rows."
)


def iterate_problems(
    remaining: Sequence[RecordResult], check: PublicCheck | None, *, live: bool
) -> Iterator[str]:
    """Yield a sentence for each reason why the takedown is not complete."""
    if unwritten := [
        result for result in remaining if live and Finding.TAKEDOWN in result.findings
    ]:
        yield f"Not written: {format_kind_counts(result.kind for result in unwritten)}."
    for condition, text in (
        (
            Condition.PUBLISHED_IN_EAGLE,
            "Eagle still publishes {}, and its next push will show {} again.",
        ),
        (
            Condition.MAYBE_PUBLISHED_IN_EAGLE,
            "Eagle may not have unpublished {} itself, so a push can show {} again.",
        ),
    ):
        if results := [r for r in remaining if r.findings.get(Finding.REOPENABLE) is condition]:
            yield text.format(
                format_records([(r.kind, r.key) for r in results]), "them" if results[1:] else "it"
            )
    if check is None:
        return
    served = select_records(check, PublicAnswer.SERVED, PublicRoute.RECORD, PublicRoute.FILE)
    if served:
        yield f"The public site {'still ' * live}serves {format_records(served)}."
    listed = select_records(check, PublicAnswer.SERVED, PublicRoute.SEARCH)
    if listed := list(set(listed).difference(served)):
        yield f"Search still lists {format_records(listed)}, until its indexer's next pass."
    if unknown := select_records(check, PublicAnswer.UNKNOWN):
        reason = next(probe.reason for probe in check.probes if probe.reason)
        yield f"It is unknown whether the public site serves {format_records(unknown)}: {reason}."


def format_records(records: Sequence[tuple[Kind, str]]) -> str:
    if len(records) == 1:
        return f"{records[0][0].noun} {records[0][1]}"
    return format_kind_counts(kind for kind, _ in records)


def describe_writes(written: Sequence[RecordResult], *, live: bool) -> str:
    verbs = {Action.HIDE: ("would hide", "hid"), Action.HOLD: ("would hold", "held")}
    clauses = [
        f"{texts[live]} {format_kind_counts(result.kind for result in results)}"
        for action, texts in verbs.items()
        if (results := [result for result in written if result.action is action])
    ]
    if not clauses:
        return "It wrote nothing." if live else "There is nothing to write."
    return f"It {', and '.join(clauses)}."


def format_purge_command(rows: Iterable[tuple[Kind, Row]]) -> str | None:
    """Return the command that purges the edge's copies of the documents, if there are any."""
    row_ids = list(
        dict.fromkeys(quote(row["id"], safe="") for kind, row in rows if kind is DOCUMENTS)
    )
    if not row_ids:
        return None
    paths = [f"{PURGE_PATH}/{row_id}{suffix}" for row_id in row_ids for suffix in ("", "/*")]
    paths = (
        [*paths, f"{PURGE_PATH}/recent-uploads"]
        if len(row_ids) <= MAX_PURGED_DOCUMENTS
        else [f"{PURGE_PATH}/*"]
    )
    options = "--resource-group GROUP --profile-name PROFILE --endpoint-name ENDPOINT"
    return f"az afd endpoint purge {options} --content-paths {shlex.join(paths)}"


def build_incident_view(
    kind: Kind, pair: RecordPair, exposure: Exposure, purge_command: str | None
) -> View:
    dates = (row.get(field) for row in pair.rows for field in ("datePosted", "dateAdded"))
    added_at = next(filter(None, map(parse_timestamp, dates)), None)
    since = f" The {kind.noun} is dated {added_at:%Y-%m-%d}." if added_at else ""
    elements: list[ViewElement] = [
        "The public could read it for as long as Eagle published it, which no run records."
        f"{since} After that, by the stored runs:",
        CodeBlock("\n".join(format_exposure(exposure))),
    ]
    if purge_command:
        elements += [
            f"A file that was just opened stays cached for about {CACHE_MINUTES} minutes, and the "
            "edge can keep a document's details for days. Purge these paths:",
            CodeBlock(purge_command),
        ]
    return View(*elements, _NOT_RECALLED)
