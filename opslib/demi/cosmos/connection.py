"""The connection to Cosmos: authentication, request-unit accounting, sessions and retries."""

import base64
import logging
import re
import threading
from collections.abc import Callable
from typing import Any

from azure.core.credentials import TokenCredential
from azure.core.exceptions import AzureError, DecodeError
from azure.cosmos import ContainerProxy, CosmosClient, documents
from tenacity import RetryCallState, Retrying, retry_if_exception
lazy from azure.identity import DefaultAzureCredential

from opslib.common.clock import Clock
from opslib.common.limits import MAX_REQUESTS_PER_QUERY, MAX_STALLED_PAGES
from opslib.demi.cosmos.errors import (
    describe_error,
    get_header,
    get_status,
    is_transient,
    translate_error,
)
from opslib.demi.cosmos.request_units import RequestUnitLimiter
from opslib.demi.cosmos.session_tokens import SessionTokens
from opslib.demi.cosmos.transport import HttpxTransport
from opslib.errors import LimitError, StoreError, UsageError
from opslib.model.values import parse_number
from opslib.settings import MirrorSettings, is_loopback

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 6
MAX_THROTTLED_ATTEMPTS = 12
_MAX_BACKOFF_SECONDS, _MAX_RETRY_AFTER_SECONDS = 8, 30
_MIN_LOGGED_WAIT_SECONDS = 1
_DECODE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""What the SDK raises on a body that is truncated or not from Cosmos."""
_ITEMS_URL = re.compile(r"/colls/([^/]+)/docs\b")


class _CallProgress(threading.local):
    """The responses to this thread's current SDK call, which follows continuations by itself."""

    response_count = 0
    stalled_count = 0


