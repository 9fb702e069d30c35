"""Behaviour specific to the Cosmos store: authentication, batching and the request-unit budget."""

import time
from email.utils import formatdate

import pytest

from opslib.common.clock import Clock
from opslib.demi.cosmos.request_units import RequestUnitLimiter
from opslib.demi.store import PartialBatchError, WriteOperation
from opslib.errors import StoreError, UsageError
from tests.demi.credentials import FakeCredential
from tests.demi.rows import (
    build_comment,
    build_create,
    get_sorted_ids,
    read_comments,
    seed_comments,
)
from tests.support.clock import FakeClock
from tests.support.servers import cosmos
from tests.support.servers.faults import (
    ALWAYS,
    add_headers,
    is_batch,
    is_page,
    return_status,
    run_fault_proxy,
)


@pytest.fixture
def tls_proxy(cosmos_server):
    """The SDK sends a token over TLS only."""
    with run_fault_proxy(cosmos_server, tls=True) as proxy:
        yield proxy


def test_token_credential_signs_every_request_and_is_fetched_once(connect_store, tls_proxy):
    credential = FakeCredential()
    store = connect_store(credential=credential, cosmos_endpoint=tls_proxy.url, cosmos_key=None)
    seed_comments(store, 2)
    assert get_sorted_ids(store.scan_rows("comments")) == [0, 1]
    signatures = {request.headers["authorization"] for request in tls_proxy.requests}
    assert signatures == {"type=aad&ver=1.0&sig=fake-token"}
    assert credential.scopes == ["https://127.0.0.1/.default"]


def test_credential_without_token_raises_with_variable_name(connect_store, tls_proxy):
    with pytest.raises(StoreError, match=r"denied access \(no token\)\. Check AZURE_CLIENT_ID"):
        connect_store(
            credential=FakeCredential(None), cosmos_endpoint=tls_proxy.url, cosmos_key=None
        )
    assert tls_proxy.requests == []


@pytest.mark.parametrize("code", [401, 403])
def test_missing_role_raises_without_retry(connect_store, proxy, code):
    rule = proxy.add_fault(return_status(code), when=is_batch, times=ALWAYS)
    with pytest.raises(StoreError, match=rf"denied access \(HTTP {code}\).*data role"):
        seed_comments(connect_store(), 1)
    assert rule.hits == 1


def test_connection_string_as_key_raises_without_quoting_it(connect_store):
    with pytest.raises(UsageError, match="COSMOS_KEY is invalid") as caught:
        connect_store(cosmos_key="AccountEndpoint=x;AccountKey=c2VjcmV0;")
    assert "c2VjcmV0" not in str(caught.value)


def test_missing_database_raises_and_is_not_created(connect_store, proxy):
    store = connect_store(cosmos_nosql_database="dmei")
    with pytest.raises(UsageError, match=r"/dmei has no container.*COSMOS_NOSQL_DATABASE"):
        seed_comments(store, 1)
    assert {request.method for request in proxy.requests} == {"GET"}


def test_container_deleted_during_run_raises(connect_store, local_env):
    store = connect_store()
    seed_comments(store, 1)
    with cosmos.connect_client(local_env["COSMOS_ENDPOINT"]) as client:
        client.get_database_client(local_env["COSMOS_NOSQL_DATABASE"]).delete_container("comments")
    with pytest.raises(StoreError, match="HTTP 404"):
        seed_comments(store, 1)


def test_batch_has_at_most_100_writes(connect_store, proxy):
    seed_comments(connect_store(), 250)
    assert [len(batch.json()) for batch in proxy.list_requests(is_batch)] == [100, 100, 50]


def test_batch_request_stays_under_one_megabyte(connect_store, proxy):
    seed_comments(
        connect_store(), 12, text="é" * 50_000
    )  # six bytes each, once the SDK has escaped them
    sizes = [len(batch.body) for batch in proxy.list_requests(is_batch)]
    assert len(sizes) == 4
    assert max(sizes) < 1_000_000


