"""The `Source` over Eagle's MongoDB: the records and fields that eagle-api would publish."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, filterfalse

from bson import ObjectId

from opslib.common.clock import Clock
from opslib.common.concurrency import prefetch_items
from opslib.eagle.mongo.bson_json import convert_to_json
from opslib.eagle.mongo.public_fields import (
    PROJECT_REFERENCES,
    build_record,
    flatten_project,
    get_projection,
)
from opslib.eagle.mongo.repository import (
    MongoRepository,
    Projection,
    build_id_filter,
    get_hashable_id,
    get_record_key,
)
from opslib.eagle.mongo.visibility import (
    VISIBILITY_FIELDS,
    hides_children,
    is_deleted,
    is_published,
)
from opslib.eagle.source import (
    RecordBatch,
    SourceInfo,
    SourceUsage,
    normalize_keys,
    scan_image_ids,
)
from opslib.model.findings import AbsenceReason
from opslib.model.kinds import COMMENTS, DOCUMENTS, LISTS, ORGANIZATIONS, PERIODS, PROJECTS, Kind
from opslib.model.values import Record
from opslib.rules.images import is_update_image
from opslib.settings import MongoSettings

MAX_FILTER_PARENTS = 200
"""Above this many parents, filter on the client: every page's query would repeat the list."""

