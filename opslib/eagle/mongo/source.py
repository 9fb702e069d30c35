"""The `Source` over Eagle's MongoDB: the records and fields that eagle-api would publish."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

from opslib.common.clock import Clock
from opslib.common.concurrency import prefetch_items
from opslib.eagle.mongo.bson_json import convert_to_json
from opslib.eagle.mongo.repository import (
    MongoRepository,
    Projection,
    build_id_filter,
    get_record_key,
)
from opslib.eagle.mongo.visibility import (
    VISIBILITY_FIELDS,
    hides_children,
    is_deleted,
    is_published,
)
from opslib.eagle.source import (
    COMMENT_FIELDS,
    WITHHELD_FIELDS,
    RecordBatch,
    SourceInfo,
    SourceUsage,
    normalize_keys,
    remove_anonymous_author,
)
from opslib.model.findings import AbsenceReason
from opslib.model.kinds import COMMENTS, DOCUMENTS, LISTS, PERIODS, PROJECTS, ROOT_KINDS, Kind
from opslib.model.values import Record
from opslib.settings import MongoSettings

MAX_FILTER_PARENTS = 200
"""Above this many parents, filter on the client: every page's query would repeat the list."""

_PROJECT_FIELDS = ("_id", "read", "pins", "pinsRead", "projectCAC")
_PROJECT_REFERENCES = ("proponent", "currentPhaseName", "eacDecision", "CEAAInvolvement")
_DEFAULT_LEGISLATION = "legislation_2002"


