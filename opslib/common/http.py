"""Builds every HTTP client, so that proxies, CAs, the deadline and the size limit apply alike."""

import os
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import certifi
import httpcore
import httpx
from requests.utils import get_environ_proxies, select_proxy

from opslib.common.limits import MAX_RESPONSE_BYTES, MEGABYTE
from opslib.errors import UsageError

CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
CONNECT_TIMEOUT_SECONDS = 10
_PROXY_VARIABLES = "HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY"


class ResponseTooLargeError(httpx.TransportError):
    """The response body exceeds MAX_RESPONSE_BYTES. A retry would not help."""


def create_http_client(
    url: str,
    *,
    timeout_seconds: float,
    headers: Mapping[str, str] | None = None,
    verify_tls: bool = True,
) -> httpx.Client:
    """Return a thread-safe client for the server at `url`, which is also its `base_url`.

    `timeout_seconds` is the deadline for each request, from connecting to the body's last byte.
    Raises UsageError if a proxy or CA variable that applies to `url` is invalid.
    """
    return _Client(
        base_url=url,
        headers={"Accept-Encoding": "gzip", **(headers or {})},
        timeout=httpx.Timeout(timeout_seconds, connect=CONNECT_TIMEOUT_SECONDS),
        transport=_BoundedTransport(url, timeout_seconds, verify_tls=verify_tls),
        trust_env=False,
    )


def get_proxy(url: str) -> httpx.Proxy | None:
    """Return the proxy that the standard variables select for `url`."""
    try:
        address = select_proxy(url, get_environ_proxies(url))
        return (
            httpx.Proxy(address if "://" in address else f"http://{address}") if address else None
        )
    except ValueError, httpx.InvalidURL:
        # The library's message can quote the proxy's password.
        raise UsageError(
            f"The proxy must be an http://, https:// or socks5:// URL. Check {_PROXY_VARIABLES}."
        ) from None


def describe_http_error(error: Exception) -> str:
    """Return the cause of a failed request, without any of the response's content."""
    if is_certificate_error(error):
        return (
            "its TLS certificate is not trusted; for a private CA, set SSL_CERT_FILE to that CA's "
            "PEM file"
        )
    if isinstance(error, ResponseTooLargeError):
        return str(error)
    if isinstance(error, httpx.ProxyError):
        return f"the proxy failed; check {_PROXY_VARIABLES}"
    # The message of a protocol error quotes the bytes that it could not parse.
    has_safe_message = isinstance(error, httpx.NetworkError | httpx.TimeoutException)
    return f"{type(error).__name__}: {error}" if has_safe_message else type(error).__name__


