"""Record builders, and an ApiSource that reaches the fake eagle-api through the fault proxy."""

from contextlib import ExitStack, closing

import pytest

from opslib.common.clock import Clock
from opslib.eagle.api.source import ApiSource
from opslib.eagle.source import RecordBatch
from opslib.model.kinds import COMMENTS, KINDS
from opslib.sandbox.mongod import convert_to_bson
from opslib.sandbox.record_collection import RecordCollection
from opslib.settings import EagleSettings
from tests.support.eagle_versions import create_app
from tests.support.servers.faults import run_fault_proxy
from tests.support.servers.mongo import create_scratch_collection
from tests.support.servers.wsgi import serve_on_pooled_server


def build_id(number, prefix="aa"):
    return f"{prefix}{number:022d}"


def build_records(schema, count, **fields):
    return [
        {"_id": build_id(n), "_schemaName": schema, "read": ["public"], **fields}
        for n in range(count)
    ]


def build_period_id(number):
    return build_id(number, "bb")


def build_comments(sizes):
    """Period n gets sizes[n] comments, numbered from 1 as Eagle numbers them."""
    positions = [(build_period_id(n), k + 1) for n, size in enumerate(sizes) for k in range(size)]
    return [
        record | {"period": period_id, "commentId": number}
        for record, (period_id, number) in zip(
            build_records("Comment", len(positions)), positions, strict=True
        )
    ]


def add_periods(comments):
    """Return `comments` and their periods, without which eagle-api lists no comment."""
    periods = (
        {"_id": period_id, "_schemaName": "CommentPeriod", "read": ["public"]}
        for period_id in dict.fromkeys(comment["period"] for comment in comments)
    )
    return [*periods, *comments]


def get_ids(records):
    return sorted(record["_id"] for record in records)


def get_kind(dataset):
    return next(kind for kind in KINDS.values() if kind.dataset == dataset)


def merge_batches(batches):
    merged = RecordBatch()
    for batch in batches:
        merged.records += batch.records
        merged.completed_parents = sorted(merged.completed_parents + batch.completed_parents)
        merged.failed_parents |= batch.failed_parents
        merged.unknown_keys |= batch.unknown_keys
    return merged


def scan_dataset(source, dataset, **options):
    return merge_batches(source.scan_records(get_kind(dataset), **options)).records


def scan_comments(source, period_count):
    period_ids = [build_period_id(number) for number in range(period_count)]
    return merge_batches(source.scan_records(COMMENTS, parent_keys=period_ids))


@pytest.fixture
def serve_records():
    """A function that serves records, and returns the source and the proxy."""
    with ExitStack() as stack:

        def serve(records, *, clock=None, timeout_ms=60_000, **options):
            url = stack.enter_context(
                serve_on_pooled_server(create_app(RecordCollection(records), **options))
            )
            proxy = stack.enter_context(run_fault_proxy(f"{url}/api/public"))
            settings = EagleSettings(eagle_api_base=proxy.url, seed_fetch_timeout_ms=timeout_ms)
            source = ApiSource(settings, clock or Clock(speed=1000))
            return stack.enter_context(closing(source)), proxy

        yield serve


@pytest.fixture
def serve_both(mongod):
    """A function that stores JSON records behind both sources, and returns each one's variables."""
    with ExitStack() as stack:

        def serve(records):
            url = stack.enter_context(serve_on_pooled_server(create_app(RecordCollection(records))))
            documents = map(convert_to_bson, records)
            uri, _ = stack.enter_context(create_scratch_collection(mongod, documents))
            return {
                "api": {"OPSLIB_SOURCE": "api", "EAGLE_API_BASE": f"{url}/api/public"},
                "mongodb": {"OPSLIB_SOURCE": "mongodb", "MONGODB_URI": uri},
            }

        yield serve
