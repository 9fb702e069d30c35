"""Sends the Cosmos SDK's requests through `opslib.common.http`."""

import threading
from typing import Any, cast

import httpx
from azure.core.exceptions import ServiceRequestError, ServiceResponseError
from azure.core.pipeline.transport import HttpRequest, HttpResponse, HttpTransport
from azure.core.utils import case_insensitive_dict

from opslib.common.http import ResponseTooLargeError, create_http_client, describe_http_error
from opslib.errors import LimitError
from opslib.settings import is_loopback

REQUEST_TIMEOUT_SECONDS = 65


class ConnectError(ServiceRequestError):
    """The request was not sent. The message is safe to show."""


class ResponseError(ServiceResponseError):
    """The request may have been processed. The message is safe to show."""


class HttpxTransport(HttpTransport[HttpRequest, HttpResponse]):
    """Keeps one client per origin, because an account advertises regional endpoints."""

    def __init__(self, endpoint: str) -> None:
        self._lock = threading.Lock()
        self._clients: dict[tuple[str, ...], httpx.Client] = {}
        self._is_closed = False
        self._get_client(endpoint)  # Validates the proxy and CA variables.

    def send(self, request: HttpRequest, **options: Any) -> HttpResponse:
        headers = {k: v for k, v in request.headers.items() if k.lower() != "content-length"}
        try:
            response = self._get_client(request.url).request(
                request.method,
                request.url,
                headers=headers,
                content=cast(bytes | None, request.data),
            )
        except ResponseTooLargeError as error:
            raise LimitError(f"A Cosmos request failed: {error}. Check COSMOS_ENDPOINT.") from None
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise ConnectError(describe_http_error(error)) from None
        except httpx.HTTPError as error:
            raise ResponseError(describe_http_error(error)) from None
        return _BufferedResponse(request, response)

    def open(self) -> None:
        """Clients are created on first use."""

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for client in self._clients.values():
                client.close()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _get_client(self, url: str) -> httpx.Client:
        origin = tuple(url.split("/", 3)[:3])
        with self._lock:
            if self._is_closed:
                raise ConnectError("the store is closed")
            if origin not in self._clients:
                self._clients[origin] = create_http_client(
                    "/".join(origin),
                    timeout_seconds=REQUEST_TIMEOUT_SECONDS,
                    # An emulator has a self-signed certificate.
                    verify_tls=not is_loopback(url),
                )
            return self._clients[origin]


class _BufferedResponse(HttpResponse):
    def __init__(self, request: HttpRequest, response: httpx.Response) -> None:
        super().__init__(request, None)
        self.status_code = response.status_code
        self.reason = response.reason_phrase
        self.headers = case_insensitive_dict(response.headers.items())
        self.content_type = response.headers.get("content-type")
        self._content = response.content

    def body(self) -> bytes:
        return self._content
