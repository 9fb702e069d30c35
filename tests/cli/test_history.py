import json
import shutil

import pytest

import opslib
from opslib.cli import main
from opslib.runs.tables import DiffRow, FindingRow, PushRow, append_push, write_csv
from tests.support.stored_runs import SYSTEMS, create_stored_run

RECORD_ID = "5faf0000000000000000000b"
LEAK = FindingRow(RECORD_ID, "documents", "unpublishedOrDeleted", "Site plan", is_leak=True)


def read_history(capsys, record_id=RECORD_ID, *, exit_code=0):
    capsys.readouterr()
    assert main(["runs", "history", record_id, "--json"]) == exit_code
    return json.loads(capsys.readouterr().out)


def create_run(hours_ago, *rows, **fields):
    return create_stored_run(hours_ago=hours_ago, lines=rows, **fields)[0].path.name


def test_history_of_leak_names_last_reconcile_that_compared_it(capsys, monkeypatch):
    monkeypatch.setenv("COSMOS_ENDPOINT", SYSTEMS["mirror"])
    earlier_leak_run, earlier_ending_run = create_run(11, LEAK), create_run(10)
    expected_run = create_run(9)
    create_run(8, coverage={"documents": "skipped"})
    create_run(7, coverage={"documents": "incomplete"}, status="failed")
    create_run(6, parameters={"project": "12"})
    create_run(5, environment=SYSTEMS | {"mirror": "sqlite:////another.db"})
    first_run, last_run = create_run(4, LEAK), create_run(3, LEAK)
    ending_run = create_run(2)

    leaks = read_history(capsys)["leaks"]

    keys = ("last_run_without_leak", "first_run_with_leak", "last_run_with_leak", "ending_run")
    assert [[leak[key] for key in keys] for leak in leaks] == [
        [None, earlier_leak_run, earlier_leak_run, earlier_ending_run],
        [expected_run, first_run, last_run, ending_run],
    ]
    assert [leaks[1]["shortest_seconds"], leaks[1]["longest_seconds"]] == pytest.approx(
        [3600, 7 * 3600], rel=0.05
    )
    assert main(["runs", "history", RECORD_ID]) == 0
    text = capsys.readouterr().out
    assert "Leak 1 of 2: at least 0 seconds, with no upper bound.\n" in text
    assert "Leak 2 of 2: at least 1 hour" in text
    assert "at most 7 hours" in text


def test_history_of_two_mirrors_without_endpoint_exits_2(capsys):
    create_run(2, LEAK)
    create_run(1, LEAK, environment={"mirror": "sqlite:////another.db"})

    assert main(["runs", "history", RECORD_ID]) == 2
    assert f"sqlite:////another.db and {SYSTEMS['mirror']}" in capsys.readouterr().err


def test_history_with_truncated_result_and_deleted_run_names_both(capsys):
    truncated, deleted = create_stored_run()[0], create_stored_run()[0]
    create_run(0.5, related_runs={"previous": deleted.path.name})
    truncated.result_file.write_text("{")
    shutil.rmtree(deleted.path)

    history = read_history(capsys, exit_code=1)

    assert history["unreadable_runs"] == [truncated.path.name]
    assert history["missing_runs"] == [deleted.path.name]
    assert main(["runs", "history", RECORD_ID]) == 1
    text = capsys.readouterr().out
    assert truncated.path.name in text
    assert deleted.path.name in text


def test_history_of_undo_labels_values_current_and_restored(capsys):
    row = FindingRow(RECORD_ID, "documents", "undo", action="done: restore")
    directory, _ = create_stored_run(job="undo", lines=[row])
    diff = DiffRow("documents", RECORD_ID, "read", eagle="public", demi="staff")
    write_csv(directory.diffs_file, DiffRow._fields, [diff])

    assert main(["runs", "history", RECORD_ID]) == 0
    assert capsys.readouterr().out.endswith("    read: current staff, restored public\n")


def test_history_with_corrupt_findings_does_not_count_run_as_clean(capsys):
    corrupt, _ = create_stored_run(hours_ago=2)
    corrupt.findings_file.write_text("")
    create_run(1, LEAK)

    history = read_history(capsys, exit_code=1)

    assert history["unreadable_runs"] == [corrupt.path.name]
    assert history["leaks"][0]["last_run_without_leak"] is None


def test_history_ignores_id_in_other_columns(capsys):
    create_run(1, FindingRow("1", "comments", "eagleOnly", f"\n{RECORD_ID},", parent_id=RECORD_ID))

    assert read_history(capsys)["runs"] == []


def test_history_lists_pushes(capsys):
    directory, _ = create_stored_run(job="repush", parameters={"live": True})
    for status in ("failed", "accepted"):
        append_push(directory, PushRow(RECORD_ID, "documents", status, "2026-01-01T00:00:00Z"))

    [run] = read_history(capsys)["runs"]

    assert [row["action"] for row in run["findings"]] == [
        "sent (failed)",
        "done: pushed (accepted)",
    ]


def test_history_of_many_runs_fits_4_kb_and_ends_with_latest(capsys):
    for hours_ago in range(60, 0, -1):
        latest_run = create_run(hours_ago, LEAK._replace(detail=f"{hours_ago} " + "é" * 200))
        if hours_ago % 10 == 0:
            create_run(hours_ago - 0.5)

    assert main(["runs", "history", RECORD_ID]) == 0

    text = capsys.readouterr().out
    assert len(text.encode()) < 4000
    assert f"\n{latest_run} (" in text


def test_history_without_settings_lists_found_and_written_values(environment, monkeypatch, capsys):
    record = environment.list_published("Organization")[0]
    environment.edit_row("lists", record["_id"], city="Atlin")
    environment.eagle.update_record(record["_id"], city="Nelson")
    opslib.Reconcile.run(only="organizations")
    opslib.Repair.run(only="organizations", live=True)
    monkeypatch.delenv("EAGLE_API_BASE")
    monkeypatch.delenv("COSMOS_ENDPOINT")

    runs = read_history(capsys, record["_id"])["runs"]

    assert [(run["job"], run["live"]) for run in runs] == [("reconcile", False), ("repair", True)]
    assert runs[1]["findings"][0]["action"].startswith("done:")
    for run in runs:
        assert ("city", "Nelson", "Atlin") in [
            (diff["field"], diff["eagle"], diff["demi"]) for diff in run["diffs"]
        ]
