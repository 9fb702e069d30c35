"""What the search index needs from a write to a document, through the Cosmos SDK."""

import pytest

from opslib import Reconcile, Repair, Undo
from tests.support.environment import PRIVATE, PUBLIC
from tests.support.small_corpus import create_small_environment
from tests.support.staff_scenarios import EAGLE_PUBLIC, add_chunks
from tests.support.stores import SpyStore


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment, "cosmos")


def hide_in_eagle(environment, key):
    environment.eagle.update_record(key, read=PRIVATE)


def widen_in_eagle(environment, key):
    environment.push_record(key, seconds_ago=600, read=PRIVATE)
    environment.eagle.update_record(key, read=EAGLE_PUBLIC)


def hide_project_in_eagle(environment, key):
    hide_in_eagle(environment, environment.eagle.get_record(key)["project"])


def leave_chunk_job_queued(environment, key):
    environment.push_record(key, seconds_ago=700, read=PRIVATE)
    environment.demi.run_chunk_job = lambda document_id: None
    environment.push_record(key, seconds_ago=600, read=EAGLE_PUBLIC)


@pytest.mark.parametrize(
    ("mutate", "acl"),
    [
        (hide_in_eagle, ["staff"]),
        (hide_project_in_eagle, ["staff"]),
        (widen_in_eagle, PUBLIC),
        (leave_chunk_job_queued, PUBLIC),
    ],
)
def test_repair_changed_access_reaches_chunks_before_flag_is_lowered(environment, mutate, acl):
    key = environment.get_document()["_id"]
    add_chunks(environment, key)
    mutate(environment, key)
    unflagged_mismatches = []

    def list_chunk_access():
        chunks = environment.list_rows("chunks", documentId=key)
        return [(chunk["read"], chunk["isPublished"]) for chunk in chunks]

    def check_flag(container, writes):
        if container != "documents":
            return
        row = environment.get_row("documents", key)
        is_settled = list_chunk_access() == [(row["read"], row["isPublished"])] * 2
        if not is_settled and not row.get("parentFieldsPending"):
            unflagged_mismatches.append(row["read"])

    store = SpyStore(environment.store, after=check_flag)
    run = Repair.run(live=True, hide_unpublished=True, allow_widen=True, store=store)

    row = environment.get_row("documents", key)
    assert (run.result.exit_code, row["read"]) == (0, acl)
    assert list_chunk_access() == [(acl, acl == PUBLIC)] * 2
    assert (unflagged_mismatches, row["parentFieldsPending"]) == ([], False)


def test_undo_created_public_document_is_narrowed_and_marked(environment):
    key = environment.get_document()["_id"]
    environment.remove_row("documents", key)
    repair = Repair.run(live=True)

    undo = Undo.run(run_id=repair.result.run, live=True)

    row = environment.get_row("documents", key)
    assert row, "the search index never sees a delete"
    assert (undo.result.exit_code, row["read"], row["isPublished"]) == (0, ["staff"], False)
    assert "opslibHidden" in row
    assert Reconcile.run().result.exit_code == 3
    Repair.run(live=True)
    assert environment.get_row("documents", key)["read"] == PUBLIC
