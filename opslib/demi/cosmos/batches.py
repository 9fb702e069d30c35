"""Writes to one Cosmos partition, as transactional batches with one result per operation."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from azure.core.exceptions import AzureError
from azure.cosmos.exceptions import CosmosBatchOperationError
from azure.cosmos.partition_key import NonePartitionKeyValue
from more_itertools import divide

from opslib.common.json import decode_json, encode_json
from opslib.demi.cosmos.connection import CosmosConnection
from opslib.demi.cosmos.errors import describe_error, get_status, is_outcome_unknown, is_transient
from opslib.demi.store import (
    TOO_LARGE,
    PartialBatchError,
    WriteOperation,
    WriteResult,
    select_fields,
)
from opslib.errors import OpsError
from opslib.model.rows import strip_system_fields
from opslib.model.values import ABSENT, Row, parse_number

MAX_BATCH_OPERATIONS = 100
MAX_BATCH_BYTES = 1_000_000
MAX_BUDGET_SHARE = 0.25
"""Of one second's request units, for one batch. Larger ones would leave the window underused."""

MAX_THROTTLED_BATCHES = 3
"""Raise StoreError when this many consecutive batches exhaust their retries on HTTP 429."""

_UNITS_PER_KILOBYTE = frozendict(create=6, replace=11, patch=11, delete=6)
_ASSUMED_ROW_BYTES = 4096
"""A patch or a delete is charged by the size of the stored row, which is not known here."""
_OPERATION_OVERHEAD_BYTES = 200
_CONFLICT_STATUSES = (404, 409, 412)
_REJECTED_STATUSES = (400, 413)


class BatchWriter:
    """Writes to `container`. `get_rows` reads it by id."""

    def __init__(
        self,
        connection: CosmosConnection,
        container: str,
        get_rows: Callable[[Collection[str]], list[Row]],
    ) -> None:
        self._connection = connection
        self._proxy = connection.get_container(container)
        self._partition_field = connection.get_partition_field(container)
        self._get_rows = get_rows
        self._cost_factor = 1.0
        """The last batch's actual charge over its estimate: indexing can raise it above 1."""

    def write_all(self, partition: object, writes: Sequence[WriteOperation]) -> list[WriteResult]:
        items = list(map(_SizedWrite, writes))
        results: dict[_SizedWrite, WriteResult] = {}
        try:
            for batch in self._split_writes(items):
                self._send_batch(partition, batch, results)
        except (OpsError, KeyboardInterrupt) as error:
            if not results:
                raise
            raise PartialBatchError(error, {i.write.id: r for i, r in results.items()}) from None
        return [results[item] for item in items]

    def _split_writes(self, items: list[_SizedWrite]) -> Iterator[list[_SizedWrite]]:
        max_units = self._connection.limiter.units_per_second * MAX_BUDGET_SHARE
        batch: list[_SizedWrite] = []
        size_bytes, units = 0, 0.0
        for item in items:
            size_bytes, units = size_bytes + item.size_bytes, units + item.units
            if batch and (
                len(batch) == MAX_BATCH_OPERATIONS
                or size_bytes > MAX_BATCH_BYTES
                or units * self._cost_factor > max_units
            ):
                yield batch
                batch, size_bytes, units = [], item.size_bytes, item.units
            batch.append(item)
        if batch:
            yield batch

    def _send_batch(
        self,
        partition: object,
        batch: list[_SizedWrite],
        results: dict[_SizedWrite, WriteResult],
        *,
        may_be_committed: bool = False,
    ) -> None:
        """Add each result to `results` as soon as it is known.

        A batch is atomic, so after a failure it is resent without the operation that failed.
        """

        def should_retry(error: BaseException) -> bool:
            nonlocal may_be_committed
            may_be_committed |= is_outcome_unknown(error)
            # A batch that exceeded the service's 5 s limit would exceed it again.
            return is_transient(error) and (get_status(error) != 408 or len(pending) == 1)

        while pending := [item for item in batch if item not in results]:
            try:
                etags = self._connection.call_with_retry(
                    lambda: self._execute_batch(partition, pending),
                    estimated_units=sum(item.units for item in pending) * self._cost_factor,
                    should_retry=should_retry,
                )
            except AzureError as error:
                status = get_status(error)
                failed_index = (
                    error.error_index if isinstance(error, CosmosBatchOperationError) else None
                )
                if failed_index is not None and status in _CONFLICT_STATUSES:
                    if may_be_committed:  # Most likely, an earlier attempt was committed.
                        results |= self._resolve_from_stored_rows(partition, pending)
                    else:
                        results[pending[failed_index]] = WriteResult("conflict")
                elif status in _REJECTED_STATUSES and (failed_index is not None or not pending[1:]):
                    results[pending[failed_index or 0]] = _build_rejection(error)
                elif status in (408, *_REJECTED_STATUSES) and pending[1:]:
                    for half in map(list, divide(2, pending)):
                        self._send_batch(
                            partition, half, results, may_be_committed=may_be_committed
                        )
                elif (
                    status == 429
                    and self._connection.throttled_batch_count + 1 < MAX_THROTTLED_BATCHES
                ):
                    self._connection.throttled_batch_count += 1
                    throttled = pending if failed_index is None else [pending[failed_index]]
                    results |= dict.fromkeys(throttled, _build_rejection(error))
                else:
                    raise self._connection.translate_error(error) from None
            else:
                self._connection.throttled_batch_count = 0
                for item, etag in zip(pending, etags, strict=True):
                    results[item] = WriteResult("done", etag)
                # A document move guards its next write with this etag.
                without_etag = [i for i in pending if i.is_whole_row and not results[i].etag]
                results |= self._resolve_from_stored_rows(partition, without_etag)

    def _execute_batch(self, partition: object, batch: list[_SizedWrite]) -> list[str | None]:
        key: Any = NonePartitionKeyValue if partition is ABSENT else partition
        # The SDK removes the etag from its argument, so each attempt builds the operations anew.
        responses = self._proxy.execute_item_batch([i.build_operation() for i in batch], key)
        if len(responses) != len(batch):
            raise AzureError("a response to another batch")
        charge = parse_number(responses.get_response_headers().get("x-ms-request-charge")) or 0
        self._cost_factor = max(1, charge / sum(item.units for item in batch))
        return [response.get("eTag") for response in responses]

    def _resolve_from_stored_rows(
        self, partition: object, batch: list[_SizedWrite]
    ) -> dict[_SizedWrite, WriteResult]:
        rows = self._get_rows([item.write.id for item in batch]) if batch else []
        stored = {r["id"]: r for r in rows if r.get(self._partition_field, ABSENT) == partition}
        return {item: item.compare_with_row(stored.get(item.write.id)) for item in batch}


