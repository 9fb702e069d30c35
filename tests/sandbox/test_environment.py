import os
from pathlib import Path

import pytest
from bson import ObjectId
from pymongo import MongoClient

from opslib import Reconcile, Repair, read_records
from opslib.runs.checkpoints import get_default_state_file
from opslib.sandbox.environment import open_sandbox
from tests.support.environment import get_drift, get_findings
from tests.support.servers.tools import find_program


@pytest.fixture
def sandbox_with_mongodb(monkeypatch):
    monkeypatch.setenv("PATH", str(find_program("mongod").parent), prepend=os.pathsep)
    with open_sandbox() as sandbox:
        sandbox.start_mongodb()
        with sandbox.patch_environment(), MongoClient(sandbox.variables["MONGODB_URI"]) as client:
            yield sandbox, client.get_database()["epic"]


def test_open_sandbox_owned_rows_are_held_and_never_written():
    with open_sandbox() as sandbox, sandbox.patch_environment():
        run = Repair.run(live=True, hide_unpublished=True, allow_widen=True)
    held_kinds = sorted(kind for kind, finding, _ in get_findings(run) if finding == "held")
    assert get_drift(run) == set()
    assert held_kinds == [
        *["commentPeriods"] * 3,
        *["comments"] * 2,
        *["documents"] * 3,
        *["notifications"] * 2,
        *["organizations"] * 2,
        *["projects"] * 3,
        *["updates"] * 2,
    ]


def test_open_sandbox_keeps_state_in_own_directory(tmp_path):
    assert get_default_state_file() == tmp_path / "seed-public-reads.state.json"
    with open_sandbox(seeded=()) as sandbox, sandbox.patch_environment():
        assert get_default_state_file().parent == sandbox.directory
        assert Path(os.environ["XDG_STATE_HOME"]).parent == sandbox.directory


def test_start_mongodb_direct_edit_is_lost_push_for_both_sources(sandbox_with_mongodb):
    sandbox, collection = sandbox_with_mongodb
    edited, unpublished, deleted = (
        record["_id"] for record in sandbox.collection.list_records("Document")[20:23]
    )
    assert get_drift(Reconcile.run()) == set()

    collection.update_one({"_id": ObjectId(edited)}, {"$set": {"displayName": "Edited"}})
    collection.update_one({"_id": ObjectId(unpublished)}, {"$set": {"read": ["staff"]}})
    collection.delete_one({"_id": ObjectId(deleted)})

    assert read_records("documents").set_index("_id").loc[edited, "displayName"] == "Edited"
    for source in ("api", "mongodb"):
        os.environ["OPSLIB_SOURCE"] = source  # patch_environment restores it
        assert get_drift(Reconcile.run(comments=True)) == {
            ("documents", "staleContent", edited),
            ("documents", "unpublishedOrDeleted", unpublished),
            ("documents", "unpublishedOrDeleted", deleted),
        }
