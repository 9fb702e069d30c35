"""Every project through the sandbox's gateway, which allows 300 requests a minute."""

from contextlib import closing
from dataclasses import replace

import httpx
import pytest

from opslib import Repush
from opslib.common.clock import Clock
from opslib.demi.sqlite import SqliteStore
from opslib.sandbox.corpus import DEMO, generate_corpus
from opslib.sandbox.fake_demi import FakePushHandler, create_app
from opslib.sandbox.mongod import convert_to_bson
from opslib.sandbox.wsgi_server import serve_app
from tests.support.clock import FakeClock
from tests.support.fake_gateway import KEY
from tests.support.rate_limit import FixedWindowLimiter


@pytest.fixture
def push_projects(epic, tmp_path, monkeypatch):
    """Run at default settings. Time passes only in waits, as if DEMI had no latency."""
    projects = [
        r for r in generate_corpus(replace(DEMO, projects=368)) if r["_schemaName"] == "Project"
    ]
    epic.insert_many(map(convert_to_bson, projects))
    path = tmp_path / "mirror.db"
    monkeypatch.setenv("COSMOS_ENDPOINT", f"sqlite:///{path}")
    monkeypatch.setenv("DEMI_APIM_KEY", KEY)

    def run_job(competing_requests):
        clock = FakeClock()
        limiter = FixedWindowLimiter(300, 60, clock)
        app = create_app(FakePushHandler(store, Clock()), key=KEY, limiter=limiter)

        @app.after_request
        def send_competing_requests(response):
            if response.status_code == 200:
                for _ in range(competing_requests):
                    client.get("/")
            return response

        headers = {"Ocp-Apim-Subscription-Key": KEY}
        with serve_app(app) as url, httpx.Client(base_url=url, headers=headers) as client:
            monkeypatch.setenv("DEMI_API_BASE", url)
            result = Repush.run(live=True, clock=clock).result
        assert {row["eagleId"] for row in store.scan_rows("projects")} == {
            p["_id"] for p in projects
        }
        assert (result.exit_code, result.counts["project"]["accepted"]) == (0, 376)
        return result, limiter, clock

    with closing(SqliteStore.create(path)) as store:
        yield run_job


def test_repush_of_376_projects_is_not_throttled(push_projects):
    _, limiter, clock = push_projects(competing_requests=0)
    assert (limiter.requests, limiter.throttled) == (376, 0)
    assert clock.monotonic() == pytest.approx(375 * 0.4, abs=0.4)


def test_repush_with_competing_client_sends_every_project(push_projects):
    result, _, _ = push_projects(competing_requests=3)
    assert result.cost.throttled >= 4
    assert result.cost.push_requests == 376 + result.cost.throttled