class MongoSource:
    def __init__(self, settings: MongoSettings, clock: Clock) -> None:
        self._repository = MongoRepository(settings)
        self._clock = clock

    @cached_property
    def info(self) -> SourceInfo:
        return SourceInfo("mongodb", self._repository.get_identity(), recent_push_seconds=0)

    @property
    def usage(self) -> SourceUsage:
        return SourceUsage(self._repository.request_count)

    def scan_records(
        self, kind: Kind, *, parent_keys: Collection[str] | None = None
    ) -> Iterator[RecordBatch]:
        if kind is COMMENTS and parent_keys is None:
            parent_keys = self._list_period_ids()
        parent_ids = None if parent_keys is None else normalize_keys(parent_keys)
        for documents in self._scan_published(kind, _get_projection(kind), parent_ids):
            yield RecordBatch(self._build_records(kind, documents))
        if parent_ids:
            yield RecordBatch(completed_parents=sorted(parent_ids))

    def get_records(
        self, kind: Kind, parent_hints: Mapping[str, Collection[str]]
    ) -> Iterator[RecordBatch]:
        hinted_ids = normalize_keys(key for keys in parent_hints.values() for key in keys)
        for page in self._get_documents(kind, normalize_keys(parent_hints), _get_projection(kind)):
            documents = self._select_published(kind, page)
            if kind is COMMENTS:
                documents = self._select_by_period(documents, hinted_ids)
            yield RecordBatch(self._build_records(kind, documents))

    def count_records(self, kind: Kind) -> int:
        parent_ids = self._list_period_ids() if kind is COMMENTS else None
        return sum(map(len, self._scan_published(kind, VISIBILITY_FIELDS, parent_ids)))

    def get_absence_reasons(
        self,
        kind: Kind,
        keys: Collection[str],
        *,
        parent_hints: Mapping[str, Collection[str]] | None = None,
    ) -> dict[str, AbsenceReason]:
        hints = {key.lower(): normalize_keys(ids) for key, ids in (parent_hints or {}).items()}
        record_ids = normalize_keys(keys)
        reasons = dict.fromkeys(record_ids, AbsenceReason.DELETED)
        for page in self._get_documents(kind, record_ids, VISIBILITY_FIELDS):
            published = self._select_published(kind, page)
            if kind is COMMENTS:
                published = self._select_by_period(published, set())
            published_ids = set(map(get_record_key, published))
            now = self._repository.get_server_time()
            for document in page:
                key = get_record_key(document)
                has_moved = key in published_ids or (
                    hints.get(key)
                    and kind.get_parent_key(document) not in hints[key]
                    and is_published(kind, document, now)
                )
                if not is_deleted(kind, document):
                    reasons[key] = AbsenceReason.MOVED if has_moved else AbsenceReason.UNPUBLISHED
        return {key: reasons[key.lower()] for key in keys if key.lower() in reasons}

    def get_clock_offset(self) -> float:
        return (self._repository.get_server_time() - self._clock.now()).total_seconds()

    def close(self) -> None:
        self._repository.close()

    def _scan_published(
        self, kind: Kind, projection: Projection, parent_ids: set[str] | None
    ) -> Iterator[list[Record]]:
        self._check_ready()
        query: Record = {"_schemaName": _get_schema_name(kind)}
        if parent_ids is not None and len(parent_ids) <= MAX_FILTER_PARENTS:
            query[kind.parent_field] = build_id_filter(parent_ids)
        for page in prefetch_items(self._repository.scan_pages(query, projection)):
            self._clock.raise_if_cancelled()
            if parent_ids is not None:
                page = [d for d in page if kind.get_parent_key(d) in parent_ids]
            yield self._select_published(kind, page)

    def _get_documents(
        self, kind: Kind, record_ids: Collection[str], projection: Projection
    ) -> Iterator[list[Record]]:
        self._check_ready()
        query = {"_schemaName": _get_schema_name(kind)}
        return self._repository.get_pages(query, projection, record_ids)

    def _check_ready(self) -> None:
        """Raise on a database without Eagle's collection, which would look like no records."""
        self._clock.raise_if_cancelled()
        self._repository.get_identity()

    def _list_period_ids(self) -> set[str]:
        pages = self._scan_published(PERIODS, VISIBILITY_FIELDS, None)
        return {get_record_key(period) for page in pages for period in page}

    def _select_published(self, kind: Kind, page: list[Record]) -> list[Record]:
        """Apply each record's own rules, and then the parent gate of search."""
        now = self._repository.get_server_time()
        documents = [document for document in page if is_published(kind, document, now)]
        if kind.parents != ROOT_KINDS:
            return documents
        parent_ids = [kind.get_parent_key(document) for document in documents]
        query = {"_schemaName": {"$in": [_get_schema_name(parent) for parent in ROOT_KINDS]}}
        pages = self._repository.get_pages(query, ["read"], normalize_keys(set(parent_ids)))
        hidden_ids = {get_record_key(p) for parents in pages for p in parents if hides_children(p)}
        return [d for d, key in zip(documents, parent_ids, strict=True) if key not in hidden_ids]

    def _select_by_period(self, comments: list[Record], hinted_ids: set[str]) -> list[Record]:
        """Keep the comments whose period is in `hinted_ids` or is published."""
        other_ids = normalize_keys({COMMENTS.get_parent_key(c) for c in comments}) - hinted_ids
        allowed_ids = hinted_ids | {
            get_record_key(period)
            for page in self._get_documents(PERIODS, other_ids, VISIBILITY_FIELDS)
            for period in self._select_published(PERIODS, page)
        }
        return [c for c in comments if COMMENTS.get_parent_key(c) in allowed_ids]

    def _build_records(self, kind: Kind, documents: list[Record]) -> list[Record]:
        records: list[Record] = convert_to_json(documents)
        if kind is PROJECTS:
            return self._populate_references(list(map(_flatten_project, records)))
        if kind is LISTS:
            return [_build_list_defaults() | record for record in records]
        for record in records:
            if kind is COMMENTS:
                remove_anonymous_author(record)
            elif kind is DOCUMENTS:
                record["status"] = "published"
        return records

    def _populate_references(self, projects: list[Record]) -> list[Record]:
        references = [
            (project, field)
            for project in projects
            for field in _PROJECT_REFERENCES
            if isinstance(project.get(field), str)
        ]
        target_ids = normalize_keys(project[field] for project, field in references)
        query = {"_schemaName": {"$in": ["List", "Organization"]}}
        pages = self._repository.get_pages(query, None, target_ids)
        targets = {get_record_key(target): target for page in pages for target in page}
        for project, field in references:
            project[field] = convert_to_json(targets.get(project[field]))
        return projects


def _get_schema_name(kind: Kind) -> str:
    return kind.dataset or "Comment"


def _get_projection(kind: Kind) -> Projection:
    """Staff notes and withheld fields never leave the server."""
    if kind is COMMENTS:
        return ("read", *COMMENT_FIELDS)
    return dict.fromkeys(WITHHELD_FIELDS.get(kind.name, ()), False) or None


def _flatten_project(project: Record) -> Record:
    block_name = project.get("currentLegislationYear") or _DEFAULT_LEGISLATION
    block = project.get(block_name) if isinstance(block_name, str) else None
    top_level = {field: project[field] for field in _PROJECT_FIELDS if field in project}
    return (block if isinstance(block, dict) else {}) | top_level


def _build_list_defaults() -> Record:
    """The List route returns hydrated models, which have their schema's defaults."""
    return {
        **dict.fromkeys(("name", "type", "item", "guid")),
        **dict.fromkeys(("_addedBy", "_updatedBy", "_deletedBy"), "system"),
        "legislation": 0,
        "read": [],
        "write": [],
    }
