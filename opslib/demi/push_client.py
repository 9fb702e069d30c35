"""Sends push payloads through DEMI's gateway, at a fixed rate."""

from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

import httpx
from tenacity import Retrying, retry_if_result, stop_after_attempt, wait_fixed

from opslib.common.clock import Clock
from opslib.common.http import create_http_client, describe_http_error
from opslib.common.json import decode_response, encode_json
from opslib.common.rate_limit import HttpRateLimiter
from opslib.errors import LimitError, StoreError, UsageError
from opslib.model.values import Record
from opslib.settings import PushSettings

KEY_HEADER = "Ocp-Apim-Subscription-Key"
ROUTES = frozendict(
    project="projects",
    document="documents",
    commentPeriod="commentperiods",
    comment="comments",
    organization="organizations",
    projectNotification="notifications",
    recentActivity="updates",
)

MAX_ATTEMPTS = 2
RETRY_DELAY_SECONDS = 1.5
# A project's push cascades to its documents, and a retry would start a second cascade.
_TIMEOUT_SECONDS = 120
# The server's own error text is not used, because it can quote the payload.
_ERROR_MESSAGES = frozendict(
    {
        400: "DEMI cannot map this record",
        404: "its parent is not in DEMI; push the parent first",
        409: "DEMI stores this id twice; run a repair",
        413: "the body is too large",
        500: "DEMI failed, perhaps after writing the row",
        503: "DEMI is unavailable, or its write conflicted repeatedly",
    }
)

type PushStatus = Literal["accepted", "stale", "sealed", "ignored", "failed", "rejected"]
"""`stale`, `sealed`, `ignored`: DEMI returned 200 and, by its own rules, wrote nothing.
`failed`: a later push can succeed. `rejected`: none can until the record is corrected in Eagle."""


class PushResult(NamedTuple):
    status: PushStatus
    error_message: str = ""
    is_transient: bool = False
    """The server or the network failed; the record itself may be valid."""


class PushClient:
    """Thread-safe. `rate` is in requests a minute, retries included."""

    def __init__(self, settings: PushSettings, clock: Clock, *, rate: float) -> None:
        key = settings.demi_apim_key.get_secret_value().strip()
        if not (key and key.isascii() and key.isprintable()):
            raise UsageError("DEMI_APIM_KEY is invalid: it must be one line of printable ASCII.")
        self.rate_limiter = HttpRateLimiter("repush", clock, interval=60 / rate)
        self._settings = settings
        self._clock = clock
        self._has_connected = self._is_key_accepted = False
        self._http = create_http_client(
            settings.demi_api_base,
            timeout_seconds=_TIMEOUT_SECONDS,
            headers={KEY_HEADER: key, "Content-Type": "application/json"},
        )

    def push_record(
        self, push_kind: str, record_id: str, build_payload: Callable[[], Record]
    ) -> PushResult:
        """PUT one record. Raise StoreError if the key or the address is wrong.

        `build_payload` is called once, when the rate limiter admits the first attempt. A retry
        sends the same bytes: with a new timestamp, an old payload could outrank a newer push.
        """
        url = f"{self._settings.demi_api_base}/eagle/{ROUTES[push_kind]}/{record_id}"
        retrying = Retrying(
            retry=retry_if_result(lambda result: result.is_transient),
            stop=stop_after_attempt(MAX_ATTEMPTS),
            wait=wait_fixed(RETRY_DELAY_SECONDS),
            sleep=self._clock.sleep,
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        return retrying(self._send_put, url, cache(lambda: encode_json(build_payload())))

    def check_gateway(self) -> None:
        """Send a GET, which cannot write. Raise StoreError if it fails or the key is rejected."""
        try:
            response = self._http.get(f"{self._settings.demi_api_base}/eagle/projects", timeout=10)
        except httpx.RequestError as error:
            raise self._build_address_error(
                f"is unreachable ({describe_http_error(error)})"
            ) from None
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise self._build_key_error(response.status_code)
        if response.is_server_error:
            raise StoreError(
                f"{self._settings.identity} returned HTTP {response.status_code}. Retry later."
            )

    def close(self) -> None:
        self._http.close()

    def _send_put(self, url: str, get_content: Callable[[], bytes]) -> PushResult:
        try:
            response = self.rate_limiter.send(lambda: self._http.put(url, content=get_content()))
        except httpx.RequestError as error:
            cause = describe_http_error(error)
            is_connect_error = isinstance(
                error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError
            )
            if is_connect_error and not self._has_connected:
                raise self._build_address_error(f"is unreachable ({cause})") from None
            return PushResult("failed", f"no response ({cause})", is_transient=True)
        self._has_connected = True
        return self._parse_response(response)

    def _parse_response(self, response: httpx.Response) -> PushResult:
        status_code, body = response.status_code, _parse_json_object(response)
        # A firewall can block one record with an HTML 403; the gateway rejects a key in JSON.
        if status_code == 401 or (status_code == 403 and (body or not self._is_key_accepted)):
            raise self._build_key_error(status_code)
        if response.is_success and (body.get("ok") is True or "action" in body):
            self._is_key_accepted = True
            return PushResult(_get_success_status(body))
        if status_code == 404 and body.get("code") == "PARENT_REF_INVALID":
            return PushResult("rejected", "404: its parent reference is missing or malformed")
        # Older DEMI versions send no `code`, and name the parent in `error`.
        is_parent_missing = "parent" in f"{body.get('error')} {body.get('code')}".lower()
        is_route_missing = status_code == 404 and not is_parent_missing
        if status_code < 400 or status_code in (405, 501) or is_route_missing:
            raise self._build_address_error(f"is not DEMI's push endpoint (HTTP {status_code})")
        message = _ERROR_MESSAGES.get(status_code, "the request was refused")
        return PushResult("failed", f"{status_code}: {message}", is_transient=status_code >= 500)

    def _build_key_error(self, status_code: int) -> StoreError:
        return StoreError(
            f"{self._settings.identity} rejected the key (HTTP {status_code}). "
            "Set DEMI_APIM_KEY to eagle-api's subscription key for this environment."
        )

    def _build_address_error(self, problem: str) -> StoreError:
        return StoreError(
            f"{self._settings.identity} {problem}. Check DEMI_API_BASE: it is the gateway's URL up "
            "to, but without, /eagle."
        )


def _get_success_status(body: Record) -> PushStatus:
    if body.get("ignored") == "stale":
        return "stale"
    if "action" not in body:
        return "sealed"
    return "ignored" if body["action"] == "ignored" else "accepted"


def _parse_json_object(response: httpx.Response) -> Record:
    try:
        body = decode_response(response.content)
    except ValueError, LimitError:
        return {}
    return body if isinstance(body, dict) else {}
