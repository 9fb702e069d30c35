from contextlib import closing

import pytest

from opslib.common.clock import Clock
from opslib.demi.cosmos import CosmosStore
from opslib.demi.sqlite import SqliteStore
from opslib.settings import MirrorSettings
from tests.support.servers.cosmos import configure_gateway, create_scratch_database
from tests.support.servers.faults import run_fault_proxy

DEFAULTS = {"opslib_ru_per_second": 1e6}


def build_settings(env, **changes):
    return MirrorSettings(**{name.lower(): value for name, value in env.items()} | changes)


@pytest.fixture(params=["sqlite", "cosmos", "gateway"])
def store(request, tmp_path):
    if request.param == "sqlite":
        store = SqliteStore.create(tmp_path / "mirror.db")
    elif request.param == "gateway":
        env = request.getfixturevalue("local_env")
        configure_gateway(env)
        store = CosmosStore(build_settings(env, **DEFAULTS))
    else:
        store = CosmosStore(build_settings(request.getfixturevalue("cosmos_env"), **DEFAULTS))
    with closing(store):
        yield store


@pytest.fixture
def local_env(cosmos_server):
    """A mirror that is always on the test server: faults are not for a real account."""
    with create_scratch_database(cosmos_server) as env:
        yield env


@pytest.fixture
def proxy(cosmos_server):
    with run_fault_proxy(cosmos_server) as proxy:
        yield proxy


@pytest.fixture
def connect_store(local_env, proxy, request):
    """Opens the mirror through the proxy, by default with a fast clock and an ample budget."""

    def connect(*, clock=None, credential=None, **changes):
        settings = build_settings(local_env, **DEFAULTS | {"cosmos_endpoint": proxy.url} | changes)
        store = CosmosStore(settings, clock=clock or Clock(speed=1000), credential=credential)
        request.addfinalizer(store.close)
        return store

    return connect
