"""ApiSource over HTTP, against each version of the fake eagle-api."""

import threading
import time
from contextlib import suppress
from dataclasses import replace
from email.utils import formatdate

import pytest

from opslib.common.clock import Clock
from opslib.errors import ReadError
from opslib.model.kinds import COMMENTS
from opslib.sandbox.corpus import DEMO, generate_corpus
from opslib.sandbox.record_collection import StoredText
from tests.eagle.fixtures import (
    add_periods,
    build_comments,
    build_id,
    build_period_id,
    build_records,
    get_ids,
    get_kind,
    merge_batches,
    scan_comments,
    scan_dataset,
)
from tests.support.rate_limit import FixedWindowLimiter
from tests.support.servers.faults import ALWAYS, add_headers, return_status, rewrite_body

each_version = pytest.mark.parametrize("api_version", ["january", "october", "december"])


def get_parameter_values(proxy, name):
    return [request.url.params.get_list(name) for request in proxy.requests]


@each_version
def test_scan_returns_published_corpus(serve_records, api_version):
    corpus = list(generate_corpus(DEMO))
    source, _ = serve_records(corpus, api_version=api_version)
    public = [record for record in corpus if "public" in (record.get("read") or ())]
    for dataset in ("Project", "ProjectNotification", "Organization", "List"):
        expected = [record for record in public if record["_schemaName"] == dataset]
        assert get_ids(scan_dataset(source, dataset)) == get_ids(expected)
    periods = get_ids(scan_dataset(source, "CommentPeriod"))
    actual = [
        record
        for batch in source.scan_records(COMMENTS, parent_keys=periods)
        for record in batch.records
    ]
    assert get_ids(actual) == get_ids(
        record for record in public if record.get("period") in periods
    )
    assert len(actual) >= DEMO.comments


@pytest.mark.parametrize(
    ("api_version", "dataset", "count", "requests"),
    [
        ("january", "Document", 0, 1),
        ("january", "Document", 1000, 1),
        ("january", "Document", 2500, 3),
        ("december", "Document", 100, 1),
        ("december", "Document", 101, 2),
        ("december", "Document", 1000, 10),
        ("december", "Organization", 2500, 3),
        ("december", "List", 1200, 1),
    ],
)
def test_scan_uses_largest_pages_and_stops_at_total(
    serve_records, api_version, dataset, count, requests
):
    published = build_records(dataset, count)
    source, proxy = serve_records(published[::-1], api_version=api_version)
    assert get_ids(scan_dataset(source, dataset)) == get_ids(published)
    datasets = [[dataset]] * requests + [["RecentActivity"]] * (dataset == "Document")
    assert get_parameter_values(proxy, "dataset") == datasets
    assert get_parameter_values(proxy, "sortBy") == [["+_id"]] * len(datasets)


@each_version
def test_scan_with_parent_key_returns_its_children(serve_records, api_version):
    published = build_records("Document", 5, project=build_id(1, "cc"))
    published[3]["project"] = build_id(2, "cc")
    source, _ = serve_records(published, api_version=api_version)
    assert get_ids(scan_dataset(source, "Document", parent_keys=[build_id(2, "cc")])) == [
        build_id(3)
    ]


def get_by_id(source, dataset, requested_ids, parent=None):
    hints = dict.fromkeys(requested_ids, (parent,) if parent else ())
    return get_ids(merge_batches(source.get_records(get_kind(dataset), hints)).records)


@each_version
@pytest.mark.parametrize("dataset", ["Document", "List"])
def test_get_records_requests_20_ids_at_a_time(serve_records, api_version, dataset):
    published = build_records(dataset, 60)
    published[7]["read"] = ["staff"]
    source, proxy = serve_records(published, api_version=api_version)
    requested_ids = [*map(build_id, range(44)), build_id(999), "351", "a&dataset=User"]
    assert get_by_id(source, dataset, requested_ids) == [build_id(n) for n in range(44) if n != 7]
    assert sorted(map(len, get_parameter_values(proxy, "and[_id]")[:3])) == [5, 20, 20]
    image_lookups = [[f"{build_id(7)}|{build_id(999)}"]] * (dataset == "Document")
    assert get_parameter_values(proxy, "docIds")[3:] == image_lookups


