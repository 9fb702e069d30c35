"""Direct evidence that a record is private outranks DEMI's ownership of its row or its project."""

import pytest

from opslib import Reconcile, Repair
from tests.support import staff_writes
from tests.support.environment import PRIVATE
from tests.support.mongo_source import copy_to_mongodb
from tests.support.scenarios import get_leak_ids
from tests.support.small_corpus import create_small_environment


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment)


def test_reconcile_private_document_in_mongodb_under_owned_project_is_leak(
    environment, mongod, monkeypatch
):
    document = environment.get_document()
    project = environment.get_project_row(document["project"])
    staff_writes.edit_content(environment.demi, "projects", project["id"], sector="Mines")
    environment.eagle.update_record(document["project"], read=PRIVATE)
    environment.eagle.update_record(document["_id"], read=PRIVATE)
    monkeypatch.setenv("OPSLIB_SOURCE", "mongodb")

    with copy_to_mongodb(environment, mongod, monkeypatch):
        run = Reconcile.run()

    assert (run.result.exit_code, get_leak_ids(run)) == (3, {document["_id"]})


@pytest.mark.parametrize(
    ("schema", "kind", "fields", "finding"),
    [
        ("Document", "documents", {"read": PRIVATE}, "unpublishedOrDeleted"),
        ("Comment", "comments", {"comment": "[redacted]"}, "staleContent"),
    ],
)
def test_jobs_taken_over_row_that_eagle_withdrew_is_leak_and_not_written(
    environment, schema, kind, fields, finding
):
    key = environment.list_published(schema)[0]["_id"]
    staff_writes.edit_content(environment.demi, kind, key)
    environment.push_record(key, seconds_ago=600, **fields)
    before = environment.take_snapshot()

    runs = [Reconcile.run(comments=True), Repair.run(live=True, hide_unpublished=True)]

    for run in runs:
        results = run.findings.loc[run.findings["id"] == key, ["finding", "is_leak"]]
        assert (run.result.exit_code, results.to_numpy().tolist()) == (3, [[finding, True]])
    assert environment.take_snapshot() == before
