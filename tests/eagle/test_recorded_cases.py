"""The fake eagle-api and both sources, against the responses of running eagle-api servers."""

from contextlib import closing

import pytest
from bson import json_util

from opslib import Backfill, Reconcile, Repair
from opslib.common.clock import Clock
from opslib.demi.store import open_store
from opslib.eagle.api.source import ApiSource
from opslib.eagle.mongo.source import MongoSource
from opslib.model.kinds import COMMENTS, KINDS
from opslib.sandbox.corpus import build_project_rows
from opslib.sandbox.record_collection import RecordCollection
from opslib.sandbox.seed import load_rows
from opslib.settings import EagleSettings, MirrorSettings, MongoSettings
from tests.eagle.fixtures import get_ids, merge_batches
from tests.support.eagle_cases import CASES, build_stored_records, get_case_id, get_response
from tests.support.eagle_versions import create_app
from tests.support.environment import get_drift
from tests.support.servers.mongo import create_scratch_collection
from tests.support.servers.wsgi import serve_on_pooled_server

each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
NAMES = {get_case_id(case): case["case"] for case in CASES}
PERIOD_IDS = sorted(
    {get_case_id(case) for case in CASES if case["kind"] == "commentPeriods"}
    | {
        period_id
        for case in CASES
        if isinstance(period := case["stored"].get("period"), dict)
        and (period_id := period.get("$oid"))
    }
)
IMAGES_OF_UNPUBLISHED_OR_NO_UPDATE = {
    "documents: Update image, scheduled Update",
    "documents: Update image, with audit and push fields",
    "documents: Update image, no project",
    "documents: Update image, parent notification",
    "documents: Update image, isDeleted true",
}
COMMENTS_OF_UNLISTED_PERIODS = {"comments: period read []", "comments: period isDeleted true"}


def select_cases(kind):
    return [case for case in CASES if case["kind"] == kind.name]


def index_by_name(records):
    records_by_name = {NAMES[record["_id"]]: record for record in records}
    assert len(records_by_name) == len(records)
    return records_by_name


def get_public_bodies(kind, api_version="december"):
    """Return each public case's body, without the staff note that opslib never requests."""
    bodies = {}
    for case in select_cases(kind):
        response = get_response(case, api_version)
        is_image = case["stored"].get("documentSource") == "UPDATE"
        if response["byId" if is_image else "listed"]:
            body = response["body"]
            bodies[case["case"]] = {key: body[key] for key in body.keys() - {"publishedNotes"}}
    return bodies


def omit_cases(bodies, names):
    return {name: body for name, body in bodies.items() if name not in names}


@pytest.fixture(scope="module")
def collection():
    return RecordCollection(build_stored_records())


@pytest.fixture(scope="module")
def api_base(collection):
    with serve_on_pooled_server(create_app(collection)) as url:
        yield f"{url}/api/public"


@pytest.fixture(scope="module")
def mongodb_uri(mongod):
    documents = json_util.loads(json_util.dumps([case["stored"] for case in CASES]))
    with create_scratch_collection(mongod, documents) as (uri, _):
        yield uri


@pytest.fixture(scope="module", params=["api", "mongodb"])
def source(request, api_base, mongodb_uri):
    if request.param == "api":
        source = ApiSource(EagleSettings(eagle_api_base=api_base), Clock())
    else:
        source = MongoSource(MongoSettings(mongodb_uri=mongodb_uri), Clock())
    with closing(source):
        yield source


def list_records(client, kind):
    """Send the recorded listing requests, which name every stored field of a comment."""
    if kind is not COMMENTS:
        query = {"dataset": kind.dataset, "sortBy": "+_id", "pageSize": 100}
        records = client.get("/api/public/search", query_string=query).json[0]["searchResults"]
        return [{key: r[key] for key in r.keys() - {"totalCount"}} for r in records]
    fields = "|".join({field for case in select_cases(kind) for field in case["stored"]})
    query = {"count": "true", "fields": fields, "pageNum": 0, "pageSize": 100}
    return [
        comment
        for period_id in PERIOD_IDS
        for comment in client.get(
            "/api/public/comment", query_string=query | {"period": period_id}
        ).json
    ]


