import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.servers import is_setting
from tests.support.servers.cosmos import create_scratch_database, run_cosmos
from tests.support.servers.mongo import run_mongod
from tests.support.servers.wsgi import stop_pooled_servers

pytest_plugins = ["tests.support.fixtures"]

settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return os.process_cpu_count() + 1  # the spare one runs while another waits for a server


def pytest_collection_finish():
    gc.freeze()  # otherwise each full collection traverses every imported module and test item


def pytest_sessionfinish():
    stop_pooled_servers()


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch, tmp_path):
    """No test sees the systems that the developer's shell points at, or writes in the checkout."""
    for name in filter(is_setting, list(os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.setenv("OPSLIB_RUNS", str(tmp_path / "runs"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def skip_disk_flushes(monkeypatch):
    """No test cuts the power, so none can observe whether a file has reached the disk."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(scope="session")
def cosmos_server():
    """The URL of the Cosmos test server."""
    with run_cosmos() as url:
        yield url


@pytest.fixture(scope="session")
def mongod():
    """The URI of a mongod that the whole session shares."""
    with run_mongod() as uri:
        yield uri


@pytest.fixture
def cosmos_env(request):
    """The variables that select a fresh, empty mirror. They are returned, not exported.

    With OPSLIB_TEST_COSMOS_ENDPOINT and OPSLIB_TEST_COSMOS_KEY set, it is on that real account.
    """
    account = [os.environ.get(f"OPSLIB_TEST_COSMOS_{name}") for name in ("ENDPOINT", "KEY")]
    if not any(account):
        account = [request.getfixturevalue("cosmos_server")]
    elif not all(account):
        pytest.fail("Set both OPSLIB_TEST_COSMOS_ENDPOINT and OPSLIB_TEST_COSMOS_KEY, or neither.")
    with create_scratch_database(*account) as env:
        yield env
