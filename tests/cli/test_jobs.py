"""The real jobs, through the command and through plain papermill."""

import json
import os
import re
from pathlib import Path

import flask
import pytest
from papermill import PapermillExecutionError, execute_notebook

from opslib.cli import main
from opslib.cli.jobs import JOBS
from opslib.runs.directory import RunDirectory
from tests.support.environment import PRIVATE
from tests.support.fake_webhook import serve_webhook
from tests.support.processes import OPSLIB, get_only_run, run_command


def test_job_without_settings_exits_2_and_names_them(capsys):
    assert main(["reconcile"]) == 2

    out = capsys.readouterr().out
    assert "EAGLE_API_BASE is not set" in out
    assert "COSMOS_ENDPOINT is not set" in out
    assert "EAGLE_API_BASE is not set" in (get_only_run() / "report.html").read_text()


def test_reconcile_with_drift_prints_under_4_kb_and_posts_once(environment, monkeypatch):
    environment.inject_id_collision()
    with serve_webhook() as (url, posts):
        monkeypatch.setenv("OPSLIB_ALERT_WEBHOOK", url)
        process = run_command(OPSLIB, "reconcile", "--comments")

    # The notification's 5 documents, its period and that period's 88 comments.
    assert process.returncode == 3
    assert process.stdout.startswith("Drift in 94 of 301 records, none of them a leak.")
    assert re.search(r"\n\[reconcile\] projects: .* drift=94\n", process.stdout)
    assert process.stdout.endswith(f"\n{get_only_run()}\n")
    assert all(line.startswith("[reconcile] ") for line in process.stderr.splitlines())
    systems = {line.split()[-1] for line in process.stderr.splitlines()[:2]}
    assert systems == {os.environ["EAGLE_API_BASE"], os.environ["COSMOS_ENDPOINT"]}
    assert len((process.stdout + process.stderr).encode()) < 4000
    assert ["drift=94" in text for text in posts] == [True]
    assert main(["runs", "check"]) == 0


def test_scoped_reconcile_does_not_satisfy_check(environment):
    assert main(["reconcile", "--only", "lists"]) == 0
    assert main(["runs", "check"]) == 1


def test_reconcile_json_prints_only_json(environment, capsys):
    missing_id, unpublished_id = (
        record["_id"] for record in environment.list_published("Document")[-2:]
    )
    environment.remove_row("documents", missing_id)
    environment.eagle.update_record(unpublished_id, read=PRIVATE)

    assert main(["reconcile", "--json"]) == 3

    out, err = capsys.readouterr()
    findings = json.loads(out)
    assert {name: ids for name, ids in findings["documents"].items() if ids} == {
        "eagleOnly": [missing_id],
        "unpublishedOrDeleted": [unpublished_id],
    }
    assert findings["updates"]["eagleOnly"] == []
    assert "comments" not in findings
    assert " drift=2\n" in err


def test_reconcile_json_marks_incomplete_kinds(create_environment, capsys):
    def reject_organizations():
        if flask.request.args.get("dataset") == "Organization":
            flask.abort(404)

    create_environment(prepare=lambda app: app.before_request(reject_organizations)).seed_mirror()

    assert main(["reconcile", "--json"]) == 1

    out, err = capsys.readouterr()
    assert json.loads(out)["lists"] == {"incomplete": ["organizations"]}
    assert " lists: incomplete " in err
    assert " drift=incomplete\n" in err


def test_papermill_with_misspelt_parameter_stops_before_any_request(create_environment):
    environment = create_environment().seed_mirror("projects")
    snapshot = environment.take_snapshot()
    main(["notebooks", "."])

    with pytest.raises(PapermillExecutionError) as raised:
        execute_notebook("backfill.ipynb", "out.ipynb", {"live": True, "olny": "lists"})

    assert 'Unknown parameter "olny"' in str(raised.value)
    assert 'Did you mean "only"?' in str(raised.value)
    assert (environment.requests, environment.take_snapshot()) == ([], snapshot)
    assert RunDirectory(get_only_run()).read_result().exit_code == 2


def test_notebooks_keeps_edited_copy_unless_replace(capsys):
    assert main(["notebooks", "my/notebooks"]) == 0
    edited = Path("my/notebooks/repair.ipynb")
    edited.write_text("my notes")

    assert main(["notebooks", "my/notebooks"]) == 0

    assert {path.stem for path in edited.parent.iterdir()} == {
        "takedown",
        *(job.name for job in JOBS),
    }
    assert edited.read_text() == "my notes"
    assert "repair.ipynb: kept" in capsys.readouterr().out

    assert main(["notebooks", "my/notebooks", "--replace"]) == 0

    assert json.loads(edited.read_text())["cells"]
    assert [path.read_text() for path in edited.parent.glob("*.backup-*")] == ["my notes"]
