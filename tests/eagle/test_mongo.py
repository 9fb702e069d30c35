"""What is specific to MongoDB: BSON types, identity, absence reasons and replica sets."""

import math
import time
import uuid
from contextlib import ExitStack, closing
from datetime import UTC, datetime

import pytest
from bson import (
    Binary,
    Code,
    DatetimeMS,
    DBRef,
    Decimal128,
    Int64,
    MinKey,
    ObjectId,
    Regex,
    Timestamp,
)
from pymongo import MongoClient
from pymongo.errors import ServerSelectionTimeoutError

from opslib.common.clock import Clock
from opslib.eagle.mongo.casts import cast_date, cast_string, parse_bson_date
from opslib.eagle.mongo.repository import MongoRepository
from opslib.eagle.mongo.source import MongoSource
from opslib.errors import ReadError, UsageError
from opslib.model.findings import AbsenceReason
from opslib.model.kinds import COMMENTS, DOCUMENTS, KINDS, UPDATES
from opslib.settings import MongoSettings
from tests.eagle.fixtures import build_id, get_ids, merge_batches
from tests.support.servers.mongo import create_scratch_collection, run_replica_set
from tests.support.servers.port_forward import forward_port

PROJECT, CLOSED_PROJECT, PERIOD = (build_id(number, "cc") for number in range(3))
# `Date.parse` of 0000-01-01T00:00:00.000Z and +020255-03-01T00:00:00.000Z, in Node.js.
YEAR_0, YEAR_20255 = DatetimeMS(-62167219200000), DatetimeMS(577023955200000)


def build_document(number, schema="Document", **fields):
    return {"_id": ObjectId(build_id(number)), "_schemaName": schema, "read": ["public"], **fields}


@pytest.fixture
def store_documents(mongod):
    """A function that stores BSON documents, and returns the settings and the collection."""
    with ExitStack() as stack:

        def store(documents):
            uri, collection = stack.enter_context(create_scratch_collection(mongod, documents))
            return MongoSettings(mongodb_uri=uri), collection

        yield store


def scan_kind(settings, kind, **options):
    with closing(MongoSource(settings, Clock())) as source:
        return merge_batches(source.scan_records(kind, **options)).records


BSON_CASES = [
    (YEAR_0, "0000-01-01T00:00:00.000Z"),
    (YEAR_20255, "+020255-03-01T00:00:00.000Z"),
    (DatetimeMS(-62167219200001), "-000001-12-31T23:59:59.999Z"),
    (DatetimeMS(2**62), None),
    (datetime(987, 6, 5, 4, 3, 2, 1000, tzinfo=UTC), "0987-06-05T04:03:02.001Z"),
    (ObjectId(PROJECT), PROJECT),
    (Int64(2**40), 2**40),
    (49.0, 49),
    (math.nan, None),
    (Decimal128("1.50"), {"$numberDecimal": "1.50"}),
    (b"abc", "YWJj"),
    (Binary.from_uuid(uuid.UUID(int=1)), "00000000-0000-0000-0000-000000000001"),
    (Regex("^a", "i"), {"$regularExpression": {"pattern": "^a", "options": "i"}}),
    (Timestamp(5, 6), {"$timestamp": {"t": 5, "i": 6}}),
    (Code("f()"), {"code": "f()", "scope": None}),
    (MinKey(), {"$minKey": 1}),
    (DBRef("epic", ObjectId(PROJECT)), {"$ref": "epic", "$id": {"$oid": PROJECT}}),
]


def test_source_and_payload_convert_every_bson_type(store_documents):
    stored, expected = map(list, zip(*BSON_CASES, strict=True))
    dates = {"datePosted": YEAR_0, "dateUploaded": YEAR_20255}
    settings, _ = store_documents([build_document(0, labels=stored, **dates)])
    with closing(MongoRepository(settings)) as repository:
        payload = repository.get_payload("document", build_id(0))
    for record in (payload["doc"], *scan_kind(settings, DOCUMENTS)):
        assert record["labels"] == expected
        assert [record["datePosted"], record["dateUploaded"]] == expected[:2]


