import json
from dataclasses import replace
from pathlib import Path

import pytest

from opslib.sandbox.corpus import DEMO, generate_corpus
from opslib.sandbox.rate_limit import FixedWindowLimiter
from opslib.sandbox.record_collection import StoredText
from tests.support.eagle_collection import EditableCollection
from tests.support.eagle_versions import create_app

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXCHANGES = json.loads((FIXTURES / "exchanges.json").read_text())
PROJECT, NOTIFICATION = "5faa00000000000000000001", "5fad00000000000000000001"
PERIOD = "5faf00000000000000000001"


def convert_extended_json(value):
    """Extended JSON as eagle-api prints it."""
    if "$date" in value:
        return value["$date"].replace("Z", ".000Z")
    return value.get("$oid", value)


@pytest.fixture
def collection():
    lines = (FIXTURES / "corpus.jsonl").read_text().splitlines()
    return EditableCollection(json.loads(line, object_hook=convert_extended_json) for line in lines)


def search_dataset(collection, dataset, query="", api_version="december"):
    client = create_app(collection, api_version=api_version).test_client()
    return client.get(f"/api/public/search?dataset={dataset}&{query}").json[0]["searchResults"]


def get_comments(collection, query):
    return create_app(collection).test_client().get(f"/api/public/comment?count=true&{query}")


def get_serial_numbers(rows):
    """The fixture's ids end in a small serial number."""
    return [int(row["_id"][-4:]) for row in rows]


@pytest.mark.parametrize("exchange", EXCHANGES, ids=lambda exchange: exchange["name"])
def test_create_app_january_returns_recorded_response(collection, exchange):
    client = create_app(collection, api_version="january").test_client()
    response = client.open(exchange["request"], method=exchange["method"])
    headers = {key.lower(): value for key, value in response.headers if key != "Content-Length"}
    assert (response.status_code, headers) == (exchange["status"], exchange["headers"])
    assert json.loads(response.data or "null") == exchange["body"]


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ("CommentPeriod", [1, 2, 3, 4, 5, 7, 9]),
        ("Document", [1, 2, 3, 6, 9]),
        ("RecentActivity", [1, 2, 3, 8, 9]),
    ],
)
def test_search_december_omits_children_of_private_parent(collection, dataset, expected):
    assert get_serial_numbers(search_dataset(collection, dataset)) == expected


@pytest.mark.parametrize(
    ("status", "date", "expected"),
    [("published", "2020", True), ("published", "2999", False), ("draft", "2020", False)],
)
def test_search_december_returns_update_after_publish_date(collection, status, date, expected):
    publish_date = f"{date}-01-01T00:00:00.000Z"
    collection.update_record("5fae00000000000000000001", status=status, publishDate=publish_date)
    assert (1 in get_serial_numbers(search_dataset(collection, "RecentActivity"))) is expected


def test_search_december_withholds_notified_at(collection):
    collection.update_record("5fae00000000000000000001", notifiedAt="2025-01-01T00:00:00.000Z")
    assert "notifiedAt" not in search_dataset(collection, "RecentActivity")[0]
    assert "notifiedAt" in search_dataset(collection, "RecentActivity", api_version="january")[0]


def test_search_december_clamps_page_size():
    collection = EditableCollection(
        generate_corpus(replace(DEMO, organizations=1100, comments=800, largest_period=600))
    )
    periods = "&".join(f"period={p['_id']}" for p in collection.list_records("CommentPeriod"))
    large_period_ids = [
        c["period"] for c in collection.list_records("Comment") if c["commentId"] == 600
    ]
    assert len(search_dataset(collection, "Document", "pageSize=5000")) == 100
    assert len(search_dataset(collection, "Organization", "pageSize=5000")) == 1000
    assert (
        len(get_comments(collection, f"period={large_period_ids[0]}&pageNum=0&pageSize=5000").json)
        == 500
    )
    assert get_comments(collection, f"{periods}&pageNum=0").headers["x-total-count"] == "0"


