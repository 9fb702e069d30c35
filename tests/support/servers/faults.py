"""A scripted proxy that puts faults between a real client and a server of the tests.

    with run_fault_proxy(cosmos_url) as proxy:
        proxy.add_fault(return_status(503), when=is_batch, times=2)
        ...  # point the client at proxy.url

A fault takes the request and a function that forwards it. It returns the response to send, or None
to close the connection without one.
"""

import json
import math
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import httpx
from werkzeug.serving import generate_adhoc_ssl_context

ALWAYS = math.inf
_PER_HOP = ("connection", "content-length", "host", "keep-alive", "transfer-encoding")


@dataclass(frozen=True)
class Request:
    method: str
    url: httpx.URL
    headers: httpx.Headers
    body: bytes

    def json(self):
        return json.loads(self.body)


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    missing_bytes: int = 0  # bytes counted in Content-Length, but never sent
    byte_delay: float = 0  # seconds between one byte and the next


@dataclass
class FaultRule:
    fault: Callable
    when: Callable
    times: float
    after: int
    hits: int = 0


class Proxy:
    """`requests` holds every request, and `most_in_flight` the peak concurrency."""

    def __init__(self, client, url):
        self.url = url
        self.requests = []
        self.most_in_flight = 0
        self._client = client
        self._rules = []
        self._in_flight = 0
        self._lock = threading.Lock()

    def add_fault(self, fault, *, when=lambda request: True, times=1, after=0):
        """Apply `fault` to matching requests, except the first `after`. The rule counts hits."""
        self._rules.append(FaultRule(fault, when, times, after))
        return self._rules[-1]

    def clear_faults(self):
        self._rules = []

    def list_requests(self, when):
        return list(filter(when, self.requests))

    def handle_request(self, request):
        with self._lock:
            self.requests.append(request)
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
            fault = self._select_fault(request)
        try:
            return (
                fault(request, self._forward_request) if fault else self._forward_request(request)
            )
        finally:
            with self._lock:
                self._in_flight -= 1

    def _select_fault(self, request):
        for rule in self._rules:
            if rule.hits < rule.times and rule.when(request):
                rule.after -= 1
                if rule.after < 0:
                    rule.hits += 1
                    return rule.fault
        return None

    def _forward_request(self, request):
        headers = _remove_hop_headers(request.headers)
        upstream_response = self._client.request(
            request.method, request.url, headers=headers, content=request.body
        )
        return Response(
            upstream_response.status_code,
            upstream_response.content,
            _remove_hop_headers(upstream_response.headers),
        )


@contextmanager
def run_fault_proxy(upstream, *, tls=False):
    """Yield a proxy to `upstream`, whose `url` keeps the upstream's path."""
    parts = urlsplit(upstream)
    base_url = f"http://{parts.netloc}"
    with (
        # The upstream has no TLS, and verify=True would load the CA bundle for each proxy.
        httpx.Client(base_url=base_url, trust_env=False, timeout=60, verify=False) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server,
    ):
        if tls:
            context = generate_adhoc_ssl_context()
            server.socket = context.wrap_socket(server.socket, server_side=True)
        origin = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.proxy = Proxy(client, origin + parts.path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.proxy
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # the client disconnected, which some tests expect
            super().handle()

    def _serve_request(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = httpx.Headers(self.headers.items())
        response = self.server.proxy.handle_request(
            Request(self.command, httpx.URL(self.path), headers, body)
        )
        self.close_connection = response is None or response.missing_bytes > 0
        if response is None:
            return
        self.send_response_only(response.status)
        length = len(response.body) + response.missing_bytes
        for name, value in {**response.headers, "content-length": length}.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in (
            (bytes([byte]) for byte in response.body) if response.byte_delay else [response.body]
        ):
            self.wfile.write(chunk)
            time.sleep(response.byte_delay)

    do_DELETE = do_GET = do_PATCH = do_POST = do_PUT = _serve_request  # noqa: N815


def _remove_hop_headers(headers):
    return {name: value for name, value in headers.items() if name not in _PER_HOP}


# Faults for any server.


def return_status(code, headers=None, body=b'{"message": "scripted"}'):
    """Respond without forwarding the request."""
    return lambda request, forward: Response(code, body, headers or {})


def drop_connection(request, forward):
    """The connection closes before the server has the request."""


def drop_response(request, forward):
    """The server processes the request, and then the connection closes."""
    forward(request)


def commit_then_return(fault):
    """The server processes the request, but the client gets `fault`."""

    def commit_and_fail(request, forward):
        forward(request)
        return fault(request, forward)

    return commit_and_fail


def truncate_body(request, forward):
    """The connection closes half-way through the body."""
    response = forward(request)
    half = len(response.body) // 2
    return replace(response, body=response.body[:half], missing_bytes=len(response.body) - half)


def close_mid_body(request, forward):
    """Half of the body arrives with a matching Content-Length."""
    response = forward(request)
    return replace(response, body=response.body[: len(response.body) // 2])


def stream_slowly(request, forward):
    return replace(forward(request), byte_delay=0.02)


def rewrite_body(change):
    """The server's JSON body, after `change`."""

    def fault(request, forward):
        response = forward(request)
        return replace(response, body=json.dumps(change(json.loads(response.body))).encode())

    return fault


def add_headers(changes):
    """The server's response with `changes` applied to its headers. None removes one."""

    def fault(request, forward):
        response = forward(request)
        headers = {k: v for k, v in {**response.headers, **changes}.items() if v is not None}
        return replace(response, headers=headers)

    return fault


html = return_status(200, {"content-type": "text/html"}, b"<html><body>Sign in</body></html>")

ANY_SERVER = {
    "408": return_status(408),
    "500": return_status(500),
    "502 page": return_status(502, {"content-type": "text/html"}, b"<html>Bad gateway</html>"),
    "503": return_status(503),
    "dropped": drop_connection,
    "response lost": drop_response,
    "truncated": truncate_body,
    "partial body": close_mid_body,
    "html": html,
    "no body": return_status(200, body=b""),
}
"""The faults that a client should retry, by name."""


# Cosmos.


def is_batch(request):
    return "x-ms-cosmos-is-batch-request" in request.headers


def is_count(request):
    return "x-ms-documentdb-isquery" in request.headers and b"COUNT(" in request.body


def is_page(request):
    """A query for rows."""
    return "x-ms-documentdb-isquery" in request.headers and not is_count(request)


def fail_batch_operation(code, *, index=0):
    """A 207 in which one operation has this status, and nothing was written."""

    def fault(request, forward):
        results = [{"statusCode": code if n == index else 424} for n in range(len(request.json()))]
        return Response(207, json.dumps(results).encode(), {"x-ms-retry-after-ms": "1"})

    return fault


def return_empty_page(request, forward):
    """No rows, and a continuation that leads to the page that was requested."""
    token = request.headers.get("x-ms-continuation", '{"from": 0}')
    return Response(200, b'{"Documents": [], "_count": 0}', {"x-ms-continuation": token})


continuation_lost = add_headers({"x-ms-continuation": None})

COSMOS = {
    **ANY_SERVER,
    "429": return_status(429, {"x-ms-retry-after-ms": "1"}),
    "449": return_status(449),
    "foreign JSON": return_status(200, body=b'{"status": "ok"}'),
}
EAGLE = {**ANY_SERVER, "429": return_status(429, {"retry-after": "1"})}
