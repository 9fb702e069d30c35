"""The MONGODB_ variables: an invalid option is named, and an unused variable is ignored."""

import select
import socket
from pathlib import Path

import pytest

from opslib import UsageError, read_records
from tests.support.fake_gateway import build_record, make_ids
from tests.support.servers.mongo import create_scratch_collection

PASSWORD = "planted-password"


@pytest.fixture(autouse=True)
def select_mongodb(monkeypatch):
    monkeypatch.setenv("OPSLIB_SOURCE", "mongodb")


@pytest.fixture
def listener():
    """A loopback socket that never responds. It is readable once a client has connected."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@pytest.mark.parametrize(
    "option",
    [
        "tls=True",
        "ssl=1",
        "tsl=true",
        "tlsCAFile=missing.pem",
        "tlsCAFile=invalid.pem",
        "tlsCertificateKeyFile=missing.pem",
    ],
)
def test_mongodb_uri_invalid_option_exits_2_naming_it_without_connecting(
    listener, monkeypatch, option
):
    Path("invalid.pem").write_text("This is not a certificate.")
    address = f"reader:{PASSWORD}@127.0.0.1:{listener.getsockname()[1]}"
    monkeypatch.setenv(
        "MONGODB_URI", f"mongodb://{address}/epic?{option}&serverSelectionTimeoutMS=100"
    )

    with pytest.raises(UsageError, match=rf"(?i)\b{option.partition('=')[0]}\b") as error:
        read_records("organizations")

    assert PASSWORD not in str(error.value)
    assert select.select([listener], [], [], 0)[0] == []


@pytest.mark.parametrize("port_template", ["tcp://127.0.0.1:{}", "0"])
def test_mongodb_uri_with_invalid_unused_port_reads_records(
    mongod, listener, monkeypatch, port_template
):
    monkeypatch.setenv("MONGODB_PORT", port_template.format(listener.getsockname()[1]))
    with create_scratch_collection(mongod, [build_record("Organization", 1)]) as (uri, _):
        monkeypatch.setenv("MONGODB_URI", uri)

        assert read_records("organizations")["_id"].tolist() == make_ids(1)


def test_mongodb_host_with_invalid_port_exits_2_naming_variable(listener, monkeypatch):
    monkeypatch.setenv("MONGODB_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("MONGODB_PORT", f"tcp://127.0.0.1:{listener.getsockname()[1]}")

    with pytest.raises(UsageError, match="MONGODB_PORT"):
        read_records("organizations")
