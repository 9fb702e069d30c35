import secrets
import shutil
from contextlib import ExitStack, closing

import pytest
from pymongo import MongoClient

from opslib.demi.sqlite import SqliteStore
from opslib.sandbox.fake_eagle import create_app
from opslib.sandbox.mongod import convert_to_bson
from opslib.sandbox.record_collection import RecordCollection
from opslib.sandbox.seed import load_rows
from opslib.sandbox.wsgi_server import serve_app
from tests.compatibility.released_files import RELEASED, read_released_json
from tests.support.environment import SyncEnvironment
from tests.support.fake_gateway import KEY, FakeGateway


@pytest.fixture
def released_gateway(mongod, monkeypatch):
    """A gateway, and a MongoDB with the records that 0.1.0 read."""
    gateway, database = FakeGateway(), f"released{secrets.token_hex(4)}"
    with MongoClient(mongod) as client, serve_app(gateway.app) as url:
        client[database].epic.insert_many(convert_to_bson(read_released_json("eagle-records.json")))
        monkeypatch.setenv("MONGODB_URI", f"{mongod}/{database}")
        monkeypatch.setenv("DEMI_API_BASE", url)
        monkeypatch.setenv("DEMI_APIM_KEY", KEY)
        yield gateway
        client.drop_database(database)


@pytest.fixture
def open_released_environment(monkeypatch, tmp_path):
    """Serve the records that 0.1.0 read, with its drifted or its repaired mirror."""
    with ExitStack() as stack:

        def open_environment(*, is_repaired):
            records, path = read_released_json("eagle-records.json"), tmp_path / "mirror.sqlite"
            collection = RecordCollection(records)
            api_url = stack.enter_context(serve_app(create_app(collection))) + "/api/public"
            monkeypatch.setenv("EAGLE_API_BASE", api_url)
            monkeypatch.setenv("COSMOS_ENDPOINT", f"sqlite:///{path}")
            if is_repaired:
                shutil.copy(RELEASED / "mirror.sqlite", path)
                store = stack.enter_context(closing(SqliteStore(path)))
            else:
                store = stack.enter_context(closing(SqliteStore.create(path)))
                rows = read_released_json("rows-before-repair.json")
                load_rows(store, ((name, row) for name in rows for row in rows[name]))
            return SyncEnvironment(records, collection, store, [])

        yield open_environment
