"""Reads published comments from eagle-api, which serves them only by period."""

import logging
from collections.abc import Collection, Iterator, Sequence

from more_itertools import chunked

from opslib.common.concurrency import map_ordered
from opslib.eagle.api.client import MAX_IN_FLIGHT, MAX_VALUES_PER_PARAMETER, ApiClient, Query
from opslib.eagle.api.pages import Page, fetch_item, paginate_records, parse_comments
from opslib.eagle.source import COMMENT_FIELDS, RecordBatch
from opslib.errors import LimitError, ReadError, ThrottledError
from opslib.model.kinds import COMMENTS
from opslib.model.values import Record

log = logging.getLogger(__name__)

COMMENT_PAGE_SIZE = 500
MAX_CONSECUTIVE_FAILURES = 5
"""Raise ReadError when this many single-period reads fail before any succeeds."""


class CommentReader:
    def __init__(self, client: ApiClient) -> None:
        self._client = client
        self._supports_multiple_periods: bool | None = None

    def scan_periods(self, period_ids: Collection[str]) -> Iterator[RecordBatch]:
        """Yield the comments of `period_ids`, a group of whole periods in each batch."""
        groups = chunked(sorted(period_ids), MAX_VALUES_PER_PARAMETER)
        while self._supports_multiple_periods is None and (group := next(groups, None)):
            yield self._read_group(group)
        yield from map_ordered(self._read_group, groups, workers=MAX_IN_FLIGHT)

    def find_period(self, comment_id: str) -> str | None:
        """Return the period id of a published comment. The rest of the response is discarded."""
        comment = fetch_item(self._client, "Comment", comment_id)
        return COMMENTS.get_parent_key(comment) if comment else None

    def _read_group(self, period_ids: list[str]) -> RecordBatch:
        if len(period_ids) == 1 or self._supports_multiple_periods is False:
            return self._read_individually(period_ids)
        try:
            records = self._fetch_comments(period_ids)
        except LimitError, ThrottledError:
            raise
        except ReadError:
            return self._read_individually(period_ids)
        returned_ids = set(map(COMMENTS.get_parent_key, records))
        if len(returned_ids) > 1:
            self._supports_multiple_periods = True
        if self._supports_multiple_periods:
            return RecordBatch(records, completed_parents=period_ids)
        # A server that ignores all but one `period=` gives the same response.
        batch = self._read_individually([key for key in period_ids if key not in returned_ids])
        if batch.records:
            self._supports_multiple_periods = False
            log.warning("[eagle] repeated period= is not supported: reading one period at a time")
        batch.records += records
        batch.completed_parents += [key for key in period_ids if key in returned_ids]
        return batch

    def _read_individually(self, period_ids: Sequence[str]) -> RecordBatch:
        batch = RecordBatch()
        for period_id in period_ids:
            try:
                batch.records += self._fetch_comments([period_id])
            except LimitError, ThrottledError:
                raise
            except ReadError as error:
                batch.failed_parents[period_id] = str(error)
                failure_count = len(batch.failed_parents)
                if failure_count >= MAX_CONSECUTIVE_FAILURES and not batch.completed_parents:
                    raise ReadError(str(error)) from None
            else:
                batch.completed_parents.append(period_id)
        return batch

    def _fetch_comments(self, period_ids: Sequence[str]) -> list[Record]:
        query: Query = [
            *(("period", period_id) for period_id in period_ids),
            ("count", "true"),
            ("sortBy", "+commentId,+_id"),
            ("fields", "|".join(COMMENT_FIELDS)),
        ]

        def fetch_page(page_number: int, page_size: int) -> Page:
            page_query = [*query, ("pageNum", page_number), ("pageSize", page_size)]
            body, headers = self._client.get_json("comment", page_query)
            page = parse_comments(body, headers.get("x-total-count"))
            if not set(map(COMMENTS.get_parent_key, page.records)).issubset(period_ids):
                raise ReadError("eagle-api returned comments of a period that was not requested.")
            return page

        pages = paginate_records(fetch_page, page_size=COMMENT_PAGE_SIZE, description="comments")
        return [record for page in pages for record in page.records]
