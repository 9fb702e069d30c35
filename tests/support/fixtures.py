from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from flask import request as http_request

from opslib.common.clock import Clock
from opslib.demi.sqlite import SqliteStore
from opslib.demi.store import open_store
from opslib.sandbox.corpus import generate_corpus
from opslib.settings import MirrorSettings
from tests.support.eagle_collection import EditableCollection
from tests.support.eagle_versions import create_app
from tests.support.environment import SMALL, SyncEnvironment
from tests.support.fake_webhook import serve_webhook
from tests.support.forked_kernel import ForkedKernel
from tests.support.servers.wsgi import serve_on_pooled_server
from tests.support.stub_job import ROOT, write_notebook


@pytest.fixture
def create_environment(request, monkeypatch, tmp_path):
    """Return a function that creates and selects a SyncEnvironment with an empty mirror.

    `prepare(app)` may add hooks to the fake eagle-api before it is served. The corpus has
    `update_images` Update images, whatever `shape` says.
    """
    with ExitStack() as stack:
        environments = []

        def create(store="sqlite", *, shape=SMALL, seed=0, update_images=0, prepare=None, **server):
            shape = replace(shape, update_images=update_images)
            records, requests = generate_corpus(shape, seed), []
            data = EditableCollection(records)
            app = create_app(data, **server)
            app.before_request(lambda: requests.append(http_request.full_path))
            if prepare:
                prepare(app)
            if store == "sqlite":
                path = tmp_path / f"mirror-{len(environments)}.sqlite"
                SqliteStore.create(path).close()
                variables = {"COSMOS_ENDPOINT": f"sqlite:///{path}"}
            else:
                variables = dict(request.getfixturevalue("cosmos_env"))
            origin = stack.enter_context(serve_on_pooled_server(app))
            variables["EAGLE_API_BASE"] = f"{origin}/api/public"
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
            mirror = stack.enter_context(closing(open_store(MirrorSettings.load(), Clock())))
            environments.append(SyncEnvironment(records, data, mirror, requests))
            return environments[-1]

        yield create


@pytest.fixture
def environment(create_environment):
    """On the embedded store, in sync with Eagle."""
    return create_environment().seed_mirror()


@pytest.fixture(params=["sqlite", "cosmos"])
def each_environment(request, create_environment):
    """On each store in turn, in sync with Eagle."""
    return create_environment(request.param).seed_mirror()


@pytest.fixture
def stub_notebook(monkeypatch, tmp_path):
    """The stub job's notebook. A child process can import the job."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return write_notebook(tmp_path / "stub.ipynb")


@pytest.fixture(autouse=True)
def fork_kernels(request, monkeypatch):
    """Fork each kernel that this process starts, unless the test has the `cold_kernel` marker."""
    if not request.node.get_closest_marker("cold_kernel"):
        monkeypatch.setattr("jupyter_client.launcher.Popen", ForkedKernel)


@pytest.fixture
def webhook_posts(monkeypatch):
    """The posts that a fake webhook has received. OPSLIB_ALERT_WEBHOOK names it."""
    with serve_webhook() as (url, posts):
        monkeypatch.setenv("OPSLIB_ALERT_WEBHOOK", url)
        yield posts