def test_get_records_rescans_when_cheaper(serve_records):
    source, proxy = serve_records(build_records("CommentPeriod", 300))
    scan_dataset(source, "CommentPeriod")
    assert get_by_id(source, "CommentPeriod", map(build_id, range(90))) == list(
        map(build_id, range(90))
    )
    assert len(proxy.requests) == 2


@each_version
@pytest.mark.parametrize("number_like", ["1" * 24, "58851197e123456789012345"])
@pytest.mark.parametrize(
    "parent", [None, build_id(1, "cc"), build_id(2, "cc")], ids=["", "here", "moved"]
)
def test_get_records_finds_number_like_id(serve_records, api_version, number_like, parent):
    published = build_records("Document", 3, project=build_id(1, "cc"))
    published[0]["_id"] = number_like
    source, _ = serve_records(published, api_version=api_version)
    requested_ids = [number_like, build_id(1)]
    assert get_by_id(source, "Document", requested_ids, parent=parent) == requested_ids


@each_version
def test_scan_comments_requests_20_periods_and_500_per_page(serve_records, api_version):
    published = build_comments([700, 0, *[3] * 43])
    source, proxy = serve_records(add_periods(published), api_version=api_version)
    batches = list(
        source.scan_records(COMMENTS, parent_keys=[build_period_id(n) for n in range(45)])
    )
    assert [len(batch.completed_parents) for batch in batches] == [20, 20, 5]
    assert get_ids(record for batch in batches for record in batch.records) == get_ids(published)
    assert sorted(map(len, get_parameter_values(proxy, "period"))) == [5, 20, 20, 20]
    assert sorted(get_parameter_values(proxy, "pageSize")) == [["499"], ["500"], ["500"], ["500"]]


def test_scan_comments_without_periods_sends_no_request(serve_records):
    source, proxy = serve_records(add_periods(build_comments([2])))
    assert (
        list(source.scan_records(COMMENTS, parent_keys=[]))
        == list(source.scan_records(COMMENTS, parent_keys=["", "351"]))
        == proxy.requests
        == []
    )


@each_version
def test_scan_comments_omits_staff_notes_and_anonymous_authors(serve_records, api_version):
    flags = [{"isAnonymous": False}, {"isAnonymous": True}, {}]
    private = {"author": "An Author", "eaoNotes": "internal", "rejectedNotes": "internal"}
    published = [c | private | flag for c, flag in zip(build_comments([3]), flags, strict=True)]
    actual = scan_comments(
        serve_records(add_periods(published), api_version=api_version)[0], 1
    ).records
    assert [record.get("author") for record in actual] == ["An Author", None, None]
    assert "internal" not in str(actual)


def rewrite_periods(select_periods):
    def fault(request, forward):
        params = request.url.params
        params = params.remove("period").merge(
            {"period": select_periods(params.get_list("period"))}
        )
        return forward(replace(request, url=request.url.copy_with(params=params)))

    return fault


def is_repeated(request):
    return len(request.url.params.get_list("period")) > 1


@pytest.mark.parametrize(
    "server",
    [
        rewrite_periods(lambda periods: periods[:1]),
        rewrite_periods(lambda periods: periods[-1:]),
        rewrite_periods(lambda periods: [",".join(periods)]),
    ],
    ids=["first only", "last only", "matches nothing"],
)
def test_scan_comments_detects_ignored_repeated_periods_once(serve_records, server):
    published = build_comments([2] * 45)
    source, proxy = serve_records(add_periods(published))
    rule = proxy.add_fault(server, when=is_repeated, times=ALWAYS)
    actual = scan_comments(source, 45)
    assert (get_ids(actual.records), len(actual.completed_parents), rule.hits) == (
        get_ids(published),
        45,
        1,
    )


@pytest.mark.parametrize(
    "server",
    [return_status(400), rewrite_periods(lambda periods: [])],
    ids=["rejects", "no filter"],
)
def test_scan_comments_falls_back_to_single_periods(serve_records, server):
    published = build_comments([2] * 25)
    source, proxy = serve_records(add_periods(published))
    proxy.add_fault(server, when=is_repeated, times=ALWAYS)
    assert get_ids(scan_comments(source, 25).records) == get_ids(published)


