"""A dry run saves a plan, and `--plan` writes that plan and nothing else."""

import json
import shlex

import pytest

from opslib import Backfill, Reconcile, Repair, UsageError
from opslib.runs.journal import read_entries
from tests.support import oracle
from tests.support.environment import (
    PRIVATE,
    assert_converged,
    get_commands,
    get_drift,
    get_findings,
    get_written_ids,
)
from tests.support.in_process import run_cli_in_process
from tests.support.random_mutations import SEEDS, RandomMutator
from tests.support.small_corpus import create_small_environment
from tests.support.stores import SpyStore, call_once_for


def read_plan_lines(run):
    header, *changes = map(json.loads, run.folder.plan_file.read_text().splitlines())
    return header, changes


def list_stale_ids(run):
    return {key for _, finding, key in get_findings(run) if finding == "planStale"}


def test_plan_file_has_ids_and_digests_but_no_values(environment):
    comment = environment.list_published("Comment")[0]
    environment.eagle.update_record(comment["_id"], comment="A private address.")
    document = environment.get_document()
    environment.eagle.delete_record(document["_id"])

    dry_run = Repair.run(hide_unpublished=True, only="documents,comments")

    header, changes = read_plan_lines(dry_run)
    assert (header["format"], header["change_count"]) == (1, 2)
    assert header["scope"] == {"only": "documents,comments"}
    assert header["policy"] == {"hide_unpublished": True, "allow_widen": False}
    assert [(c["kind"], c["id"], c["action"], c["will_be_public"]) for c in changes] == [
        ("documents", document["_id"], "hide", False),
        ("comments", comment["_id"], "rewrite", True),
    ]
    text = dry_run.folder.plan_file.read_text()
    assert not any(
        v in text for v in ("private address", comment["comment"], document["displayName"])
    )


def test_printed_command_writes_only_planned_records(environment):
    environment.inject_id_collision()
    dry_run = Repair.run()
    template = environment.get_document()
    added_id = template["_id"][:8] + "cd" + template["_id"][10:]
    environment.eagle.put_record(template | {"_id": added_id})
    before = environment.take_snapshot()

    completed = run_cli_in_process(*shlex.split(get_commands(dry_run)[0])[1:])

    assert completed.returncode == 0, completed.stderr
    assert len(get_written_ids(before, environment.take_snapshot())) == 94
    assert get_drift(Reconcile.run(comments=True)) == {("documents", "eagleOnly", added_id)}


def test_plan_supplies_policy_and_is_recorded(each_environment):
    environment = each_environment
    document = environment.get_document()["_id"]
    environment.eagle.update_record(document, read=PRIVATE)
    dry_run = Repair.run(hide_unpublished=True)
    environment.requests.clear()

    run = Repair.run(plan=dry_run.result.run, live=True)

    assert (run.result.exit_code, run.result.related_runs) == (0, {"plan": dry_run.result.run})
    assert environment.get_row("documents", document)["read"] == ["staff"]
    assert len(environment.requests) <= 5  # projects, notifications, labels, the document twice


@pytest.mark.parametrize(
    "edit",
    [
        lambda environment, key: environment.eagle.update_record(key, displayName="Newer"),
        lambda environment, key: environment.eagle.update_record(key, description="Also new"),
        lambda environment, key: environment.eagle.update_record(key, read=PRIVATE),
        lambda environment, key: environment.edit_row("documents", key, displayName="Other"),
        lambda environment, key: environment.remove_row("documents", key),
    ],
    ids=["new value", "second field", "unpublished", "row edited", "row removed"],
)
def test_changed_record_is_plan_stale_and_others_are_written(environment, edit):
    changed, unchanged = (environment.get_document(index)["_id"] for index in range(2))
    for key in (changed, unchanged):
        environment.eagle.update_record(key, displayName="New")
    dry_run = Repair.run(hide_unpublished=True)
    edit(environment, changed)
    before = environment.take_snapshot()

    run = Repair.run(plan=dry_run.result.run, live=True)

    assert (run.result.exit_code, list_stale_ids(run)) == (3, {changed})
    assert run.result.counts["documents"] == {
        "compared": 2,
        "written": 1,
        "left": 1,
        "planStale": 1,
    }
    assert get_written_ids(before, environment.take_snapshot()) == {unchanged}


def test_edit_of_unplanned_field_keeps_plan_valid(environment):
    document = environment.get_document()["_id"]
    environment.eagle.update_record(document, displayName="New")
    dry_run = Repair.run()
    environment.edit_row("documents", document, contentExtracted=True, contentPageCount=7)

    assert Repair.run(plan=dry_run.result.run, live=True).result.exit_code == 0
    row = environment.get_row("documents", document)
    assert (row["displayName"], row["contentPageCount"]) == ("New", 7)


def test_row_that_is_already_right_is_not_an_error(environment):
    document = environment.get_document()["_id"]
    environment.eagle.update_record(document, displayName="New")
    dry_run = Repair.run()
    environment.push_record(document)

    run = Repair.run(plan=dry_run.result.run, live=True)

    assert (run.result.exit_code, run.folder.journal_file.exists()) == (0, False)


def test_children_of_stale_parent_are_skipped(environment):
    comment = environment.list_published("Comment")[-1]
    environment.eagle.update_record(comment["period"], instructions="New")
    environment.eagle.update_record(comment["_id"], comment="New")
    dry_run = Repair.run()
    environment.eagle.update_record(comment["period"], instructions="Newer")
    before = environment.take_snapshot()

    run = Repair.run(plan=dry_run.result.run, live=True)

    assert list_stale_ids(run) == {comment["period"], comment["_id"]}
    assert environment.take_snapshot() == before


