"""Asks DEMI's public API, anonymously, whether it serves stored rows.

A hidden row, a missing route and the wrong server can all return 404. So an answer is "not served"
only if the same route serves a control row: another row that the mirror shows as public.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import StrEnum
from http import HTTPStatus
from itertools import batched, chain, islice
from operator import itemgetter
from typing import NamedTuple
from urllib.parse import quote

import httpx
from more_itertools import interleave_longest, map_reduce, seekable, take, unique_everseen

from opslib.common.clock import Clock
from opslib.common.http import create_http_client, describe_http_error
from opslib.common.json import decode_response
from opslib.common.rate_limit import HttpRateLimiter, compute_retry_delay
from opslib.demi.rows import RowReader
from opslib.errors import LimitError, OpsError
from opslib.model.kinds import (
    COMMENTS,
    DOCUMENTS,
    KINDS,
    LISTS,
    NOTIFICATIONS,
    ORGANIZATIONS,
    PERIODS,
    PROJECTS,
    UPDATES,
    Kind,
)
from opslib.model.values import Record, Row, coerce_list, coerce_object
from opslib.rules.images import is_update_image
from opslib.settings import PublicSettings

CACHE_MINUTES = 11
"""How long search, signed links and caches can outlast a hide of a project or a document."""
MAX_CHECKED_RECORDS = 500
MAX_IDS_PER_REQUEST = 100
_MIN_SAMPLE_PER_KIND = 20
_REQUEST_INTERVAL_SECONDS = 0.21
"""At most 5 requests in any second: the limiter can shorten one interval by a tenth."""
_TIMEOUT_SECONDS = 20
_MAX_RETRIES, _MAX_RETRY_DELAY_SECONDS = 2, 15
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 2, 30
_SEARCH_PAGE_SIZE = 500
_CONTROL_COUNT, _CANDIDATE_COUNT, _MAX_SCANNED_ROWS = 5, 100, 5000
_CONTROL_FIELDS = ("read", "status", "publishDate", "projectId", "s3Key", "documentSource")


class PublicAnswer(StrEnum):
    SERVED = "served"
    NOT_SERVED = "not served"
    UNKNOWN = "unknown"


class PublicRoute(StrEnum):
    RECORD = "by id"
    FILE = "file"
    SEARCH = "search"


class PublicProbe(NamedTuple):
    kind: Kind
    key: str
    route: PublicRoute
    answer: PublicAnswer
    reason: str = ""
    """Why the answer is unknown. It never quotes a response."""


class PublicCheck(NamedTuple):
    probes: list[PublicProbe]
    """One for each checked record and each route that can serve it."""
    checked_count: int
    total_count: int
    """In records. If it exceeds `checked_count`, the check was of a sample."""


class Endpoint(NamedTuple):
    path: str
    not_found_error: str
    sort_field: str
    """The list omits a row that lacks this field."""


ENDPOINTS = frozendict(
    {
        PROJECTS: Endpoint("projects", "Project not found", "name"),
        LISTS: Endpoint("lists", "List not found", "name"),
        ORGANIZATIONS: Endpoint("organizations", "Organization not found", "name"),
        NOTIFICATIONS: Endpoint(
            "notifications", "Notification not found", "notificationReceivedDate"
        ),
        UPDATES: Endpoint("updates", "Update not found", "dateAdded"),
        DOCUMENTS: Endpoint("documents", "Document not found", "id"),
        PERIODS: Endpoint("comment-periods", "Comment period not found", "dateStarted"),
        COMMENTS: Endpoint("comments", "Comment not found", "commentId"),
    }
)
_ROUTES = frozendict(
    dict.fromkeys(KINDS.values(), (PublicRoute.RECORD,))
    | {DOCUMENTS: tuple(PublicRoute), PROJECTS: (PublicRoute.RECORD, PublicRoute.SEARCH)}
)


class _InconclusiveError(Exception):
    """A route gave no usable answer. The message is the reason."""


class _RouteResult(NamedTuple):
    rows: list[Row]
    controls: list[Row]
    served_ids: set[str]
    reason: str
    """If it is not empty, the answer is unknown for each row that is not in `served_ids`."""

    def build_probe(self, kind: Kind, key: str, route: PublicRoute, rows: list[Row]) -> PublicProbe:
        if any(row["id"] in self.served_ids for row in rows):
            return PublicProbe(kind, key, route, PublicAnswer.SERVED)
        answer = PublicAnswer.UNKNOWN if self.reason else PublicAnswer.NOT_SERVED
        return PublicProbe(kind, key, route, answer, self.reason)


class PublicClient:
    """Not thread-safe. A failed request gives an unknown answer, never an exception."""

    def __init__(self, base_url: str, clock: Clock, row_reader: RowReader) -> None:
        self.identity = base_url
        self._clock = clock
        self._row_reader = row_reader
        self._api = _PublicApi(base_url, clock)

    def check_rows(
        self, rows: Sequence[tuple[Kind, Row]], *, wait_seconds: float = 0
    ) -> PublicCheck:
        """Ask whether each route serves `rows`, which are whole rows, most important first.

        Search is polled for up to `wait_seconds`, while it still lists any of them.
        """
        self._api.failure_reason = ""
        records = map_reduce(rows, lambda pair: (pair[0], pair[0].get_key(pair[1])), itemgetter(1))
        sample = _select_sample(records)
        results = {}
        for kind, keys in map_reduce(sample, itemgetter(0), itemgetter(1)).items():
            targets = {route: list[Row]() for route in _ROUTES[kind]}
            for route, route_rows in targets.items():
                for key in keys:
                    route_rows += (row for row in records[kind, key] if _can_serve(route, row))
            results[kind] = self._check_kind(
                kind,
                {route: route_rows for route, route_rows in targets.items() if route_rows},
                excluded_keys={key for other_kind, key in records if other_kind is kind},
            )
        self._poll_search(results, wait_seconds)
        probes = [
            result.build_probe(kind, key, route, records[kind, key])
            for kind, key in sample
            for route, result in results[kind].items()
            if any(_can_serve(route, row) for row in records[kind, key])
        ]
        return PublicCheck(probes, len(sample), len(records))

    def check_routes(self) -> dict[str, str]:
        """Return, by names such as "documents by id", why a route serves no control row, or ""."""
        self._api.failure_reason = ""
        return {
            f"{kind.name} {route}": result.reason
            for kind, routes in _ROUTES.items()
            for route, result in self._check_kind(kind, {route: [] for route in routes}).items()
        }

    def close(self) -> None:
        self._api.close()

    def _check_kind(
        self,
        kind: Kind,
        targets: Mapping[PublicRoute, list[Row]],
        *,
        excluded_keys: Collection[str] = (),
    ) -> dict[PublicRoute, _RouteResult]:
        """Check each route in `targets`, of which the first must be RECORD."""
        fields = (*_CONTROL_FIELDS, ENDPOINTS[kind].sort_field)
        scan = self._row_reader.scan_rows(kind, fields=fields)
        candidates = seekable(
            row
            for row in islice(scan, _MAX_SCANNED_ROWS + len(excluded_keys))
            if kind.is_public(row, self._clock.now()) and kind.get_key(row) not in excluded_keys
        )
        results: dict[PublicRoute, _RouteResult] = {}
        for route, rows in targets.items():
            # eagle-api has a search of the same shape, so only RECORD shows that this is DEMI.
            by_id = results.get(PublicRoute.RECORD)
            if by_id and by_id.reason and by_id.controls and not by_id.served_ids:
                results[route] = _RouteResult(rows, [], set(), by_id.reason)
                continue
            candidates.seek(0)
            try:
                controls = _select_controls(route, candidates)
            except OpsError:
                controls = []
            results[route] = self._check_route(kind, route, rows, controls)
        return results

    def _check_route(
        self, kind: Kind, route: PublicRoute, rows: list[Row], controls: list[Row]
    ) -> _RouteResult:
        answers: dict[str, bool] = {}

        def is_served(row: Row) -> bool:
            if row["id"] not in answers:
                answers[row["id"]] = self._api.query_row(kind, route, row)
            return answers[row["id"]]

        reason = ""
        try:
            for batch in batched((*controls, *rows), MAX_IDS_PER_REQUEST, strict=False):
                answers |= self._api.query_batch(kind, route, batch)
            needs_control = set(map(is_served, rows)) != {True}
            if needs_control and not controls:
                reason = f"no public {kind.noun} was found in the mirror to test this route with"
            elif needs_control and not any(map(is_served, controls)):
                reason = f"this route does not serve {kind.noun}s that the mirror shows as public"
        except _InconclusiveError as error:
            reason = str(error)
        return _RouteResult(rows, controls, set(filter(answers.get, answers)), reason)

    def _poll_search(
        self, results: Mapping[Kind, dict[PublicRoute, _RouteResult]], wait_seconds: float
    ) -> None:
        """Update `results` until search serves no row, or `wait_seconds` have passed."""
        route, started_at = PublicRoute.SEARCH, self._clock.monotonic()
        while (elapsed_seconds := self._clock.monotonic() - started_at) < wait_seconds:
            pending = {
                kind: rows
                for kind, routes in results.items()
                if (result := routes.get(route))
                and (rows := [row for row in result.rows if row["id"] in result.served_ids])
            }
            if not pending:
                return
            delay = min(max(elapsed_seconds / 4, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
            self._clock.sleep(min(delay, wait_seconds - elapsed_seconds))
            self._api.failure_reason = ""
            for kind, rows in pending.items():
                previous = results[kind][route]
                latest = self._check_route(kind, route, rows, previous.controls)
                # After a failed poll, the rows stay served. Without a control, none can do better.
                if not latest.reason or not latest.controls:
                    results[kind][route] = previous._replace(
                        served_ids=latest.served_ids, reason=previous.reason or latest.reason
                    )


def open_public_client(clock: Clock, row_reader: RowReader) -> PublicClient | None:
    """Return a client for DEMI_PUBLIC_BASE, or None if it is not set."""
    base_url = PublicSettings.load().demi_public_base
    return PublicClient(base_url, clock, row_reader) if base_url else None


def _can_serve(route: PublicRoute, row: Row) -> bool:
    if route is PublicRoute.FILE:
        return bool(row.get("s3Key"))
    return route is PublicRoute.RECORD or not is_update_image(row)


def _select_sample(records: Collection[tuple[Kind, str]]) -> list[tuple[Kind, str]]:
    """Return the first few `records` of each kind and then the first others, in their order."""
    reserved = (
        group[:_MIN_SAMPLE_PER_KIND] for group in map_reduce(records, itemgetter(0)).values()
    )
    selected = set(take(MAX_CHECKED_RECORDS, unique_everseen(chain(*reserved, records))))
    return [record for record in records if record in selected]


def _select_controls(route: PublicRoute, public_rows: Iterable[Row]) -> list[Row]:
    """Prefer rows under different projects: a parent that is not public can hide its children."""
    candidates = take(_CANDIDATE_COUNT, (row for row in public_rows if _can_serve(route, row)))
    groups = map_reduce(candidates, lambda row: str(row.get("projectId")))
    return take(_CONTROL_COUNT, interleave_longest(*groups.values()))


class _PublicApi:
    """The requests, and what their responses mean. Raises _InconclusiveError."""

    def __init__(self, base_url: str, clock: Clock) -> None:
        self.failure_reason = ""
        """Set when the server is unreachable or throttles. No request is sent until it is reset."""
        self._clock = clock
        self._rate_limiter = HttpRateLimiter("public", clock, interval=_REQUEST_INTERVAL_SECONDS)
        self._http = create_http_client(
            base_url, timeout_seconds=_TIMEOUT_SECONDS, headers={"Accept": "application/json"}
        )

    def query_batch(self, kind: Kind, route: PublicRoute, rows: Sequence[Row]) -> dict[str, bool]:
        """Return whether `route` serves each row id, for those that one request can decide."""
        if route is PublicRoute.SEARCH and kind is DOCUMENTS:
            return self._search_rows(kind, rows, docIds="|".join(row["id"] for row in rows))
        endpoint = ENDPOINTS[kind]
        row_ids = [row["id"] for row in rows if row.get(endpoint.sort_field) is not None]
        if route is not PublicRoute.RECORD or not row_ids:
            return {}
        response = self._send_request("GET", endpoint.path, ids=",".join(row_ids), count="true")
        body = _parse_json(response)
        listed_ids = [coerce_object(item).get("id") for item in coerce_list(body)]
        # An older DEMI ignores `ids` and `count`, and returns the first page of all rows.
        is_filtered = (
            response.status_code == HTTPStatus.OK
            and isinstance(body, list)
            and response.headers.get("x-total-count") == str(len(body))
            and all(row_id in row_ids for row_id in listed_ids)
        )
        return {row_id: row_id in listed_ids for row_id in row_ids} if is_filtered else {}

    def query_row(self, kind: Kind, route: PublicRoute, row: Row) -> bool:
        """Return whether `route` serves a row that `query_batch` did not decide."""
        if route is PublicRoute.SEARCH:
            if not (name := str(row.get("name") or "").strip()):
                raise _InconclusiveError(f"the {kind.noun} has no name to search for")
            keywords = name.encode(errors="replace").decode()  # it can have a lone surrogate
            return self._search_rows(kind, [row], keywords=keywords)[row["id"]]
        path = f"{ENDPOINTS[kind].path}/{quote(row['id'], safe='')}"
        if route is PublicRoute.FILE:
            response = self._send_request("HEAD", f"{path}/download")
            is_served = is_hidden = True  # a HEAD response has only its status
        else:
            response = self._send_request("GET", path)
            body = coerce_object(_parse_json(response))
            is_served = body.get("id") == row["id"]
            is_hidden = body.get("error") == ENDPOINTS[kind].not_found_error
        if response.status_code == HTTPStatus.OK and is_served:
            return True
        if response.status_code == HTTPStatus.NOT_FOUND and is_hidden:
            return False
        raise _build_response_error(response)

    def close(self) -> None:
        self._http.close()

    def _search_rows(self, kind: Kind, rows: Sequence[Row], **query: str) -> dict[str, bool]:
        response = self._send_request(
            "GET", "search", dataset=str(kind.dataset), **query, pageSize=str(_SEARCH_PAGE_SIZE)
        )
        page = _get_first_object(_parse_json(response))
        hits = page.get("searchResults")
        if response.status_code != HTTPStatus.OK or not isinstance(hits, list):
            raise _build_response_error(response)
        hit_ids = {str(coerce_object(hit).get(field)) for hit in hits for field in ("_id", "id")}
        answers = {row["id"]: bool({row["id"], kind.get_key(row)} & hit_ids) for row in rows}
        metadata = _get_first_object(page.get("meta"))
        is_complete = metadata.get("searchResultsTotal") == len(hits)
        is_filter_ignored = metadata.get("dropped") or (
            kind is DOCUMENTS and len(hits) > sum(answers.values())
        )
        if not all(answers.values()) and (is_filter_ignored or not is_complete):
            raise _InconclusiveError("search ignored the filter, or returned only some of its hits")
        return answers

    def _send_request(self, method: str, path: str, **query: str) -> httpx.Response:
        """Return the first response that is neither 429 nor 5xx."""

        def send_once() -> httpx.Response:
            self._http.cookies.clear()
            response = self._http.request(method, path, params=query)
            # The limiter would retry a 429 for minutes.
            if response.status_code == HTTPStatus.TOO_MANY_REQUESTS or response.is_server_error:
                response.raise_for_status()
            return response

        retry_count = 0
        while not self.failure_reason:
            try:
                return self._rate_limiter.send(send_once)
            except httpx.RequestError as error:
                self.failure_reason = f"the request failed ({describe_http_error(error)})"
            except httpx.HTTPStatusError as error:
                response = error.response
                delay = compute_retry_delay(
                    response.headers, retry_count=retry_count, now=self._clock.now()
                )
                if retry_count < _MAX_RETRIES and delay <= _MAX_RETRY_DELAY_SECONDS:
                    retry_count += 1
                    self._clock.sleep(delay)
                elif response.is_server_error:
                    raise _InconclusiveError(f"HTTP {response.status_code}") from None
                else:
                    self.failure_reason = "HTTP 429: the rate limit is used up"
        raise _InconclusiveError(self.failure_reason)


def _parse_json(response: httpx.Response) -> object:
    try:
        return decode_response(response.content)
    except ValueError, LimitError:
        return None


def _get_first_object(value: object) -> Record:
    return coerce_object(next(iter(coerce_list(value)), None))


def _build_response_error(response: httpx.Response) -> _InconclusiveError:
    problem = "a redirect" if response.is_redirect else "not an answer of this route in DEMI"
    return _InconclusiveError(f"HTTP {response.status_code}, which is {problem}")
