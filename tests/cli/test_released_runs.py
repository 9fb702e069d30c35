"""The `runs` commands on run directories that opslib 0.1.0 wrote."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from opslib.cli import main
from opslib.runs.directory import RunDirectory
from tests.support.stored_runs import read_files
from tests.support.stub_job import StubJob

RELEASED_RUNS = Path(__file__).parents[1] / "compatibility" / "v0_1_0" / "runs"


@pytest.fixture
def reconcile():
    shutil.copytree(RELEASED_RUNS, "runs")
    return RunDirectory(next(Path("runs").glob("*-reconcile-*")).absolute())


def test_verify_reports_released_runs_as_unverified(reconcile, capsys):
    assert main(["runs", "verify", "--json"]) == 0

    assert [run["integrity"] for run in json.loads(capsys.readouterr().out)] == ["unverified"] * 2


def test_history_and_index_include_released_runs(reconcile, capsys):
    with reconcile.findings_file.open(encoding="utf-8-sig") as file:
        leak = next(r for r in csv.DictReader(file) if r["finding"] == "unpublishedOrDeleted")

    assert main(["runs", "history", leak["id"], "--json"]) == 0

    history = json.loads(capsys.readouterr().out)
    assert [run["job"] for run in history["runs"]] == ["reconcile", "repair"]
    assert history["leaks"][0]["first_run_with_leak"] == reconcile.path.name
    StubJob.run()
    assert f"{reconcile.path.name}/report.html" in Path("runs/index.html").read_text()


def test_attach_to_released_run_replaces_nothing_and_adds_no_manifest(reconcile):
    original_files = read_files(reconcile)
    shutil.copy(reconcile.get_notebook_file("reconcile"), "out.ipynb")

    assert main(["runs", "attach", "out.ipynb"]) == 0

    files = read_files(reconcile)
    assert original_files.items() < files.items()
    assert files.keys() - original_files.keys() == {
        "reconcile.attached.ipynb",
        "report.attached.html",
    }
