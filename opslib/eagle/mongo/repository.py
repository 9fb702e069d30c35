"""Read-only queries on Eagle's MongoDB collection."""

import math
import re
import ssl
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from itertools import chain
from typing import Any

from bson import ObjectId
from bson.errors import BSONError
from more_itertools import chunked
from pymongo import MongoClient, ReadPreference, uri_parser
from pymongo.errors import PyMongoError

from opslib.common.limits import check_record_count
from opslib.eagle.mongo.casts import convert_bson
from opslib.eagle.mongo.push_payloads import RecordsById, build_payload
from opslib.eagle.mongo.schemas import MODELS
from opslib.errors import ReadError, UsageError
from opslib.model.values import Record, is_object_id
from opslib.settings import MongoSettings

COLLECTION = "epic"
PAGE_SIZE = 1000
"""Each query is read to its end at once, so that no cursor times out during a slow run."""
PRIMARY_CHECK_SECONDS = 10
"""The interval at which queries verify that the server is still the primary."""

_TIMEOUTS = frozendict(
    connectTimeoutMS=10_000, serverSelectionTimeoutMS=10_000, socketTimeoutMS=45_000
)

type Projection = Sequence[str] | Mapping[str, bool] | None


class RecordNotFoundError(ReadError):
    """The record was deleted after it was selected."""


class MongoRepository:
    """Thread-safe. Returns records as stored, with their BSON types."""

    def __init__(self, settings: MongoSettings) -> None:
        _validate_options(uri := settings.uri)
        options: dict[str, Any] = {k: v for k, v in _TIMEOUTS.items() if k not in uri}
        if settings.is_direct_connection:
            options["directConnection"] = True
        try:
            self._client: MongoClient[Record] = MongoClient(
                uri,
                connect=False,
                appname="opslib",
                tz_aware=True,
                # One out-of-range date or invalid string must not fail its whole page.
                datetime_conversion="DATETIME_AUTO",
                unicode_decode_error_handler="replace",
                **options,
            )
            # A secondary may lag, and a stale record would be taken for the current one.
            self._database = self._client.get_database(
                settings.database, read_preference=ReadPreference.PRIMARY
            )
        except PyMongoError, ValueError, OSError:
            # The driver's message can quote part of the password.
            raise UsageError(
                "The MONGODB_ variables do not form a valid address. Check the host, port, "
                "database and options; in MONGODB_URI, percent-encode the user name and password."
            ) from None
        self.address = settings.identity
        self.request_count = 0
        self._collection = self._database[COLLECTION]
        self._identity: str | None = None
        self._server_time: tuple[datetime, float] = (datetime.max, -math.inf)  # noqa: DTZ901
        self._list_items: RecordsById | None = None
        self._list_lock = threading.Lock()

    def get_identity(self) -> str:
        """Return `mongodb:DATABASE/UUID`, from the collection's UUID.

        Every port-forward has the same address, while a restored copy has a new UUID. Raises
        UsageError if the collection is missing or empty, so that it is not read as no records.
        """
        if self._identity is None:
            if not self._find_documents({}, ["_id"], limit=1):
                raise UsageError(
                    f'{self.address} has no records in collection "{COLLECTION}". '
                    "Check MONGODB_DATABASE, or the database in MONGODB_URI."
                )
            self._identity = self._read_identity()
            if self._identity is None:
                raise UsageError(f'"{COLLECTION}" in {self.address} has no collection UUID.')
        return self._identity

    def verify_identity(self) -> None:
        """Raise UsageError if the collection is no longer the one that `get_identity` named.

        A port-forward can reconnect to another server, and the driver follows it silently.
        """
        expected = self.get_identity()
        if (actual := self._read_identity()) != expected:
            raise UsageError(
                f"MongoDB at {self.address} changed during this run: it was {expected}, and is now "
                f"{actual or 'a database without the collection'}. Check the port-forward and the "
                "MONGODB_ variables, then run again."
            )

    def get_server_time(self, *, max_age_seconds: float = PRIMARY_CHECK_SECONDS) -> datetime:
        """Return the server's current time. Raises ReadError if it is not the primary."""
        server_time, measured_at = self._server_time
        if (age_seconds := time.monotonic() - measured_at) < max_age_seconds:
            return server_time + timedelta(seconds=age_seconds)
        with self._translate_errors():
            hello = self._database.command("hello", codec_options=self._database.codec_options)
        # A direct connection reads from any member, whatever the read preference.
        if not hello.get("isWritablePrimary"):
            raise ReadError(
                f"MongoDB at {self.address} is not the primary, so its records may be stale. "
                "Set the MONGODB_ variables, or the port-forward, to the primary."
            )
        self._server_time = (hello["localTime"], time.monotonic())
        return self._server_time[0]

    def scan_pages(
        self, query: Record, projection: Projection, *, after: str | None = None
    ) -> Iterator[list[Record]]:
        """Yield every match of `query`, in id order: no concurrent write can shift a page.

        A range matches one BSON type, so the ids that an import left as text follow, all of them.
        """
        id_filter = {"$gt": ObjectId(after)} if after else {"$type": "objectId"}
        yield from self._paginate_query(query, projection, id_filter)
        yield from self._paginate_query(query, projection, {"$type": "string"})

    def get_pages(
        self, query: Record, projection: Projection, record_ids: Iterable[str]
    ) -> Iterator[list[Record]]:
        """Yield the matches of `query` that have one of `record_ids`."""
        for group in chunked(sorted(record_ids), PAGE_SIZE):
            yield self._find_documents(query | {"_id": build_id_filter(group)}, projection)

    def scan_records(
        self, push_kind: str, fields: Iterable[str], *, after: str | None
    ) -> Iterator[Record]:
        """Yield `fields` of each record of `push_kind` with an id above `after`."""
        pages = self.scan_pages(_build_kind_filter(push_kind), list(fields), after=after)
        return (r for r in chain.from_iterable(pages) if is_object_id(get_record_key(r)))

    def get_records(
        self, push_kind: str, fields: Iterable[str], record_ids: Iterable[str]
    ) -> Iterator[Record]:
        """Yield `fields` of the records of `push_kind` that have `record_ids`."""
        pages = self.get_pages(_build_kind_filter(push_kind), list(fields), record_ids)
        return chain.from_iterable(pages)

    def get_payload(self, push_kind: str, record_id: str) -> Record:
        """Return the record's current push body.

        Raises RecordNotFoundError if it was deleted, and UsageError as `verify_identity` does.
        """
        self.get_identity()
        # Take the timestamp first: a write that the read misses is then pushed with a later one.
        pushed_at = round(self.get_server_time(max_age_seconds=0).timestamp() * 1000)
        [records] = self.get_pages(_build_kind_filter(push_kind), None, [record_id])
        payload = build_payload(push_kind, records[0], self, pushed_at) if records else None
        self.verify_identity()  # Last, so that it covers every read above.
        if payload is None:
            raise RecordNotFoundError(f"{record_id} is no longer in MongoDB.")
        return payload

    def list_items(self) -> RecordsById:
        with self._list_lock:
            if self._list_items is None:
                fields = ["name", "item", "type", "legislation"]
                self._list_items = _index_by_id(
                    self._find_documents({"_schemaName": "List"}, fields)
                )
            return self._list_items

    def get_organizations(self, ids: Collection[str]) -> RecordsById:
        return _index_by_id(chain.from_iterable(self.get_pages({}, ["name", "province"], ids)))

    def close(self) -> None:
        self._client.close()

    def _read_identity(self) -> str | None:
        with self._translate_errors():
            collections = list(self._database.list_collections(filter={"name": COLLECTION}))
        match collections:
            case [{"info": {"uuid": uuid}}]:
                return f"mongodb:{self._database.name}/{convert_bson(uuid)}"
        return None

    def _paginate_query(
        self, query: Record, projection: Projection, id_filter: Record
    ) -> Iterator[list[Record]]:
        record_count = 0
        while page := self._find_documents(query | {"_id": id_filter}, projection, limit=PAGE_SIZE):
            record_count += len(page)
            check_record_count(record_count, "or more records of one kind")
            id_filter = {"$gt": page[-1]["_id"]}
            yield page
            if len(page) < PAGE_SIZE:
                return

    def _find_documents(
        self, query: Record, projection: Projection, *, limit: int = 0
    ) -> list[Record]:
        self.get_server_time()
        with self._translate_errors():
            cursor = self._collection.find(query, projection, limit=limit, batch_size=PAGE_SIZE + 1)
            return cursor.sort("_id").to_list()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        self.request_count += 1
        try:
            yield
        except PyMongoError as error:
            cause = str(error).partition(" (configured")[0].partition(", full error")[0][:300]
            raise ReadError(
                f"MongoDB at {self.address} cannot be read ({cause}). "
                "Check the MONGODB_ variables and the connection, then retry."
            ) from None
        except BSONError as error:
            raise ReadError(
                f"MongoDB at {self.address} returned invalid BSON ({type(error).__name__})."
            ) from None


