"""The `Source` over eagle-api's anonymous routes."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache

from more_itertools import chunked

from opslib.common.clock import Clock
from opslib.common.concurrency import map_ordered
from opslib.eagle.api.client import MAX_IN_FLIGHT, MAX_VALUES_PER_PARAMETER, ApiClient, Query
from opslib.eagle.api.comments import CommentReader
from opslib.eagle.api.images import fetch_update_images
from opslib.eagle.api.pages import Page, paginate_records, parse_search
from opslib.eagle.source import RecordBatch, SourceInfo, SourceUsage, normalize_keys, scan_image_ids
from opslib.errors import ReadError, ThrottledError
from opslib.model.comparison import RECENT_PUSH_SECONDS
from opslib.model.findings import AbsenceReason
from opslib.model.kinds import COMMENTS, DOCUMENTS, LISTS, PERIODS, Kind
from opslib.model.values import Record
from opslib.settings import EagleSettings

SEARCH_PAGE_SIZE = 1000
MAX_ITEM_LOOKUPS = 100
"""Above this many comments, reading every period costs fewer requests than one lookup each."""
MAX_UNMEASURED_LOOKUPS = 5
"""Above this many requests by id, one more request measures what a scan would cost."""
NUMBER_LIKE = re.compile(r"\d+(e\d+)?")
"""eagle-api's `and[_id]` filter converts such an id to a number, and then matches nothing."""