type _OpenParents = dict[object, bool]
"""For one read: whether each parent that it has looked up lets the public see its children."""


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
        images: list[Record] = []
        for documents in self._scan_published(kind, get_projection(kind), parent_ids):
            if kind is DOCUMENTS:
                images += filter(is_update_image, documents)
            yield RecordBatch(self._build_records(kind, _select_listed(kind, documents)))
        if images:
            image_ids = scan_image_ids(self)
            named_images = [image for image in images if get_record_key(image) in image_ids]
            yield RecordBatch(self._build_records(kind, named_images))
        if parent_ids:
            yield RecordBatch(completed_parents=sorted(parent_ids))

    def get_records(
        self, kind: Kind, parent_hints: Mapping[str, Collection[str]]
    ) -> Iterator[RecordBatch]:
        hinted_ids = normalize_keys({key for keys in parent_hints.values() for key in keys})
        open_parents: _OpenParents = {}
        for page in self._get_documents(kind, normalize_keys(parent_hints), get_projection(kind)):
            documents = self._select_published(kind, page, open_parents)
            if kind is COMMENTS:
                documents = self._select_by_period(documents, hinted_ids)
            yield RecordBatch(self._build_records(kind, documents))

    def count_records(self, kind: Kind) -> int:
        parent_ids = self._list_period_ids() if kind is COMMENTS else None
        pages = self._scan_published(kind, VISIBILITY_FIELDS, parent_ids)
        return sum(len(_select_listed(kind, page)) for page in pages)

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
            published = self._select_published(kind, page, {})
            if kind is COMMENTS:
                published = self._select_by_period(published, set())
            published_ids = set(map(get_record_key, published))
            now = self._repository.get_server_time()
            for document in page:
                key = get_record_key(document)
                has_new_parent = hints.get(key) and kind.get_parent_key(document) not in hints[key]
                if is_deleted(kind, document):
                    continue
                if not is_published(kind, document, now):
                    reasons[key] = AbsenceReason.UNPUBLISHED
                elif key in published_ids or has_new_parent:
                    reasons[key] = AbsenceReason.MOVED
                else:
                    del reasons[key]
        return {key: reasons[key.lower()] for key in keys if key.lower() in reasons}

    def get_clock_offset(self) -> float:
        return (self._repository.get_server_time() - self._clock.now()).total_seconds()

    def verify_identity(self) -> None:
        self._repository.verify_identity()

    def close(self) -> None:
        self._repository.close()

    def _scan_published(
        self, kind: Kind, projection: Projection, parent_ids: set[str] | None
    ) -> Iterator[list[Record]]:
        self._check_ready()
        query: Record = {}
        open_parents: _OpenParents = {}
        if parent_ids is not None and len(parent_ids) <= MAX_FILTER_PARENTS:
            query[kind.parent_field] = build_id_filter(parent_ids)
        pages = self._repository.scan_pages(_get_schema_name(kind), query, projection)
        for page in prefetch_items(pages):
            self._clock.raise_if_cancelled()
            if parent_ids is not None:
                page = [d for d in page if kind.get_parent_key(d) in parent_ids]
            yield self._select_published(kind, page, open_parents)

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

    def _select_published(
        self, kind: Kind, page: list[Record], open_parents: _OpenParents
    ) -> list[Record]:
        """Apply each record's own rules, and then the parent gate."""
        now = self._repository.get_server_time()
        documents = [document for document in page if is_published(kind, document, now)]
        return self._apply_parent_gate(kind, documents, open_parents) if kind.parents else documents

    def _apply_parent_gate(
        self, kind: Kind, documents: list[Record], open_parents: _OpenParents
    ) -> list[Record]:
        """A comment needs a readable period. Another child is hidden only by a private parent."""
        references = [_get_parent_ids(kind, document) for document in documents]
        new_ids = set(chain.from_iterable(references)).difference(open_parents)
        new_references = (ObjectId(key) if isinstance(key, bytes) else key for key in new_ids)
        parents = self._get_targets(kind.parents, VISIBILITY_FIELDS, new_references).values()
        readable = list(filterfalse(hides_children, parents))
        if kind is COMMENTS:
            readable = self._apply_parent_gate(PERIODS, readable, {})
        open_parents.update(dict.fromkeys(new_ids, kind is not COMMENTS))
        open_parents.update((get_hashable_id(parent["_id"]), False) for parent in parents)
        open_parents.update((get_hashable_id(parent["_id"]), True) for parent in readable)
        return [
            d
            for d, ids in zip(documents, references, strict=True)
            if all(map(open_parents.get, ids))
        ]

    def _get_targets(
        self, kinds: Iterable[Kind], projection: Projection, references: Iterable[object]
    ) -> dict[object, Record]:
        """Return the referenced records of `kinds`, by BSON id: text does not equal an ObjectId."""
        unique_ids = {value for value in references if isinstance(value, ObjectId | str)}
        query = {"_schemaName": {"$in": list(map(_get_schema_name, kinds))}}
        pages = self._repository.get_pages(query, projection, normalize_keys(map(str, unique_ids)))
        return {target["_id"]: target for page in pages for target in page}

    def _select_by_period(self, comments: list[Record], hinted_ids: set[str]) -> list[Record]:
        """Keep the comments whose period is in `hinted_ids` or is published."""
        other_ids = normalize_keys({COMMENTS.get_parent_key(c) for c in comments}) - hinted_ids
        allowed_ids = hinted_ids | {
            get_record_key(period)
            for page in self._get_documents(PERIODS, other_ids, VISIBILITY_FIELDS)
            for period in self._select_published(PERIODS, page, {})
        }
        return [c for c in comments if COMMENTS.get_parent_key(c) in allowed_ids]

    def _build_records(self, kind: Kind, documents: list[Record]) -> list[Record]:
        if kind is not PROJECTS:
            return [build_record(kind, document) for document in documents]
        projects = list(map(flatten_project, documents))
        references = [
            (project, field, project.pop(field, None))
            for project in projects
            for field in PROJECT_REFERENCES
        ]
        # Search embeds a target whole and published or not, even an organization's address.
        target_ids = (target_id for _, _, target_id in references)
        targets = self._get_targets((LISTS, ORGANIZATIONS), get_projection(LISTS), target_ids)
        for project, field, target_id in references:
            if isinstance(target_id, ObjectId) and target_id in targets:
                project[field] = targets[target_id]
        return list(map(convert_to_json, projects))


def _get_schema_name(kind: Kind) -> str:
    return kind.dataset or "Comment"


def _select_listed(kind: Kind, documents: list[Record]) -> list[Record]:
    """Return the published `documents` that search lists, which are all but Update images."""
    return list(filterfalse(is_update_image, documents)) if kind is DOCUMENTS else documents


def _get_parent_ids(kind: Kind, document: Record) -> list[object]:
    """The gate on a project is a MongoDB filter, so it also matches each element of an array."""
    value = document.get(kind.parent_field)
    if isinstance(value, ObjectId):
        return [value.binary]
    if kind is COMMENTS:
        return [None]
    return list(map(get_hashable_id, value if isinstance(value, list) else [value]))
