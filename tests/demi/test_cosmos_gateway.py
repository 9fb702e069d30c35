"""The Cosmos store against the gateway behaviours of the test server (see gateway.js)."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from opslib import Reconcile, Repair
from opslib.common.clock import Clock
from opslib.demi.cosmos.session_tokens import SessionTokens
from opslib.demi.store import WriteOperation
from tests.demi.credentials import FakeCredential
from tests.demi.rows import build_comment, get_sorted_ids, get_statuses, seed_comments
from tests.support.servers.cosmos import configure_gateway
from tests.support.servers.faults import ALWAYS, is_batch, rewrite_body, run_fault_proxy

PERIODS = [f"period-{number}" for number in range(12)]


def seed_periods(store, row_count):
    """Store ids 0 to `row_count` - 1 in each of PERIODS, which span all three ranges."""
    for period in PERIODS:
        seed_comments(store, row_count, period, projectId="7")


def test_query_with_replica_lag_sees_own_writes(connect_store, local_env):
    configure_gateway(local_env, lagMs=60_000)
    writer = connect_store()
    seed_periods(writer, 5)
    assert list(connect_store().scan_rows("comments")) == []  # Another session reads the replica.
    assert get_sorted_ids(writer.scan_rows("comments")) == sorted([*range(5)] * len(PERIODS))


def test_filtered_scan_with_entra_token_stays_within_header_limit(
    connect_store, local_env, cosmos_server
):
    configure_gateway(local_env)
    with run_fault_proxy(cosmos_server, tls=True) as proxy:
        credential = FakeCredential("t" * 2500)
        store = connect_store(credential=credential, cosmos_endpoint=proxy.url, cosmos_key=None)
        seed_comments(store, 1100)
        rows = store.scan_rows("comments", where=("periodId", ["p"]))
        assert get_sorted_ids(rows) == list(range(1100))
        assert max(len(r.headers.get("x-ms-continuation", "")) for r in proxy.requests) > 3000


def test_store_with_endpoint_discovery_uses_regional_endpoint(
    connect_store, local_env, cosmos_server, monkeypatch
):
    configure_gateway(local_env, sessionFailures=3)
    monkeypatch.setattr("opslib.demi.cosmos.connection.is_loopback", lambda url: False)
    with (
        run_fault_proxy(cosmos_server, tls=True) as account,
        run_fault_proxy(cosmos_server, tls=True) as region,
    ):
        locations = [{"name": "Canada Central", "databaseAccountEndpoint": f"{region.url}/"}]
        advertise_region = rewrite_body(
            lambda body: body | {"readableLocations": locations, "writableLocations": locations}
        )
        for proxy in (account, region):
            proxy.add_fault(advertise_region, when=lambda r: r.url.path == "/", times=ALWAYS)
        store = connect_store(cosmos_endpoint=account.url)
        seed_comments(store, 3)
        assert get_sorted_ids(store.scan_rows("comments")) == [0, 1, 2]
        assert (len(account.list_requests(is_batch)), len(region.list_requests(is_batch))) == (0, 1)


def test_query_retries_when_read_session_is_not_available(connect_store, local_env):
    store = connect_store()
    seed_comments(store, 3)
    configure_gateway(local_env, sessionFailures=3)
    assert get_sorted_ids(store.get_rows("comments", ["0", "1", "2"])) == [0, 1, 2]


@pytest.mark.parametrize("query_count", range(4))
@pytest.mark.parametrize(
    "read",
    [
        lambda store: store.get_rows("comments", [str(number) for number in range(300)]),
        lambda store: store.scan_rows("comments", where=("projectId", ["7"])),
    ],
    ids=["get", "scan"],
)
def test_read_during_partition_split_returns_each_row_once(
    connect_store, local_env, read, query_count
):
    configure_gateway(local_env, requirePlanForScans=True)
    store = connect_store()
    seed_periods(store, 300)
    configure_gateway(local_env, splitAfterQueries=query_count)
    addresses = [(row["periodId"], int(row["id"])) for row in read(store)]
    assert sorted(addresses) == sorted((period, n) for period in PERIODS for n in range(300))
    assert configure_gateway(local_env)["splits"] == 1


def test_timed_out_batch_is_split(connect_store, local_env, proxy):
    configure_gateway(local_env, maxBatchOperations=25)
    seed_comments(connect_store(), 100)
    batch_sizes = [len(batch.json()) for batch in proxy.list_requests(is_batch)]
    assert batch_sizes == [100, 50, 25, 25, 50, 25, 25]


def test_batch_response_without_etags_still_returns_usable_etags(connect_store, local_env):
    configure_gateway(local_env, omitEtags=True)
    store = connect_store()
    [etag] = seed_comments(store, 1)
    write = WriteOperation("replace", "0", build_comment(0, text="new"), etag)
    assert get_statuses(store.write_batch("comments", "p", [write])) == ["done"]


def test_concurrent_replaces_of_large_rows_stay_within_budget_each_second(connect_store, local_env):
    seeder = connect_store()
    etags = {period: seed_comments(seeder, 25, period) for period in PERIODS[:4]}
    configure_gateway(local_env)
    store = connect_store(clock=Clock(), opslib_ru_per_second=2000)

    def replace_rows(period):
        writes = [
            WriteOperation("replace", str(n), build_comment(n, period, text="x" * 4000), etag)
            for n, etag in enumerate(etags[period])
        ]
        return get_statuses(store.write_batch("comments", period, writes))

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(replace_rows, etags)) == [["done"] * 25] * 4
    counters = configure_gateway(local_env)
    assert counters["totalUnits"] > 4000
    assert counters["peakUnitsPerSecond"] <= 2000


def test_session_tokens_keep_highest_token_per_range():
    tokens = SessionTokens()
    for header in ("0:-1#9,1:2#5#3=7", "0:-1#10", "0:-1#8,1:1#99", "", "invalid"):
        tokens.merge_header("comments", header)
    assert tokens.build_header("comments") == "0:-1#10,1:2#5#3=7"
    assert tokens.build_header("documents") is None


def test_repair_through_gateway_converges(create_environment, cosmos_env, monkeypatch):
    if not cosmos_env["COSMOS_ENDPOINT"].startswith("http://127.0.0.1"):
        pytest.skip("A real account has its own gateway.")
    monkeypatch.setenv("OPSLIB_RU_PER_SECOND", "1000000")
    environment = create_environment("cosmos").seed_mirror()
    documents = environment.eagle.list_records("Document")
    moved, unpublished = [record for record in documents if "public" in record.get("read", ())][:2]
    rows = environment.store.scan_rows("projects")
    target = next(
        r for r in rows if r["isPublished"] and r["eagleId"] not in (None, moved["project"])
    )
    environment.eagle.update_record(moved["_id"], project=target["eagleId"])
    environment.eagle.update_record(unpublished["_id"], read=["staff"])
    configure_gateway(cosmos_env, lagMs=60_000, splitAfterQueries=4, omitEtags=True)

    assert Repair.run(live=True, hide_unpublished=True).result.exit_code == 0

    counters = configure_gateway(cosmos_env, lagMs=0)
    assert counters["splits"] == 1
    assert counters["queryPlans"] > 0
    [moved_row] = environment.store.get_rows("documents", [moved["_id"]])
    [hidden_row] = environment.store.get_rows("documents", [unpublished["_id"]])
    assert moved_row["projectId"] == target["id"]
    assert "public" not in hidden_row["read"]
    assert Reconcile.run(comments=True).result.exit_code == 0
