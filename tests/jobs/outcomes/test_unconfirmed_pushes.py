"""A repush that stops waits briefly for its pushes, and names those without a response."""

import os
import signal
import threading
from contextlib import suppress

import pytest

from opslib import OpsError, Repush
from opslib.common.clock import Clock
from tests.support.fake_gateway import KEY, FakeGateway, build_comments, make_id
from tests.support.run_output import RunOutput
from tests.support.servers.mongo import create_scratch_collection
from tests.support.servers.wsgi import serve_on_pooled_server
from tests.support.write_faults import use_default_signal_handlers


@pytest.fixture
def gateway(mongod, monkeypatch):
    gateway = FakeGateway()
    with (
        create_scratch_collection(mongod, build_comments(30)) as (uri, _),
        serve_on_pooled_server(gateway.app) as url,
    ):
        monkeypatch.setenv("MONGODB_URI", uri)
        monkeypatch.setenv("DEMI_API_BASE", url)
        monkeypatch.setenv("DEMI_APIM_KEY", KEY)
        yield gateway


def run_repush(concurrency):
    """Return the run's output, and the status of each push by id."""
    job = Repush.start(clock=Clock(speed=1000), kind="comment", live=True, concurrency=concurrency)
    with use_default_signal_handlers(), suppress(KeyboardInterrupt, OpsError):
        job.run_remaining_steps()
    run = RunOutput(job.folder.path)
    return run, {row["id"]: row["status"] for row in run.read_csv("pushes.csv")}


def test_repush_with_rejected_key_counts_every_accepted_push(gateway):
    gateway.respond = lambda key, _: ({"message": "Denied"}, 401) if key == make_id(9) else None

    run, statuses = run_repush(concurrency=4)

    accepted_ids = set(gateway.ids) - {make_id(9)}
    assert {key for key, status in statuses.items() if status == "accepted"} == accepted_ids
    assert run.result["status"] == "failed"
    assert f"Pushed {len(accepted_ids)} comments." in run.verdict


def test_repush_interrupted_during_stalled_push_names_it_as_not_confirmed(gateway):
    run_ended = threading.Event()

    def stall_third_push(record_id, _):
        if record_id == make_id(3):
            os.kill(os.getpid(), signal.SIGINT)
            run_ended.wait(30)

    gateway.respond = stall_third_push
    run, statuses = run_repush(concurrency=1)
    run_ended.set()

    assert statuses == {make_id(1): "accepted", make_id(2): "accepted", make_id(3): "unconfirmed"}
    assert (run.result["status"], len(gateway.ids)) == ("interrupted", 3)
    assert f"Not confirmed as written: {make_id(3)}." in run.verdict
