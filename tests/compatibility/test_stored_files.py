"""The runs, journal, state files and SQLite mirror of opslib 0.1.0 open in this version."""

import json

import pytest

import opslib
from opslib.cli import main
from opslib.clock import Clock
from opslib.runs.directory import RunDirectory
from opslib.sandbox.fake_eagle import create_app
from opslib.sandbox.wsgi_server import serve_app
from tests.compatibility.released_files import (
    NOTIFICATION_ID,
    RECONCILE_RUN,
    REPAIR_RUN,
    copy_released_file,
    copy_released_run,
    read_released_json,
)

HIDDEN_DOCUMENT_ID = "639de233ab00000000000015"


def get_documents_and_comments(rows_by_container):
    fields = ("id", "projectId", "read", "displayName", "comment")
    return sorted(
        json.dumps([row.get(field) for field in fields])
        for container in ("documents", "comments")
        for row in rows_by_container(container)
    )


@pytest.mark.parametrize("run_name", [RECONCILE_RUN, REPAIR_RUN])
def test_read_result_keeps_every_value(run_name):
    directory = copy_released_run(run_name)
    expected = json.loads((directory / "result.json").read_text())

    actual = RunDirectory(directory).read_result().model_dump(mode="json", exclude_unset=True)

    assert actual == expected


def test_runs_command_lists_released_runs(capsys):
    copy_released_run(RECONCILE_RUN)
    copy_released_run(REPAIR_RUN)

    assert main(["runs"]) == 0

    output = capsys.readouterr().out
    assert RECONCILE_RUN in output
    assert REPAIR_RUN in output


def test_reconcile_on_released_mirror_finds_no_drift(open_released_environment):
    open_released_environment(is_repaired=True)
    result = opslib.Reconcile.run(comments=True).result
    assert (result.exit_code, result.drift) == (0, 0)


def test_repair_on_released_mirror_writes_nothing(open_released_environment):
    environment = open_released_environment(is_repaired=True)
    before = environment.take_snapshot()

    assert opslib.Repair.run(live=True, hide_unpublished=True).result.exit_code == 0
    assert environment.take_snapshot() == before


def test_reconcile_after_released_run_keeps_first_seen_dates(open_released_environment):
    open_released_environment(is_repaired=False)
    released = copy_released_run(RECONCILE_RUN) / "open-findings.json"

    run = opslib.Reconcile.run(comments=True)

    assert run.result.drift == 19
    actual = json.loads((run.folder.path / "open-findings.json").read_text())
    assert actual["since"] == json.loads(released.read_text())["since"]


def test_investigate_lists_released_runs_in_history(open_released_environment):
    open_released_environment(is_repaired=True)
    copy_released_run(RECONCILE_RUN)
    copy_released_run(REPAIR_RUN)

    history = opslib.Investigate.run(id=HIDDEN_DOCUMENT_ID).history().tables["Newest first"]

    assert set(history["last run"]) == {RECONCILE_RUN, REPAIR_RUN}


def test_undo_with_released_journal_restores_rows(open_released_environment):
    environment = open_released_environment(is_repaired=True)
    copy_released_run(REPAIR_RUN)

    run = opslib.Undo.run(run_id=REPAIR_RUN, live=True, allow_widen=True)

    assert (run.result.exit_code, run.apply().skip_reasons) == (0, {})
    assert environment.list_rows("comments", projectId=NOTIFICATION_ID) == []
    expected = get_documents_and_comments(read_released_json("rows-before-repair.json").get)
    assert get_documents_and_comments(environment.list_rows) == expected


def test_live_run_with_other_source_than_released_run_exits_2(
    open_released_environment, monkeypatch
):
    environment = open_released_environment(is_repaired=True)
    copy_released_run(REPAIR_RUN)

    with serve_app(create_app(environment.eagle)) as other_url:
        monkeypatch.setenv("EAGLE_API_BASE", f"{other_url}/api/public")
        with pytest.raises(opslib.UsageError, match=REPAIR_RUN):
            opslib.Repair.run(live=True)


def test_backfill_with_released_state_skips_completed_stages(open_released_environment):
    environment = open_released_environment(is_repaired=True)
    state_path = copy_released_file("backfill-state.json")
    environment.remove_row("comments", comment_id := environment.list_rows("comments")[0]["id"])

    assert opslib.Backfill.run(live=True, state=state_path).result.exit_code == 0

    assert environment.get_row("comments", comment_id) is None
    expected, actual = read_released_json("backfill-state.json"), json.loads(state_path.read_text())
    assert actual["lists"] == expected["lists"]
    assert actual["comments"]["periods"] == expected["comments"]["periods"]


def test_repush_with_released_state_resumes_after_last_id(released_gateway):
    state_path = copy_released_file("repush-state.json")
    records = read_released_json("eagle-records.json")
    comment_ids = sorted(record["_id"] for record in records if record["_schemaName"] == "Comment")

    opslib.Repush.run(kind="comment", live=True, state=state_path, clock=Clock(speed=1000))

    assert sorted(released_gateway.ids) == comment_ids[4:]
    assert json.loads(state_path.read_text())["lastId"] == comment_ids[-1]


def test_repush_from_released_run_sends_its_ids(open_released_environment, released_gateway):
    open_released_environment(is_repaired=False)
    expected = (copy_released_run(RECONCILE_RUN) / "repush-comment.txt").read_text().split()

    opslib.Repush.run(from_run=RECONCILE_RUN, kind="comment", live=True, clock=Clock(speed=1000))

    assert sorted(released_gateway.ids) == sorted(expected)
