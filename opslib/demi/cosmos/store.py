"""The `Store` over Azure Cosmos DB."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

from azure.core.credentials import TokenCredential
from azure.core.exceptions import AzureError
from more_itertools import chunked, unique_everseen

from opslib.common.clock import Clock
from opslib.common.concurrency import prefetch_items
from opslib.common.limits import MAX_STALLED_PAGES, check_record_count
from opslib.demi.cosmos.batches import MAX_BUDGET_SHARE, BatchWriter
from opslib.demi.cosmos.connection import CosmosConnection
from opslib.demi.store import (
    FieldFilter,
    WriteOperation,
    WriteResult,
    select_fields,
    validate_write,
)
from opslib.errors import LimitError, ReadError
from opslib.model.rows import LINK_FIELDS
from opslib.model.values import ABSENT, Row
from opslib.settings import MirrorSettings

PAGE_SIZE = 1000
MAX_VALUES_PER_QUERY = 500
MAX_SCAN_ATTEMPTS = 3
_UNITS_PER_PAGE = 100
_CONTINUATION_TOKEN_KILOBYTES = 4
"""A larger token plus an Entra token would exceed the gateway's 16 KB limit on headers."""


class CosmosStore:
    def __init__(
        self,
        settings: MirrorSettings,
        *,
        clock: Clock | None = None,
        credential: TokenCredential | None = None,
    ) -> None:
        self._connection = CosmosConnection(settings, clock or Clock(), credential)
        self._page_units = min(_UNITS_PER_PAGE, settings.opslib_ru_per_second * MAX_BUDGET_SHARE)
        self._writers: dict[str, BatchWriter] = {}

    @property
    def requests(self) -> int:
        return self._connection.requests

    @property
    def request_units(self) -> float:
        return self._connection.request_units

    def get_partition_field(self, container: str) -> str:
        return self._connection.get_partition_field(container)

    def scan_rows(
        self,
        container: str,
        *,
        where: FieldFilter | None = None,
        fields: Sequence[str] | None = None,
    ) -> Iterator[Row]:
        for group in _split_filter(where):
            yield from self._scan_with_count(container, group, fields)

    def get_rows(self, container: str, ids: Collection[str]) -> list[Row]:
        rows: list[Row] = []
        for group in _split_filter(("id", ids)):
            group_rows = self._query_rows(container, None, group)
            # A row that seems missing gets created, so verify a result that lacks any id.
            lacks_ids = group and not {row["id"] for row in group_rows}.issuperset(group[1])
            if lacks_ids and self._count_rows(container, group) > len(group_rows):
                group_rows = list(self._scan_with_count(container, group, None))
            rows += group_rows
        return rows

    def get_latest_rows(
        self,
        container: str,
        count: int,
        *,
        where: FieldFilter | None = None,
        fields: Sequence[str] | None = None,
    ) -> list[Row]:
        selected = None if fields is None else ("_ts", *fields)
        rows = [
            row
            for group in _split_filter(where)
            for row in self._query_rows(container, selected, group, latest_count=count)
        ]
        rows.sort(key=lambda row: row["_ts"], reverse=True)
        return [select_fields(fields, row) for row in rows[:count]]

    def write_batch(
        self, container: str, partition: object, writes: Sequence[WriteOperation]
    ) -> list[WriteResult]:
        field = self.get_partition_field(container)
        if container not in self._writers:
            get_rows = partial(self.get_rows, container)
            self._writers[container] = BatchWriter(self._connection, container, get_rows)
        rejections = [validate_write(write, field, partition) for write in writes]
        valid = [write for write, failed in zip(writes, rejections, strict=True) if not failed]
        results = iter(self._writers[container].write_all(partition, valid))
        return [rejection or next(results) for rejection in rejections]

    def get_clock_offset(self) -> float:
        return self._connection.clock_offset

    def close(self) -> None:
        self._connection.close()

    def _scan_with_count(
        self, container: str, where: FieldFilter | None, fields: Sequence[str] | None
    ) -> Iterator[Row]:
        """Pagination can end early without an error, so compare the rows with a COUNT."""
        select = self._build_select(container, fields)
        hash_address = partial(_hash_address, self.get_partition_field(container))
        seen_addresses: set[int] = set()
        for _ in range(MAX_SCAN_ATTEMPTS):
            expected_count = self._count_rows(container, where)
            pages = self._query_pages(container, select, where)
            duplicate_count = 0
            # After a failure the SDK's pager keeps its position, so only that page is retried.
            read_page = partial(self._read_with_retry, container, partial(next, pages, None))
            for page in prefetch_items(iter(read_page, None)):
                for row in page:
                    if (address := hash_address(row)) in seen_addresses:
                        duplicate_count += 1
                    else:
                        seen_addresses.add(address)
                        yield select_fields(fields, _strip_link_fields(row))
                check_record_count(len(seen_addresses), f'or more rows in "{container}"')
                # A rescan, or a restart after a partition split, repeats each row once.
                if duplicate_count > MAX_STALLED_PAGES * len(seen_addresses):
                    raise LimitError(
                        f'The scan of "{container}" makes no progress. The limit is '
                        f"{MAX_STALLED_PAGES} repetitions of its rows."
                    )
            if len(seen_addresses) >= expected_count:
                return
        raise ReadError(
            f'The mirror counts {expected_count} rows in "{container}", but returned '
            f"{len(seen_addresses)}. Retry the run."
        )

    def _count_rows(self, container: str, where: FieldFilter | None) -> int:
        def sum_counts() -> int:
            pages = self._query_pages(container, "VALUE COUNT(1)", where)
            return sum(int(count) for page in pages for count in page)

        row_count = self._read_with_retry(container, sum_counts)
        check_record_count(row_count, f'rows in "{container}"')
        return row_count

    def _query_rows(
        self,
        container: str,
        fields: Sequence[str] | None,
        where: FieldFilter | None,
        *,
        latest_count: int | None = None,
    ) -> list[Row]:
        """Return each row once: after a partition split, the SDK can restart a query."""
        select, order = self._build_select(container, fields), ""
        if latest_count is not None:
            # Cosmos indexes `_ts` regardless of a container's indexing policy.
            select, order = f"TOP {latest_count:d} {select}", " ORDER BY c._ts DESC"
        hash_address = partial(_hash_address, self.get_partition_field(container))

        def read_rows() -> list[Row]:
            pages = self._query_pages(container, select, where, order)
            rows = unique_everseen((row for page in pages for row in page), key=hash_address)
            return list(map(_strip_link_fields, rows))

        return self._read_with_retry(container, read_rows)

    def _build_select(self, container: str, fields: Sequence[str] | None) -> str:
        if fields is None:
            return "*"
        names = dict.fromkeys(("id", self.get_partition_field(container), *fields))
        return ", ".join(f"c.{name}" for name in names)

    def _read_with_retry[T](self, container: str, call: Callable[[], T]) -> T:
        try:
            return self._connection.call_with_retry(call, estimated_units=self._page_units)
        except AzureError as error:
            cause = self._connection.translate_error(error)
            raise ReadError(f'"{container}" could not be read in full: {cause}') from None

    def _query_pages(
        self, container: str, select: str, where: FieldFilter | None, order: str = ""
    ) -> Iterator[Iterator[Any]]:
        values = {f"@v{index}": value for index, value in enumerate(where[1] if where else ())}
        condition = f" WHERE c.{where[0]} IN ({', '.join(values)})" if where else ""
        results = self._connection.get_container(container).query_items(
            f"SELECT {select} FROM c{condition}{order}",
            parameters=[{"name": name, "value": value} for name, value in values.items()],
            enable_cross_partition_query=True,
            max_item_count=PAGE_SIZE,
            continuation_token_limit=_CONTINUATION_TOKEN_KILOBYTES,
            session_token=self._connection.session_tokens.build_header(container),
        )
        return results.by_page()


def _split_filter(where: FieldFilter | None) -> list[FieldFilter | None]:
    if where is None:
        return [None]
    return [(where[0], group) for group in chunked(sorted(set(where[1])), MAX_VALUES_PER_QUERY)]


def _hash_address(partition_field: str, row: Row) -> int:
    """A hash takes less memory than the strings, over millions of rows."""
    return hash((row["id"], repr(row.get(partition_field, ABSENT))))


def _strip_link_fields(row: Row) -> Row:
    for key in LINK_FIELDS:
        row.pop(key, None)
    return row
