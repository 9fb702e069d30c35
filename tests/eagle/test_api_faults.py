"""Faults between httpx and the fake eagle-api. None may be read as fewer records."""

import gzip
from dataclasses import replace

import pytest

from opslib.errors import ReadError, ThrottledError
from tests.eagle.fixtures import (
    add_periods,
    build_comments,
    build_period_id,
    build_records,
    get_ids,
    scan_comments,
    scan_dataset,
)
from tests.support.clock import FakeClock
from tests.support.logs import capture_logs
from tests.support.servers import faults
from tests.support.servers.faults import ALWAYS, add_headers, return_status, rewrite_body

DOCUMENTS = build_records("Document", 250)
NO_MATCH = rewrite_body(lambda body: [{"searchResults": [], "meta": []}])
NO_ROWS = rewrite_body(lambda body: [body[0] | {"searchResults": []}])
FEWER_ROWS = rewrite_body(lambda body: [body[0] | {"searchResults": body[0]["searchResults"][5:]}])


def is_second_page(request):
    return request.url.params["pageNum"] == "1"


@pytest.mark.parametrize("name", faults.EAGLE)
def test_transient_fault_retries_only_its_page(serve_records, name):
    source, proxy = serve_records(DOCUMENTS)
    proxy.add_fault(faults.EAGLE[name], when=is_second_page, times=2)
    assert get_ids(scan_dataset(source, "Document")) == get_ids(DOCUMENTS)
    assert len(proxy.requests) == 3 + 2 + 1  # the pages, the retries, and Updates for their images


@pytest.mark.parametrize("name", faults.EAGLE)
def test_persistent_fault_raises_with_server_url(serve_records, name):
    source, proxy = serve_records(DOCUMENTS)
    proxy.add_fault(faults.EAGLE[name], when=is_second_page, times=ALWAYS)
    with pytest.raises(ReadError, match=f"^GET {proxy.url}/search .*(Retry|EAGLE_API_BASE)"):
        scan_dataset(source, "Document")


@pytest.mark.parametrize("fault", [NO_MATCH, NO_ROWS, FEWER_ROWS])
@pytest.mark.parametrize("dataset", ["Document", "Organization"])
def test_page_with_missing_records_is_retried_or_raises(serve_records, fault, dataset):
    published = build_records(dataset, 250 if dataset == "Document" else 2100)
    source, proxy = serve_records(published)
    proxy.add_fault(fault, when=is_second_page)
    assert get_ids(scan_dataset(source, dataset)) == get_ids(published)
    proxy.add_fault(fault, when=is_second_page, times=ALWAYS)
    with pytest.raises(ReadError, match=f"eagle-api counts {len(published)} {dataset} records"):
        scan_dataset(source, dataset)


def test_repeated_first_page_raises(serve_records):
    source, proxy = serve_records(DOCUMENTS)
    proxy.add_fault(
        lambda request, forward: forward(
            replace(request, url=request.url.copy_set_param("pageNum", 0))
        ),
        times=ALWAYS,
    )
    with pytest.raises(ReadError, match=r"counts 250 .* returned 100"):
        scan_dataset(source, "Document")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (add_headers({"x-total-count": None}), "no valid x-total-count"),
        (add_headers({"x-total-count": "9"}), "counts 9 comments"),
        (rewrite_body(lambda body: [{"total_items": 2, "results": body}]), "not a bare list"),
        (faults.html, "not JSON"),
    ],
)
def test_comments_without_valid_total_fail_their_period(serve_records, fault, cause):
    source, proxy = serve_records(add_periods(build_comments([2])))
    proxy.add_fault(fault, times=ALWAYS)
    actual = scan_comments(source, 1)
    assert actual.completed_parents == actual.records == []
    assert cause in actual.failed_parents[build_period_id(0)]


def test_failed_request_gets_three_attempts_with_backoff(serve_records):
    clock = FakeClock()
    source, proxy = serve_records([], clock=clock)
    proxy.add_fault(return_status(500), times=ALWAYS)
    with pytest.raises(ReadError):
        scan_dataset(source, "List")
    assert (len(proxy.requests), clock.waits) == (3, [1, 2])


@pytest.mark.parametrize("code", [301, 400, 401, 404])
def test_client_error_or_redirect_is_neither_retried_nor_followed(serve_records, code):
    source, proxy = serve_records([])
    proxy.add_fault(return_status(code, {"location": f"{proxy.url}/search?dataset=List"}))
    with pytest.raises(ReadError, match=f"HTTP {code}. Check EAGLE_API_BASE"):
        scan_dataset(source, "List")
    assert len(proxy.requests) == 1


@pytest.mark.parametrize(
    ("headers", "waits"),
    [
        ({"retry-after": "7", "ratelimit-reset": "9", "ratelimit-policy": "200;w=30"}, [7] * 5),
        ({"ratelimit-reset": "9", "ratelimit-policy": "200;w=30"}, [9] * 5),
        ({"ratelimit": "limit=200, remaining=0, reset=9", "ratelimit-policy": "2;w=30"}, [9] * 5),
        ({"ratelimit-policy": "200;w=30"}, [30] * 5),
        ({}, [5, 15, 60, 60, 60]),
        ({"ratelimit-reset": "0"}, [1] * 5),
        ({"retry-after": "3600"}, [120] * 5),
    ],
)
def test_throttled_request_waits_five_times_and_logs_each(serve_records, headers, waits, caplog):
    clock = FakeClock()
    source, proxy = serve_records(add_periods(build_comments([1, 1])), clock=clock)
    proxy.add_fault(return_status(429, headers), times=ALWAYS)
    with capture_logs(caplog), pytest.raises(ThrottledError, match="after 5 waits"):
        scan_comments(source, 2)
    assert clock.waits == waits
    assert [line.rpartition(": ")[2] for line in caplog.messages] == [
        f"waiting {wait}s ({n}/5)" for n, wait in enumerate(waits, 1)
    ]


def test_slow_body_exceeds_deadline(serve_records):
    source, proxy = serve_records(DOCUMENTS, timeout_ms=200)
    proxy.add_fault(faults.stream_slowly, times=ALWAYS)
    with pytest.raises(ReadError, match="ReadTimeout"):
        scan_dataset(source, "Document")


@pytest.mark.parametrize("is_complete", [True, False])
def test_compressed_body_is_read_only_when_complete(serve_records, is_complete):
    def compress_body(request, forward):
        response = add_headers({"content-encoding": "gzip"})(request, forward)
        return replace(response, body=gzip.compress(response.body)[: None if is_complete else 300])

    source, proxy = serve_records(DOCUMENTS)
    proxy.add_fault(compress_body, when=is_second_page)
    assert get_ids(scan_dataset(source, "Document")) == get_ids(DOCUMENTS)
    assert len(proxy.requests) == (3 if is_complete else 4) + 1  # and one for the Updates


def test_error_message_omits_response_body(serve_records):
    source, proxy = serve_records([])
    broken = return_status(200, {"transfer-encoding": "chunked"}, b"a private comment\r\n")
    proxy.add_fault(broken, times=ALWAYS)
    message = scan_comments(source, 1).failed_parents[build_period_id(0)]
    assert "RemoteProtocolError" in message
    assert "private" not in message
