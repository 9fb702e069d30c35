import json
import re
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from opslib.cli import main
from opslib.cli.runs import list_undoable_runs
from opslib.runs.result import NextStep
from tests.support.fake_webhook import serve_webhook
from tests.support.stored_runs import SYSTEMS, create_run_with_manifest, create_stored_run


@pytest.fixture(autouse=True)
def set_system_variables(isolate_environment, monkeypatch):
    """These commands only compare the addresses. They connect to neither."""
    monkeypatch.setenv("EAGLE_API_BASE", SYSTEMS["eagle"])
    monkeypatch.setenv("COSMOS_ENDPOINT", SYSTEMS["mirror"])


def run_list_command(capsys, *flags):
    assert main(["runs", *flags]) == 0
    return capsys.readouterr().out.splitlines()


def create_writing_run(hours_ago, *, undoes=None, parameters=(), **fields):
    directory, _ = create_stored_run(
        hours_ago=hours_ago,
        job="undo" if undoes else "repair",
        parameters={"live": True, **dict(parameters)},
        related_runs={"undoes": undoes} if undoes else {},
        **fields,
    )
    directory.journal_file.touch()
    return directory.path.name


def test_list_orders_newest_last_and_names_unreadable_runs(capsys):
    new, _ = create_stored_run(
        hours_ago=1, job="repair", status="attention", parameters={"live": True}
    )
    old, _ = create_stored_run(hours_ago=30)
    corrupt, _ = create_stored_run()
    corrupt.result_file.write_text("{")
    Path("runs/.gitkeep").touch()

    assert main(["runs"]) == 1

    output, error_text = capsys.readouterr()
    _, first, second, count = output.splitlines()
    assert corrupt.path.name in error_text
    assert first.split()[:3] == [old.path.name, "clean", "-"]
    assert second.split()[:3] == [new.path.name, "attention", "live"]
    assert count.startswith("2 of 2 runs")
    shutil.rmtree(corrupt.path)
    assert run_list_command(capsys, "--limit", "1")[1].startswith(new.path.name)
    assert run_list_command(capsys, "--job", "Reconcile")[1].startswith(old.path.name)


def test_list_of_many_runs_fits_4_kb(capsys):
    for hours in range(40):
        create_stored_run(
            hours_ago=hours,
            job="investigate",
            status="interrupted",
            operator="é" * 100,
            parameters={"live": False, "reason": "é" * 500},
            environment={"mirror": "https://demi-production-cosmos.example.org/demi"},
        )
    for path in Path("runs").glob("*/result.json"):
        path.write_text(path.read_text().replace("It ended", "Long words. " * 50))
    assert len("\n".join(run_list_command(capsys)).encode()) < 4000


def test_list_since_and_live_shows_every_match_with_audit_columns(capsys):
    create_writing_run(100)
    create_stored_run(job="repair", parameters={"live": False})
    names = [
        create_writing_run(hours_ago, operator="on-call", parameters={"reason": "OPS-1"})
        for hours_ago in range(20, 0, -1)
    ]
    since = (datetime.now(UTC) - timedelta(hours=50)).isoformat()

    _, *rows, _ = run_list_command(capsys, "--since", since, "--live")

    assert [row.split()[:6] for row in rows] == [
        [name, "clean", "live", "on-call", SYSTEMS["mirror"], "OPS-1"] for name in names
    ]
    assert main(["runs", "--since", "last week"]) == 2


@pytest.mark.parametrize(
    ("undo", "expected_status"),
    [
        ({}, "undone"),
        ({"status": "attention"}, "partly-undone"),
        ({"status": "interrupted"}, "partly-undone"),
        ({"parameters": {"id": ["102"]}}, "partly-undone"),
    ],
    ids=str,
)
def test_list_after_undo_marks_run(undo, expected_status, capsys):
    repair = create_writing_run(3)
    undo_name = create_writing_run(2, undoes=repair, **undo)

    assert run_list_command(capsys)[1].split()[:2] == [repair, expected_status]
    shown = json.loads(*run_list_command(capsys, "show", repair, "--json"))
    assert (shown["undone_by"], shown["is_undone"]) == ([undo_name], expected_status == "undone")


