"""Serves a test's Eagle from MongoDB too."""

from contextlib import contextmanager

from opslib.sandbox.mongod import convert_to_bson
from tests.support import oracle
from tests.support.servers.mongo import create_scratch_collection


@contextmanager
def copy_to_mongodb(environment, mongod, monkeypatch):
    """Copy Eagle's records to a new database, and set MONGODB_URI to it."""
    records = [r for schema in oracle.CONTAINERS for r in environment.eagle.list_records(schema)]
    with create_scratch_collection(mongod, convert_to_bson(records)) as (uri, _):
        monkeypatch.setenv("MONGODB_URI", uri)
        yield
