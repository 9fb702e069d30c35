import json

import opslib
from opslib.cli import main
from opslib.runs.tables import FindingRow, PushRow, append_push
from tests.support.stored_runs import SYSTEMS, create_stored_run

RECORD_ID = "5faf0000000000000000000b"
LEAK = FindingRow(RECORD_ID, "documents", "unpublishedOrDeleted", "Site plan", is_leak=True)


def read_history(capsys, record_id=RECORD_ID):
    capsys.readouterr()
    assert main(["runs", "history", record_id, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def create_run(hours_ago, *rows, **fields):
    return create_stored_run(hours_ago=hours_ago, lines=rows, **fields)[0].path.name


def test_history_of_leak_names_last_reconcile_that_compared_it(capsys):
    create_run(11, LEAK)
    create_run(10)
    expected_run = create_run(9)
    create_run(8, coverage={"documents": "skipped"})
    create_run(7, coverage={"documents": "incomplete"}, status="failed")
    create_run(6, parameters={"project": "12"})
    create_run(5, environment=SYSTEMS | {"mirror": "sqlite:////another.db"})
    first_run, last_run = create_run(4, LEAK), create_run(3, LEAK)
    create_run(2)

    assert read_history(capsys)["leaks"] == [
        {
            "last_run_without_leak": expected_run,
            "first_run_with_leak": first_run,
            "last_run_with_leak": last_run,
        }
    ]


def test_history_with_corrupt_findings_does_not_count_run_as_clean(capsys):
    corrupt, _ = create_stored_run(hours_ago=2)
    corrupt.findings_file.write_text("")
    create_run(1, LEAK)

    history = read_history(capsys)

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
