"""Finds a record by its name, among the names that are public in Eagle or in the mirror."""

import re
import unicodedata
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from opslib.eagle.source import Source
from opslib.errors import UsageError
from opslib.model.kinds import DOCUMENTS, LISTS, ORGANIZATIONS, ROOT_KINDS, UPDATES, Kind
from opslib.model.values import Record, Row
from opslib.report.text import format_name
from opslib.rules.masking import get_display_name
from opslib.rules.parents import get_published_record
from opslib.sync.engine import SyncEngine

MAX_LISTED_CANDIDATES = 15

_SEARCH_TIERS = (ROOT_KINDS, (ORGANIZATIONS, LISTS, UPDATES, DOCUMENTS))
"""The second tier, which has every document, is read only if nothing in the first matches."""
_ROW_FIELDS = ("read", "sealedAt", "levelHeldAt", "status", "publishDate")


class Candidate(NamedTuple):
    kind: Kind
    key: str
    name: str


class AmbiguousNameError(UsageError):
    def __init__(self, query: str, candidates: list[Candidate]) -> None:
        lines = [
            f"  {key}  {kind.noun}: {format_name(name)}"
            for kind, key, name in candidates[:MAX_LISTED_CANDIDATES]
        ]
        if (omitted_count := len(candidates) - len(lines)) > 0:
            lines.append(f"  and {omitted_count:,} more")
        heading = f'{len(candidates):,} records match "{query}". Give one id, or more of the name:'
        super().__init__("\n".join([heading, *lines]))


def find_key_by_name(query: str, engine: SyncEngine, source: Source) -> str:
    """Return the key of the one record whose name equals `query`, or else has all its words.

    Raises UsageError if no record matches, or if several do.
    """
    query_words = _split_words(query)

    def matches_query(name: object) -> bool:
        text = " ".join(_split_words(str(name or "")))
        return all(word in text for word in query_words)

    for root_kind in ROOT_KINDS:
        engine.index_kind(root_kind)
    now = engine.clock.now()
    for kinds in _SEARCH_TIERS:
        matches: dict[str, list[Candidate]] = {}
        for kind in kinds:
            for key, record, rows in _iterate_records(kind, engine, source, now):
                names = (side.get(kind.title_field) for side in (record or {}, *rows))
                public_names = (
                    _list_public_names(kind, record, rows, now)
                    if any(map(matches_query, names))
                    else []
                )
                for name in filter(matches_query, public_names):
                    matches.setdefault(key, []).append(Candidate(kind, key, name))
        exact_matches = {
            key: exact
            for key, key_matches in matches.items()
            if (exact := [c for c in key_matches if _split_words(c.name) == query_words])
        }
        candidates = [key_matches[0] for key_matches in (exact_matches or matches).values()]
        if len(candidates) == 1:
            return candidates[0].key
        if candidates:
            raise AmbiguousNameError(query, sorted(candidates, key=lambda c: (c.name, c.key)))
    raise UsageError(
        f'No public record has a name like "{query}", and it is not an id: an Eagle id has 24 hex '
        "digits. A comment, a period, or a record that neither side shows needs its id."
    )


def _iterate_records(
    kind: Kind, engine: SyncEngine, source: Source, now: datetime
) -> Iterator[tuple[str, Record | None, list[Row]]]:
    """Yield each key with its published record, if any, and a projection of its rows."""
    rows_by_key: dict[str, list[Row]] = {}
    fields = [*_ROW_FIELDS, kind.title_field]
    for row in engine.row_reader.scan_rows(kind, fields=fields):
        rows_by_key.setdefault(kind.get_key(row), []).append(row)
    for batch in source.scan_records(kind):
        for record in batch.records:
            resolution = engine.parent_index.resolve_parent(kind, record)
            if get_published_record(kind, record, resolution, now):
                yield record["_id"], record, rows_by_key.pop(record["_id"], [])
    yield from ((key, None, rows) for key, rows in rows_by_key.items())


def _list_public_names(
    kind: Kind, record: Record | None, rows: list[Row], now: datetime
) -> list[str]:
    """Return the whole name on each side that may appear in a run file, Eagle's first."""
    sides = [row for row in rows if kind.is_public(row, now)]
    if record and get_display_name(kind, record, rows, now):
        sides.insert(0, record)
    return [str(side.get(kind.title_field) or "") for side in sides]


def _split_words(text: str) -> list[str]:
    """Return the words of `text`, without case, accents or punctuation."""
    if not text.isascii():
        decomposed = unicodedata.normalize("NFKD", text)
        text = "".join(char for char in decomposed if not unicodedata.combining(char))
    return re.findall(r"[^\W_]+", text.casefold())
