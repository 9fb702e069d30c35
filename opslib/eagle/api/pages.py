"""Validates eagle-api's pages, and reads all of a sorted result without a gap.

No error message quotes a response body.
"""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from opslib.common.concurrency import map_ordered
from opslib.common.limits import MAX_STALLED_PAGES, check_record_count
from opslib.eagle.api.client import MAX_IN_FLIGHT, ApiClient
from opslib.eagle.source import remove_anonymous_author
from opslib.errors import ReadError
from opslib.model.values import Record

MAX_PASSES = 3
MAX_PLANNED_REQUESTS = 10_000
MIN_OVERLAP_PAGE_SIZE = 200


class Page(NamedTuple):
    records: list[Record]
    total: int


type PageFetcher = Callable[[int, int], Page]
"""Takes a page number and a page size."""


def paginate_records(
    fetch_page: PageFetcher, *, page_size: int, description: str
) -> Iterator[Page]:
    """Yield each record once. Start another pass if records may have shifted between pages."""
    seen_ids: set[str] = set()
    for _ in range(MAX_PASSES):
        current_pass = _PaginationPass(fetch_page, page_size)
        for page in current_pass.fetch_pages():
            check_record_count(max(page.total, len(seen_ids)), description)
            new_records = {r["_id"]: r for r in page.records if r["_id"] not in seen_ids}
            seen_ids.update(new_records)
            yield Page(list(new_records.values()), page.total)
        if current_pass.is_complete:
            return
    raise ReadError(
        f"eagle-api counts {current_pass.min_total} {description}, but {MAX_PASSES} passes could "
        f"not read them without a gap (the last returned {len(current_pass.ids)}). "
        "Retry when Eagle has fewer writes."
    )


class _PaginationPass:
    def __init__(self, fetch_page: PageFetcher, page_size: int) -> None:
        self._fetch_page = fetch_page
        self._page_size = page_size
        self._has_gap = False
        self.ids: set[str] = set()
        self.min_total = 0

    @property
    def is_complete(self) -> bool:
        return not self._has_gap and len(self.ids) >= self.min_total

    def fetch_pages(self) -> Iterator[Page]:
        previous = self._fetch_page(0, self._page_size)
        self.min_total = previous.total
        yield self._record_page(previous)
        # The server may clamp the page size silently, so take it from the first page.
        size = offset = len(previous.records)
        # Page k of size - k starts k rows before the end of page k - 1, so the two must share a
        # row, and none can be skipped between them. It costs too many requests at small sizes.
        use_overlap = size >= MIN_OVERLAP_PAGE_SIZE and previous.total <= size * size // 8
        next_number, stalled_count = 1, 0
        while size and offset < previous.total:
            requests: list[tuple[int, int]] = []
            while offset < previous.total and len(requests) < MAX_PLANNED_REQUESTS:
                next_size = max(size - next_number, size // 2) if use_overlap else size
                requests.append((next_number, next_size))
                next_number += 1
                offset = next_number * next_size
            pages = map_ordered(lambda r: self._fetch_page(*r), requests, workers=MAX_IN_FLIGHT)
            for (page_number, _), page in zip(requests, pages, strict=True):
                stalled_count = stalled_count + 1 if _get_ids(page) <= self.ids else 0
                if stalled_count == MAX_STALLED_PAGES:
                    self._has_gap = True
                    return
                if use_overlap:
                    self._has_gap |= _get_ids(page).isdisjoint(_get_ids(previous))
                elif page.total != previous.total:
                    # Rows have shifted. Those that crossed a boundary are on a nearby page.
                    for nearby in range(max(page_number - 2 * MAX_IN_FLIGHT, 0), page_number + 1):
                        yield self._record_page(self._fetch_page(nearby, size))
                yield self._record_page(page)
                previous = page

    def _record_page(self, page: Page) -> Page:
        self.ids.update(_get_ids(page))
        if page.records:  # A page past the end can lack the total.
            self.min_total = min(self.min_total, page.total)
        return page


def _get_ids(page: Page) -> set[str]:
    return {record["_id"] for record in page.records}


def parse_search(body: Any, dataset: str) -> Page:
    match body:
        case [{"searchResults": [], "meta": []}]:
            return Page([], 0)
        case [{"searchResults": list(records), "meta": [{"searchResultsTotal": int(total)}]}]:
            if _has_valid_ids(records) and total >= 0 and not isinstance(total, bool):
                return Page(records, total)
    raise ReadError(f"eagle-api's response for {dataset} is not a search result with a total.")


def parse_comments(body: Any, total_header: str | None) -> Page:
    if not isinstance(body, list) or not _has_valid_ids(body):
        raise ReadError("eagle-api's response to count=true is not a bare list of comments.")
    if total_header is None or not re.fullmatch("[0-9]{1,30}", total_header):
        raise ReadError("eagle-api's comment response has no valid x-total-count header.")
    for comment in body:
        remove_anonymous_author(comment)
    return Page(body, int(total_header))


def parse_documents(body: Any, requested_ids: Collection[str]) -> list[Record]:
    """Return the documents in the response to `docIds`."""
    is_list = isinstance(body, list) and _has_valid_ids(body)
    if not is_list or not {document["_id"] for document in body}.issubset(requested_ids):
        raise ReadError("eagle-api's response to docIds is not a list of the requested documents.")
    return list(body)


def fetch_item(client: ApiClient, schema_name: str, record_id: str) -> Record | None:
    """Return the record of `schema_name` that eagle-api serves by this id, if any."""
    query = [("dataset", "Item"), ("_schemaName", schema_name), ("_id", record_id)]
    record = parse_item(client.get_json("search", query)[0], record_id)
    # Before December 2026, the server did not check the schema.
    return record if record and record.get("_schemaName", schema_name) == schema_name else None


def parse_item(body: Any, record_id: str) -> Record | None:
    """Return the record in a `dataset=Item` response, or None if it is not published."""
    match body:
        case []:
            return None
        case [dict(record)] if record.get("_id") == record_id:
            return record
    raise ReadError(f"eagle-api's Item response for {record_id} is not that record.")


def _has_valid_ids(records: list[Any]) -> bool:
    return all(
        isinstance(record, dict) and isinstance(record.get("_id"), str) and record["_id"]
        for record in records
    )
