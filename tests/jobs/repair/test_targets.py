"""`--id`, `--ids-file` and `--from-run` read and write only what they name."""

import shlex
from pathlib import Path

import pytest

from opslib import Reconcile, Repair, UsageError
from tests.support.environment import (
    PRIVATE,
    PUBLIC,
    assert_converged,
    get_commands,
    get_drift,
    get_written_ids,
)
from tests.support.in_process import run_cli_in_process

SCHEMA_FIELDS = {
    "List": "name",
    "Organization": "name",
    "ProjectNotification": "name",
    "RecentActivity": "headline",
    "Document": "displayName",
    "CommentPeriod": "instructions",
    "Comment": "comment",
}


def edit_two_of_each_kind(environment):
    """Return the ids of the first edited records, and of the second."""
    edited_ids = []
    for schema, field in SCHEMA_FIELDS.items():
        edited_ids.append([record["_id"] for record in environment.list_published(schema)[-2:]])
        for record_id in edited_ids[-1]:
            environment.eagle.update_record(record_id, **{field: f"New {record_id}"})
    return zip(*edited_ids, strict=True)


def run_repair(environment, **parameters):
    """Run a live repair, and return it with the ids of the rows that it wrote."""
    before = environment.take_snapshot()
    run = Repair.run(live=True, **parameters)
    return run, get_written_ids(before, environment.take_snapshot())


@pytest.mark.parametrize("form", ["list", "comma-separated", "upper case", "file"])
def test_ids_of_every_kind_write_only_those_rows(environment, form):
    target_ids, _ = edit_two_of_each_kind(environment)
    Path("ids.txt").write_text("\r\n".join(target_ids), encoding="utf-8-sig")
    parameters = {
        "list": {"id": list(target_ids)},
        "comma-separated": {"id": ", ".join(target_ids)},
        "upper case": {"id": ",".join(target_ids).upper()},
        "file": {"ids_file": "ids.txt"},
    }

    run, written_ids = run_repair(environment, **parameters[form])

    assert (run.result.exit_code, written_ids) == (0, set(target_ids))


@pytest.mark.parametrize("schema", ["Organization", "Document", "CommentPeriod", "Comment"])
def test_id_that_only_eagle_has_is_created(environment, schema):
    template = environment.list_published(schema)[-1]
    added_id = template["_id"][:8] + "cd" + template["_id"][10:]
    environment.eagle.put_record(template | {"_id": added_id})

    assert run_repair(environment, id=added_id)[1] == {added_id}
    assert_converged(environment)


def test_reconcile_by_id_reports_only_that_record_and_scans_no_documents(environment):
    target, other = (environment.get_document(index)["_id"] for index in range(2))
    for key in (target, other):
        environment.eagle.update_record(key, displayName="New")

    run = Reconcile.run(id=target)

    assert get_drift(run) == {("documents", "staleContent", target)}
    assert (run.result.whole, run.result.counts) == (False, {"documents": {"compared": 1}})
    assert all(target in path for path in environment.requests if "dataset=Document" in path)


def test_allow_widen_by_id_releases_one_takedown(environment):
    released, kept = (environment.get_document(index)["_id"] for index in range(2))
    for key in (released, kept):
        environment.edit_row("documents", key, read=["staff"], ownRead=["staff"])

    run, written_ids = run_repair(environment, id=released, allow_widen=True)

    assert (run.result.exit_code, written_ids) == (0, {released})
    assert environment.get_row("documents", released)["read"] == PUBLIC


def test_allow_widen_on_project_releases_no_takedown_below_it(environment):
    document = environment.get_document()
    environment.edit_row("documents", document["_id"], read=["staff"], ownRead=["staff"])

    assert run_repair(environment, id=document["project"], allow_widen=True)[1] == set()


def test_hide_by_id_writes_one_row(environment):
    hidden, other = (record["_id"] for record in environment.list_published("Comment")[:2])
    for key in (hidden, other):
        environment.eagle.update_record(key, read=PRIVATE)

    assert run_repair(environment, id=hidden, hide_unpublished=True)[1] == {hidden}


