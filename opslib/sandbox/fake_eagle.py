"""A fake of eagle-api's anonymous reads, as of January or October 2026."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, override

from flask import Flask, Response, abort, request

from opslib.common.json import encode_json
from opslib.model.values import Record, is_object_id
from opslib.sandbox import eagle_responses as responses
from opslib.sandbox.eagle_responses import CHILD_DATASETS, ApiVersion
from opslib.sandbox.rate_limit import FixedWindowLimiter
from opslib.sandbox.record_collection import RecordCollection

DATASETS = ("Project", "ProjectNotification", "Organization", "List", *CHILD_DATASETS)
OCTOBER_MAX_PAGE_SIZES = dict.fromkeys(DATASETS, 1000) | {"Document": 100, "Comment": 500}
OCTOBER_MAX_PERIODS = 20  # above this, its query parser no longer builds a list
OCTOBER_UNPAGED_COMMENTS = 1000

_NUMERIC_ID = re.compile(r"\d+([eE]\d+)?")

type _Filters = tuple[tuple[str, frozenset[str]], ...]


def create_app(
    collection: RecordCollection,
    *,
    api_version: ApiVersion = "october",
    limiter: FixedWindowLimiter | None = None,
    latency: float = 0.0,
    is_snapshot: bool = False,
) -> Flask:
    """Serve `collection` under /api/public, adding `latency` seconds to every response.

    With `is_snapshot`, the records are already published results, and are returned unchanged.
    """
    app = Flask(__name__)
    api = (_SnapshotEagleApi if is_snapshot else _FakeEagleApi)(collection, api_version)
    for path in ("/api/public/search", "/api/search"):
        app.add_url_rule(path, path, api.handle_search)
    app.add_url_rule("/api/public/comment", "comment", api.handle_comments)
    app.register_error_handler(400, lambda _: (_build_response({}), 400))
    if limiter:
        limiter.attach(app)
    app.before_request(collection.refresh_records)

    @app.after_request
    def finalize_response(response: Response) -> Response:
        time.sleep(latency)
        response.headers["Cache-Control"] = f"max-age={60 if api_version == 'october' else 4}"
        return response

    return app


@dataclass(frozen=True)
class _Query:
    """The cache key of a result set, which all its pages share."""

    schema: str
    filters: _Filters = ()
    sort_keys: tuple[str, ...] = ()


class _FakeEagleApi:
    def __init__(self, collection: RecordCollection, api_version: ApiVersion) -> None:
        self._collection = collection
        self._api_version = api_version
        self._is_october = api_version == "october"

    def handle_search(self) -> Response:
        if request.method == "HEAD":
            abort(405)
        dataset = request.args.get("dataset", "")
        if dataset == "Item":
            record = self._collection.get_record(request.args.get("_id", "").lower())
            return _build_response([record] if record and self._is_public(record) else [])
        if dataset not in DATASETS:
            abort(400)
        if self._is_october and dataset == "List":
            page = matches = self._run_query(_Query("List", sort_keys=("+listOrder", "+name")))
            has_total = True
        else:
            sort_keys = _get_sort_keys() + (("+_id",) if self._is_october else ())
            matches = self._run_query(_Query(dataset, _get_search_filters(dataset), sort_keys))
            if self._is_october and dataset == "RecentActivity":
                matches = self._select_live(matches)  # depends on the time, so it is not cached
            page = self._get_page(matches, dataset, default_size=25)
            has_total = bool(page if dataset == "Document" else matches)
        results = [self._build_result(record, total=len(matches)) for record in page]
        meta = [{"searchResultsTotal": len(matches)}] if has_total else []
        return _build_response([{"searchResults": results, "meta": meta}])

    def handle_comments(self) -> Response:
        fields = responses.COMMENT_FIELDS.intersection(_split_values("fields", "|"))
        matches = self._run_query(self._build_comment_query(fields))
        page = self._get_comment_page(matches)
        results = page and [responses.build_comment_result(record, fields) for record in page]
        if request.method == "HEAD" or request.args.get("count") == "true":
            response = _build_response(results if matches else [])
            response.headers["x-total-count"] = str(len(matches))
            return response
        envelope = {"_id": None, "total_items": len(matches), "results": results}
        return _build_response([envelope] if matches else [])

    def _is_public(self, record: Record) -> bool:
        return responses.is_public(record, self._api_version)

    def _select_live(self, updates: list[Record]) -> list[Record]:
        now = datetime.now(UTC).isoformat()
        return [update for update in updates if responses.is_live(update, now)]

    def _get_private_parent_ids(self) -> frozenset[str]:
        return self._collection.get_view(
            "private parents", lambda: responses.find_private_parent_ids(self._collection)
        )

    def _build_result(self, record: Record, *, total: int) -> Record:
        collection, schema = self._collection, record["_schemaName"]
        if schema == "Project" and request.args.get("projectLegislation") == "all":
            return responses.build_nested_project(collection, record, self._api_version)
        result = responses.build_search_result(collection, record, self._api_version, total=total)
        if schema in CHILD_DATASETS and request.args.get("populate") == "true":
            return responses.populate_parent(collection, result)
        return result

    def _build_comment_query(self, fields: frozenset[str]) -> _Query:
        is_head = request.method == "HEAD"
        periods = _split_values("period", "|") if is_head else _get_values("period")
        is_over_limit = self._is_october and not is_head and len(periods) > OCTOBER_MAX_PERIODS
        filters = (("period", frozenset(() if is_over_limit else periods)),) if periods else ()
        # The server sorts after projecting, so it cannot sort on a field that is not requested.
        sort_keys = tuple(key for key in _get_sort_keys() if key[1:] in fields | {"_id"})
        tiebreak = ("+_id",) if self._is_october and _get_sort_keys() else ()
        return _Query("Comment", filters, sort_keys + tiebreak)

    def _get_comment_page(self, matches: list[Record]) -> list[Record] | None:
        if "pageNum" in request.args:
            return self._get_page(matches, "Comment", default_size=25 if self._is_october else 100)
        return matches[:OCTOBER_UNPAGED_COMMENTS] if self._is_october else None

    def _get_page(self, matches: list[Record], schema: str, *, default_size: int) -> list[Record]:
        page_number = request.args.get("pageNum", 0, type=int)
        page_size = request.args.get("pageSize", default_size, type=int)
        if page_number < 0 or page_size < 1:
            abort(400)
        if self._is_october:
            page_size = min(page_size, OCTOBER_MAX_PAGE_SIZES[schema])
        return matches[page_number * page_size : (page_number + 1) * page_size]

    def _run_query(self, query: _Query) -> list[Record]:
        return self._collection.get_view(
            (type(self).__name__, self._api_version, query),
            lambda: _sort_records(self._match_records(query), query.sort_keys),
        )

    def _match_records(self, query: _Query) -> list[Record]:
        if query.filters:
            records = self._collection.find_records(query.schema, *query.filters[0])
        else:
            records = self._collection.list_records(query.schema)
        for field, ids in query.filters[1:]:
            records = [r for r in records if type(r.get(field)) is str and r[field] in ids]
        if self._is_october and query.schema in CHILD_DATASETS:
            private_ids = self._get_private_parent_ids()
            records = [r for r in records if str(r.get("project")).lower() not in private_ids]
        return [record for record in records if self._is_public(record)]


class _SnapshotEagleApi(_FakeEagleApi):
    """The real source already applied its visibility rules, which may be another version's."""

    @override
    def _is_public(self, record: Record) -> bool:
        return True

    @override
    def _select_live(self, updates: list[Record]) -> list[Record]:
        return updates

    @override
    def _get_private_parent_ids(self) -> frozenset[str]:
        return frozenset()

    @override
    def _build_result(self, record: Record, *, total: int) -> Record:
        if record["_schemaName"] == "Project":  # search results for projects have no schema name
            return {field: value for field, value in record.items() if field != "_schemaName"}
        return record


def _get_search_filters(dataset: str) -> _Filters:
    """Only `_id` and `project` are filterable. Any other `and[...]` matches nothing."""
    filters = []
    for name in filter(lambda name: name.startswith("and["), request.args):
        field = name.removeprefix("and[").removesuffix("]")
        values = _get_values(name) if field in ("_id", "project") else []
        if field == "_id":  # the server converts an id that parses as a number
            values = [value for value in values if not _NUMERIC_ID.fullmatch(value)]
        filters.append((field, frozenset(values)))
    if dataset in CHILD_DATASETS and (parent_ids := _get_values("project")):
        if not all(map(is_object_id, parent_ids)):
            abort(400)
        filters.append(("project", frozenset(parent_ids)))
    return tuple(filters)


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


def _get_sort_keys() -> tuple[str, ...]:
    return tuple(_split_values("sortBy", ","))


def _get_values(name: str) -> list[str]:
    return [value for value in request.args.getlist(name) if value]


def _split_values(name: str, separator: str) -> list[str]:
    return [part for value in _get_values(name) for part in value.split(separator) if part]


def _build_response(body: object) -> Response:
    return Response(encode_json(body), mimetype="application/json")
