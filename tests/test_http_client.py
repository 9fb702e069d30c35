"""Proxy and CA variables and the deadline, on loopback servers."""

import os
import ssl
import time
import weakref
from contextlib import closing, contextmanager

import httpx
import pytest
from werkzeug.serving import make_ssl_devcert

from opslib.common.clock import Clock
from opslib.common.http import CA_VARIABLES, create_http_client, get_proxy
from opslib.demi.cosmos import CosmosStore
from opslib.eagle.api.source import ApiSource
from opslib.errors import ReadError, UsageError
from opslib.model.kinds import LISTS
from opslib.settings import EagleSettings, MirrorSettings
from tests.support.servers.cosmos import create_scratch_database
from tests.support.servers.port_forward import relay_to_port, serve_tcp

BODY = b'[{"searchResults": [], "meta": []}]'
RESPONSE = b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%s" % (
    len(BODY),
    BODY,
)


@pytest.fixture(autouse=True)
def clear_variables(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name in CA_VARIABLES:
            monkeypatch.delenv(name)


def send_response(connection):
    request = connection.recv(65536)
    connection.sendall(RESPONSE)
    return request


def count_lists(origin, **options):
    settings = EagleSettings(eagle_api_base=f"{origin}/api/public", **options)
    with closing(ApiSource(settings, Clock(speed=1000))) as source:
        return source.count_records(LISTS)


@contextmanager
def serve_socks_proxy():
    """Yield the URL of a SOCKS5 proxy that reaches only loopback, and the ports that it reached."""
    target_ports = []

    def handle_connection(client):
        client.recv(16)
        client.sendall(b"\x05\x00")
        target_ports.append(target_port := int.from_bytes(client.recv(512)[-2:]))
        client.sendall(b"\x05\x00\x00\x01" + bytes(6))
        relay_to_port(client, target_port)

    with serve_tcp(handle_connection) as port:
        yield f"socks5://127.0.0.1:{port}", target_ports


@pytest.mark.parametrize(("no_proxy", "is_proxied"), [("", True), ("localhost, 127.0.0.1", False)])
def test_socks_proxy_applies_to_eagle_and_cosmos_unless_excluded(
    monkeypatch, cosmos_server, no_proxy, is_proxied
):
    with (
        create_scratch_database(cosmos_server) as env,
        serve_tcp(send_response) as eagle_port,
        serve_socks_proxy() as (proxy_url, target_ports),
        monkeypatch.context() as patch,
    ):
        for name, value in {**env, "ALL_PROXY": proxy_url, "NO_PROXY": no_proxy}.items():
            patch.setenv(name, value)
        assert count_lists(f"http://127.0.0.1:{eagle_port}") == 0
        with closing(CosmosStore(MirrorSettings.load())) as store:
            assert store.get_partition_field("comments") == "periodId"
    expected_ports = {eagle_port, httpx.URL(cosmos_server).port} if is_proxied else set()
    assert set(target_ports) == expected_ports


def test_http_proxy_receives_request_with_its_credentials(monkeypatch):
    requests = []

    def record_request(connection):
        requests.append(connection.recv(65536))
        connection.sendall(RESPONSE)

    with serve_tcp(send_response) as port, serve_tcp(record_request) as proxy_port:
        monkeypatch.setenv("http_proxy", f"user:secret@127.0.0.1:{proxy_port}")
        count_lists(f"http://127.0.0.1:{port}")
    assert requests[0].startswith(b"GET http://127.0.0.1:%d/api/public/search" % port)
    assert b"Proxy-Authorization: Basic dXNlcjpzZWNyZXQ=" in requests[0]


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_proxied"),
    [
        ("*", "https://eagle.example", False),
        (".example", "https://eagle.example", False),
        ("eagle.example:8443", "https://eagle.example:8443", False),
        ("127.0.0.0/8", "https://127.0.0.9", False),
        ("::1,fd00::/8,[::1]", "https://eagle.example", True),
        ("demi.example", "https://eagle.example", True),
    ],
)
def test_get_proxy_follows_no_proxy(monkeypatch, no_proxy, url, is_proxied):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (get_proxy(url) is not None) is is_proxied


@pytest.mark.parametrize("value", ["ftp://user:hunter2@127.0.0.1", "http://user:hunter2@[::1"])
def test_invalid_proxy_raises_only_where_it_applies(monkeypatch, value):
    monkeypatch.setenv("HTTPS_PROXY", value)
    assert get_proxy("http://127.0.0.1") is None
    with pytest.raises(UsageError, match="HTTPS_PROXY") as info:
        get_proxy("https://127.0.0.1")
    assert "hunter2" not in str(info.value)


@pytest.fixture
def tls_server(tmp_path):
    """The origin of a server with a self-signed certificate, and the certificate's path."""
    certificate_path, key_path = make_ssl_devcert(str(tmp_path / "server"), host="localhost")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path, key_path)

    def handle_connection(connection):
        with context.wrap_socket(connection, server_side=True) as tls_connection:
            send_response(tls_connection)

    with serve_tcp(handle_connection) as port:
        yield f"https://localhost:{port}", certificate_path


@pytest.mark.parametrize("name", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_private_ca_is_trusted_only_when_a_variable_names_it(monkeypatch, tls_server, name):
    origin, certificate_path = tls_server
    with pytest.raises(ReadError, match="set SSL_CERT_FILE"):
        count_lists(origin)
    monkeypatch.setenv(name, certificate_path)
    assert count_lists(origin) == 0


@pytest.mark.parametrize("name", CA_VARIABLES)
@pytest.mark.parametrize("content", [None, "not a certificate"], ids=["missing", "invalid"])
def test_unusable_ca_file_raises_only_for_https(monkeypatch, tmp_path, name, content):
    path = tmp_path / "ca.pem"
    if content:
        path.write_text(content)
    monkeypatch.setenv(name, str(path))
    create_http_client("http://127.0.0.1", timeout_seconds=1).close()
    with pytest.raises(UsageError, match=f"^{name} names "):
        create_http_client("https://127.0.0.1", timeout_seconds=1)


@pytest.mark.parametrize("prefix", [b"HTTP/1.1 200 OK\r\nx: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_deadline_covers_endless_headers_and_body(prefix):
    def send_slowly(connection):
        connection.recv(65536)
        connection.sendall(prefix)
        while True:
            connection.sendall(b"a")
            time.sleep(0.02)

    with (
        serve_tcp(send_slowly) as port,
        create_http_client(f"http://127.0.0.1:{port}", timeout_seconds=0.3) as client,
        pytest.raises(httpx.ReadTimeout),
    ):
        client.get("/")


def test_response_is_freed_without_garbage_collection():
    with (
        serve_tcp(send_response) as port,
        create_http_client(f"http://127.0.0.1:{port}", timeout_seconds=5) as client,
    ):
        response = client.get("/")
        assert response.content == BODY
        reference = weakref.ref(response)

        del response

        assert reference() is None
