import os
import re
import threading
from contextlib import closing
from datetime import UTC, datetime

import httpx
import pytest

from opslib.common.clock import Clock
from opslib.demi.sqlite import SqliteStore
from opslib.sandbox.environment import open_sandbox
from opslib.sandbox.fake_public import SearchIndex, create_app, schedule_indexer
from tests.support.environment import PRIVATE, SyncEnvironment, import_rows
from tests.support.public_api import serve_public_api
from tests.support.recorded_demi import RECORDING

READS = RECORDING["reads"]
RECORDING_TIME = datetime(2026, 12, 30, 14, tzinfo=UTC)
UNIMPLEMENTED_PATHS = re.compile(
    r"passages|chunks|redirect=|inline=|[?&]q=|pageSize=101|dataset=(?!(Document|Project|Unknown)\b)"
)
COMPARED_HEADERS = ("x-total-count", "cache-control")


def summarize_body(body):
    """Keep only the ids of each row, since the fake omits most other fields."""
    if isinstance(body, list):
        return list(map(summarize_body, body))
    if body and "searchResults" in body:
        return body | {"searchResults": [hit["_id"] for hit in body["searchResults"]]}
    return (body["id"], body["eagleId"]) if body and "id" in body else body


def test_create_app_matches_recorded_reads(tmp_path):
    actual, expected = {}, {}
    with closing(SqliteStore.create(tmp_path / "mirror.sqlite")) as store:
        import_rows(store, ((name, row) for name, rows in READS["rows"].items() for row in rows))
        mirror, index, clock = SyncEnvironment([], None, store, []), SearchIndex(store), Clock()
        clock.now = lambda: RECORDING_TIME
        client = create_app(store, index, clock).test_client()
        index.run_pass()
        for phase in READS["phases"]:
            for action in phase["actions"]:
                match action["type"]:
                    case "directWrite":
                        mirror.edit_row(action["container"], action["id"], **action["set"])
                    case "directDelete":
                        mirror.remove_row(action["container"], action["id"])
                    case "runIndexers":
                        index.run_pass()
            for case in READS["requests"]:
                if case["phase"] != phase["name"] or UNIMPLEMENTED_PATHS.search(case["path"]):
                    continue
                response = client.open(f"/api{case['path']}", method=case["method"])
                actual[case["name"]] = (
                    response.status_code,
                    [response.headers.get(name) for name in COMPARED_HEADERS],
                    summarize_body(response.json if response.data else None),
                )
                expected[case["name"]] = (
                    case["status"],
                    [case["headers"].get(name) for name in COMPARED_HEADERS],
                    summarize_body(case["body"]),
                )
    assert actual == expected
    assert len(actual) > 60


def test_search_index_follows_push_but_not_direct_write(environment, monkeypatch):
    pushed_id, written_id = (environment.get_document(index)["_id"] for index in (0, 1))
    with serve_public_api(environment.store, monkeypatch) as api:
        environment.pushes.search_index = api.index
        environment.edit_row("documents", written_id, read=PRIVATE)
        environment.push_record(pushed_id, read=PRIVATE)
        assert not api.is_served("documents", pushed_id)
        assert api.is_served("documents", written_id)
        api.run_indexer()
        assert not api.is_served("documents", written_id)


def test_search_index_follows_project_cascade(environment, monkeypatch):
    document = environment.get_document()
    project_id = environment.get_project_row(document["project"])["id"]
    with serve_public_api(environment.store, monkeypatch) as api:
        environment.pushes.search_index = api.index
        assert api.is_served("projects", project_id)
        environment.push_record(document["project"], read=PRIVATE)
        assert not api.is_served("projects", project_id)
        assert not api.is_served("documents", document["_id"])


@pytest.mark.timeout(20)
def test_schedule_indexer_repeats_passes():
    index, passes = SearchIndex(None), threading.Semaphore(0)
    index.run_pass = passes.release
    with schedule_indexer(index, Clock(speed=1000)):
        assert all(passes.acquire(timeout=5) for _ in range(3))


def test_open_sandbox_serves_public_api():
    with open_sandbox() as sandbox, sandbox.patch_environment():
        url = f"{os.environ['DEMI_PUBLIC_BASE']}/search?dataset=Document"
        assert httpx.get(url, trust_env=False, verify=False).json()[0]["count"] > 100