def test_project_hide_by_track_id_hides_all_descendants(environment):
    comment = environment.list_published("Comment")[-1]
    project_key = environment.eagle.get_record(comment["period"])["project"]
    environment.eagle.update_record(project_key, read=PRIVATE)

    track_id = environment.get_project_row(project_key)["id"]
    run, written_ids = run_repair(environment, id=track_id, hide_unpublished=True)

    assert run.result.exit_code == 0
    assert {track_id, comment["period"], comment["_id"]} <= written_ids
    assert_converged(environment, hide_unpublished=True)


def test_period_move_by_id_takes_comments_but_no_unrelated_drift(environment):
    notification = environment.inject_id_collision()
    [period] = environment.list_published("CommentPeriod", project=notification)
    comment_ids = {c["_id"] for c in environment.list_published("Comment", period=period["_id"])}

    assert run_repair(environment, id=period["_id"])[1] == {period["_id"], *comment_ids}


def test_parent_rewrite_by_id_leaves_stale_children(environment):
    comment = environment.list_published("Comment")[-1]
    environment.eagle.update_record(comment["period"], instructions="New")
    environment.eagle.update_record(comment["_id"], comment="New")

    assert run_repair(environment, id=comment["period"])[1] == {comment["period"]}


@pytest.mark.parametrize("scope", ["project", "id"])
def test_comment_moved_to_other_project_stays_public(environment, scope):
    comment = environment.list_published("Comment")[-1]
    project = environment.eagle.get_record(comment["period"])["project"]
    target = next(p for p in environment.list_published("CommentPeriod") if p["project"] != project)
    environment.eagle.update_record(comment["_id"], period=target["_id"])

    selector = {"project": project} if scope == "project" else {"id": comment["_id"]}
    Repair.run(live=True, hide_unpublished=True, **selector)

    row = environment.get_row("comments", comment["_id"])
    assert (row["periodId"], row["isPublished"]) == (target["_id"], True)


def test_next_steps_lead_from_reconcile_to_clean_mirror(environment):
    edit_two_of_each_kind(environment)
    environment.inject_id_collision()
    environment.eagle.delete_record(environment.get_document()["_id"])
    reconcile = Reconcile.run(comments=True)
    unreported = environment.list_published("Organization")[0]["_id"]
    environment.eagle.update_record(unreported, city="Edited after the reconcile")
    before = environment.take_snapshot()

    dry_run = run_cli_in_process(*shlex.split(get_commands(reconcile)[0])[1:])
    assert (dry_run.returncode, environment.take_snapshot()) == (0, before)
    [apply_command] = [line for line in dry_run.stdout.splitlines() if "--plan" in line]
    live_run = run_cli_in_process(*shlex.split(apply_command)[1:])

    assert (live_run.returncode, "opslib undo 2" in live_run.stdout) == (0, True)
    assert get_drift(Reconcile.run(comments=True)) == {
        ("organizations", "staleContent", unreported)
    }


def test_next_step_includes_missing_parent_that_was_not_compared(environment):
    comment = environment.list_published("Comment")[-1]
    environment.remove_row("commentPeriods", comment["period"])
    reconcile = Reconcile.run(only="comments")

    assert get_commands(reconcile) == [
        f"opslib repair --from-run {reconcile.result.run} --id {comment['period']}"
    ]
    Repair.run(live=True, from_run=reconcile.result.run, id=comment["period"])
    assert_converged(environment)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"id": "0123456789abcdef0123abcd"}, "0123456789abcdef0123abcd"),
        ({"id": "9999"}, "have the id 9999"),
        ({"id": "1", "only": "documents"}, "--only"),
        ({"id": "1", "project": "1"}, "--project"),
        ({"ids_file": "missing.txt"}, "missing.txt"),
        ({"from_run": "no-such-run"}, "no-such-run"),
    ],
)
def test_invalid_target_exits_2(environment, parameters, message):
    with pytest.raises(UsageError, match=message):
        Repair.run(live=True, **parameters)


def test_run_of_other_mirror_exits_2(create_environment):
    create_environment().seed_mirror()
    reconcile = Reconcile.run()
    create_environment().seed_mirror()

    with pytest.raises(UsageError, match="used the mirror"):
        Repair.run(from_run=reconcile.result.run)