@pytest.mark.parametrize(
    ("cast", "value", "expected"),
    [
        (cast_string, YEAR_0, "Sat Jan 01 0000 00:00:00 GMT+0000 (Coordinated Universal Time)"),
        (cast_string, Int64(5), "5"),
        (cast_string, b"text", "text"),
        (cast_date, int(YEAR_20255), "+020255-03-01T00:00:00.000Z"),
        (cast_date, "+020255-03-01T00:00:00.000Z", "+020255-03-01T00:00:00.000Z"),
        (cast_date, "March 1, 2025", "2025-03-01T00:00:00.000Z"),
    ],
)
def test_cast_matches_javascript(cast, value, expected):
    assert cast(value) == expected


def test_parse_bson_date_keeps_order_of_out_of_range_dates():
    assert parse_bson_date(YEAR_0) < datetime(2025, 1, 1, tzinfo=UTC) < parse_bson_date(YEAR_20255)


def test_update_with_publish_date_of_other_type_is_not_published(store_documents):
    dates = [YEAR_0, YEAR_20255, "2020-01-01", 0]
    updates = [
        build_document(number, "RecentActivity", status="published", publishDate=date)
        for number, date in enumerate(dates)
    ]
    assert get_ids(scan_kind(store_documents(updates)[0], UPDATES)) == [build_id(0)]


def test_scan_matches_ids_stored_as_text(store_documents):
    settings, _ = store_documents(
        [
            build_document(0, project=PROJECT),
            build_document(1, project=PROJECT.upper()),
            build_document(2, project=ObjectId(PROJECT), _id=build_id(2)),
            build_document(3, project=ObjectId(CLOSED_PROJECT)),
            build_document(4, "Project", _id=ObjectId(CLOSED_PROJECT), read=["staff"]),
        ]
    )
    expected_ids = [build_id(number) for number in range(3)]
    assert get_ids(scan_kind(settings, DOCUMENTS, parent_keys=[PROJECT])) == expected_ids
    assert get_ids(scan_kind(settings, DOCUMENTS)) == expected_ids


def test_scan_with_many_parent_keys_returns_only_their_records(store_documents):
    parent_ids = [build_id(number, "cc") for number in range(300)]
    documents = [build_document(n, project=ObjectId(key)) for n, key in enumerate(parent_ids)]
    records = scan_kind(store_documents(documents)[0], DOCUMENTS, parent_keys=parent_ids[:250])
    assert get_ids(records) == [build_id(number) for number in range(250)]


def test_scan_with_concurrent_deletes_misses_no_other_record(store_documents):
    settings, collection = store_documents(map(build_document, range(2500)))
    with closing(MongoSource(settings, Clock())) as source:
        batches = source.scan_records(DOCUMENTS)
        first_batch = next(batches)
        collection.delete_many({"_id": {"$lt": ObjectId(build_id(500))}})
        records = first_batch.records + merge_batches(batches).records
    assert get_ids(records) == [build_id(number) for number in range(2500)]


def test_get_absence_reasons_distinguishes_unpublished_deleted_and_moved(store_documents):
    settings, _ = store_documents(
        [
            build_document(0, read=["staff"]),
            build_document(1, isDeleted=True),
            build_document(3, project=ObjectId(PERIOD)),
            build_document(4, project=ObjectId(CLOSED_PROJECT)),
            build_document(5, project=ObjectId(CLOSED_PROJECT)),
            build_document(9, "Project", _id=ObjectId(CLOSED_PROJECT), read=["staff"]),
        ]
    )
    hints = {build_id(n): [PROJECT] for n in range(5)} | {build_id(5): [CLOSED_PROJECT], "351": []}
    with closing(MongoSource(settings, Clock())) as source:
        assert source.get_absence_reasons(DOCUMENTS, hints, parent_hints=hints) == {
            build_id(0): AbsenceReason.UNPUBLISHED,
            build_id(1): AbsenceReason.DELETED,
            build_id(2): AbsenceReason.DELETED,
            build_id(3): AbsenceReason.MOVED,
            build_id(4): AbsenceReason.MOVED,
        }