def test_list_undoable_runs_with_other_runs_lists_writers_of_mirror(capsys):
    repair = create_writing_run(6)
    undo = create_writing_run(5, undoes=repair)
    redo = create_writing_run(4, undoes=undo)
    create_stored_run(job="undo", parameters={"live": False}, related_runs={"undoes": repair})
    create_writing_run(2, environment={"mirror": "sqlite:////rehearsal.db"})

    assert list_undoable_runs() == 0

    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:-2]]
    assert rows == [[repair, "clean"], [undo, "undone"], [redo, "clean"]]


@pytest.mark.parametrize(
    "arguments", [[], ["verify"], ["history", "a" * 24], ["prune", "--older-than", "1d"]], ids=str
)
def test_runs_command_without_runs_directory_names_it_and_exits_2(arguments, capsys, tmp_path):
    assert main(["runs", *arguments]) == 2
    assert f"{tmp_path / 'runs'}: No such file" in capsys.readouterr().err


@pytest.mark.parametrize(("days", "expected_status"), [(6, "running"), (365, "killed")])
def test_list_unfinished_run_of_other_host_is_killed_when_old(days, expected_status, capsys):
    create_stored_run(hours_ago=24 * days, status="running", host="another-host")

    assert run_list_command(capsys)[1].split()[1] == expected_status


def test_list_shows_run_without_process_as_killed(capsys):
    with subprocess.Popen([sys.executable, "-c", ""]) as exited_process:
        pass
    create_stored_run(hours_ago=0.001, status="running", pid=exited_process.pid)
    create_stored_run(hours_ago=0, status="running")

    assert [line.split()[1] for line in run_list_command(capsys)[1:3]] == ["killed", "running"]


def test_list_without_runs_names_root(capsys, tmp_path):
    Path("runs").mkdir()
    assert run_list_command(capsys) == [f"No runs in {tmp_path / 'runs'}"]


@pytest.mark.parametrize("status", ["clean", "attention"])
def test_check_with_recent_full_reconcile_exits_0(status):
    create_stored_run(hours_ago=25, status=status)
    assert main(["runs", "check", "--max-age", "26h"]) == 0


@pytest.mark.parametrize(
    "run",
    [
        {"hours_ago": 27},
        {"hours_ago": -365 * 24},
        {"whole": False},
        {"environment": SYSTEMS | {"eagle": "http://127.0.0.1:2/api/public"}},
        {"status": "failed"},
        {"status": "interrupted"},
        {"status": "running"},
        {"job": "repair"},
        {"environment": SYSTEMS | {"mirror": "sqlite:////sandbox.db"}},
    ],
    ids=str,
)
def test_check_without_recent_full_reconcile_exits_1(run, capsys):
    create_stored_run(**run)

    assert main(["runs", "check", "--max-age", "26h"]) == 1
    assert "No full reconcile" in capsys.readouterr().err


def test_check_failure_posts_once(monkeypatch):
    with serve_webhook() as (url, texts):
        monkeypatch.setenv("OPSLIB_ALERT_WEBHOOK", url)
        assert main(["runs", "check"]) == 1
    assert ["No full reconcile" in text for text in texts] == [True]


@pytest.mark.parametrize(
    ("age", "code"),
    [("3h", 0), ("121m", 0), ("0.1d", 0), (" 3 H", 0), ("119m", 1), ("26", 2), ("0h", 2), ("", 2)],
)
def test_check_max_age_requires_unit(age, code):
    create_stored_run(hours_ago=2)
    assert main(["runs", "check", "--max-age", age]) == code


def test_check_names_kinds_that_were_not_compared(capsys):
    create_stored_run(hours_ago=48, coverage={"documents": "swept", "comments": "swept"})
    create_stored_run(coverage={"documents": "swept", "comments": "skipped"})

    assert main(["runs", "check"]) == 0
    assert "did not compare comments; the last that did ended 48.0 h" in capsys.readouterr().out


