"""The plan and the manifests that opslib 0.2.0 wrote are accepted by this version."""

import json
import shutil
from pathlib import Path

import pytest

import opslib
from opslib.cli import main
from tests.compatibility.released_files import V0_2_0, compute_digest
from tests.support.environment import get_written_ids
from tests.support.undo import get_content

ACTIONS = {"create", "rewrite", "narrow", "widen", "move", "hide", "merge copies", "restamp chunks"}
STALE_IDS = ["64bc3477cd00000000000001", "62866605ab0000000000001e"]
"""Two planned creates whose copy of the record has other fields than in that release."""
TIMESTAMP_FIELDS = ("updatedAt", "notifiedAt", "cascadePendingAt")


@pytest.fixture
def release():
    return V0_2_0


def get_rows_without_chunks(environment):
    content = get_content(environment, *TIMESTAMP_FIELDS)
    return {
        address: row
        for address, row in content.items()
        if address[0] != "chunks" and address[2] not in STALE_IDS
    }


def test_repair_with_released_plan_writes_exactly_its_rows(release, open_released_environment):
    expected_rows = get_rows_without_chunks(open_released_environment(is_repaired=True))
    environment = open_released_environment(is_repaired=False)
    plan_file = release.copy_run(release.dry_run) / "plan.jsonl"
    _, *changes = map(json.loads, plan_file.read_text().splitlines())
    before = environment.take_snapshot()

    run = opslib.Repair.run(plan=release.dry_run, live=True)

    assert {change["action"] for change in changes} == ACTIONS
    assert list(run.findings.query("finding == 'planStale'")["id"]) == STALE_IDS
    assert run.result.exit_code == 3
    changes = [change for change in changes if change["id"] not in STALE_IDS]
    done = run.findings[run.findings["action"].str.startswith("done: ")]
    assert set(zip(done["id"], done["action"], strict=True)) == {
        (change["id"], f"done: {change['action']}") for change in changes
    }
    # A project's row has its Track id.
    assert get_written_ids(before, environment.take_snapshot()) == {
        "2" if change["kind"] == "projects" else change["id"] for change in changes
    }
    rows = get_rows_without_chunks(environment)
    # That release did not mark a row of ENGAGE's that it narrowed.
    assert rows["documents", "2", "engage-3"].pop("opslibHidden")["withAncestor"] is True
    assert rows == expected_rows


def test_repair_with_released_plan_and_edited_record_skips_it(release, open_released_environment):
    environment = open_released_environment(is_repaired=False)
    release.copy_run(release.dry_run)
    [organization] = environment.list_published("Organization", city="Prince George")
    environment.eagle.update_record(organization["_id"], city="Terrace")

    run = opslib.Repair.run(plan=release.dry_run, live=True)

    assert set(run.findings.query("finding == 'planStale'")["id"]) == {
        organization["_id"],
        *STALE_IDS,
    }
    assert run.result.exit_code == 3


def test_runs_verify_released_runs_are_verified(release, capsys):
    shutil.copytree(release.directory / "runs", "runs")

    assert main(["runs", "verify", "--json"]) == 0

    integrities = {run["run"]: run["integrity"] for run in json.loads(capsys.readouterr().out)}
    run_names = (release.reconcile_run, release.dry_run, release.repair_run)
    assert integrities == dict.fromkeys(run_names, "verified")
    digest = compute_digest(release.directory / "runs" / release.repair_run / "manifest.json")
    assert main(["runs", "verify", release.repair_run, "--digest", digest]) == 0


def test_runs_verify_released_run_with_edited_journal_exits_1(release, capsys):
    release.copy_runs()
    journal = Path("runs", release.repair_run, "journal.jsonl")
    journal.write_bytes(journal.read_bytes() + b"\n")

    assert main(["runs", "verify", release.repair_run]) == 1

    assert "journal.jsonl: modified" in capsys.readouterr().out