def test_source_sends_only_reads_and_never_requests_staff_notes(store_documents):
    comment = build_document(0, "Comment", period=ObjectId(PERIOD), eaoNotes="internal")
    settings, collection = store_documents(
        [comment, build_document(1, "CommentPeriod", _id=ObjectId(PERIOD))]
    )
    collection.database.command("profile", 2)
    with closing(MongoSource(settings, Clock())) as source:
        counts = {name: source.count_records(kind) for name, kind in KINDS.items()}
        list(source.scan_records(COMMENTS))
        list(source.get_records(COMMENTS, {build_id(0): ()}))
        source.get_absence_reasons(COMMENTS, [build_id(0)])
    commands = [
        e["command"] for e in collection.database.system.profile.find({"appName": "opslib"})
    ]
    assert counts["comments"] == 1
    assert {next(iter(command)) for command in commands} <= {"find", "listCollections", "hello"}
    projections = [c["projection"] for c in commands if "Comment" in c.get("filter", {}).values()]
    assert projections
    assert all(all(p.values()) and "Notes" not in str(p) for p in projections)


def test_identity_is_same_through_port_forward_and_differs_for_copy(store_documents, mongod):
    settings, collection = store_documents([build_document(0)])

    def get_identity(settings):
        with closing(MongoSource(settings, Clock())) as source:
            return source.info.identity

    identity = get_identity(settings)
    with forward_port(int(mongod.rpartition(":")[2])) as forward:
        uri = f"mongodb://127.0.0.1:{forward.port}/{settings.database}"
        assert get_identity(MongoSettings(mongodb_uri=uri)) == identity
    collection.drop()
    collection.insert_one(build_document(0))
    assert get_identity(settings) != identity


@pytest.mark.parametrize(
    "new_numbers", [[0], [1], []], ids=["same record", "other record", "no collection"]
)
def test_verify_identity_and_get_payload_replaced_collection_raise(store_documents, new_numbers):
    settings, collection = store_documents([build_document(0)])
    with (
        closing(MongoSource(settings, Clock())) as source,
        closing(MongoRepository(settings)) as repository,
    ):
        identity = source.info.identity
        repository.get_payload("document", build_id(0))
        collection.drop()
        for number in new_numbers:
            collection.insert_one(build_document(number))
        message = f"changed during this run: it was {identity}, and is now"
        with pytest.raises(UsageError, match=message):
            source.verify_identity()
        with pytest.raises(UsageError, match=message):
            repository.get_payload("document", build_id(0))


def test_payload_timestamp_does_not_depend_on_host_time_zone(store_documents):
    settings, _ = store_documents([build_document(0)])
    try:
        with (
            pytest.MonkeyPatch.context() as patch,
            closing(MongoRepository(settings)) as repository,
        ):
            patch.setenv("TZ", "PST8")
            time.tzset()
            payload = repository.get_payload("document", build_id(0))
    finally:
        time.tzset()
    assert payload["pushedAt"] / 1000 == pytest.approx(time.time(), abs=600)


def test_scan_of_wrong_database_raises(mongod):
    with pytest.raises(UsageError, match="MONGODB_DATABASE"):
        scan_kind(MongoSettings(mongodb_uri=f"{mongod}/misspelled"), DOCUMENTS)


def test_replica_set_behind_port_forward_is_read_only_while_primary():
    with (
        run_replica_set() as port,
        forward_port(port) as forward,
        MongoClient("127.0.0.1", port, directConnection=True) as admin_client,
    ):
        admin_client.epic.epic.insert_one(build_document(0))
        with (
            MongoClient("127.0.0.1", forward.port, serverSelectionTimeoutMS=500) as client,
            pytest.raises(ServerSelectionTimeoutError),
        ):
            client.epic.epic.find_one()  # Discovery follows the advertised address.
        settings = MongoSettings(mongodb_service_host="127.0.0.1", mongodb_port=forward.port)
        uri_settings = MongoSettings(mongodb_uri=f"mongodb://127.0.0.1:{forward.port}/epic")
        assert get_ids(scan_kind(settings, DOCUMENTS)) == [build_id(0)]
        assert get_ids(scan_kind(uri_settings, DOCUMENTS)) == [build_id(0)]

        with closing(MongoRepository(settings)) as repository:
            assert repository.get_payload("document", build_id(0))["doc"]["id"] == build_id(0)
            admin_client.admin.command("replSetStepDown", 120, force=True)
            with pytest.raises(ReadError, match="is not the primary"):
                repository.get_payload("document", build_id(0))
        with pytest.raises(ReadError, match="is not the primary"):
            scan_kind(settings, DOCUMENTS)
