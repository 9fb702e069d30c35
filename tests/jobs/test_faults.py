"""Whole jobs meet faults through the real SDK and httpx. None may end in a false clean.

A test takes one fault of each class. The store's and the source's own tests take every variant.
"""

import errno
import itertools
import os
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest

from opslib import Backfill, OpsError, Reconcile, Repair
from opslib.common.clock import Clock
from opslib.demi.store import open_store
from opslib.model.kinds import KINDS, PROJECTS
from opslib.runs.directory import RunDirectory, get_runs_root
from opslib.sandbox.corpus import CorpusSize, generate_corpus
from opslib.sandbox.fake_eagle import create_app
from opslib.sandbox.record_collection import RecordCollection
from opslib.sandbox.seed import build_chunk_rows, build_mirror_rows, load_rows
from opslib.settings import MirrorSettings
from tests.support.clock import FakeClock
from tests.support.servers import faults
from tests.support.servers.cosmos import create_scratch_database
from tests.support.servers.faults import ALWAYS, is_batch, is_count, is_page, run_fault_proxy
from tests.support.servers.wsgi import serve_on_pooled_server

RECORDS = generate_corpus(
    CorpusSize(
        projects=2,
        notifications=1,
        documents=6,
        periods=3,
        comments=6,
        updates=2,
        organizations=2,
        list_items=4,
        largest_partition=2,
        largest_period=3,
    )
)
NOTIFICATION = next(r["_id"] for r in RECORDS if r["_schemaName"] == "ProjectNotification")
WRITE_FAULTS = {**faults.COSMOS, "429 inside": faults.fail_batch_operation(429)}
READ_FAULT_NAMES = ["503", "429", "dropped", "html"]
"""An error status, throttling, a transport error and an invalid body."""


def summarize_row(kind, row):
    """Return a row's parent, its visibility, and whether no move is in progress."""
    is_complete = not row.get("parentFieldsPending") and "movedFromProjectId" not in row
    return kind.name, row["id"], row.get("projectId"), "public" in row["read"], is_complete


EXPECTED_ROWS = sorted(summarize_row(kind, row) for kind, row in build_mirror_rows(RECORDS))


@pytest.fixture
def proxied(cosmos_server, monkeypatch):
    """Eagle and an empty mirror, each behind a proxy. `store` bypasses the proxy."""
    data = RecordCollection(RECORDS)
    with ExitStack() as stack:
        for name, value in stack.enter_context(create_scratch_database(cosmos_server)).items():
            monkeypatch.setenv(name, value)
        store = stack.enter_context(closing(open_store(MirrorSettings.load(), Clock())))
        mirror = stack.enter_context(run_fault_proxy(cosmos_server))
        origin = stack.enter_context(serve_on_pooled_server(create_app(data)))
        eagle = stack.enter_context(run_fault_proxy(f"{origin}/api/public"))
        monkeypatch.setenv("COSMOS_ENDPOINT", mirror.url)
        monkeypatch.setenv("EAGLE_API_BASE", eagle.url)
        yield SimpleNamespace(data=data, store=store, mirror=mirror, eagle=eagle)


def seed_mirror(proxied, *, only=None, misfiled=None):
    rows = [
        (k, row) for k, row in build_mirror_rows(RECORDS, misfiled=misfiled) if only in (None, k)
    ]
    chunks = [c for kind, row in rows if kind.chunk_fields for c in build_chunk_rows(kind, row, 1)]
    load_rows(
        proxied.store, [*((k.container, row) for k, row in rows), *(("chunks", c) for c in chunks)]
    )


def list_row_summaries(proxied):
    return sorted(
        summarize_row(kind, row)
        for kind in KINDS.values()
        for row in proxied.store.scan_rows(kind.container)
        if row.get("kind") == kind.constants.get("kind")
    )


def assert_in_sync(proxied, *, excluded_kind=None):
    assert list_row_summaries(proxied) == [row for row in EXPECTED_ROWS if row[0] != excluded_kind]
    owners = {row["id"]: row["projectId"] for row in proxied.store.scan_rows("documents")}
    assert {c["documentId"]: c["projectId"] for c in proxied.store.scan_rows("chunks")} == owners


def run_job(job, **parameters):
    """The result that the run left on disk, however it ended."""
    earlier = set(get_runs_root().glob("*/"))
    with suppress(OpsError):
        job.run(clock=FakeClock(), **parameters)
    [directory] = set(get_runs_root().glob("*/")) - earlier
    return RunDirectory(directory).read_result()


def assert_failed_clearly(result, cause):
    assert (result.status, result.exit_code) == ("failed", 1)
    assert cause in result.verdict
    assert "drift=0" not in " ".join(result.summary)


