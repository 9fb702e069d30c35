"""Faults between the real SDK and the test server. Each ends in a result or a clear error."""

import pytest

from opslib.demi.store import WriteOperation
from opslib.errors import LimitError, ReadError, StoreError
from tests.demi.rows import (
    build_comment,
    build_create,
    get_sorted_ids,
    get_statuses,
    read_comments,
    seed_comments,
)
from tests.support.clock import FakeClock
from tests.support.logs import capture_logs
from tests.support.servers import faults
from tests.support.servers.faults import (
    ALWAYS,
    fail_batch_operation,
    is_batch,
    is_count,
    is_page,
    return_status,
)

COMMITTED_FAULTS = {
    **{name: faults.COSMOS[name] for name in ("response lost", "truncated", "partial body")},
    "408 after": faults.commit_then_return(return_status(408)),
    "500 after": faults.commit_then_return(return_status(500)),
}
UNCOMMITTED_FAULTS = {
    **{name: fault for name, fault in faults.COSMOS.items() if name not in COMMITTED_FAULTS},
    **{f"{code} inside": fail_batch_operation(code, index=1) for code in (408, 429, 449, 503)},
    "no results": return_status(200, body=b"[]"),
}
ADVICE = "[Rr]etry"


@pytest.fixture
def store(connect_store):
    return connect_store()


def forward_small_page(request, forward):
    request.headers["x-ms-max-item-count"] = "10"
    return forward(request)


def wrap_small_pages(fault):
    return lambda request, forward: fault(
        request, lambda inner_request: forward_small_page(inner_request, forward)
    )


@pytest.fixture
def add_page_fault(store, proxy):
    """25 rows, ten to a page. Returns a function that injects a fault into those pages."""
    seed_comments(store, 25)

    def add_fault(fault, **options):
        rule = proxy.add_fault(wrap_small_pages(fault), when=is_page, **options)
        proxy.add_fault(forward_small_page, when=is_page, times=ALWAYS)
        return rule

    return add_fault


@pytest.mark.parametrize("name", UNCOMMITTED_FAULTS)
def test_write_after_transient_fault_succeeds(store, proxy, name):
    rule = proxy.add_fault(UNCOMMITTED_FAULTS[name], when=is_batch, times=3)
    etags = seed_comments(store, 3)
    assert rule.hits == 3
    assert [row["_etag"] for row in store.get_rows("comments", ["0", "1", "2"])] == etags


@pytest.mark.parametrize("name", UNCOMMITTED_FAULTS)
def test_write_with_persistent_fault_raises(store, proxy, name):
    proxy.add_fault(UNCOMMITTED_FAULTS[name], when=is_batch, times=ALWAYS)
    writes = [build_create(build_comment(n)) for n in range(300)]
    with pytest.raises(StoreError, match=ADVICE):
        store.write_batch("comments", "p", writes)
    assert read_comments(store) == {}


@pytest.mark.parametrize("name", COMMITTED_FAULTS)
def test_write_with_lost_response_is_stored_once_and_done(store, proxy, name):
    etags = seed_comments(store, 2)
    proxy.add_fault(COMMITTED_FAULTS[name], when=is_batch)
    writes = [
        WriteOperation("patch", "0", {"by": "us"}, etags[0]),
        WriteOperation("delete", "1", etag=etags[1]),
        build_create(build_comment(2)),
    ]
    results = store.write_batch("comments", "p", writes)
    assert get_statuses(results) == ["done"] * 3
    assert results[2].etag == store.get_rows("comments", ["2"])[0]["_etag"]
    assert read_comments(store) == {"0": build_comment(0, by="us"), "2": build_comment(2)}


def test_write_with_lost_response_does_not_overwrite_later_push(store, connect_store, proxy):
    [etag], push_store = seed_comments(store, 1), connect_store()

    def push_row(request, forward):
        [row] = push_store.get_rows("comments", ["0"])
        push_store.write_batch(
            "comments", "p", [WriteOperation("patch", "0", {"by": "push"}, row["_etag"])]
        )

    proxy.add_fault(faults.commit_then_return(push_row), when=is_batch)
    results = store.write_batch(
        "comments", "p", [WriteOperation("replace", "0", build_comment(0, by="us"), etag)]
    )
    assert get_statuses(results) == ["conflict"]
    assert read_comments(store) == {"0": build_comment(0, by="push")}


