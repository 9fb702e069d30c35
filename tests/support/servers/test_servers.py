"""The server behaviour on which the other tests and the benchmarks rely."""

import pytest
from azure.cosmos.exceptions import CosmosBatchOperationError, CosmosHttpResponseError
from pymongo import MongoClient

from tests.support.servers.cosmos import connect_client, create_scratch_database, get_cosmos_stats

ROWS = [{"id": f"c{n}", "periodId": f"p{n % 3}", "commentId": n} for n in range(30)]


@pytest.fixture
def comments(cosmos_server):
    with create_scratch_database(cosmos_server) as env, connect_client(cosmos_server) as client:
        database = client.get_database_client(env["COSMOS_NOSQL_DATABASE"])
        container = database.get_container_client("comments")
        for row in ROWS:
            container.create_item(row)
        yield container


def query_pages(container, query, **options):
    options = options or {"enable_cross_partition_query": True}
    parameters = [{"name": "@one", "value": "p1"}, {"name": "@many", "value": ["c4", "c5", "no"]}]
    results = container.query_items(query, parameters=parameters, max_item_count=10, **options)
    return [list(page) for page in results.by_page()]


def get_error_status(call, *args, **options):
    with pytest.raises(CosmosHttpResponseError) as caught:
        call(*args, **options)
    return caught.value.status_code


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("true", range(30)),
        ("c.periodId = @one", range(1, 30, 3)),
        ("c['periodId'] IN (@one, 'p2') AND c.commentId < 6", [1, 2, 4, 5]),
        ("ARRAY_CONTAINS(@many, c.id)", [4, 5]),
        ("c.id = 'c0' OR c.commentId = 7", [0, 7]),
        ("c.periodId = 'none'", []),
    ],
)
def test_query_filter_and_count_agree(comments, where, expected):
    results = query_pages(comments, f"SELECT VALUE c.commentId FROM c WHERE {where}")
    assert sorted(number for page in results for number in page) == list(expected)
    assert query_pages(comments, f"SELECT VALUE COUNT(1) FROM c WHERE {where}") == [[len(expected)]]


def test_query_with_partition_key_returns_only_that_partition(comments):
    [page] = query_pages(comments, "SELECT VALUE c.commentId FROM c", partition_key="p2")
    assert sorted(page) == list(range(2, 30, 3))


def test_query_reflects_writes(comments):
    query = "SELECT VALUE c.id FROM c WHERE c.commentId IN (1, 2)"
    assert sorted(*query_pages(comments, query)) == ["c1", "c2"]
    comments.upsert_item(ROWS[0] | {"commentId": 1})
    comments.upsert_item(ROWS[1] | {"commentId": 99})
    comments.delete_item("c2", "p2")
    assert query_pages(comments, query) == [["c0"]]


def test_read_missing_row_returns_404(comments):
    assert get_error_status(comments.read_item, "c0", "p1") == 404


def test_failed_batch_changes_nothing(comments):
    batch = [
        ("create", ({"id": "new", "periodId": "p0"},)),
        ("delete", ("c3",)),
        ("replace", ("c0", ROWS[0]), {"if_match_etag": "stale"}),
    ]
    with pytest.raises(CosmosBatchOperationError) as caught:
        comments.execute_item_batch(batch, "p0")
    assert [response["statusCode"] for response in caught.value.operation_responses] == [
        424,
        424,
        412,
    ]
    [ids] = query_pages(comments, "SELECT VALUE c.id FROM c", partition_key="p0")
    assert set(ids) == {row["id"] for row in ROWS[::3]}


def test_patch_condition_is_case_sensitive(comments):
    patch = ("c1", "p1", [{"op": "set", "path": "/commentId", "value": 50}])
    condition = {"filter_predicate": "FROM c WHERE c.commentId = 1"}
    assert comments.patch_item(*patch, **condition)["commentId"] == 50
    assert get_error_status(comments.patch_item, *patch, **condition) == 412


def test_stats_count_requests_and_rows(comments, cosmos_server):
    before = get_cosmos_stats(cosmos_server)["containers"]["comments"]
    comments.execute_item_batch([("upsert", (ROWS[0],)), ("delete", ("c3",))], "p0")
    comments.delete_item("c6", "p0")
    query_pages(comments, "SELECT * FROM c WHERE c.periodId = @one")
    after = get_cosmos_stats(cosmos_server)["containers"]["comments"]
    deltas = {name: after[name] - before[name] for name in after if after[name] != before[name]}
    assert deltas.pop("bytesRead") > deltas.pop("bytesReplaced") > 0
    assert deltas == {
        "requests": 3,
        "batches": 1,
        "queries": 1,
        "rowsRead": 10,
        "rowsReplaced": 1,
        "rowsDeleted": 2,
    }


def test_scratch_database_has_eight_containers(cosmos_env):
    with connect_client(cosmos_env["COSMOS_ENDPOINT"], cosmos_env["COSMOS_KEY"]) as client:
        database = client.get_database_client(cosmos_env["COSMOS_NOSQL_DATABASE"])
        assert len(list(database.list_containers())) == 8


def test_mongod_responds_to_ping(mongod):
    with MongoClient(mongod) as client:
        assert client.admin.command("ping")["ok"] == 1