def test_scan_comments_does_not_trust_empty_batches(serve_records):
    published = build_comments([0] * 20 + [2] * 20)
    source, proxy = serve_records(add_periods(published))
    proxy.add_fault(rewrite_periods(lambda periods: ["none"]), when=is_repeated, times=ALWAYS)
    assert get_ids(scan_comments(source, 40).records) == get_ids(published)


def test_scan_comments_empty_batch_costs_one_request_once_trusted(serve_records):
    source, proxy = serve_records(add_periods(build_comments([1, 1])))
    assert len(scan_comments(source, 60).completed_parents) == 60
    assert len(proxy.requests) == 3


def test_scan_comments_failing_period_does_not_affect_others(serve_records):
    published = build_comments([2] * 20)
    source, proxy = serve_records(add_periods(published))
    proxy.add_fault(
        return_status(500),
        when=lambda request: build_period_id(0) in str(request.url),
        times=ALWAYS,
    )
    actual = scan_comments(source, 20)
    assert actual.completed_parents == [build_period_id(n) for n in range(1, 20)]
    assert get_ids(actual.records) == get_ids(published[2:])
    assert "HTTP 500" in actual.failed_parents.pop(build_period_id(0))
    assert actual.failed_parents == {}


def test_scan_comments_partly_read_period_returns_no_comments(serve_records):
    source, proxy = serve_records(add_periods(build_comments([600])))
    proxy.add_fault(return_status(500), after=1, times=ALWAYS)
    actual = scan_comments(source, 1)
    assert (actual.records, actual.completed_parents, list(actual.failed_parents)) == (
        [],
        [],
        [build_period_id(0)],
    )


def test_scan_comments_during_outage_raises_after_five_periods(serve_records):
    source, proxy = serve_records(add_periods(build_comments([1] * 100)))
    proxy.add_fault(return_status(503), times=ALWAYS)
    with pytest.raises(ReadError, match="HTTP 503"):
        scan_comments(source, 100)
    assert len(proxy.requests) == 3 * (1 + 5)


def test_scan_over_several_windows_gets_no_429(serve_records):
    clock = Clock(speed=100)
    limiter = FixedWindowLimiter(10, 60, clock)
    source, _ = serve_records(build_records("Document", 3500), clock=clock, limiter=limiter)
    assert len(scan_dataset(source, "Document")) == 3500
    assert (limiter.requests, limiter.throttled) == (35 + 1, 0)  # and one for the Updates


def test_scan_has_at_most_four_requests_in_flight(serve_records):
    source, proxy = serve_records(build_records("Document", 900))
    barrier = threading.Barrier(5)

    def delay_request(request, forward):
        with suppress(threading.BrokenBarrierError):
            barrier.wait(1)  # for a fifth request, which must not come
        return forward(request)

    proxy.add_fault(
        delay_request, when=lambda request: request.url.params["pageNum"] != "0", times=ALWAYS
    )
    other = threading.Thread(target=scan_dataset, args=(source, "Document"))
    other.start()
    scan_dataset(source, "Document")
    other.join()
    assert proxy.most_in_flight == 4


@pytest.mark.parametrize(("parent", "max_requests"), [(None, 12), (build_id(1, "cc"), 5)])
def test_get_records_many_ids_scans_without_earlier_scan(serve_records, parent, max_requests):
    documents = build_records("Document", 1000, project=build_id(2, "cc"))
    for document in documents[:400]:
        document["project"] = build_id(1, "cc")
    source, proxy = serve_records(documents)
    requested_ids = get_ids(documents[:400])
    assert get_by_id(source, "Document", requested_ids, parent) == requested_ids
    assert len(proxy.requests) <= max_requests


def serve_moved_comment(serve_records):
    """Comment 0 is in period 1, and comment 1 is unpublished. Both are hinted under period 0."""
    periods = [
        {"_id": build_period_id(n), "_schemaName": "CommentPeriod", "read": ["public"]}
        for n in range(2)
    ]
    moved, unpublished = build_comments([0, 2])
    source, proxy = serve_records([*periods, moved, unpublished | {"read": ["staff"]}])
    hints = {build_id(number): [build_period_id(0)] for number in range(2)}
    return proxy, lambda: merge_batches(source.get_records(COMMENTS, hints))


