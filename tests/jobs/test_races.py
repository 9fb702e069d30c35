"""Random edits in Eagle, lost pushes, and pushes that race the run."""

import pytest

from opslib import Repair, Undo
from opslib.runs.journal import read_entries
from tests.support import oracle
from tests.support.environment import PRIVATE, get_drift
from tests.support.oracle import MirrorSnapshot
from tests.support.random_mutations import SEEDS, ConcurrentWriter, RandomMutator
from tests.support.small_corpus import create_small_environment
from tests.support.stores import SpyStore, call_once_for

REPAIR_ALL = {"live": True, "hide_unpublished": True, "allow_widen": True}


@pytest.fixture(params=SEEDS)
def concurrent_writer(request, create_environment):
    """A store that pushes random edits during a run, over a mirror that has lost pushes."""
    seed, hooks = request.param, []
    api_version = ("january", "december")[seed % 2]

    def prepare(app):
        @app.after_request
        def run_hooks(response):
            for hook in hooks:
                hook()
            return response

    environment = create_small_environment(
        create_environment, seed=seed, api_version=api_version, prepare=prepare
    )
    mutator = RandomMutator(environment, f"{api_version} {seed}")
    mutator.inject_drift()
    concurrent_writer = ConcurrentWriter(mutator, edits=mutator.random.randint(0, 8))
    hooks.append(concurrent_writer.on_read)
    yield concurrent_writer
    print(*mutator.log, sep="\n")


def run_with_concurrent_writes(concurrent_writer, job, **parameters):
    """Run a job against the concurrent_writer, and check what holds for any job."""
    environment = concurrent_writer.mutator.environment
    before = MirrorSnapshot(environment.take_snapshot())
    run = job.run(store=concurrent_writer, **parameters)
    concurrent_writer.remaining_edits = 0
    after = MirrorSnapshot(environment.take_snapshot())
    for key, (record, stamp) in concurrent_writer.mutator.pushed.items():
        row = max(after.copies[key], key=lambda row: row.get("eaglePushedAt", 0))
        assert row["eaglePushedAt"] == stamp, f"the push of {key} was overwritten"
        if field := oracle.TEXT_FIELDS.get(record["_schemaName"]):
            assert row[field] == record[field], f"the push of {key} was overwritten"
        assert oracle.is_record_public(record) or not after.is_public(key), f"{key} was reopened"
    wider_keys = after.find_wider_than_parent() - before.find_wider_than_parent()
    # DEMI does not cascade when a concurrent push unpublishes a notification.
    uncascaded = {
        key
        for key in wider_keys
        if after.get_stored_parent(key, after.get_row(key))[0] == "notifications"
    }
    assert (
        wider_keys - uncascaded == filter_unedited(concurrent_writer, before, uncascaded) == set()
    )
    assert after.find_orphans() <= before.find_orphans()
    published_keys = {
        key for key in after.copies if after.is_public(key) and not before.is_public(key)
    }
    leaks = {
        key
        for key, fault in oracle.find_drift(environment.eagle, after).items()
        if fault == "leaks"
    }
    assert filter_unedited(concurrent_writer, before, published_keys & leaks) == set()
    return run, before, after


def assert_later_repair_converges(environment, before):
    environment.backdate_pushes()
    run = Repair.run(**REPAIR_ALL)
    snapshot = environment.take_snapshot()
    mirror = MirrorSnapshot(snapshot)
    assert oracle.find_drift(environment.eagle, mirror) == {}
    assert mirror.find_wider_than_parent() == set()
    for key, rows in before.copies.items():
        assert key in mirror.copies, f"{key} was lost"
        assert mirror.get_row(key).get("contentExtracted") or not rows[0].get("contentExtracted")
    are_projects_in_sync = all(
        mirror.is_public(project["_id"])
        for project in environment.eagle.list_records("Project")
        if oracle.is_record_public(project)
    )
    assert (run.result.exit_code == 0) == are_projects_in_sync, get_drift(run)
    Repair.run(**REPAIR_ALL)
    assert environment.take_snapshot() == snapshot, "a further repair still wrote"