@each_kind
@pytest.mark.parametrize("api_version", ["october", "december"])
def test_fake_eagle_recorded_requests_return_recorded_responses(collection, api_version, kind):
    client = create_app(collection, api_version=api_version).test_client()
    listed = index_by_name(list_records(client, kind))
    actual, expected = {}, {}
    for case in select_cases(kind):
        name, schema = case["case"], case["stored"]["_schemaName"]
        query = {"dataset": "Item", "_schemaName": schema, "_id": get_case_id(case)}
        items = client.get("/api/public/search", query_string=query).json
        body = listed.get(name, items[0] if items else None)
        actual[name] = {"listed": name in listed, "byId": bool(items), "body": body}
        expected[name] = get_response(case, api_version)
    assert actual == expected


@each_kind
def test_get_records_every_recorded_id_returns_public_bodies(source, kind):
    hints = dict.fromkeys(NAMES, PERIOD_IDS if kind is COMMENTS else ())
    batch = merge_batches(source.get_records(kind, hints))
    assert index_by_name(batch.records) == get_public_bodies(kind)
    assert batch.unknown_keys == {}


@each_kind
def test_scan_records_recorded_cases_returns_public_bodies(source, kind):
    unreachable_names = IMAGES_OF_UNPUBLISHED_OR_NO_UPDATE | COMMENTS_OF_UNLISTED_PERIODS
    expected = omit_cases(get_public_bodies(kind), unreachable_names)
    assert index_by_name(merge_batches(source.scan_records(kind)).records) == expected
    listed = omit_cases(expected, {"documents: Update image, live Update"})
    assert source.count_records(kind) == len(listed)


def test_scan_records_comments_of_every_period_returns_public_bodies(source):
    batch = merge_batches(source.scan_records(COMMENTS, parent_keys=PERIOD_IDS))
    assert index_by_name(batch.records) == get_public_bodies(COMMENTS)


def test_get_records_comments_without_hints_returns_those_of_listed_periods(source):
    hints = dict.fromkeys(map(get_case_id, select_cases(COMMENTS)), ())
    records = merge_batches(source.get_records(COMMENTS, hints)).records
    expected = omit_cases(get_public_bodies(COMMENTS), COMMENTS_OF_UNLISTED_PERIODS)
    assert index_by_name(records) == expected


@each_kind
def test_scan_records_october_server_returns_same_ids_as_december(serve_records, kind):
    source, _ = serve_records(build_stored_records(), api_version="october")
    unreachable_names = IMAGES_OF_UNPUBLISHED_OR_NO_UPDATE | COMMENTS_OF_UNLISTED_PERIODS
    expected = omit_cases(get_public_bodies(kind), unreachable_names)
    records = merge_batches(source.scan_records(kind)).records
    assert get_ids(records) == get_ids(expected.values())


@pytest.mark.parametrize(("first", "second"), [("api", "mongodb"), ("mongodb", "api")])
def test_reconcile_mirror_filled_from_other_source_finds_no_drift(
    api_base, mongodb_uri, cosmos_env, monkeypatch, first, second
):
    variables = cosmos_env | {"EAGLE_API_BASE": api_base, "MONGODB_URI": mongodb_uri}
    for name, value in (variables | {"OPSLIB_SOURCE": first}).items():
        monkeypatch.setenv(name, value)
    with closing(open_store(MirrorSettings.load(), Clock())) as store:
        load_rows(store, (("projects", row) for row in build_project_rows(build_stored_records())))
        Backfill.run(live=True)
        Repair.run(live=True, only="documents")  # which a backfill leaves out
        row_ids = {row["id"] for kind in KINDS.values() for row in store.scan_rows(kind.container)}
    monkeypatch.setenv("OPSLIB_SOURCE", second)
    run = Reconcile.run(comments=True)
    assert (get_drift(run), run.result.exit_code) == (set(), 0)
    assert {NAMES.get(row_id) for row_id in row_ids} >= {
        *(f"{name}: ordinary" for name in ("organizations", "updates", "documents")),
        *("comments: ordinary, named", "lists: ordinary doctype"),
        "documents: Update image, live Update",
    }
