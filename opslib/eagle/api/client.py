"""GET requests to eagle-api, with rate limiting, retries and JSON decoding."""

import threading
from collections.abc import Sequence
from typing import Any

import httpx
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from opslib.common.clock import Clock
from opslib.common.http import ResponseTooLargeError, create_http_client, describe_http_error
from opslib.common.json import decode_response
from opslib.common.rate_limit import HttpRateLimiter
from opslib.errors import LimitError, ReadError
from opslib.settings import EagleSettings

MAX_IN_FLIGHT = 4
MAX_VALUES_PER_PARAMETER = 20
"""Above 20 values, some Express releases stop parsing a repeated parameter as a list."""
MAX_ATTEMPTS = 3

type Query = Sequence[tuple[str, str | int]]


class _TransientError(ReadError):
    """A retry may succeed."""


class ApiClient:
    def __init__(self, settings: EagleSettings, clock: Clock) -> None:
        self.rate_limiter = HttpRateLimiter("eagle", clock)
        self.clock_offset = 0.0
        self._clock = clock
        self._identity = settings.identity
        self._semaphore = threading.Semaphore(MAX_IN_FLIGHT)
        self._client = create_http_client(
            settings.eagle_api_base,
            timeout_seconds=settings.seed_fetch_timeout_ms / 1000,
            # eagle-api marks its responses as cacheable, and a recheck needs a new one.
            headers={"Accept": "application/json", "Cache-Control": "no-cache"},
        )

    def get_json(self, path: str, query: Query) -> tuple[Any, httpx.Headers]:
        """Return the JSON body and the headers of a 200 response, or raise ReadError."""
        retrying = Retrying(
            retry=retry_if_exception_type(_TransientError),
            stop=stop_after_attempt(MAX_ATTEMPTS),
            wait=wait_exponential(),
            sleep=self._clock.sleep,
            reraise=True,
        )
        return retrying(self._send_request, path, query)

    def close(self) -> None:
        self._client.close()

    def _send_request(self, path: str, query: Query) -> tuple[Any, httpx.Headers]:
        request = f"GET {self._identity}/{path}"
        try:
            with self._semaphore:
                response = self.rate_limiter.send(
                    lambda: self._client.get(path, params=list(query))
                )
        except httpx.HTTPError as error:
            error_type = LimitError if isinstance(error, ResponseTooLargeError) else _TransientError
            raise error_type(
                f"{request} failed ({describe_http_error(error)}). "
                "Check EAGLE_API_BASE and the network."
            ) from None
        if (offset := self._clock.measure_offset(response.headers)) is not None:
            self.clock_offset = offset
        status = response.status_code
        if status >= 500 or status == httpx.codes.REQUEST_TIMEOUT:
            raise _TransientError(
                f"{request} returned HTTP {status}. Retry when eagle-api is available."
            )
        if status != httpx.codes.OK:
            raise ReadError(f"{request} returned HTTP {status}. Check EAGLE_API_BASE.")
        try:
            return decode_response(response.content), response.headers
        except LimitError as error:
            raise LimitError(f"{request} failed. {error} Check EAGLE_API_BASE.") from None
        except ValueError:
            raise _TransientError(
                f"{request} returned a body that is not JSON. Check EAGLE_API_BASE."
            ) from None