def test_uncommitted_batch_with_lost_response_conflicts(store, proxy):
    etags = seed_comments(store, 3)
    seed_comments(store, 4, "q", by="us")
    proxy.add_fault(faults.drop_connection, when=is_batch)
    writes = [
        WriteOperation("replace", "0", build_comment(0, by="us"), '"stale"'),
        WriteOperation("patch", "1", {"by": "us"}, etags[1]),
        WriteOperation("delete", "2", etag=etags[2]),
        build_create(build_comment(3, by="us")),
    ]
    assert get_statuses(store.write_batch("comments", "p", writes)) == ["conflict"] * 4


def test_throttled_batch_with_one_conflict_stores_other_rows(store, proxy):
    seed_comments(store, 1)
    proxy.add_fault(fail_batch_operation(429), when=is_batch)
    results = store.write_batch("comments", "p", [build_create(build_comment(n)) for n in range(3)])
    assert get_statuses(results) == ["conflict", "done", "done"]


def test_row_that_stays_throttled_fails_individually_and_logs_retries(store, proxy, caplog):
    def has_row(request):
        return is_batch(request) and b'"id":"4"' in request.body

    proxy.add_fault(fail_batch_operation(429, index=4), when=has_row, times=ALWAYS)
    with capture_logs(caplog):
        writes = [build_create(build_comment(n)) for n in range(10)]
        results = store.write_batch("comments", "p", writes)
    assert get_statuses(results) == ["done"] * 4 + ["failed"] + ["done"] * 5
    assert "429" in results[4].reason
    assert "[mirror] HTTP 429: retrying in 8s (attempt 11/12)" in caplog.messages


def test_throttled_batch_waits_for_retry_after(connect_store, proxy):
    def throttle_batch(request, forward):
        response = fail_batch_operation(429)(request, forward)
        response.headers["x-ms-retry-after-ms"] = "7000"
        return response

    clock = FakeClock()
    proxy.add_fault(throttle_batch, when=is_batch)
    seed_comments(connect_store(clock=clock), 1)
    assert clock.waits == [7]


@pytest.mark.parametrize("code", [400, 413])
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "whole call"])
def test_rejected_row_fails_individually(store, proxy, code, inside):
    def reject_row(request, forward):
        index = [write["resourceBody"]["id"] for write in request.json()].index("4")
        return (fail_batch_operation(code, index=index) if inside else return_status(code))(
            request, forward
        )

    proxy.add_fault(reject_row, when=lambda r: is_batch(r) and b'"id":"4"' in r.body, times=ALWAYS)
    results = store.write_batch("comments", "p", [build_create(build_comment(n)) for n in range(7)])
    assert get_statuses(results) == ["done"] * 4 + ["failed"] + ["done"] * 2
    assert get_sorted_ids(store.scan_rows("comments")) == [0, 1, 2, 3, 5, 6]


@pytest.mark.parametrize("name", faults.COSMOS)
def test_scan_resumes_at_failed_page(store, proxy, add_page_fault, name):
    rule = add_page_fault(faults.COSMOS[name], after=1, times=4)
    assert get_sorted_ids(store.scan_rows("comments")) == list(range(25))
    assert (rule.hits, len(proxy.list_requests(is_page))) == (4, 3 + 4)


@pytest.mark.parametrize("name", faults.COSMOS)
def test_read_with_persistent_fault_raises(store, proxy, name):
    seed_comments(store, 2)
    proxy.add_fault(faults.COSMOS[name], when=lambda r: is_page(r) or is_count(r), times=ALWAYS)
    for read in (
        lambda: list(store.scan_rows("comments")),
        lambda: store.get_rows("comments", ["0"]),
    ):
        with pytest.raises(ReadError, match=f'"comments" could not be read in full.*({ADVICE})'):
            read()


