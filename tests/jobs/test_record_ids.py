"""Every id that opslib prints, or that a user pastes, is accepted wherever an id is."""

import json
from pathlib import Path

import pytest

from opslib import Investigate, Reconcile, Repair, Undo, UsageError
from opslib.cli import main
from tests.support.environment import PRIVATE
from tests.support.id_notations import PASTED_NOTATIONS, SITE
from tests.support.scenarios import add_owned_copy, get_leak_ids

ENGAGE_ID, DEMI_ID = "engage-77", "0b6f3c1e-52a7-4d09-9c41-7e2a8d5f1b34"
PRIVATE_PROJECT_ID = "13"


@pytest.fixture
def keys_by_text(environment):
    """Each notation of an id, and the `id` in findings.csv of the leak that it names.

    Each notation names another record. One further document leaks, which no notation names.
    """
    unnamed, *documents = environment.list_published("Document", project=get_eagle_id(environment))
    keys = {
        format_id(document["_id"]): document["_id"]
        for format_id, document in zip(PASTED_NOTATIONS.values(), documents, strict=False)
    }
    [eagle_project] = (r for r in environment.list_rows("projects") if r["id"].startswith("eagle-"))
    keys |= {
        "2": get_eagle_id(environment, "2"),
        f"{SITE}/projects/3": get_eagle_id(environment, "3"),
        eagle_project["id"]: eagle_project["eagleId"],
    }
    for key in (*keys.values(), unnamed["_id"]):
        environment.eagle.update_record(key, read=PRIVATE)
    for owner, row_id in (("engage", ENGAGE_ID), ("demi", DEMI_ID)):
        fields = {"id": row_id, "eagleId": None, "projectId": PRIVATE_PROJECT_ID}
        add_owned_copy(environment, "documents", unnamed["_id"], owner=owner, **fields)
    return keys | {ENGAGE_ID: ENGAGE_ID, DEMI_ID: DEMI_ID}


def get_eagle_id(environment, project_id="1"):
    return environment.get_row("projects", project_id)["eagleId"]


def assert_selected(environment, selected_ids, keys_by_text):
    """Assert that `selected_ids` has every named record, and none of project 1's other rows."""
    keys = set(keys_by_text.values())
    unnamed_ids = {row["id"] for row in environment.list_rows("documents", projectId="1")} - keys
    assert (keys - selected_ids, unnamed_ids & selected_ids) == (set(), set())


def test_reconcile_id_in_any_notation_selects_record(environment, keys_by_text):
    run = Reconcile.run(id=list(keys_by_text))

    assert_selected(environment, get_leak_ids(run), keys_by_text)


def test_reconcile_ids_file_in_any_notation_selects_record(environment, keys_by_text):
    Path("ids.txt").write_text("\n".join(keys_by_text))

    assert_selected(environment, get_leak_ids(Reconcile.run(ids_file="ids.txt")), keys_by_text)


def test_reconcile_ids_file_is_findings_csv_reports_same_leaks(keys_by_text):
    scan = Reconcile.run()
    assert {ENGAGE_ID, DEMI_ID} <= get_leak_ids(scan)

    run = Reconcile.run(ids_file=scan.folder.path / "findings.csv")

    assert get_leak_ids(run) >= get_leak_ids(scan)


def test_investigate_id_in_any_notation_finds_record(keys_by_text):
    failures = {}
    for text, key in keys_by_text.items():
        try:
            if key not in get_leak_ids(Investigate.run(id=text)):
                failures[text] = "another record"
        except UsageError as error:
            failures[text] = str(error)

    assert failures == {}


def test_undo_id_in_any_notation_selects_record(environment, keys_by_text):
    repair = Repair.run(live=True, hide_unpublished=True)

    run = Undo.run(run_id=repair.result.run, id=list(keys_by_text), allow_widen=True)

    assert_selected(environment, set(run.findings["id"]), keys_by_text)


def test_runs_history_id_in_any_notation_lists_run_offline(keys_by_text, monkeypatch, capsys):
    repair = Repair.run(live=True, hide_unpublished=True)
    monkeypatch.delenv("EAGLE_API_BASE")
    monkeypatch.delenv("COSMOS_ENDPOINT")

    def list_run_names(text):
        capsys.readouterr()
        if exit_code := main(["runs", "history", text, "--json"]):
            return f"exit code {exit_code}"
        return [run["run"] for run in json.loads(capsys.readouterr().out)["runs"]]

    run_names = {text: list_run_names(text) for text in keys_by_text}

    assert run_names == {text: [repair.result.run] for text in keys_by_text}