def test_search_december_list_ignores_query(collection):
    results = search_dataset(
        collection, "List", f"pageNum=3&pageSize=2&sortBy=-_id&and[_id]={PROJECT}"
    )
    assert len(results) > 2
    assert get_serial_numbers(results) == get_serial_numbers(
        search_dataset(collection, "List", "sortBy=%2BlistOrder", api_version="january")
    )


def test_comments_december_require_public_acl(collection):
    assert get_serial_numbers(
        get_comments(collection, f"period={PERIOD}&pageNum=0&sortBy=-_id").json
    ) == [8, 5, 2, 1]


@pytest.mark.parametrize(("fields", "order"), [("commentId", [2, 1]), ("period", [1, 2])])
def test_comments_sort_only_on_requested_fields(collection, fields, order):
    query = f"period={PERIOD}&pageNum=0&pageSize=2&sortBy=%2BcommentId,%2B_id&fields={fields}"
    assert get_serial_numbers(get_comments(collection, query).json) == order


def test_search_parent_filter_combines_with_ids(collection):
    parents = f"project={PROJECT}&project={NOTIFICATION}"
    assert get_serial_numbers(search_dataset(collection, "CommentPeriod", parents)) == [1, 2, 5]
    assert get_serial_numbers(
        search_dataset(collection, "CommentPeriod", f"{parents}&and[_id]={PERIOD}")
    ) == [1]


@pytest.mark.parametrize("number_like", ["1" * 24, "58851197e123456789012345"])
def test_search_numeric_id_is_listed_but_not_filterable(collection, number_like):
    collection.put_record(collection.get_record(PERIOD) | {"_id": number_like})
    assert number_like in [row["_id"] for row in search_dataset(collection, "CommentPeriod")]
    assert search_dataset(collection, "CommentPeriod", f"and[_id]={number_like}") == []


def test_search_after_edit_returns_new_state(collection):
    query = f"project={PROJECT}"
    assert get_serial_numbers(search_dataset(collection, "CommentPeriod", query)) == [1, 2]
    collection.update_record(PERIOD, project=NOTIFICATION)
    assert get_serial_numbers(search_dataset(collection, "CommentPeriod", query)) == [2]
    collection.delete_record("5faf00000000000000000002")
    assert search_dataset(collection, "CommentPeriod", query) == []


def test_create_app_limiter_covers_search_and_comments(collection):
    client = create_app(collection, limiter=FixedWindowLimiter(1)).test_client()
    assert client.get("/api/public/search?dataset=List").headers["RateLimit-Policy"] == "1;w=60"
    assert client.get(f"/api/public/comment?period={PERIOD}").status_code == 429


def test_search_item_returns_only_published_record(collection):
    client = create_app(collection).test_client()
    url = f"/api/public/search?dataset=Item&_schemaName=CommentPeriod&_id={PERIOD}"
    assert client.get(url).json == [collection.get_record(PERIOD)]
    collection.update_record(PERIOD, read=["staff"])
    assert client.get(url).json == []


def test_search_parent_id_stored_as_text_is_missed_by_filter_only(collection):
    collection.update_record(PERIOD, project=StoredText(PROJECT))
    assert 1 in get_serial_numbers(search_dataset(collection, "CommentPeriod"))
    filtered = search_dataset(collection, "CommentPeriod", f"project={PROJECT}")
    assert get_serial_numbers(filtered) == [2]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"read": ["Public"]}, True),
        ({"isDeleted": False}, True),
        ({"isDeleted": None}, False),
        ({"read": ["republic"]}, False),
    ],
)
def test_search_odd_visibility_fields_follow_mongodb_matching(collection, fields, expected):
    collection.update_record(PERIOD, **fields)
    assert (1 in get_serial_numbers(search_dataset(collection, "CommentPeriod"))) is expected
