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
from pymongo.cursor import Cursor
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
_INDEX_COLLATION = frozendict(locale="en", strength=2)
"""A query uses eagle-api's indexes on `_schemaName` only with their collation."""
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
        self, schema_name: str, query: Record, projection: Projection
    ) -> Iterator[list[Record]]:
        """Yield each record of one schema that matches `query`, once, in no particular order."""
        # The collation ignores case, and a lookup by id does not. A pattern ignores the collation.
        query = query | {"_schemaName": {"$eq": schema_name, "$regex": f"^{schema_name}$"}}
        seen_ids: set[object] = set()  # a concurrent update can move a record within an index
        with self._collection.find(
            query, projection, batch_size=PAGE_SIZE, collation=dict(_INDEX_COLLATION)
        ) as cursor:
            while page := self._read_page(cursor, PAGE_SIZE):
                by_id = {get_hashable_id(record["_id"]): record for record in page}
                yield [record for key, record in by_id.items() if key and key not in seen_ids]
                seen_ids.update(by_id)
                check_record_count(len(seen_ids), "or more records of one kind")

    def get_pages(
        self, query: Record, projection: Projection, record_ids: Iterable[str]
    ) -> Iterator[list[Record]]:
        """Yield the matches of `query` that have one of `record_ids`."""
        for group in chunked(sorted(record_ids), PAGE_SIZE):
            yield self._find_documents(query | {"_id": build_id_filter(group)}, projection)

    def scan_records(
        self, push_kind: str, fields: Iterable[str], *, after: str | None
    ) -> Iterator[Record]:
        """Yield `fields` of each record of `push_kind` with an id above `after`, in id order.

        The ids that an import left as text follow, all of them.
        """
        pages = self.scan_pages(MODELS[push_kind].name, {}, list(fields))
        records = (r for r in chain.from_iterable(pages) if is_object_id(get_record_key(r)))
        return iter(
            sorted(
                (
                    r
                    for r in records
                    if isinstance(r["_id"], str) or get_record_key(r) > (after or "")
                ),
                key=lambda record: (isinstance(record["_id"], str), str(record["_id"])),
            )
        )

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

    def _find_documents(
        self, query: Record, projection: Projection, *, limit: int = 0
    ) -> list[Record]:
        cursor = self._collection.find(query, projection, limit=limit, batch_size=PAGE_SIZE + 1)
        return self._read_page(cursor.sort("_id"))

    def _read_page(self, cursor: Cursor[Record], length: int | None = None) -> list[Record]:
        self.get_server_time()
        with self._translate_errors():
            return cursor.to_list(length)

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


def get_hashable_id(record_id: object) -> bytes | str | None:
    """Return None for an id that is neither an ObjectId nor text, which no row can have."""
    if isinstance(record_id, ObjectId):
        return record_id.binary
    return record_id if isinstance(record_id, str) else None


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
