"""MongoSource on a real mongod that requires TLS and a password."""

from contextlib import closing
from types import SimpleNamespace
from urllib.parse import quote, urlencode

import pytest
from pymongo import MongoClient

from opslib.common.clock import Clock
from opslib.eagle.mongo.repository import MongoRepository
from opslib.eagle.mongo.source import MongoSource
from opslib.errors import ReadError
from opslib.model.kinds import DOCUMENTS
from opslib.sandbox.mongod import convert_to_bson
from opslib.settings import MongoSettings
from tests.eagle.fixtures import build_id, build_records, get_ids, scan_dataset
from tests.support.servers.certificates import write_certificate
from tests.support.servers.mongo import run_mongod

PASSWORD = "canary p@ss/w:rd?%"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its users are `reader`, with the role `read` on Eagle's database, and `other`, with none."""
    certificate = write_certificate(tmp_path_factory.mktemp("tls") / "server.pem")
    options = ["--auth", "--tlsMode", "requireTLS", "--tlsAllowConnectionsWithoutCertificates"]
    options += ["--tlsCertificateKeyFile", certificate, "--tlsCAFile", certificate]
    with run_mongod(*options) as uri:
        tls = {"tls": True, "tlsCAFile": str(certificate)}
        with MongoClient(uri, **tls) as client:  # A loopback client may create the first user.
            client.admin.command("createUser", "root", pwd=PASSWORD, roles=["root"])
        with MongoClient(uri, username="root", password=PASSWORD, **tls) as client:
            client.epic.epic.insert_many(convert_to_bson(build_records("Document", 2)))
            for name, roles in (("reader", [{"role": "read", "db": "epic"}]), ("other", [])):
                client.admin.command("createUser", name, pwd=PASSWORD, roles=roles)
        yield SimpleNamespace(port=uri.rpartition(":")[2], certificate=certificate)


def build_settings(server, *, user="reader", password=PASSWORD, host="127.0.0.1", **options):
    """An option set to None is omitted."""
    options = {"authSource": "admin", "tls": "true", "tlsCAFile": server.certificate} | options
    query = urlencode({name: value for name, value in options.items() if value is not None})
    credentials = f"{user}:{quote(password, safe='')}@" if user else ""
    return MongoSettings(mongodb_uri=f"mongodb://{credentials}{host}:{server.port}/epic?{query}")


def get_read_error(settings):
    with closing(MongoSource(settings, Clock())) as source, pytest.raises(ReadError) as raised:
        source.count_records(DOCUMENTS)
    assert "canary" not in str(raised.value)
    return str(raised.value)


def test_source_and_payload_with_tls_and_read_role_return_records(server):
    with closing(MongoSource(build_settings(server), Clock())) as source:
        assert get_ids(scan_dataset(source, "Document")) == [build_id(0), build_id(1)]
        assert source.info.identity.startswith("mongodb:epic/")
        source.verify_identity()
    with closing(MongoRepository(build_settings(server))) as repository:
        assert repository.get_payload("document", build_id(1))["doc"]["id"] == build_id(1)


@pytest.mark.parametrize(
    ("credentials", "cause"),
    [
        ({"password": "canary-incorrect"}, "Authentication failed"),
        ({"authSource": "epic"}, "Authentication failed"),
        ({"user": None, "authSource": None}, "requires authentication"),
        ({"user": "other"}, "not authorized on epic"),
    ],
    ids=["password", "authSource", "anonymous", "no role"],
)
def test_source_rejected_credentials_raise_without_password(server, credentials, cause):
    assert cause in get_read_error(build_settings(server, **credentials))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tls": None, "tlsCAFile": None}, "cannot be read"),
        ({"tlsCAFile": "other.pem"}, "certificate verify failed: self-signed certificate"),
        ({"host": "localhost"}, "Hostname mismatch"),
    ],
    ids=["plaintext", "other CA", "other host name"],
)
def test_source_failed_tls_handshake_raises(server, tmp_path, options, cause):
    write_certificate(tmp_path / "other.pem")
    assert cause in get_read_error(build_settings(server, serverSelectionTimeoutMS=700, **options))
