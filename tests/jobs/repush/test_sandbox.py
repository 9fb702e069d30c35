"""Repush together with the other jobs, in the sandbox."""

import os
import shlex

import pytest

from opslib import Reconcile, Repair, Repush, UsageError
from opslib.common.clock import Clock
from opslib.sandbox.environment import open_sandbox
from tests.support.environment import get_commands, get_drift
from tests.support.fake_gateway import STAFF
from tests.support.in_process import run_cli_in_process
from tests.support.servers.tools import find_program


@pytest.fixture
def sandbox(monkeypatch):
    monkeypatch.setenv("PATH", str(find_program("mongod").parent), prepend=os.pathsep)
    with open_sandbox() as sandbox:
        sandbox.start_mongodb()
        with sandbox.patch_environment():
            yield sandbox


def test_repush_hides_comment_whose_unpublish_push_was_lost(sandbox):
    comment = sandbox.collection.list_records("Comment")[0]["_id"]
    sandbox.collection.update_record(comment, read=STAFF)
    reconcile = Reconcile.run(comments=True)
    assert get_drift(reconcile) == {("comments", "unpublishedOrDeleted", comment)}

    (command,) = (line for line in get_commands(reconcile) if line and "repush --from-run" in line)
    pushed = run_cli_in_process(*shlex.split(command)[1:])
    assert (pushed.returncode, "Pushed 1 comment." in pushed.stdout) == (0, True)
    (row,) = sandbox.store.get_rows("comments", [comment])
    assert (row["read"], row["isPublished"]) == (["staff"], False)
    assert Reconcile.run(comments=True).result.exit_code == 0


def test_repush_fixes_demo_drift(sandbox):
    sandbox.inject_drift()
    reconcile = Reconcile.run(comments=True)
    pushed = Repush.run(from_run=reconcile.result.run, live=True, clock=Clock(speed=1000))
    assert pushed.result.exit_code == 0
    assert get_drift(Reconcile.run(comments=True)) == set()


def test_live_repush_does_not_lock_mirror(sandbox):
    repush = Repush.start(kind="document", live=True, limit=1)
    assert Repair.run(live=True, only="lists").result.exit_code == 0
    repush.run_remaining_steps()
    assert repush.result.counts["document"]["accepted"] == 1


def test_sandbox_without_mongod_unsets_mongodb_variables(mongod, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("MONGODB_URI", mongod)
    monkeypatch.setenv("MONGODB_SERVICE_HOST", "127.0.0.1")
    with open_sandbox() as sandbox, sandbox.patch_environment():
        assert sandbox.variables["MONGODB_URI"] == ""
        with pytest.raises(UsageError, match="MONGODB_SERVICE_HOST is not set"):
            Repush.run()