class ApiSource:
    def __init__(self, settings: EagleSettings, clock: Clock) -> None:
        self.info = SourceInfo("api", settings.identity, RECENT_PUSH_SECONDS)
        self._client = ApiClient(settings, clock)
        self._comments = CommentReader(self._client)
        self._page_counts: dict[tuple[Kind, str | None], int] = {}

    @property
    def usage(self) -> SourceUsage:
        limiter = self._client.rate_limiter
        return SourceUsage(limiter.requests, limiter.throttled, limiter.waited)

    def scan_records(
        self, kind: Kind, *, parent_keys: Collection[str] | None = None
    ) -> Iterator[RecordBatch]:
        if kind is COMMENTS:
            period_ids = self._list_period_ids() if parent_keys is None else parent_keys
            yield from self._comments.scan_periods(normalize_keys(period_ids))
            return
        parent_ids = None if parent_keys is None else normalize_keys(parent_keys)
        listed_ids: set[str] = set()
        for parent_id in [None] if parent_ids is None else sorted(parent_ids):
            for batch in self._scan_dataset(kind, parent_id):
                listed_ids.update(record["_id"] for record in batch.records)
                yield batch
        if kind is DOCUMENTS and parent_ids != set():
            image_ids = scan_image_ids(self) - listed_ids
            yield from fetch_update_images(self._client, image_ids, parent_ids)
        if parent_ids:
            yield RecordBatch(completed_parents=sorted(parent_ids))

    def get_records(
        self, kind: Kind, parent_hints: Mapping[str, Collection[str]]
    ) -> Iterator[RecordBatch]:
        if kind is COMMENTS:
            yield from self._get_comments(parent_hints)
            return
        parent_keys = normalize_keys(key for keys in parent_hints.values() for key in keys)
        common_parent = parent_keys.pop() if kind.parents and len(parent_keys) == 1 else None
        missing_ids = normalize_keys(parent_hints)
        yield from self._get_by_id(kind, missing_ids, common_parent)
        if kind is DOCUMENTS:
            yield from fetch_update_images(self._client, missing_ids)

    def count_records(self, kind: Kind) -> int:
        if kind is not COMMENTS:
            return self.fetch_first_page(str(kind.dataset))[0].total
        record_count = 0
        for batch in self.scan_records(kind):
            for message in batch.failed_parents.values():
                raise ReadError(message)
            record_count += len(batch.records)
        return record_count

    def get_absence_reasons(
        self,
        kind: Kind,
        keys: Collection[str],
        *,
        parent_hints: Mapping[str, Collection[str]] | None = None,
    ) -> dict[str, AbsenceReason]:
        return {}

    def get_clock_offset(self) -> float:
        if not self.usage.requests:
            self.count_records(LISTS)
        return self._client.clock_offset

    def verify_identity(self) -> None:
        """The identity is the URL, which cannot change."""

    def fetch_first_page(self, dataset: str) -> tuple[Page, Mapping[str, str]]:
        """Return the first record and the total of `dataset`, with the response headers."""
        return self._fetch_search_page(dataset, [], 0, 1)

    def close(self) -> None:
        self._client.close()

    def _list_period_ids(self) -> set[str]:
        return {record["_id"] for batch in self.scan_records(PERIODS) for record in batch.records}

    def _scan_dataset(self, kind: Kind, parent_key: str | None) -> Iterator[RecordBatch]:
        page_count = 0
        for page in self._paginate_search(kind, _build_parent_filter(parent_key)):
            page_count += 1
            yield RecordBatch(page.records, page.total)
        self._page_counts[kind, parent_key] = page_count

    def _get_by_id(
        self, kind: Kind, missing_ids: set[str], common_parent: str | None
    ) -> Iterator[RecordBatch]:
        """Filter by id, unless scanning `common_parent` or the dataset takes fewer requests.

        Removes the id of each record that it yields from `missing_ids`.
        """
        for parent_key in dict.fromkeys((common_parent, None)):
            needs_scan = any(map(NUMBER_LIKE.fullmatch, missing_ids))
            if needs_scan or self._is_scan_cheaper(kind, parent_key, len(missing_ids)):
                for batch in self._scan_dataset(kind, parent_key):
                    yield RecordBatch(_take_requested(batch.records, missing_ids))
                if parent_key is None:
                    return

        def fetch_group(record_ids: list[str]) -> list[Record]:
            pages = self._paginate_search(kind, [("and[_id]", key) for key in record_ids])
            return [record for page in pages for record in page.records]

        groups = chunked(sorted(missing_ids), MAX_VALUES_PER_PARAMETER)
        for records in map_ordered(fetch_group, groups, workers=MAX_IN_FLIGHT):
            yield RecordBatch(_take_requested(records, missing_ids))

    def _is_scan_cheaper(self, kind: Kind, parent_key: str | None, id_count: int) -> bool:
        lookup_count = math.ceil(id_count / MAX_VALUES_PER_PARAMETER)
        if (kind, parent_key) not in self._page_counts and lookup_count > MAX_UNMEASURED_LOOKUPS:
            # The first page gives the total, and the size to which the server clamps a page.
            page = next(self._paginate_search(kind, _build_parent_filter(parent_key)))
            page_count = math.ceil(page.total / max(len(page.records), 1))
            self._page_counts[kind, parent_key] = max(page_count, 1)
        return lookup_count > self._page_counts.get((kind, parent_key), math.inf)

    def _get_comments(self, parent_hints: Mapping[str, Collection[str]]) -> Iterator[RecordBatch]:
        """Read the hinted periods, then the periods to which the missing comments have moved."""
        normalize_hint = cache(normalize_keys)  # so that siblings share one set
        hints = {key.lower(): normalize_hint(frozenset(keys)) for key, keys in parent_hints.items()}
        missing_ids = normalize_keys(hints)
        failures: dict[str, str] = {}

        def read_periods(period_ids: Collection[str]) -> Iterator[RecordBatch]:
            for batch in self._comments.scan_periods(period_ids):
                failures.update(batch.failed_parents)
                yield replace(batch, records=_take_requested(batch.records, missing_ids))

        hinted_periods = {period_id for key in missing_ids for period_id in hints[key]}
        yield from read_periods(hinted_periods)
        unknown_keys = {
            key: failures[period_id]
            for key in missing_ids
            for period_id in hints[key] & failures.keys()
        }
        missing_ids -= unknown_keys.keys()
        current_periods = self._locate_comments(missing_ids)
        if current_periods is None:
            yield from read_periods(self._list_period_ids() - hinted_periods)
        else:
            yield from read_periods(set(current_periods.values()))
            for key in missing_ids & current_periods.keys():
                unknown_keys[key] = failures.get(
                    current_periods[key],
                    f"eagle-api publishes comment {key}, but does not list it under its period.",
                )
        if unknown_keys:
            yield RecordBatch(unknown_keys=unknown_keys)

    def _locate_comments(self, comment_ids: Collection[str]) -> dict[str, str] | None:
        """Map each comment that is published under a published period to that period's id.

        Returns None if there are too many to look up, or the server rejects the lookup.
        """
        if len(comment_ids) > MAX_ITEM_LOOKUPS:
            return None
        sorted_ids = sorted(comment_ids)
        try:
            results = map_ordered(self._comments.find_period, sorted_ids, workers=MAX_IN_FLIGHT)
            periods = {key: found for key, found in zip(sorted_ids, results, strict=True) if found}
        except ThrottledError:
            raise
        except ReadError:
            return None
        batches = self._get_by_id(PERIODS, normalize_keys(periods.values()), None)
        published_ids = {record["_id"] for batch in batches for record in batch.records}
        return {key: period_id for key, period_id in periods.items() if period_id in published_ids}

    def _fetch_search_page(
        self, dataset: str, filters: Query, page_number: int, page_size: int
    ) -> tuple[Page, Mapping[str, str]]:
        # The sign is required: eagle-api reads a sort key's first character as its direction.
        query = [("dataset", dataset), ("sortBy", "+_id"), *filters]
        query += [("pageNum", page_number), ("pageSize", page_size)]
        body, headers = self._client.get_json("search", query)
        page = parse_search(body, dataset)
        for record in page.records:
            record.pop("totalCount", None)  # It describes the query, not the record.
        return page, headers

    def _paginate_search(self, kind: Kind, filters: Query) -> Iterator[Page]:
        def fetch_page(page_number: int, page_size: int) -> Page:
            return self._fetch_search_page(str(kind.dataset), filters, page_number, page_size)[0]

        return paginate_records(
            fetch_page, page_size=SEARCH_PAGE_SIZE, description=f"{kind.dataset} records"
        )


def _build_parent_filter(parent_key: str | None) -> Query:
    return [("project", parent_key)] if parent_key else []


def _take_requested(records: list[Record], missing_ids: set[str]) -> list[Record]:
    """Return the `records` in `missing_ids`, and remove their ids from that set."""
    requested = [record for record in records if record["_id"] in missing_ids]
    missing_ids.difference_update(record["_id"] for record in requested)
    return requested