def build_id_filter(record_ids: Collection[str]) -> Record:
    """Match `record_ids` whether they are stored as ObjectIds or as text."""
    return {"$in": [*map(ObjectId, record_ids), *record_ids, *map(str.upper, record_ids)]}


def get_record_key(record: Record) -> str:
    """Return a stored record's id in lower case, whether it is an ObjectId or text."""
    return str(record["_id"]).lower()


def _validate_options(uri: str) -> None:
    """Raise UsageError for an invalid option. The driver would ignore it, even `tls=True`."""
    for option in filter(None, re.split("[&;]", uri.partition("?")[2])):
        name = option.partition("=")[0]
        try:
            [value] = uri_parser.split_options(option).values()
            if name.lower() == "tlscafile":
                ssl.create_default_context(cafile=value)
        except PyMongoError, ValueError, TypeError, OSError:
            # The driver's message can quote the value, which may be a password.
            raise UsageError(
                f'MONGODB_URI is invalid: check the name and value of its option "{name[:40]}". '
                "A flag is true or false in lower case, and a file must be a readable PEM file."
            ) from None


def _build_kind_filter(push_kind: str) -> Record:
    return {"_schemaName": MODELS[push_kind].name}


def _index_by_id(records: Iterable[Record]) -> RecordsById:
    return {get_record_key(record): convert_bson(record) for record in records}
