"""The runs, journal, state files and SQLite mirror of each release open in this version."""

import json
import re
from pathlib import Path

import opslib
from opslib.cli import main
from opslib.common.clock import Clock
from tests.compatibility.released_files import NOTIFICATION_ID


def list_leaves(value, path=()):
    """Return the path and the value of each scalar in `value`."""
    if not isinstance(value, dict | list):
        return {(path, value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf for key, item in items for leaf in list_leaves(item, (*path, key))}


def get_documents_and_comments(rows_by_container, row_ids):
    fields = ("id", "projectId", "read", "displayName", "comment")
    return sorted(
        json.dumps([row.get(field) for field in fields])
        for container in ("documents", "comments")
        for row in rows_by_container(container)
        if row["id"] in row_ids
    )


def test_runs_show_released_run_keeps_every_value(release, capsys):
    for run_name in release.copy_runs():
        expected = json.loads(Path("runs", run_name, "result.json").read_text())

        assert main(["runs", "show", run_name, "--json"]) == 0

        assert list_leaves(expected) <= list_leaves(json.loads(capsys.readouterr().out))


def test_runs_command_lists_released_runs(release, capsys):
    run_names = release.copy_runs()

    assert main(["runs"]) == 0

    assert re.findall(r"^2027\S+", capsys.readouterr().out, re.MULTILINE) == run_names


def test_runs_history_released_leak_lists_each_run(release, capsys):
    run_names = release.copy_runs()

    assert main(["runs", "history", release.hidden_document_id, "--json"]) == 0

    history = json.loads(capsys.readouterr().out)
    assert [run["run"] for run in history["runs"]] == run_names
    assert history["runs"][-1]["findings"][0]["action"] == "done: hide"
    assert history["leaks"][0]["first_run_with_leak"] == release.reconcile_run


def test_reconcile_on_released_mirror_finds_no_drift(open_released_environment):
    open_released_environment(is_repaired=True)
    result = opslib.Reconcile.run(comments=True).result
    assert (result.exit_code, result.drift) == (0, 0)


def test_repair_on_released_mirror_writes_nothing(open_released_environment):
    environment = open_released_environment(is_repaired=True)
    before = environment.take_snapshot()

    assert opslib.Repair.run(live=True, hide_unpublished=True).result.exit_code == 0
    assert environment.take_snapshot() == before


def test_reconcile_after_released_run_keeps_first_seen_dates(release, open_released_environment):
    open_released_environment(is_repaired=False)
    released = release.copy_run(release.reconcile_run) / "open-findings.json"

    run = opslib.Reconcile.run(comments=True)

    assert (
        run.result.drift == release.read_json(f"runs/{release.reconcile_run}/result.json")["drift"]
    )
    actual = json.loads((run.folder.path / "open-findings.json").read_text())
    assert actual["since"] == json.loads(released.read_text())["since"]


def test_investigate_lists_released_runs_in_history(release, open_released_environment):
    open_released_environment(is_repaired=True)
    release.copy_run(release.reconcile_run)
    release.copy_run(release.repair_run)

    history = opslib.Investigate.run(id=release.hidden_document_id).history().tables["Newest first"]

    assert set(history["last run"]) == {release.reconcile_run, release.repair_run}


def test_undo_with_released_journal_restores_rows(release, open_released_environment):
    environment = open_released_environment(is_repaired=True)
    release.copy_run(release.repair_run)

    run = opslib.Undo.run(run_id=release.repair_run, live=True, allow_widen=True)

    assert set(run.apply().left["id"]) == release.ids_skipped_by_undo
    assert run.result.exit_code == (3 if release.ids_skipped_by_undo else 0)
    assert environment.list_rows("comments", projectId=NOTIFICATION_ID) == []
    original_rows = release.read_json("rows-before-repair.json")
    original_ids = {row["id"] for rows in original_rows.values() for row in rows}
    restored_ids = original_ids - release.ids_skipped_by_undo
    expected = get_documents_and_comments(original_rows.get, restored_ids)
    assert get_documents_and_comments(environment.list_rows, restored_ids) == expected
    public_rows = [
        row
        for name in ("documents", "comments")
        for row in environment.list_rows(name, isPublished=True)
    ]
    assert {row["id"] for row in public_rows} <= original_ids


def test_backfill_with_released_state_skips_completed_stages(release, open_released_environment):
    environment = open_released_environment(is_repaired=True)
    state_path = release.copy_file("backfill-state.json")
    environment.remove_row("comments", comment_id := environment.list_rows("comments")[0]["id"])

    assert opslib.Backfill.run(live=True, state=state_path).result.exit_code == 0

    assert environment.get_row("comments", comment_id) is None
    expected, actual = release.read_json("backfill-state.json"), json.loads(state_path.read_text())
    assert actual["lists"] == expected["lists"]
    assert actual["comments"]["periods"] == expected["comments"]["periods"]


def test_repush_with_released_state_resumes_after_last_id(release, released_gateway):
    state_path = release.copy_file("repush-state.json")
    records = release.read_json("eagle-records.json")
    comment_ids = sorted(record["_id"] for record in records if record["_schemaName"] == "Comment")

    opslib.Repush.run(kind="comment", live=True, state=state_path, clock=Clock(speed=1000))

    assert sorted(released_gateway.ids) == comment_ids[4:]
    assert json.loads(state_path.read_text())["lastId"] == comment_ids[-1]


def test_repush_from_released_run_sends_its_ids(
    release, open_released_environment, released_gateway
):
    open_released_environment(is_repaired=False)
    expected = (release.copy_run(release.reconcile_run) / "repush-comment.txt").read_text().split()

    opslib.Repush.run(
        from_run=release.reconcile_run, kind="comment", live=True, clock=Clock(speed=1000)
    )

    assert sorted(released_gateway.ids) == sorted(expected)