def is_certificate_error(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _create_ssl_context() -> ssl.SSLContext:
    """Trust the public CAs, and those that the CA variables name."""
    context = ssl.create_default_context(cafile=certifi.where())
    for name in CA_VARIABLES:
        if not (path := os.environ.get(name, "").strip()):
            continue
        try:
            if any(Path(part).is_dir() for part in path.split(os.pathsep)):
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(cafile=path)
        except OSError as error:
            cause = "it is not a PEM file" if isinstance(error, ssl.SSLError) else error.strerror
            raise UsageError(f"{name} names {path}, which cannot be loaded: {cause}.") from None
    return context


class _Client(httpx.Client):
    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        response = super().send(request, **options)
        if response.is_closed:
            # httpx's stream refers back to the response. That cycle would keep the body in memory.
            response.stream = httpx.ByteStream(b"")
        return response


class _BoundedTransport(httpx.BaseTransport):
    """httpx's own transport times each socket operation separately, and has no deadline."""

    def __init__(self, url: str, timeout_seconds: float, *, verify_tls: bool) -> None:
        proxy = get_proxy(url)
        is_tls_proxy = proxy is not None and proxy.url.scheme == "https"
        uses_tls = verify_tls and httpx.URL(url).scheme == "https"
        self._has_proxy = proxy is not None
        self._deadline = _Deadline(timeout_seconds)
        self._connections = httpcore.ConnectionPool(
            ssl_context=_create_ssl_context() if uses_tls else httpx.create_ssl_context(False),
            proxy=None
            if proxy is None
            else httpcore.Proxy(
                str(proxy.url),
                auth=proxy.raw_auth,
                ssl_context=_create_ssl_context() if is_tls_proxy else None,
            ),
            max_connections=100,
            keepalive_expiry=5,
            network_backend=_DeadlineBackend(self._deadline),
        )

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        self._deadline.restart()
        core_request = httpcore.Request(
            request.method,
            str(request.url.copy_with(userinfo=b"")),
            headers=request.headers.raw,
            content=request.read(),
            extensions=request.extensions,
        )
        try:
            with _translate_errors():
                response = self._connections.handle_request(core_request)
        except httpx.ConnectError as error:
            if self._has_proxy:
                raise httpx.ConnectError(f"{error}, through the proxy; check NO_PROXY") from error
            raise
        headers = httpx.Headers(response.headers)
        body = _BoundedBody(response, headers.pop("content-encoding", "identity"))
        return httpx.Response(
            response.status, headers=headers, stream=body, extensions=response.extensions
        )

    def close(self) -> None:
        self._connections.close()


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise each of httpcore's errors as the httpx error that has the same name."""
    try:
        yield
    except (
        httpcore.TimeoutException,
        httpcore.NetworkError,
        httpcore.ProtocolError,
        httpcore.ProxyError,
        httpcore.UnsupportedProtocol,
    ) as error:
        raise getattr(httpx, type(error).__name__)(str(error)) from error


class _BoundedBody(httpx.SyncByteStream):
    """The decompressed body of `response`, up to MAX_RESPONSE_BYTES."""

    def __init__(self, response: httpcore.Response, encoding: str) -> None:
        self._response = response
        self._encoding = encoding

    def __iter__(self) -> Iterator[bytes]:
        # With nested encodings, one chunk could expand without bound before it is counted.
        if "," in self._encoding:
            raise httpx.DecodingError("more than one Content-Encoding")
        headers = {"content-encoding": self._encoding}
        decoder = httpx.Response(200, headers=headers, content=self._response.iter_stream())
        size_bytes = 0
        with _translate_errors():
            for chunk in decoder.iter_bytes():
                size_bytes += len(chunk)
                if size_bytes > MAX_RESPONSE_BYTES:
                    raise ResponseTooLargeError(
                        f"the response exceeds the limit of {MAX_RESPONSE_BYTES // MEGABYTE} MB"
                    )
                yield chunk

    def close(self) -> None:
        self._response.close()


class _Deadline(threading.local):
    """The deadline of the calling thread's current request."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self.restart()

    def restart(self) -> None:
        self._expires_at = time.monotonic() + self._timeout_seconds

    def clamp_timeout(self, timeout: float | None) -> float:
        remaining_seconds = self._expires_at - time.monotonic()
        if remaining_seconds <= 0:
            raise httpcore.ReadTimeout(f"not finished after {self._timeout_seconds:g} s")
        return min(timeout or remaining_seconds, remaining_seconds)


class _DeadlineBackend(httpcore.SyncBackend):
    def __init__(self, deadline: _Deadline) -> None:
        self._deadline = deadline

    def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *args: Any, **kwargs: Any
    ) -> httpcore.NetworkStream:
        timeout = self._deadline.clamp_timeout(timeout)
        stream = super().connect_tcp(host, port, timeout, *args, **kwargs)
        return _DeadlineStream(stream, self._deadline)


class _DeadlineStream(httpcore.NetworkStream):
    def __init__(self, stream: httpcore.NetworkStream, deadline: _Deadline) -> None:
        self._stream = stream
        self._deadline = deadline

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return self._stream.read(max_bytes, self._deadline.clamp_timeout(timeout))

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._stream.write(buffer, self._deadline.clamp_timeout(timeout))

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.NetworkStream:
        timeout = self._deadline.clamp_timeout(timeout)
        stream = self._stream.start_tls(ssl_context, server_hostname, timeout)
        return _DeadlineStream(stream, self._deadline)

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)

    def close(self) -> None:
        self._stream.close()