class _SizedWrite:
    """A write with its body as sent, its size in the request, and its estimated request units."""

    def __init__(self, write: WriteOperation) -> None:
        self.write = write
        self.is_whole_row = write.operation in ("create", "replace")
        encoded = encode_json(strip_system_fields(write.body or {}))
        # The SDK would send NaN, which is not JSON. The round trip makes it null.
        self.body: Row = decode_json(encoded)
        # The SDK sends non-ASCII characters as \u escapes.
        sent_bytes = len(encoded if encoded.isascii() else json.dumps(self.body))
        self.size_bytes = sent_bytes + _OPERATION_OVERHEAD_BYTES
        row_bytes = len(encoded) + (0 if self.is_whole_row else _ASSUMED_ROW_BYTES)
        self.units = _UNITS_PER_KILOBYTE[write.operation] * max(row_bytes / 1024, 1)

    def build_operation(self) -> Any:
        row_id, guard = self.write.id, {"if_match_etag": self.write.etag}
        match self.write.operation:
            case "create":
                return "create", (self.body,)
            case "replace":
                return "replace", (row_id, self.body), guard
            case "delete":
                return "delete", (row_id,), guard
        patches = [{"op": "set", "path": f"/{k}", "value": v} for k, v in self.body.items()]
        return "patch", (row_id, patches), guard

    def compare_with_row(self, row: Row | None) -> WriteResult:
        """Return the result of this write, given the row that is stored now."""
        if row is None or self.write.operation == "delete":
            is_deleted = row is None and self.write.operation == "delete"
            return WriteResult("done" if is_deleted else "conflict")
        if self.write.operation == "patch":
            # No etag: another writer may have changed the row's other fields since.
            is_applied = select_fields(list(self.body), row) == self.body
            return WriteResult("done" if is_applied else "conflict")
        is_applied = strip_system_fields(row) == self.body
        return WriteResult("done", row["_etag"]) if is_applied else WriteResult("conflict")


def _build_rejection(error: AzureError) -> WriteResult:
    if get_status(error) == 413:
        return TOO_LARGE
    return WriteResult("failed", reason=f"Cosmos rejected the row ({describe_error(error)})")
