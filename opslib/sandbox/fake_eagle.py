"""A fake of eagle-api's anonymous routes as of December 2026, for the queries that opslib sends."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, override

from flask import Flask, Response, abort, request

from opslib.common.json import encode_json
from opslib.model.values import Record, coerce_list, is_object_id
from opslib.sandbox import eagle_responses as responses
from opslib.sandbox.eagle_responses import CHILD_DATASETS
from opslib.sandbox.rate_limit import FixedWindowLimiter
from opslib.sandbox.record_collection import RecordCollection

DATASETS = ("Project", "ProjectNotification", "Organization", "List", *CHILD_DATASETS)
DEFAULT_PAGE_SIZE = 25
MAX_PAGE_SIZES = dict.fromkeys(DATASETS, 1000) | {"Document": 100, "Comment": 500}
MAX_REPEATED_VALUES = 20  # above this, the server's query parser no longer builds a list

_NUMERIC_ID = re.compile(r"\d+([eE]\d+)?")

type Filters = tuple[tuple[str, frozenset[str]], ...]


def create_app(
    collection: RecordCollection,
    *,
    limiter: FixedWindowLimiter | None = None,
    is_snapshot: bool = False,
) -> Flask:
    """Serve `collection` under /api/public.

    With `is_snapshot`, the records are already published results, and are returned unchanged.
    """
    return (_SnapshotEagleApi if is_snapshot else FakeEagleApi)(collection).create_app(limiter)


class Query(NamedTuple):
    """The cache key of a result set, which all its pages share."""

    schema: str
    filters: Filters = ()
    sort_keys: tuple[str, ...] = ()


class FakeEagleApi:
    comment_fields = responses.COMMENT_FIELDS
    cache_seconds = 60

    def __init__(self, collection: RecordCollection) -> None:
        self.collection = collection

    def create_app(self, limiter: FixedWindowLimiter | None = None) -> Flask:
        app = Flask(__name__)
        app.get("/api/public/search")(self.handle_search)
        app.get("/api/public/comment")(self.handle_comments)
        app.get("/api/public/document")(self.handle_documents)
        app.register_error_handler(400, lambda _: (build_response({}), 400))
        if limiter:
            limiter.attach(app)
        app.before_request(self.collection.refresh_records)

        @app.after_request
        def add_cache_header(response: Response) -> Response:
            response.headers["Cache-Control"] = f"max-age={self.cache_seconds}"
            return response

        return app

    def handle_search(self) -> Response:
        dataset = request.args.get("dataset", "")
        if dataset == "Item":
            record = self.collection.get_record(request.args.get("_id", "").lower())
            if record and self.is_served_by_id(record, request.args.get("_schemaName")):
                return build_response([self.build_item(record)])
            return build_response([])
        if dataset not in DATASETS:
            abort(400)
        page, total = self.search_dataset(dataset)
        results = [self.build_result(record, total) for record in page]
        has_total = dataset == "List" or (page if dataset == "Document" else total)
        meta = [{"searchResultsTotal": total}] if has_total else []
        return build_response([{"searchResults": results, "meta": meta}])

    def handle_comments(self) -> Response:
        """Answer as the server does with `count=true`."""
        fields = self.comment_fields.intersection(split_values("fields", "|"))
        periods = self.get_filter_values("period")
        filters = (("period", periods),) if "period" in request.args else ()
        # The server sorts after projecting, so it cannot sort on a field that is not requested.
        sort_keys = tuple(key for key in self.get_sort_keys() if key[1:] in fields | {"_id"})
        matches = self.run_query(Query("Comment", filters, sort_keys))
        page = self.get_page(matches, "Comment")
        response = build_response([self.build_comment(comment, fields) for comment in page])
        response.headers["x-total-count"] = str(len(matches))
        return response

    def handle_documents(self) -> Response:
        """Answer `docIds`. Unlike search, this route includes Update images."""
        fields = split_values("fields", "|")
        documents = self.collection.find_records("Document", "_id", split_values("docIds", "|"))
        served = (record for record in documents if self.is_served_by_id(record, "Document"))
        return build_response([responses.select_requested_fields(r, fields) for r in served])

    def search_dataset(self, dataset: str) -> tuple[list[Record], int]:
        """Return the requested page and the total. List ignores filters, sorting and paging."""
        if dataset == "List":
            items = self.run_query(Query("List", sort_keys=("+listOrder", "+name")))
            return items, len(items)
        matches = self.run_query(Query(dataset, self.get_filters(dataset), self.get_sort_keys()))
        if dataset == "RecentActivity":  # depends on the time, so it is not cached
            matches = list(filter(self.is_update_published, matches))
        return self.get_page(matches, dataset), len(matches)

    def is_listed(self, record: Record) -> bool:
        return (
            responses.is_public(record)
            and not responses.is_update_image(record)
            and self.passes_parent_gate(record)
        )

    def is_served_by_id(self, record: Record, schema: str | None) -> bool:
        """A lookup by id ignores `isDeleted`, and has no collation, so letter case matters."""
        if record["_schemaName"] != schema or "public" not in coerce_list(record.get("read")):
            return False
        if schema == "RecentActivity" and not (
            self.is_update_published(record) and record.get("status") in (None, "published")
        ):
            return False
        return self.passes_parent_gate(record)

    def passes_parent_gate(self, record: Record) -> bool:
        return responses.passes_parent_gate(self.collection, record)

    def is_update_published(self, update: Record) -> bool:
        return responses.is_update_published(update, datetime.now(UTC).isoformat())

    def build_result(self, record: Record, total: int) -> Record:
        return responses.build_search_result(self.collection, record, total=total)

    def build_item(self, record: Record) -> Record:
        return responses.build_item_result(record)

    def build_comment(self, comment: Record, fields: frozenset[str]) -> Record:
        return responses.build_comment_result(comment, fields)

    def get_filters(self, dataset: str) -> Filters:
        filters = []
        if "and[_id]" in request.args:  # the server converts an id that parses as a number
            ids = self.get_filter_values("and[_id]")
            filters.append(("_id", ids - set(filter(_NUMERIC_ID.fullmatch, ids))))
        if dataset in CHILD_DATASETS and (parent_ids := self.get_filter_values("project")):
            if not all(map(is_object_id, parent_ids)):
                abort(400)
            filters.append(("project", parent_ids))
        return tuple(filters)

    def get_filter_values(self, name: str) -> frozenset[str]:
        values = request.args.getlist(name)
        return frozenset(values if len(values) <= MAX_REPEATED_VALUES else ())

    def get_sort_keys(self) -> tuple[str, ...]:
        return (*split_values("sortBy", ","), "+_id")

    def get_page(self, matches: list[Record], schema: str) -> list[Record]:
        return select_page(matches, DEFAULT_PAGE_SIZE, max_size=MAX_PAGE_SIZES[schema])

    def run_query(self, query: Query) -> list[Record]:
        return self.collection.get_view(
            (type(self).__name__, query),
            lambda: _sort_records(self._match_records(query), query.sort_keys),
        )

    def _match_records(self, query: Query) -> list[Record]:
        if query.filters:
            records = self.collection.find_records(query.schema, *query.filters[0])
        else:
            records = self.collection.list_records(query.schema)
        for field, ids in query.filters[1:]:
            records = [r for r in records if type(r.get(field)) is str and r[field] in ids]
        return list(filter(self.is_listed, records))


class _SnapshotEagleApi(FakeEagleApi):
    """The real source already applied its visibility rules, which may be another version's."""

    @override
    def is_listed(self, record: Record) -> bool:
        return True

    @override
    def is_served_by_id(self, record: Record, schema: str | None) -> bool:
        return bool(record["_schemaName"] == schema)

    @override
    def is_update_published(self, update: Record) -> bool:
        return True

    @override
    def build_result(self, record: Record, total: int) -> Record:
        if record["_schemaName"] == "Project":  # search results for projects have no schema name
            return responses.omit_fields(record, ("_schemaName",))
        return record


