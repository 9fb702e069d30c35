"""Pushes one kind's queue, and updates its checkpoint and the push log as responses arrive."""

import logging
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from itertools import batched, islice

from opslib.common.clock import Clock
from opslib.demi.push_client import PushClient, PushResult
from opslib.eagle.mongo.repository import MongoRepository, RecordNotFoundError
from opslib.errors import StoreError
from opslib.jobs.repush.exclusions import ExclusionChecker
from opslib.jobs.repush.selection import RepushKindState
from opslib.jobs.repush.views import format_counts_line
from opslib.model.values import Record, format_iso_timestamp
from opslib.runs.checkpoints import RepushCheckpoint
from opslib.runs.directory import RunDirectory
from opslib.runs.tables import UNCONFIRMED, PushRow, append_push
from opslib.runtime.progress import ProgressBar
from opslib.runtime.signals import defer_interrupts

log = logging.getLogger(__name__)

MAX_CONSECUTIVE_FAILURES = 20
"""The run stops after this many consecutive records fail with a transient error."""

_RECHECK_BATCH_SIZE = 50
_SAVE_INTERVAL_SECONDS = 2
_LOG_INTERVAL_SECONDS = 600
_MAX_LOGGED_FAILURES = 5
_POLL_SECONDS = 0.05
_DRAIN_TIMEOUT_SECONDS = 1
"""How long a run that stops waits for the responses to the pushes that are in flight."""

type _Completion = tuple[str, PushResult | None]
"""A record's id and its result, which is None if it was deleted from MongoDB."""


@dataclass(kw_only=True)
class PushSender:
    state: RepushKindState
    checkpoint: RepushCheckpoint
    repository: MongoRepository
    client: PushClient
    checker: ExclusionChecker
    directory: RunDirectory
    clock: Clock
    progress: ProgressBar
    _failure_count: int = 0

    def send_queue(self, concurrency: int) -> None:
        """Push the queue. A signal takes effect between two results, so that none is lost."""
        state, checkpoint = self.state, self.checkpoint
        retry_ids = checkpoint.retry_ids
        checkpoint.set_pending_ids([*state.queue, *state.exclusions])
        for record_id in (*state.exclusions, *state.missing_ids):
            checkpoint.mark_completed(record_id, is_excluded=record_id in state.exclusions)
        saved_at = logged_at = self.clock.monotonic()
        consecutive_failures = 0
        completions = self._push_concurrently(concurrency)
        try:
            with defer_interrupts(self.clock), closing(completions):
                for completed_count, (record_id, result) in enumerate(completions, 1):
                    self._record_result(record_id, result)
                    self.progress(f"Pushing {state.kind.name}", completed_count, len(state.queue))
                    if result is None or not result.is_transient:
                        consecutive_failures = 0
                    elif record_id not in retry_ids:  # or the same records would stop every rerun
                        consecutive_failures += 1
                        if consecutive_failures == MAX_CONSECUTIVE_FAILURES:
                            raise StoreError(
                                f"{consecutive_failures} consecutive records failed "
                                f"({result.error_message}). Resume when DEMI is available."
                            )
                    if (now := self.clock.monotonic()) - saved_at >= _SAVE_INTERVAL_SECONDS:
                        checkpoint.save_state(self.clock.now())
                        saved_at = now
                    if now - logged_at >= _LOG_INTERVAL_SECONDS:
                        log.info("%s", format_counts_line(state, live=True))
                        logged_at = now
        finally:
            checkpoint.save_state(self.clock.now())
            for record_id in sorted(self.state.in_flight_ids):
                self._log_push(record_id, UNCONFIRMED)

    def _push_concurrently(self, worker_count: int) -> Generator[_Completion]:
        """Yield results in completion order, so that a slow response blocks only its own worker."""
        executor = ThreadPoolExecutor(worker_count)
        pending: set[Future[_Completion]] = set()
        remaining_ids = self._recheck_queue()
        try:
            while True:
                for record_id in islice(remaining_ids, 2 * worker_count - len(pending)):
                    pending.add(executor.submit(self._push_record, record_id))
                if not pending:
                    return
                for future in wait(pending, _POLL_SECONDS, FIRST_COMPLETED).done:
                    pending.remove(future)
                    yield future.result()
                self.clock.raise_if_cancelled()
        except BaseException:
            self.clock.stop()  # so that no worker starts another request
            self._drain_pushes(pending)
            raise
        finally:
            executor.shutdown(wait=False)

    def _drain_pushes(self, pending: set[Future[_Completion]]) -> None:
        """Record the results that arrive soon: DEMI writes a push even if this run has stopped."""
        started = [future for future in pending if not future.cancel()]
        for future in wait(started, _DRAIN_TIMEOUT_SECONDS).done:
            if future.exception() is None:
                record_id, result = future.result()
                if not (result and result.is_transient):  # that push stays unconfirmed
                    self._record_result(record_id, result)

    def _recheck_queue(self) -> Iterator[str]:
        """Yield the queue, rechecking each batch just before its pushes: the plan may be stale."""
        for batch in batched(self.state.queue, _RECHECK_BATCH_SIZE, strict=False):
            exclusions = self.checker.find_exclusions(self.state.kind, batch)
            self.state.exclusions.update(exclusions)
            for record_id in exclusions:
                self.checkpoint.mark_completed(record_id, is_excluded=True)
            yield from (record_id for record_id in batch if record_id not in exclusions)

    def _push_record(self, record_id: str) -> _Completion:
        self.clock.raise_if_cancelled()
        push_kind = self.state.push_kind

        def build_payload() -> Record:
            payload = self.repository.get_payload(push_kind, record_id)
            self.state.in_flight_ids.add(record_id)
            return payload

        try:
            return record_id, self.client.push_record(push_kind, record_id, build_payload)
        except RecordNotFoundError:
            return record_id, None

    def _record_result(self, record_id: str, result: PushResult | None) -> None:
        if result is None:
            self.state.missing_ids.add(record_id)
            self.checkpoint.mark_completed(record_id)
            return
        self.state.results[record_id] = result
        self._log_push(record_id, result.status)
        self.state.in_flight_ids.discard(record_id)
        self.checkpoint.mark_completed(record_id, has_failed=result.status == "failed")
        if result.error_message:
            self._failure_count += 1
            if self._failure_count <= _MAX_LOGGED_FAILURES:
                log.error("[repush] DEMI did not accept %s (%s)", record_id, result.error_message)

    def _log_push(self, record_id: str, status: str) -> None:
        timestamp = format_iso_timestamp(self.clock.now())
        append_push(self.directory, PushRow(record_id, self.state.kind.name, status, timestamp))