def filter_unedited(concurrent_writer, before, keys):
    """Return the keys of which neither the record nor a present or former ancestor was edited."""
    environment = concurrent_writer.mutator.environment

    def get_related_keys(key):
        rows = before.copies.get(key, ())
        stored_parents = [
            parent["eagleId"] for row in rows if (parent := before.get_stored_parent(key, row)[1])
        ]
        named = [oracle.get_parent_id(environment.eagle.get_record(key) or {})]
        named += [row["projectId"] for row in rows if before.container[key] == "updates"]
        return {key}.union(
            *(get_related_keys(parent) for parent in {*stored_parents, *named} if parent)
        )

    return {
        key for key in keys if concurrent_writer.mutator.edited.isdisjoint(get_related_keys(key))
    }


def test_repair_with_concurrent_pushes_overwrites_none_and_lists_all_drift(concurrent_writer):
    environment = concurrent_writer.mutator.environment

    run, before, after = run_with_concurrent_writes(concurrent_writer, Repair, **REPAIR_ALL)

    listed = set(run.findings["id"][run.findings["action"].str.contains("left")])
    faults = oracle.find_drift(environment.eagle, after)
    assert {
        key: faults[key] for key in filter_unedited(concurrent_writer, before, faults) - listed
    } == {}
    assert {faults[key] for key in faults.keys() - listed}.isdisjoint(oracle.INCOMPLETE_MOVE_FAULTS)
    assert_later_repair_converges(environment, before)


def test_partial_run_with_concurrent_pushes_publishes_nothing_unpublished(concurrent_writer):
    job, parameters = concurrent_writer.mutator.choose_partial_run()

    _, before, _ = run_with_concurrent_writes(concurrent_writer, job, live=True, **parameters)

    assert_later_repair_converges(concurrent_writer.mutator.environment, before)


def test_undo_with_concurrent_pushes_overwrites_and_publishes_nothing(concurrent_writer):
    environment, edits = concurrent_writer.mutator.environment, concurrent_writer.remaining_edits
    repair, original, _ = run_with_concurrent_writes(concurrent_writer, Repair, **REPAIR_ALL)
    entries = [entry for _, entry in read_entries(repair.folder.journal_file)]
    merged = {entry["key"] for entry in entries if len(entry["before"]) > 1}
    concurrent_writer.remaining_edits = edits
    concurrent_writer.mutator.edited.clear()
    concurrent_writer.mutator.log.append("The undo starts.")

    _, before, after = run_with_concurrent_writes(
        concurrent_writer, Undo, run_id=repair.result.run, live=True
    )

    published_keys = {
        key for key in after.copies if after.is_public(key) and not before.is_public(key)
    }
    staff_keys = {
        key
        for key in after.copies.keys() - before.copies.keys()
        if oracle.is_owned(after.get_row(key))
    }
    assert filter_unedited(concurrent_writer, before, published_keys - staff_keys) == set()
    duplicated_keys = {key for key, rows in after.copies.items() if len(rows) > 1}
    assert duplicated_keys <= {key for key, rows in before.copies.items() if len(rows) > 1} | merged
    assert_later_repair_converges(environment, original)


def test_comments_follow_period_that_is_hidden_during_its_rewrite(create_environment):
    environment = create_small_environment(create_environment)
    period = environment.list_published("CommentPeriod")[1]
    environment.eagle.update_record(period["_id"], instructions="Reworded")
    hide_project = call_once_for(
        period["_id"], lambda: environment.push_record(period["project"], read=PRIVATE)
    )

    Repair.run(store=SpyStore(environment.store, before=hide_project), **REPAIR_ALL)

    assert environment.get_row("commentPeriods", period["_id"])["read"] == ["staff"]
    assert [row["read"] for row in environment.list_rows("comments", periodId=period["_id"])] == [
        ["staff"]
    ] * 3