def test_get_records_without_item_route_finds_moved_comment_by_scan(serve_records):
    proxy, get_comments = serve_moved_comment(serve_records)
    proxy.add_fault(return_status(400), when=lambda r: "=Item" in str(r.url), times=ALWAYS)
    batch = get_comments()
    assert (get_ids(batch.records), batch.unknown_keys) == ([build_id(0)], {})


@pytest.mark.parametrize(
    ("period_number", "fault", "unknown_numbers"),
    [
        (0, return_status(500), [0, 1]),
        (1, return_status(500), [0]),
        (1, return_status(200, {"x-total-count": "0"}, b"[]"), [0]),
    ],
    ids=["hinted period fails", "new period fails", "new period omits it"],
)
def test_get_records_unreadable_comment_is_unknown_not_absent(
    serve_records, period_number, fault, unknown_numbers
):
    proxy, get_comments = serve_moved_comment(serve_records)
    parameter = f"period={build_period_id(period_number)}"
    proxy.add_fault(fault, when=lambda request: parameter in str(request.url), times=ALWAYS)
    batch = get_comments()
    assert (batch.records, sorted(batch.unknown_keys)) == ([], [*map(build_id, unknown_numbers)])


def test_scan_page_with_unpaired_surrogate_returns_every_record(serve_records):
    source, proxy = serve_records(build_records("RecentActivity", 3, active=True))

    def truncate_headline(body):
        body[0]["searchResults"][1]["headline"] = "Fish \ud83c"
        return body

    proxy.add_fault(rewrite_body(truncate_headline))
    headlines = [record.get("headline") for record in scan_dataset(source, "RecentActivity")]
    assert headlines == [None, "Fish \ud83c", None]


@pytest.mark.parametrize(("skew_seconds", "age", "expected"), [(-180, None, -180), (0, "50", 50)])
def test_clock_offset_follows_date_and_age_headers(serve_records, skew_seconds, age, expected):
    source, proxy = serve_records([], clock=Clock())
    date = formatdate(time.time() + skew_seconds, usegmt=True)
    proxy.add_fault(add_headers({"date": date, "age": age}))
    assert source.get_clock_offset() == pytest.approx(expected, abs=20)


def test_get_records_finds_document_whose_project_is_stored_as_text(serve_records):
    project_id = build_id(1, "cc")
    source, _ = serve_records(build_records("Document", 1, project=StoredText(project_id)))
    assert scan_dataset(source, "Document", parent_keys=[project_id]) == []
    assert get_by_id(source, "Document", [build_id(0)], project_id) == [build_id(0)]


def test_get_records_update_images_cost_one_request_each_and_one_per_200_ids(serve_records):
    images = build_records("Document", 3, documentSource="UPDATE")
    source, proxy = serve_records(images)
    assert get_by_id(source, "Document", map(build_id, range(450))) == get_ids(images)
    id_lists = [values[0] for values in get_parameter_values(proxy, "docIds") if values]
    assert [len(id_list.split("|")) for id_list in id_lists] == [200, 200, 50]
    assert get_parameter_values(proxy, "dataset").count(["Item"]) == 3


@pytest.mark.parametrize(
    ("parameter", "fault"),
    [
        ("docIds=", return_status(404)),
        ("docIds=", rewrite_body(lambda body: [{"total_items": 1, "results": body}])),
        ("docIds=", rewrite_body(lambda body: [{"_id": build_id(9)}])),
        ("=Item", return_status(500)),
    ],
    ids=["no route", "wrapped body", "filter ignored", "item fails"],
)
def test_get_records_unreadable_update_image_raises(serve_records, parameter, fault):
    source, proxy = serve_records(build_records("Document", 1, documentSource="UPDATE"))
    proxy.add_fault(fault, when=lambda request: parameter in str(request.url), times=ALWAYS)
    with pytest.raises(ReadError):
        get_by_id(source, "Document", [build_id(0)])


@each_version
def test_scan_documents_returns_each_update_image_once(serve_records, api_version):
    source, _ = serve_records(generate_corpus(DEMO), api_version=api_version)
    documents = scan_dataset(source, "Document")
    assert (len(documents), [d["documentSource"] for d in documents].count("UPDATE")) == (304, 4)