def test_child_added_under_hidden_parent_is_narrowed_outside_the_plan(environment):
    template = environment.list_published("Comment")[-1]
    environment.eagle.update_record(template["period"], read=PRIVATE)
    dry_run = Repair.run(hide_unpublished=True)
    added_id = template["_id"][:8] + "cd" + template["_id"][10:]
    environment.eagle.put_record(template | {"_id": added_id})
    environment.push_record(added_id)
    assert environment.get_row("comments", added_id)["isPublished"] is True

    run = Repair.run(plan=dry_run.result.run, live=True)

    assert (run.result.exit_code, environment.get_row("comments", added_id)["read"]) == (
        0,
        ["staff"],
    )


def test_live_run_skips_change_that_differs_after_conflict(environment):
    document = environment.get_document()["_id"]
    environment.eagle.update_record(document, displayName="New")

    def edit_both_sides():
        environment.edit_row("documents", document, contentPageCount=7)
        environment.eagle.update_record(document, displayName="Newer")

    store = SpyStore(environment.store, before=call_once_for(document, edit_both_sides))
    run = Repair.run(live=True, store=store)

    assert (run.result.exit_code, list_stale_ids(run)) == (3, {document})
    assert environment.get_row("documents", document)["displayName"] not in ("New", "Newer")


def test_plan_without_live_shows_what_still_applies(environment):
    changed, unchanged = (environment.get_document(index)["_id"] for index in range(2))
    for key in (changed, unchanged):
        environment.eagle.update_record(key, displayName="New")
    dry_run = Repair.run()
    environment.eagle.update_record(changed, displayName="Newer")
    before = environment.take_snapshot()

    run = Repair.run(plan=dry_run.result.run)

    assert (run.result.exit_code, list(run.plan().changes["id"])) == (0, [unchanged])
    assert (list_stale_ids(run), environment.take_snapshot()) == ({changed}, before)


def test_backfill_plan_is_applied_by_repair(create_environment):
    environment = create_environment().seed_mirror("projects", "documents")
    dry_run = Backfill.run()

    assert Repair.run(plan=dry_run.result.run, live=True).result.exit_code == 0
    assert len(environment.list_rows("comments")) == 160
    assert_converged(environment)


@pytest.mark.parametrize("variable", ["COSMOS_ENDPOINT", "EAGLE_API_BASE"])
def test_plan_for_other_system_exits_2(create_environment, monkeypatch, variable):
    first = create_environment().seed_mirror()
    first.inject_id_collision()
    dry_run = Repair.run()
    identity = dry_run.result.environment["mirror" if variable == "COSMOS_ENDPOINT" else "eagle"]
    second = create_environment().seed_mirror()
    monkeypatch.setenv(variable, identity)
    before = first.take_snapshot(), second.take_snapshot()

    with pytest.raises(UsageError, match=dry_run.result.run):
        Repair.run(plan=dry_run.result.run, live=True, force=True)

    assert (first.take_snapshot(), second.take_snapshot()) == before


@pytest.mark.parametrize(
    "option",
    [{"only": "documents"}, {"project": "1"}, {"hide_unpublished": True}, {"allow_widen": True}],
)
def test_plan_with_scope_or_policy_flag_exits_2(environment, option):
    with pytest.raises(UsageError, match="from the plan"):
        Repair.run(plan=Repair.run().result.run, live=True, **option)


@pytest.mark.parametrize("keep_manifest", [True, False])
@pytest.mark.parametrize("kept_bytes", [0, -20, "line"])
def test_truncated_plan_exits_2(environment, kept_bytes, keep_manifest):
    environment.inject_id_collision()
    dry_run = Repair.run()
    path = dry_run.folder.plan_file
    data = path.read_bytes()
    path.write_bytes(data[: data.rindex(b"\n", 0, -1) + 1 if kept_bytes == "line" else kept_bytes])
    for manifest in () if keep_manifest else dry_run.folder.path.glob("manifest*"):
        manifest.unlink()
    before = environment.take_snapshot()

    with pytest.raises(UsageError, match=r"plan\.jsonl|manifest"):
        Repair.run(plan=dry_run.result.run, live=True)

    assert environment.take_snapshot() == before


def test_run_without_plan_exits_2(environment):
    with pytest.raises(UsageError, match="--from-run"):
        Repair.run(plan=Reconcile.run().result.run, live=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_plan_after_random_edits_writes_nothing_unplanned(create_environment, seed):
    environment = create_small_environment(create_environment, seed=seed)
    mutator = RandomMutator(environment, seed)
    mutator.inject_drift()
    dry_run = Repair.run(hide_unpublished=True)
    planned = {change["id"]: change for change in read_plan_lines(dry_run)[1]}
    for _ in range(6):
        mutator.edit_record(
            mutator.random.choice([*planned, None]), is_push_lost=seed % 2, seconds_ago=600
        )
    before = environment.take_snapshot()
    print(*mutator.log, sep="\n")

    run = Repair.run(plan=dry_run.result.run, live=True)

    after = environment.take_snapshot()
    journaled_keys = {entry["key"] for _, entry in read_entries(run.folder.journal_file)}
    for address, row in after.items():
        old_row, key = before.get(address), row.get("eagleId") or row["id"]
        if address[0] == "chunks" or old_row == row:
            continue
        assert key in journaled_keys
        if row["isPublished"]:
            assert planned[key]["will_be_public"], f"{key} is public, which was not planned"
            assert oracle.is_record_public(environment.eagle.get_record(key))
        elif key not in planned:
            assert old_row["isPublished"], f"{key} was not planned, and not narrowed"
