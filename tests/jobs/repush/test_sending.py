import signal
import threading

import pytest
from bson import ObjectId

from opslib import OpsError, Repush
from opslib.common.clock import Clock
from opslib.runs.directory import RunDirectory, get_runs_root
from opslib.runs.tables import iterate_pushes
from tests.support.fake_gateway import (
    NO_PARENT,
    STAFF,
    build_comments,
    build_record,
    get_findings,
    make_id,
    make_ids,
    read_state,
)


def read_last_result():
    return read_state(
        max(get_runs_root().glob("*/result.json"), key=lambda path: path.stat().st_mtime_ns)
    )


def test_dry_run_counts_records_and_sends_nothing(epic, gateway, run_repush, tmp_path):
    epic.insert_many(build_record("Project", number) for number in range(376))
    run = run_repush(kind=None, live=False, state="state.json")
    assert run.result.exit_code == 0
    assert run.result.verdict == (
        "Dry run: would push 376 projects. "
        "At 150 a minute the live run takes 3 minutes, or more if DEMI is slow."
    )
    assert "enrichment adds: applicableRegulation, proponentId" in run.result.summary[1]
    assert gateway.pushes == []
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_repush_counts_each_response_type(epic, gateway, run_repush):
    epic.insert_many(build_comments(5))
    responses = {
        make_id(2): {"ok": True, "ignored": "stale", "eaglePushedAt": 1},
        make_id(3): {"ok": True},
        make_id(4): NO_PARENT,
    }
    gateway.respond = lambda record_id, _: responses.get(record_id)
    run = run_repush()
    assert run.result.summary == [
        "[repush] comment: planned=5 accepted=2 stale=1 sealed=1 failed=1 held=0 notInMongo=0",
        f"[repush] comment failed: {make_id(4)}",
    ]
    assert run.result.exit_code == 3
    assert get_findings(run) == [(make_id(4), "notAccepted")]
    assert sorted(gateway.ids) == make_ids(1, 2, 3, 4, 5)


def test_repush_rereads_record_before_its_push(epic, gateway, run_repush):
    epic.insert_many(build_comments(3))

    def edit_remaining_records(record_id, _):
        if record_id == make_id(1):
            epic.update_one({"commentId": 2}, {"$set": {"read": STAFF}})
            epic.delete_one({"commentId": 3})

    gateway.respond = edit_remaining_records
    run = run_repush(concurrency=1)
    assert gateway.ids == make_ids(1, 2)
    assert gateway.pushes[1]["body"]["doc"]["read"] == STAFF
    assert get_findings(run) == [(make_id(3), "notInMongo")]


@pytest.mark.parametrize("status", [429, 500, 503])
def test_retry_resends_same_payload_and_timestamp(status, epic, gateway, run_repush):
    epic.insert_many(build_comments(1))

    def edit_and_fail(_, attempt):
        epic.update_many({}, {"$set": {"read": STAFF}})
        return ({}, status, {"Retry-After": "9"}) if attempt == 1 else None

    gateway.respond = edit_and_fail
    assert run_repush().result.exit_code == 0
    first, second = gateway.pushes
    assert first == second


@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (409, 1), (500, 2)])
def test_repush_retries_only_server_errors_once(status, attempts, epic, gateway, run_repush):
    epic.insert_many(build_comments(1))
    gateway.respond = lambda *_: ({"error": "no"}, status)
    run = run_repush()
    assert (run.result.exit_code, len(gateway.pushes)) == (3, attempts)
    assert run.findings["detail"][0].startswith(f"{status}: ")


def test_slow_response_blocks_no_other_record(epic, gateway, run_repush):
    epic.insert_many(build_comments(40))
    last_arrived = threading.Event()

    def delay_first_response(record_id, _):
        if record_id == make_id(40):
            last_arrived.set()
        return NO_PARENT if record_id == make_id(1) and not last_arrived.wait(30) else None

    gateway.respond = delay_first_response
    assert run_repush().result.counts["comment"]["accepted"] == 40


@pytest.mark.parametrize(("schema_name", "concurrency"), [("Project", 1), ("Document", 4)])
def test_default_concurrency_depends_on_kind(schema_name, concurrency, epic, gateway, run_repush):
    epic.insert_many(build_record(schema_name, number) for number in range(8))
    barrier, in_flight, in_flight_counts = threading.Barrier(concurrency, timeout=30), set(), []

    def wait_for_barrier(record_id, _):
        in_flight.add(record_id)
        barrier.wait()
        threading.Event().wait(0.02)
        in_flight_counts.append(len(in_flight))
        in_flight.remove(record_id)

    gateway.respond = wait_for_barrier
    assert run_repush(kind=schema_name.lower(), allow_widen=True).result.exit_code == 0
    assert max(in_flight_counts) == concurrency


def test_repush_with_rejected_key_stops(epic, gateway, monkeypatch):
    epic.insert_many(build_comments(50))
    monkeypatch.setenv("DEMI_APIM_KEY", "another-key")
    with pytest.raises(OpsError, match=r"rejected the key \(HTTP 401\)"):
        Repush.run(kind="comment", live=True, rate=2, state="state.json")
    result = read_last_result()
    assert (result["exit_code"], result["cost"]["push_requests"]) == (1, 1)
    assert read_state("state.json")["lastId"] is None


