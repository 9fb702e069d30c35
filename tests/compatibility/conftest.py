import shutil
from contextlib import ExitStack, closing
from operator import attrgetter

import pytest

from opslib.demi.sqlite import SqliteStore
from opslib.sandbox.mongod import convert_to_bson
from opslib.sandbox.record_collection import RecordCollection
from opslib.sandbox.seed import load_rows
from opslib.sandbox.wsgi_server import serve_app
from tests.compatibility.released_files import RELEASES
from tests.support.eagle_versions import create_app
from tests.support.environment import SyncEnvironment
from tests.support.fake_gateway import KEY, FakeGateway
from tests.support.servers.mongo import create_scratch_collection


@pytest.fixture(params=RELEASES, ids=attrgetter("version"))
def release(request):
    """Each release in turn. A module about one release overrides this fixture."""
    return request.param


@pytest.fixture
def released_collection(release, mongod, monkeypatch):
    """A MongoDB collection with the records that the release read."""
    documents = convert_to_bson(release.read_json("eagle-records.json"))
    with create_scratch_collection(mongod, documents) as (uri, collection):
        monkeypatch.setenv("MONGODB_URI", uri)
        yield collection


@pytest.fixture
def released_gateway(released_collection, monkeypatch):
    """A gateway, for a repush from `released_collection`."""
    gateway = FakeGateway()
    with serve_app(gateway.app) as url:
        monkeypatch.setenv("DEMI_API_BASE", url)
        monkeypatch.setenv("DEMI_APIM_KEY", KEY)
        yield gateway


@pytest.fixture
def open_released_environment(release, monkeypatch, tmp_path):
    """Serve the records that the release read, with its drifted or its repaired mirror."""
    with ExitStack() as stack:

        def open_environment(*, is_repaired):
            records = release.read_json("eagle-records.json")
            path = tmp_path / ("repaired.sqlite" if is_repaired else "drifted.sqlite")
            collection = RecordCollection(records)
            app = create_app(collection, api_version="october")  # the one that the releases read
            api_url = stack.enter_context(serve_app(app)) + "/api/public"
            monkeypatch.setenv("EAGLE_API_BASE", api_url)
            monkeypatch.setenv("COSMOS_ENDPOINT", f"sqlite:///{path}")
            if is_repaired:
                shutil.copy(release.directory / "mirror.sqlite", path)
                store = stack.enter_context(closing(SqliteStore(path)))
            else:
                store = stack.enter_context(closing(SqliteStore.create(path)))
                rows = release.read_json("rows-before-repair.json")
                load_rows(store, ((name, row) for name in rows for row in rows[name]))
            return SyncEnvironment(records, collection, store, [])

        yield open_environment