def test_list_shows_dry_run_status(capsys):
    create_stored_run(job="repair", parameters={"live": False}, drift=94)

    assert run_list_command(capsys)[1].split()[1] == "dry-run"


def test_list_as_json_prints_results(capsys):
    Path("runs").mkdir()
    assert run_list_command(capsys, "--json") == ["[]"]
    directory, _ = create_stored_run(status="attention", drift=7)

    [run] = json.loads(*run_list_command(capsys, "--json"))

    assert (run["directory"], run["exit_code"], run["drift"]) == (str(directory.path), 3, 7)


def test_show_of_large_result_fits_4_kb(capsys):
    directory = create_run_with_manifest(
        job="repair",
        operator="nightly",
        parameters={"live": True, "reason": "OPS-123 " + "é" * 490, "id": ["a" * 24] * 5000},
        summary=["é" * 300] * 50,
        next_steps=[NextStep(what="é" * 100, command="opslib repair")] * 50,
        child_runs=["é" * 40] * 100,
    )

    text = "\n".join(run_list_command(capsys, "show", directory.path.name))

    assert len(text.encode()) < 4000
    assert all(part in text for part in ("nightly", "OPS-123", "verified", SYSTEMS["mirror"]))
    assert text.endswith(str(directory.path))


def test_prune_deletes_only_with_live_and_retains_required_runs(capsys):
    def create_old_run(days=100, **fields):
        return create_stored_run(hours_ago=24 * days, **fields)[0].path

    expired = {
        create_old_run(101),
        create_old_run(job="repair"),
        create_old_run(job="repair", status="running", host="another-host"),
    }
    plan = create_old_run(job="repair")
    retained = {
        create_old_run(),
        create_old_run(job="repair").rename(Path("runs/incident").absolute()),
        create_old_run(89, job="repair", related_runs={"plan": plan.name}),
        plan,
    }
    Path("runs/pairings.json").write_text("{}")

    assert main(["runs", "prune", "--older-than", "90d"]) == 0
    assert set(plan.parent.glob("*/")) == expired | retained
    assert {path.name for path in expired} <= set(capsys.readouterr().out.splitlines())

    assert main(["runs", "prune", "--older-than", "90d", "--live"]) == 0
    assert set(plan.parent.glob("*/")) == retained
    assert Path("runs/pairings.json").exists()
    assert not any(path.name in Path("runs/index.html").read_text() for path in expired)


def test_prune_with_link_retains_target_and_what_it_requires(capsys):
    previous = create_stored_run(hours_ago=99, whole=False)[0].path.name
    source = create_writing_run(98)
    plan, _ = create_stored_run(hours_ago=97, job="repair", related_runs={"from_run": source})
    related_runs = {"plan": plan.path.name, "previous": previous}
    repair, _ = create_stored_run(hours_ago=96, job="repair", related_runs=related_runs)
    undo = create_writing_run(95, undoes=repair.path.name)
    running, _ = create_stored_run(hours_ago=94, status="running", host="another-host")
    Path("runs/INC-1").symlink_to(repair.path.name)
    expected_names = [source, plan.path.name, repair.path.name, undo, running.path.name]

    assert main(["runs", "prune", "--older-than", "1d", "--live"]) == 0

    capsys.readouterr()
    assert [line.split()[0] for line in run_list_command(capsys)[1:-1]] == expected_names
    assert main(["runs", "verify"]) == 0


def test_prune_with_zero_age_suggests_only_valid_ages(capsys):
    create_stored_run()
    assert main(["runs", "prune", "--older-than", "0h"]) == 2

    ages = re.findall(r"\b[1-9]\d*[a-z]\b", capsys.readouterr().err)

    assert {main(["runs", "prune", "--older-than", age]) for age in ages} == {0}


def test_check_accepts_reconcile_that_read_mongodb():
    create_stored_run(environment=SYSTEMS | {"eagle": "mongodb:epic/0123"})

    assert main(["runs", "check"]) == 0
