import secrets

import pytest
from pymongo import MongoClient

from opslib import Repush
from opslib.common.clock import Clock
from tests.support.fake_gateway import KEY, FakeGateway
from tests.support.servers.wsgi import serve_on_pooled_server


@pytest.fixture
def epic(mongod, monkeypatch):
    """Eagle's collection `epic`, empty, in a database that MONGODB_URI names."""
    database = f"repush{secrets.token_hex(4)}"
    monkeypatch.setenv("MONGODB_URI", f"{mongod}/{database}")
    with MongoClient(mongod, tz_aware=True) as client:
        yield client[database]["epic"]
        client.drop_database(database)


@pytest.fixture
def gateway(monkeypatch):
    gateway = FakeGateway()
    with serve_on_pooled_server(gateway.app) as url:
        monkeypatch.setenv("DEMI_API_BASE", url)
        monkeypatch.setenv("DEMI_APIM_KEY", KEY)
        yield gateway


@pytest.fixture
def run_repush():
    """Run a repush on a fast clock. The default is a live run of comments."""

    def run_job(**parameters):
        defaults = {"live": True} if "from_run" in parameters else {"live": True, "kind": "comment"}
        return Repush.run(clock=Clock(speed=1000), **defaults | parameters)

    return run_job