def match_first_attempts(when):
    """Matches a request when it is first sent, and not when it is sent again."""
    seen = set()

    def matches_request(request):
        key = (request.url, request.body)
        if when(request):
            seen.symmetric_difference_update([key])
        return key in seen

    return matches_request


@pytest.mark.parametrize("name", ["503", "429 inside", "response lost", "html"])
def test_repair_retries_a_fault_on_every_write(proxied, name):
    seed_mirror(proxied, misfiled=NOTIFICATION)
    rule = proxied.mirror.add_fault(
        WRITE_FAULTS[name], when=match_first_attempts(is_batch), times=ALWAYS
    )
    result = run_job(Repair, live=True)
    assert rule.hits >= 4
    assert result.exit_code == 0, result.verdict
    assert_in_sync(proxied)


@pytest.mark.parametrize("name", ["429 inside", "response lost"])
def test_backfill_retries_a_fault_on_every_write(proxied, name):
    seed_mirror(proxied, only=PROJECTS)
    proxied.mirror.add_fault(WRITE_FAULTS[name], when=match_first_attempts(is_batch), times=ALWAYS)
    result = run_job(Backfill, live=True)
    assert result.exit_code == 0, result.verdict
    assert_in_sync(proxied, excluded_kind="documents")
    written = sum(stage["written"] for stage in result.counts.values())
    assert written == sum(row[0] not in ("projects", "documents") for row in EXPECTED_ROWS)


@pytest.mark.parametrize("name", ["429", "503", "response lost"])
@pytest.mark.parametrize("job", [Backfill, Repair])
def test_persistent_write_fault_fails_run_and_rerun_converges(proxied, job, name):
    seed_mirror(proxied, **({"only": PROJECTS} if job is Backfill else {"misfiled": NOTIFICATION}))
    proxied.mirror.add_fault(WRITE_FAULTS[name], when=is_batch, after=2, times=ALWAYS)
    assert_failed_clearly(run_job(job, live=True), proxied.mirror.url)
    proxied.mirror.clear_faults()
    assert run_job(job, live=True).exit_code == 0
    assert_in_sync(proxied, excluded_kind="documents" if job is Backfill else None)


def build_fault_cycle(named):
    turns = itertools.cycle(named.values())
    return lambda request, forward: next(turns)(request, forward)


def test_reconcile_retries_a_fault_on_every_read(proxied):
    seed_mirror(proxied)
    document = next(r["_id"] for r in RECORDS if r["_schemaName"] == "Document")
    proxied.data.update_record(document, read=["staff"])
    is_query = match_first_attempts(lambda request: is_page(request) or is_count(request))
    mirror = proxied.mirror.add_fault(build_fault_cycle(faults.COSMOS), when=is_query, times=ALWAYS)
    eagle = proxied.eagle.add_fault(
        build_fault_cycle(faults.EAGLE), when=match_first_attempts(bool), times=ALWAYS
    )
    result = run_job(Reconcile, comments=True)
    assert (result.exit_code, result.drift) == (3, 1), result.verdict
    assert result.findings["documents"] == {"unpublishedOrDeleted": 1}
    assert mirror.hits >= len(faults.COSMOS)
    assert eagle.hits >= len(faults.EAGLE)


def test_repair_continues_past_empty_pages(proxied):
    seed_mirror(proxied, misfiled=NOTIFICATION)
    empty = proxied.mirror.add_fault(
        faults.return_empty_page, when=match_first_attempts(is_page), times=ALWAYS
    )
    assert run_job(Repair, live=True).exit_code == 0
    assert empty.hits >= len(KINDS)
    assert_in_sync(proxied)


@pytest.mark.parametrize("name", READ_FAULT_NAMES)
def test_unreadable_container_is_incomplete(proxied, name):
    seed_mirror(proxied)

    def is_document_query(request):
        return "/documents/" in request.url.path and (is_page(request) or is_count(request))

    proxied.mirror.add_fault(faults.COSMOS[name], when=is_document_query, times=ALWAYS)
    result = run_job(Reconcile)
    assert_failed_clearly(result, "Could not read documents in full")
    assert "documents: incomplete" in result.summary[0]


@pytest.mark.parametrize("name", READ_FAULT_NAMES)
def test_unreadable_dataset_is_incomplete_and_hides_nothing(proxied, name):
    seed_mirror(proxied)
    proxied.eagle.add_fault(
        faults.EAGLE[name], when=lambda r: "=Document" in str(r.url), times=ALWAYS
    )
    result = run_job(Reconcile)
    assert_failed_clearly(result, "Could not read documents in full")
    assert "documents: incomplete" in result.summary[0]
    assert_failed_clearly(run_job(Repair, live=True, hide_unpublished=True), proxied.eagle.url)
    assert proxied.mirror.list_requests(is_batch) == []