class CosmosConnection:
    def __init__(
        self, settings: MirrorSettings, clock: Clock, credential: TokenCredential | None
    ) -> None:
        self.requests = 0
        self.request_units = 0.0
        self.clock_offset = 0.0
        self.throttled_batch_count = 0
        """Consecutive batches, in any container, that exhausted their retries on HTTP 429."""
        self.limiter = RequestUnitLimiter(settings.opslib_ru_per_second, clock)
        self.session_tokens = SessionTokens()
        self._settings = settings
        self._clock = clock
        self._lock = threading.Lock()
        self._progress = _CallProgress()
        self._partition_fields: dict[str, str] = {}
        key_or_credential = credential or _load_credential(settings)
        transport = HttpxTransport(settings.cosmos_endpoint)
        policy = documents.ConnectionPolicy()  # the SDK reads retry_throttle_total=0 as unset
        policy.RetryOptions = documents.RetryOptions(0)  # type: ignore[attr-defined]
        try:
            self._client = CosmosClient(
                settings.cosmos_endpoint,
                key_or_credential,
                transport=transport,
                # An emulator advertises an https address that it does not serve.
                enable_endpoint_discovery=not is_loopback(settings.cosmos_endpoint),
                no_response_on_write=True,
                raw_response_hook=self._record_response,
                # The SDK's own waits cannot be interrupted, so `call_with_retry` does the waiting.
                retry_connect=0,
                retry_read=0,
                connection_policy=policy,
            )
        except (AzureError, *_DECODE_ERRORS) as error:
            transport.close()
            raise translate_error(error, settings.identity, is_connected=False) from None
        self._database = self._client.get_database_client(settings.cosmos_nosql_database)

    def get_container(self, name: str) -> ContainerProxy:
        self.get_partition_field(name)
        return self._database.get_container_client(name)

    def get_partition_field(self, name: str) -> str:
        if name not in self._partition_fields:
            container = self._database.get_container_client(name)
            try:
                path = self.call_with_retry(lambda: container.read()["partitionKey"]["paths"][0])
            except AzureError as error:
                if get_status(error) != 404 or is_transient(error):
                    raise self.translate_error(error) from None
                raise UsageError(
                    f'{self._settings.identity} has no container "{name}", and opslib never '
                    "creates one. Check COSMOS_ENDPOINT and COSMOS_NOSQL_DATABASE."
                ) from None
            self._partition_fields[name] = path.removeprefix("/")
        return self._partition_fields[name]

    def call_with_retry[T](
        self,
        call: Callable[[], T],
        *,
        estimated_units: float = 1,
        should_retry: Callable[[BaseException], bool] = is_transient,
    ) -> T:
        """Run `call` within the request-unit budget, and retry it. It must be idempotent."""

        def attempt_call() -> T:
            self._progress.response_count = self._progress.stalled_count = 0
            with self.limiter.reserve_units(estimated_units):
                try:
                    return call()
                except _DECODE_ERRORS as error:
                    raise DecodeError("an unparseable response") from error

        return Retrying(
            retry=retry_if_exception(should_retry),
            stop=_is_last_attempt,
            wait=_compute_wait,
            before_sleep=_log_retry,
            sleep=self._clock.sleep,
            reraise=True,
        )(attempt_call)

    def translate_error(self, error: Exception) -> StoreError:
        is_connected = bool(self._partition_fields)
        return translate_error(error, self._settings.identity, is_connected=is_connected)

    def close(self) -> None:
        self._client.close()

    def _record_response(self, pipeline_response: Any) -> None:
        request, response = pipeline_response.http_request, pipeline_response.http_response
        charge = parse_number(response.headers.get("x-ms-request-charge")) or 0
        self.limiter.record_charge(charge)
        with self._lock:
            self.requests += 1
            self.request_units += charge
        if (offset := self._clock.measure_offset(response.headers)) is not None:
            self.clock_offset = offset
        if response.status_code == 200 and not response.body():
            raise DecodeError("an empty response")  # The SDK would read it as no rows.
        if match := _ITEMS_URL.search(request.url):
            token = response.headers.get("x-ms-session-token", "")
            self.session_tokens.merge_header(match[1], token)
            if continuation := response.headers.get("x-ms-continuation"):
                self._check_progress(continuation == request.headers.get("x-ms-continuation"))

    def _check_progress(self, is_stalled: bool) -> None:
        self._clock.raise_if_cancelled()
        progress = self._progress
        progress.response_count += 1
        progress.stalled_count = progress.stalled_count + 1 if is_stalled else 0
        if (
            progress.stalled_count >= MAX_STALLED_PAGES
            or progress.response_count > MAX_REQUESTS_PER_QUERY
        ):
            raise LimitError(
                f"A query to {self._settings.identity} makes no progress. The limit is "
                f"{MAX_STALLED_PAGES} repeated or {MAX_REQUESTS_PER_QUERY:,} empty pages."
            )


def _load_credential(settings: MirrorSettings) -> str | TokenCredential:
    if settings.cosmos_key:
        key = settings.cosmos_key.get_secret_value()
        try:
            base64.b64decode(key, validate=True)
        except ValueError:
            raise UsageError(
                "COSMOS_KEY is invalid: it must be the account's key alone, which is base64."
            ) from None
        return key
    if is_loopback(settings.cosmos_endpoint):
        raise UsageError("COSMOS_KEY is not set. An emulator on this machine needs its key.")
    return DefaultAzureCredential()


def _get_error(state: RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error


def _get_max_attempts(state: RetryCallState) -> int:
    return MAX_THROTTLED_ATTEMPTS if get_status(_get_error(state)) == 429 else MAX_ATTEMPTS


def _is_last_attempt(state: RetryCallState) -> bool:
    return state.attempt_number >= _get_max_attempts(state)


def _compute_wait(state: RetryCallState) -> float:
    retry_after_ms = parse_number(get_header(_get_error(state), "x-ms-retry-after-ms")) or 0
    backoff = min(0.25 * 2.0 ** (state.attempt_number - 1), _MAX_BACKOFF_SECONDS)
    return max(min(retry_after_ms / 1000, _MAX_RETRY_AFTER_SECONDS), backoff)


def _log_retry(state: RetryCallState) -> None:
    if state.upcoming_sleep >= _MIN_LOGGED_WAIT_SECONDS:
        log.warning(
            "[mirror] %s: retrying in %.0fs (attempt %d/%d)",
            describe_error(_get_error(state)),
            state.upcoming_sleep,
            state.attempt_number,
            _get_max_attempts(state),
        )