@pytest.mark.parametrize(
    "response",
    [
        ({"statusCode": 404, "message": "Resource not found"}, 404),
        ({"code": "NotFound"}, 404),
        ("<html>A web app servess every path</html>", 200),
        ("", 302, {"Location": "/login"}),
        ("", 405),
    ],
)
def test_repush_with_wrong_base_url_stops(response, epic, gateway):
    epic.insert_many(build_comments(50))
    gateway.respond = lambda *_: response
    with pytest.raises(OpsError, match="Check DEMI_API_BASE") as stopped:
        Repush.run(kind="comment", live=True, rate=2)
    assert (stopped.value.exit_code, len(gateway.pushes)) == (1, 1)


def test_repush_during_outage_stops_and_rerun_continues(epic, gateway, run_repush):
    epic.insert_many(build_comments(30))
    gateway.respond = lambda record_id, _: ({}, 503) if record_id <= make_id(25) else None
    with pytest.raises(OpsError, match="20 consecutive records"):
        run_repush(state="state.json", concurrency=1)
    stopped = read_last_result()
    assert stopped["counts"]["comment"]["failed"] == 20
    assert "--state" in stopped["next_steps"][0]["command"]
    counts = run_repush(state="state.json", concurrency=1).result.counts["comment"]
    assert (counts["failed"], counts["accepted"]) == (25, 5)


@pytest.mark.full_report
def test_run_files_and_log_contain_no_payload(epic, gateway, caplog, capsys):
    private = {"author": "secret-author", "comment": "secret-text", "eaoNotes": "secret-note"}
    epic.insert_one({"_id": ObjectId(make_id(1)), "_schemaName": "Comment", **private})
    gateway.respond = lambda *_: ({"error": f"cannot map {private}"}, 400)
    run = Repush.start(kind="comment", live=True, clock=Clock(speed=1000))
    outputs = [view._repr_html_() for view in (run.survey(), run.plan(), run.push())]
    with pytest.raises(OpsError) as raised:
        run.finish()
    files = [path.read_text() for path in run.folder.path.iterdir()]
    all_text = "".join([*outputs, *files, caplog.text, *capsys.readouterr(), str(raised.value)])
    assert make_id(1) in all_text
    assert "secret-" not in all_text


def test_repush_sends_only_short_read_commands_to_mongodb(epic, gateway, run_repush):
    epic.insert_many(build_comments(2500))
    epic.database.command("profile", 2)
    run = run_repush(limit=3)
    epic.database.command("profile", 0)
    commands = list(epic.database["system.profile"].find({"appName": "opslib"}))
    assert run.plan().parts[0].numbers == {"to push": 3, "excluded": 0, "over the limit": 2497}
    assert {next(iter(entry["command"])) for entry in commands} <= {
        "find",
        "getMore",
        "hello",
        "listCollections",
    }
    assert epic.database.command("serverStatus")["metrics"]["cursor"]["open"]["total"] == 0


def test_repush_lists_every_sent_id_with_its_status(epic, gateway, run_repush):
    epic.insert_many(build_comments(5))
    responses = {
        make_id(2): {"id": make_id(2), "action": "ignored"},
        make_id(3): ({"code": "PARENT_NOT_FOUND"}, 404),
        make_id(4): ({"code": "PARENT_REF_INVALID"}, 404),
    }
    gateway.respond = lambda record_id, _: responses.get(record_id)

    run = run_repush(limit=4, state="state.json", reason="ticket 7")

    expected = list(
        zip(make_ids(1, 2, 3, 4), ["accepted", "ignored", "failed", "rejected"], strict=True)
    )
    assert sorted((row.id, row.status) for row in iterate_pushes(run.folder)) == expected
    assert list(run.push().tables["Sent"][["id", "status"]].itertuples(index=False)) == expected
    counters = run.result.counts["comment"]
    assert (counters["accepted"], counters["ignored"], counters["failed"]) == (1, 1, 2)
    assert (run.result.exit_code, run.result.parameters["reason"]) == (3, "ticket 7")
    assert read_state("state.json")["failedIds"] == make_ids(3)


@pytest.fixture
def default_sigint_handler():
    """A shell starts a background job with SIGINT ignored, and Python then keeps ignoring it."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
def test_interrupted_repush_names_resume_command_and_unconfirmed_push(epic, gateway, run_repush):
    epic.insert_many(build_comments(4))
    run_ended = threading.Event()

    def interrupt_at_third(record_id, attempt):
        if (record_id, attempt) == (make_id(3), 1):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            run_ended.wait(30)

    gateway.respond = interrupt_at_third
    with pytest.raises(KeyboardInterrupt):
        run_repush(concurrency=1)
    run_ended.set()

    result = read_last_result()
    directory = RunDirectory.find_run(result["run"])
    state_path = directory.path / "repush.state.json"
    assert result["status"] == "interrupted"
    assert result["next_steps"][0]["command"].endswith(f"--state {state_path}")
    statuses = {row.id: row.status for row in iterate_pushes(directory)}
    assert (statuses[make_id(1)], statuses[make_id(3)]) == ("accepted", "unconfirmed")
    run_repush(state=state_path)
    assert (gateway.ids.count(make_id(1)), gateway.ids.count(make_id(4))) == (1, 1)