def is_comment_request(request):
    return request.url.path.endswith("/comment")


@pytest.mark.parametrize(
    "fault",
    [
        faults.add_headers({"x-total-count": None}),
        faults.rewrite_body(lambda body: [{"total_items": len(body), "results": body}]),
        faults.rewrite_body(lambda body: body[1:]),
        faults.html,
    ],
    ids=["no total", "wrapped", "short", "html"],
)
def test_unreadable_comments_are_not_checkpointed_or_hidden(proxied, fault):
    seed_mirror(proxied, only=PROJECTS)
    proxied.eagle.add_fault(fault, when=is_comment_request, times=ALWAYS)
    assert_failed_clearly(run_job(Backfill, live=True), "period")
    proxied.eagle.clear_faults()
    assert run_job(Backfill, live=True).exit_code == 0
    proxied.eagle.add_fault(fault, when=is_comment_request, times=ALWAYS)
    assert_failed_clearly(run_job(Reconcile, comments=True), "Could not read comments")
    assert_failed_clearly(
        run_job(Repair, live=True, hide_unpublished=True, only="comments"), "period"
    )
    assert_in_sync(proxied, excluded_kind="documents")


@pytest.mark.parametrize("job", [Backfill, Repair])
def test_row_over_2_mb_is_rejected_and_others_are_written(proxied, job):
    seed_mirror(proxied, only=PROJECTS)
    oversized = next(r["_id"] for r in RECORDS if r["_schemaName"] == "Comment")
    proxied.data.update_record(oversized, comment="x" * 1_100_000)  # a row holds it twice
    for _ in range(2):
        result = run_job(job, live=True)
        assert result.exit_code == 3, result.verdict
        assert "2 MB" in RunDirectory.find_run(result.run).findings_file.read_text()
    comments = [row for row in EXPECTED_ROWS if row[0] == "comments" and row[1] != oversized]
    assert [row for row in list_row_summaries(proxied) if row[0] == "comments"] == comments


@pytest.fixture
def disk(monkeypatch):
    """`disk.remaining_flushes` is how many more files can be flushed before the disk is full."""
    disk, fsync = SimpleNamespace(remaining_flushes=ALWAYS), os.fsync

    def flush_file(descriptor):
        disk.remaining_flushes -= 1
        if disk.remaining_flushes < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", flush_file)
    return disk


@pytest.mark.parametrize("job", [Backfill, Repair])
def test_full_disk_at_any_point_stops_writes_and_rerun_converges(proxied, disk, job):
    seed_mirror(proxied, **({"only": PROJECTS} if job is Backfill else {"misfiled": NOTIFICATION}))
    unjournalled = proxied.mirror.add_fault(
        faults.drop_connection,
        when=lambda request: is_batch(request) and disk.remaining_flushes < 0,
        times=ALWAYS,
    )
    failures = []
    for remaining_flushes in range(40):
        disk.remaining_flushes = remaining_flushes
        try:
            result = job.run(clock=FakeClock(), live=True).result
            break
        except OpsError as error:
            failures.append(str(error))
    assert len(failures) >= 5
    assert all("No space left on device" in failure for failure in failures)
    assert (result.exit_code, unjournalled.hits) == (0, 0)
    assert_in_sync(proxied, excluded_kind="documents" if job is Backfill else None)
    saved = [path.read_text() for path in get_runs_root().glob("*/result.json")]
    # A run can finish its writes and save its result, and then fail to save the rest of its record.
    finished_count = sum(
        "Its result was" in failure for failure in failures if "out of date" in failure
    )
    assert 1 <= sum('"status": "clean"' in text for text in saved) <= 1 + finished_count


@pytest.mark.parametrize("job", [Backfill, Repair])
def test_row_that_stays_throttled_is_named_and_other_writes_are_counted(proxied, caplog, job):
    seed_mirror(proxied, only=PROJECTS)
    template = next(r for r in RECORDS if r["_schemaName"] == "ProjectNotification")
    record_ids = [NOTIFICATION, *(f"{NOTIFICATION[:8]}cd{index:014x}" for index in range(9))]
    for record_id in record_ids:
        proxied.data.put_record(template | {"_id": record_id})
    throttled_id = record_ids[4]
    proxied.mirror.add_fault(
        faults.fail_batch_operation(429),
        when=lambda request: is_batch(request) and throttled_id.encode() in request.body,
        times=ALWAYS,
    )

    result = run_job(job, live=True, only="notifications")

    assert (result.exit_code, result.counts["notifications"]["written"]) == (3, 9)
    assert throttled_id in result.next_steps[0].what
    assert "HTTP 429: retrying" in caplog.text