READS = {
    "scan": lambda store: store.scan_rows("comments"),
    "get": lambda store: store.get_rows("comments", [str(n) for n in range(30)]),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("after", [0, 1], ids=["first page", "later page"])
@pytest.mark.parametrize("fault", [faults.return_empty_page, faults.continuation_lost])
def test_read_with_empty_page_or_lost_continuation_returns_all_rows(
    store, add_page_fault, read, after, fault
):
    rule = add_page_fault(fault, after=after, times=2)
    assert get_sorted_ids(READS[read](store)) == list(range(25))
    assert rule.hits == 2


@pytest.mark.parametrize("read", READS)
def test_read_that_always_ends_early_raises(store, add_page_fault, read):
    add_page_fault(faults.continuation_lost, times=ALWAYS)
    with pytest.raises(ReadError, match='counts 25 rows in "comments", but returned 10'):
        list(READS[read](store))


def test_scan_tolerates_concurrent_delete(store, connect_store, proxy):
    etags, other = seed_comments(store, 3), connect_store()

    def delete_first(request, forward):
        other.write_batch("comments", "p", [WriteOperation("delete", "1", etag=etags[1])])
        return forward(request)

    proxy.add_fault(delete_first, when=is_page)
    assert get_sorted_ids(store.scan_rows("comments")) == [0, 2]


@pytest.mark.parametrize("name", ["html", "foreign JSON", "dropped"])
def test_connect_to_foreign_server_names_endpoint_variable(connect_store, proxy, name):
    proxy.add_fault(faults.COSMOS[name], times=ALWAYS)
    with pytest.raises(StoreError, match="Check COSMOS_ENDPOINT"):
        connect_store().get_partition_field("comments")


def test_error_message_omits_response_body(store, proxy):
    proxy.add_fault(
        return_status(500, body=b"near 'a private comment'"), when=is_batch, times=ALWAYS
    )
    with pytest.raises(StoreError) as caught:
        seed_comments(store, 1)
    assert "private" not in str(caught.value)
    assert caught.value.__suppress_context__


def test_error_message_has_substatus_and_activity_id_and_does_not_blame_endpoint(store, proxy):
    activity_id = "c55edf9d-111d-498a-a400-916e49b39979"
    headers = {"x-ms-substatus": "20001", "x-ms-activity-id": activity_id}
    proxy.add_fault(return_status(400, headers), when=is_count, times=ALWAYS)
    with pytest.raises(ReadError, match=f"400, substatus 20001, activity id {activity_id}") as info:
        list(store.scan_rows("comments"))
    assert "COSMOS_ENDPOINT" not in str(info.value)


def test_timed_out_batch_that_was_committed_is_done_after_split(store, proxy):
    proxy.add_fault(faults.commit_then_return(return_status(408)), when=is_batch)
    seed_comments(store, 10)
    assert [len(batch.json()) for batch in proxy.list_requests(is_batch)] == [10, 5, 5]


@pytest.mark.parametrize("read", READS)
def test_read_with_endless_empty_pages_raises_limit_error(store, proxy, read):
    seed_comments(store, 2)
    rule = proxy.add_fault(faults.return_empty_page, when=is_page, times=ALWAYS)
    with pytest.raises(LimitError, match="no progress"):
        list(READS[read](store))
    assert rule.hits < 20


def test_scan_with_count_above_limit_raises_before_reading(store, proxy):
    proxy.add_fault(faults.rewrite_body(lambda body: {"Documents": [10**12]}), when=is_count)
    with pytest.raises(LimitError, match="the limit is 10,000,000"):
        list(store.scan_rows("comments"))
    assert proxy.list_requests(is_page) == []


def test_get_rows_with_repeated_rows_returns_each_once(store, proxy):
    seed_comments(store, 3)
    repeat_rows = faults.rewrite_body(lambda body: {"Documents": body["Documents"] * 2})
    proxy.add_fault(repeat_rows, when=is_page)
    assert get_sorted_ids(store.get_rows("comments", ["0", "1", "2"])) == [0, 1, 2]
