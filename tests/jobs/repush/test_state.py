import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opslib import OpsError, Repush, UsageError
from opslib.cli import main
from opslib.runs.checkpoints import RepushCheckpoint, RepushState
from tests.support.fake_gateway import (
    NO_PARENT,
    build_comments,
    get_findings,
    make_id,
    make_ids,
    read_state,
)

STATE = Path("state.json")
NOW = datetime(2026, 1, 1, tzinfo=UTC)


def test_checkpoint_advances_past_failure_and_retries_it(epic, gateway, run_repush):
    epic.insert_many(build_comments(6))
    gateway.respond = lambda key, attempt: NO_PARENT if key == make_id(2) and attempt < 3 else None
    run_repush(state=STATE, limit=4)
    assert (read_state(STATE)["lastId"], read_state(STATE)["failedIds"]) == (
        make_id(4),
        make_ids(2),
    )
    assert run_repush(state=STATE, concurrency=1).result.exit_code == 3
    assert gateway.ids[4:] == make_ids(2, 5, 6)
    assert run_repush(state=STATE).result.exit_code == 0
    assert gateway.ids[7:] == make_ids(2)
    assert (read_state(STATE)["lastId"], read_state(STATE)["failedIds"]) == (make_id(6), [])


def test_failed_record_that_was_deleted_is_listed_once(epic, gateway, run_repush):
    epic.insert_many(build_comments(2))
    gateway.respond = lambda key, _: NO_PARENT if key == make_id(1) else None
    run_repush(state=STATE)
    epic.delete_one({"commentId": 1})
    assert get_findings(run_repush(state=STATE)) == [(make_id(1), "notInMongo")]
    assert run_repush(state=STATE).result.exit_code == 0


@pytest.mark.parametrize("later_keys", [{}, {"ids": None, "since": None}])
def test_node_state_file_resumes(later_keys, epic, gateway, run_repush):
    epic.insert_many(build_comments(5))
    progress = {"lastId": make_id(2), "seen": 4, "pushed": 3, "failed": 1, "failedIds": make_ids(4)}
    stamp = {"updatedAt": "2026-09-08T10:00:00.000Z"}
    STATE.write_text(json.dumps({"kind": "comment", **later_keys, **progress, **stamp}))
    run_repush(state=STATE, concurrency=1)
    assert gateway.ids == make_ids(4, 3, 5)


def test_node_state_file_with_id_digest_and_since_resumes(epic, gateway, run_repush):
    epic.insert_many(comment | {"dateAdded": NOW} for comment in build_comments(3))
    Path("ids.txt").write_text(f"{make_id(3)}\n{make_id(1)}")
    ids = {"count": 2, "sha256": hashlib.sha256(f"{make_id(1)}\n{make_id(3)}".encode()).hexdigest()}
    since = "2026-01-01T00:00:00.000Z"
    STATE.write_text(
        json.dumps({"kind": "comment", "ids": ids, "since": since, "lastId": make_id(1)})
    )
    run_repush(state=STATE, ids_file="ids.txt", since="2026-01-01")
    assert gateway.ids == make_ids(3)


@pytest.mark.parametrize(
    ("other", "name"),
    [
        ({"kind": "organization"}, "kind"),
        ({"since": "2026-01-01"}, "--since"),
        ({"ids_file": "ids.txt"}, "id list"),
        ({}, "environment"),
    ],
)
def test_state_file_with_other_scope_is_refused_and_kept(
    other, name, epic, gateway, run_repush, monkeypatch
):
    epic.insert_many(build_comments(1))
    Path("ids.txt").write_text(make_id(1))
    run_repush(state=STATE)
    before = STATE.read_bytes()
    if name == "environment":
        monkeypatch.setenv("DEMI_API_BASE", os.environ["DEMI_API_BASE"] + "/other")
    with pytest.raises(UsageError, match=f"made for another {name}"):
        run_repush(state=STATE, **other)
    assert STATE.read_bytes() == before


@pytest.mark.parametrize("text", ['{"kind": "comm', '{"lists": {}}', '{"format": 2}'])
def test_corrupt_state_file_fails_run_and_is_kept(text, epic, gateway, run_repush):
    STATE.write_text(text)
    with pytest.raises(OpsError, match="cannot be read") as failed:
        run_repush(state=STATE)
    assert (failed.value.exit_code, STATE.read_text()) == (1, text)


def test_locked_state_file_is_refused(epic, gateway, run_repush):
    epic.insert_many(build_comments(1))
    first = Repush.start(kind="comment", live=True, state=STATE)
    with pytest.raises(UsageError, match=f"{first.result.run}.* is using the state file"):
        run_repush(state=STATE)
    first.survey(), first.plan(), first.push(), first.finish()


@given(st.permutations(range(8)), st.sets(st.integers(0, 7)), st.integers(0, 8))
def test_checkpoint_resumes_every_failed_or_pending_record(order, failing, completed_count):
    initial_state = RepushState(kind="comment", last_id=None)
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = RepushCheckpoint(Path(directory, "state.json"), initial_state)
        checkpoint.set_pending_ids(make_ids(*order))
        for number in order[:completed_count]:
            checkpoint.mark_completed(make_id(number), has_failed=number in failing)
        checkpoint.save_state(NOW)
        resumed = RepushCheckpoint(checkpoint.path, initial_state)
    resumed_numbers = {
        n for n in order if resumed.is_after_last_id(make_id(n)) or make_id(n) in resumed.retry_ids
    }
    assert resumed_numbers == failing | set(range(min(order[completed_count:], default=8), 8))


REPUSH_SCRIPT = """
from opslib import Repush
from opslib.common.clock import Clock
Repush.run(kind="comment", live=True, state="state.json", clock=Clock(speed=200))
"""


def test_repeatedly_killed_repush_pushes_every_record(epic, gateway, run_repush):
    epic.insert_many(build_comments(150))
    accepted, kill_ids = set(), make_ids(1, 37, 38, 96, 150)

    def build_response(record_id, attempt):
        if attempt == 1 and record_id in kill_ids:
            process.kill()
            return {}, 503
        if attempt == 1 and record_id in make_ids(5, 60):
            return NO_PARENT
        accepted.add(record_id)
        return None

    gateway.respond = build_response
    while make_id(150) not in gateway.ids:
        with subprocess.Popen([sys.executable, "-c", REPUSH_SCRIPT]) as process:
            assert process.wait() == -9
    assert run_repush(state=STATE).result.exit_code == 0
    assert accepted == set(make_ids(*range(1, 151)))
    assert gateway.ids.count(make_id(2)) <= 2


def test_printed_resume_command_works_from_any_directory(epic, gateway, monkeypatch, capfd):
    epic.insert_many(build_comments(4))
    Path("my ids.txt").write_text("\n".join(make_ids(1, 2, 3)))
    gateway.respond = lambda key, attempt: NO_PARENT if (key, attempt) == (make_id(2), 1) else None
    exit_code = main(["repush", "--kind", "comment", "--live", "--ids-file", "my ids.txt"])
    stdout, stderr = capfd.readouterr()
    assert exit_code == 3, stderr
    assert len(stdout + stderr) < 4096
    directory = Path(stdout.splitlines()[-1])
    assert make_id(2) in (directory / "report.html").read_text()
    assert read_state(directory / "repush.state.json")["failedIds"] == make_ids(2)
    resume = shlex.split(stderr.partition("resume: opslib ")[2].splitlines()[0])
    monkeypatch.chdir("runs")
    assert main(resume) == 0
    assert gateway.ids[3:] == make_ids(2)
