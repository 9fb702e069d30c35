"""A real mongod for the sandbox: on loopback, with no authentication and temporary data."""

import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from bson import ObjectId
from pymongo import MongoClient
from pymongo.collection import Collection

from opslib.eagle.mongo.bson_json import convert_to_json
from opslib.eagle.mongo.repository import COLLECTION
from opslib.errors import OpsError
from opslib.model.values import Record, is_object_id
from opslib.sandbox.record_collection import RecordCollection, StoredText

START_TIMEOUT_SECONDS = 60
_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z")


class MongoBackedCollection(RecordCollection):
    """A collection that, while connected, is a cache of MongoDB's."""

    _collection: Collection[Record] | None = None
    _version: object = None

    @contextmanager
    def connect_mongodb(self, uri: str) -> Iterator[None]:
        """Copy the records to the empty database at `uri`, and follow its changes."""
        with MongoClient[Record](uri, tz_aware=True, datetime_conversion="DATETIME_AUTO") as client:
            with self._lock:
                self._collection = client.get_database()[COLLECTION]
                self._collection.insert_many(map(convert_to_bson, self._records.values()))
                self._version = _get_version(self._collection)
            try:
                yield
            finally:
                self._collection = None

    def refresh_records(self) -> None:
        with self._lock:
            if self._collection is None:
                return
            if (version := _get_version(self._collection)) != self._version:
                documents = self._collection.find({"_schemaName": {"$type": "string"}})
                self._records = {str(doc["_id"]): convert_from_bson(doc) for doc in documents}
                self._version = version
                self._views.clear()

    def put_record(self, record: Record) -> None:
        with self._lock:
            super().put_record(record)
            if self._collection is not None:
                document = convert_to_bson(record)
                self._collection.replace_one({"_id": document["_id"]}, document, upsert=True)


def _get_version(collection: Collection[Record]) -> object:
    """Return a value that every write changes. A standalone mongod has no change stream."""
    counters = collection.database.command("serverStatus")["metrics"]["document"]
    write_counts = [counters[name] for name in ("inserted", "updated", "deleted")]
    return write_counts, collection.estimated_document_count()


@contextmanager
def run_mongod(program: str | Path, *options: str | Path) -> Iterator[str]:
    """Start the mongod at `program`, with more `options`, and yield its URI once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="opslib-mongod-") as directory:
        log_path = Path(directory, "mongod.log")
        command = [program, *options, "--dbpath", directory, "--bind_ip", "127.0.0.1"]
        command += ["--port", str(port), "--nounixsocket", "--wiredTigerCacheSizeGB", "0.25"]
        with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                deadline = time.monotonic() + START_TIMEOUT_SECONDS
                while b"Waiting for connections" not in log_path.read_bytes():
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise OpsError(f"{program} did not start: {log_path.read_text()[-500:]}")
                    time.sleep(0.05)
                yield f"mongodb://127.0.0.1:{port}"
            finally:
                server.kill()


def convert_to_bson(value: Any) -> Any:
    """Return a JSON record as Eagle stores it, with ObjectIds and dates instead of their text."""
    if isinstance(value, dict):
        return {key: convert_to_bson(item) for key, item in value.items()}
    if isinstance(value, list):
        return [convert_to_bson(item) for item in value]
    if isinstance(value, StoredText):
        return str(value)
    if isinstance(value, str) and _ISO_TIMESTAMP.fullmatch(value):
        return datetime.fromisoformat(value)
    return ObjectId(value) if is_object_id(value) else value


def convert_from_bson(value: Any) -> Any:
    """Return a stored value as JSON, in which an id or date stored as text is a `StoredText`."""
    match value:
        case dict():
            return {key: convert_from_bson(item) for key, item in value.items()}
        case list():
            return [convert_from_bson(item) for item in value]
        case str():
            is_ambiguous = is_object_id(value) or _ISO_TIMESTAMP.fullmatch(value)
            return StoredText(value) if is_ambiguous else value
        case _:
            return convert_to_json(value)