def test_row_too_large_only_when_escaped_fails_individually(connect_store):
    store = connect_store()
    rows = [build_comment(0), build_comment(1, text="é" * 900_000), build_comment(2)]
    results = store.write_batch("comments", "p", list(map(build_create, rows)))
    assert [result.reason for result in results] == [
        "",
        "the row is over Cosmos's limit of 2 MB",
        "",
    ]
    assert read_comments(store).keys() == {"0", "2"}


def test_retried_batch_keeps_etags(connect_store, proxy):
    store = connect_store()
    etags = seed_comments(store, 2)
    proxy.add_fault(return_status(500), when=is_batch)
    writes = [
        WriteOperation("replace", str(n), build_comment(n), etag) for n, etag in enumerate(etags)
    ]
    store.write_batch("comments", "p", writes)
    sent = [
        [write["ifMatch"] for write in batch.json()] for batch in proxy.list_requests(is_batch)[1:]
    ]
    assert sent == [etags, etags]


def test_requests_and_charges_are_summed(connect_store, proxy):
    remove_charge = add_headers({"x-ms-request-charge": None})
    proxy.add_fault(remove_charge, when=lambda request: request.method == "GET", times=ALWAYS)
    store = connect_store()
    proxy.add_fault(add_headers({"x-ms-request-charge": "40.5"}), when=is_batch)
    proxy.add_fault(add_headers({"x-ms-request-charge": "2.25"}), when=is_page)
    seed_comments(store, 5)
    store.get_rows("comments", ["0"])
    assert store.request_units == 42.75
    assert (
        4 <= store.requests <= len(proxy.requests)
    )  # the SDK checks the account in the background


@pytest.mark.parametrize(
    ("when", "operation"),
    [
        (is_batch, lambda store: [seed_comments(store, 1, f"p{n}") for n in range(6)]),
        (is_page, lambda store: [list(store.scan_rows("comments")) for _ in range(6)]),
    ],
    ids=["writes", "reads"],
)
def test_operation_stays_within_budget(connect_store, proxy, when, operation):
    clock = FakeClock()
    proxy.add_fault(add_headers({"x-ms-request-charge": "1000"}), when=when, times=ALWAYS)
    operation(connect_store(clock=clock, opslib_ru_per_second=500))
    charged_count = len(proxy.list_requests(when))
    # Each charge takes 2 s of the budget. Nothing waits for the last one.
    assert charged_count >= 6
    assert clock.monotonic() == pytest.approx(2 * (charged_count - 1), rel=0.02)


def test_limiter_after_idle_period_allows_only_one_second_of_units():
    clock = FakeClock()
    limiter = RequestUnitLimiter(100, clock)
    clock.sleep(60)
    start_times = []
    for _ in range(6):
        with limiter.reserve_units(50):
            start_times.append(clock.monotonic())
            limiter.record_charge(50)
    assert start_times == pytest.approx([60, 60, 61, 61, 62, 62], abs=0.05)


def test_limiter_counts_estimate_only_while_call_is_in_flight():
    clock = FakeClock()
    limiter = RequestUnitLimiter(100, clock)
    with limiter.reserve_units(300):
        pass
    limiter.record_charge(30)
    with limiter.reserve_units(60):
        assert clock.waits == []
        with limiter.reserve_units(20):
            assert clock.monotonic() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("skew_seconds", [-180, 180])
def test_clock_offset_follows_date_header(connect_store, proxy, skew_seconds):
    date = formatdate(time.time() + skew_seconds, usegmt=True)
    proxy.add_fault(add_headers({"date": date}), times=ALWAYS)
    assert connect_store(clock=Clock()).get_clock_offset() == pytest.approx(skew_seconds, abs=20)


def test_stopped_clock_sends_no_more_batches(connect_store, proxy):
    clock = FakeClock()

    def stop_clock(request, forward):
        clock.stop()
        return forward(request)

    proxy.add_fault(stop_clock, when=is_batch)
    with pytest.raises(PartialBatchError) as raised:
        seed_comments(connect_store(clock=clock), 300)

    assert (type(raised.value.cause), len(raised.value.results)) == (KeyboardInterrupt, 100)
    assert len(proxy.list_requests(is_batch)) == 1