def select_page(matches: list[Record], default_size: int, *, max_size: int) -> list[Record]:
    """Return the page that the request's `pageNum` and `pageSize` select."""
    page_number = request.args.get("pageNum", 0, type=int)
    page_size = min(request.args.get("pageSize", default_size, type=int), max_size)
    if page_number < 0 or page_size < 1:
        abort(400)
    return matches[page_number * page_size : (page_number + 1) * page_size]


def split_values(name: str, separator: str) -> list[str]:
    """Return the parts of every value of the request's parameter `name`."""
    return [part for value in request.args.getlist(name) for part in value.split(separator) if part]


def build_response(body: object) -> Response:
    return Response(encode_json(body), mimetype="application/json")


def _sort_records(records: list[Record], sort_keys: Sequence[str]) -> list[Record]:
    """A key's first character is always read as its direction, so `_id` sorts on `id`."""
    for key in reversed(dict.fromkeys(sort_keys)):
        _sort_by_field(records, key[1:], descending=key[0] == "-")
    return records


def _sort_by_field(records: list[Record], field: str, *, descending: bool) -> None:
    def get_rank(record: Record) -> tuple[int, Any]:  # as MongoDB: null, numbers, then text
        value = record.get(field)
        if value is None:
            return 0, 0
        return (1, value) if isinstance(value, int | float) else (2, str(value))

    records.sort(key=get_rank, reverse=descending)
