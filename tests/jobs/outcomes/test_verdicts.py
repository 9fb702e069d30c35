"""A verdict, its next steps and its alert describe the mirror as the run left it."""

import errno
import json
import os
import re
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from opslib import Backfill, Doctor, OpsError, Reconcile, Repair, Undo
from opslib.sandbox.wsgi_server import serve_app
from tests.support.clock import FakeClock
from tests.support.environment import PRIVATE, get_drift
from tests.support.in_process import run_cli_in_process
from tests.support.outcome_oracle import find_written_records
from tests.support.run_output import RunOutput, list_next_commands, run_command
from tests.support.scenarios import add_owned_copy
from tests.support.small_corpus import create_small_environment
from tests.support.write_faults import FaultyStore, WriteFault


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment)


def withdraw_record(environment, schema):
    """Unpublish a record in Eagle, lose its push, and return its id."""
    record = environment.list_published(schema)[-1]
    environment.eagle.update_record(record["_id"], read=PRIVATE)
    return record["_id"]


def rename_organization(environment):
    record_id = environment.list_published("Organization")[0]["_id"]
    environment.eagle.update_record(record_id, city="Smithers")


def run_until_failure(job, environment, fault, **parameters):
    run = job.start(store=FaultyStore(environment.store, fault), live=True, **parameters)
    with pytest.raises(OpsError, match="Injected failure"):
        run.run_remaining_steps()
    return RunOutput(run.folder.path)


@pytest.mark.parametrize("job", [Backfill, Repair, Undo])
def test_job_failed_at_fourth_write_records_three_and_repeats_command(environment, job):
    for record in environment.list_published("Comment"):
        environment.remove_row("comments", record["_id"])
    parameters = {"run_id": Repair.run(live=True).result.run} if job is Undo else {}
    before = environment.take_snapshot()

    run = run_until_failure(job, environment, WriteFault("outage", 3), **parameters)

    assert len(find_written_records(before, environment.take_snapshot())) == 3
    assert (run.result["exit_code"], run.result["counts"]["comments"]["written"]) == (1, 3)
    assert sum(row["action"].startswith("done:") for row in run.read_csv("findings.csv")) == 3
    assert (run.path / "diffs.csv").is_file()
    commands = [step["command"] or "" for step in run.result["next_steps"]]
    assert commands[0] == " ".join(["opslib", job.name, *parameters.values(), "--live"])
    assert not any(run.name in command for command in commands if " undo " in command)


def test_repair_with_lost_response_does_not_say_that_mirror_refused_write(environment):
    comment_id = withdraw_record(environment, "Comment")

    fault = WriteFault("response lost", 0)
    run = run_until_failure(Repair, environment, fault, hide_unpublished=True)

    assert "public" not in environment.get_row("comments", comment_id)["read"]
    assert f"Not confirmed as written: {comment_id}." in run.verdict
    assert [step["what"] for step in run.result["next_steps"] if "refused" in step["what"]] == []


def test_backfill_failed_during_move_counts_record_as_its_verdict_does(environment):
    period_id = environment.list_published("CommentPeriod")[-1]["_id"]
    stored_id = environment.get_row("commentPeriods", period_id)["projectId"]
    projects = environment.list_rows("projects", isPublished=True)
    project = next(row for row in projects if row["id"] != stored_id and row["eagleId"])
    environment.eagle.update_record(period_id, project=project["eagleId"])

    run = run_until_failure(Backfill, environment, WriteFault("outage", 1))

    assert len(environment.store.get_rows("commentPeriods", [period_id])) == 2
    assert "Wrote 1 comment period." in run.verdict
    counters = run.result["counts"]["commentPeriods"]
    assert counters["written"] + counters.get("cascaded", 0) == 1


def test_repair_failed_after_narrowing_owned_copy_counts_no_leak(environment):
    document_id = environment.get_document()["_id"]
    project_id = environment.list_rows("projects", isPublished=False)[0]["id"]
    add_owned_copy(environment, "documents", document_id, id="engage-7", projectId=project_id)

    run = run_until_failure(Repair, environment, WriteFault("outage", 1))

    assert environment.get_row("documents", "engage-7")["read"] == ["staff"]
    assert "public" in environment.get_row("documents", document_id)["read"]  # as Eagle has it
    assert run.result["leaks"] == 0


def test_repair_of_plan_with_unplanned_leak_exits_3_with_reason_and_author(
    environment, monkeypatch
):
    comment_id = withdraw_record(environment, "Comment")
    rename_organization(environment)
    monkeypatch.setenv("OPSLIB_OPERATOR", "planner")
    plan = run_command("repair", "--reason", "INC-7")
    monkeypatch.setenv("OPSLIB_OPERATOR", "approver")

    run = run_command("repair", "--plan", plan.name, "--live")

    result = run.result
    assert (run.process.returncode, result["leaks"], result["leak_ids"]) == (3, 1, [comment_id])
    assert run.verdict.startswith("The mirror still has 1 leak. Repaired 1 organization.")
    assert (result["parameters"]["reason"], result["parameters"]["planned_by"]) == (
        "INC-7",
        "planner",
    )
    assert result["operator"] == "approver"
    index = Path("runs/index.html").read_text()
    [row] = [row for row in index.split("<tr>") if f'"ops-token">{run.name}<' in row]
    assert '<td data-label="drift" class="ops-n">1</td>' in row


def test_backfill_that_sees_leak_exits_3_and_alerts(environment, webhook_posts):
    comment_id = withdraw_record(environment, "Comment")

    run = run_command("backfill", "--live")

    assert (run.process.returncode, run.result["leaks"]) == (3, 1)
    [alert] = webhook_posts
    assert alert.startswith(f"LEAK: the public can read 1 record that it should not: {comment_id}.")


@pytest.mark.parametrize("job", ["reconcile", "repair"])
def test_from_run_of_failed_reconcile_exits_2(environment, monkeypatch, job):
    with monkeypatch.context() as patch:
        patch.setenv("EAGLE_API_BASE", os.environ["EAGLE_API_BASE"] + "/unknown")
        failed = run_command("reconcile")
    assert failed.result["status"] == "failed"

    process = run_cli_in_process(job, "--from-run", failed.name)

    assert process.returncode == 2
    assert "No drift" not in process.stdout


def test_reconcile_with_replaced_file_reports_leak(environment, webhook_posts):
    document_id = environment.get_document()["_id"]
    environment.eagle.update_record(document_id, internalURL="redacted/copy.pdf")

    run = run_command("reconcile")

    assert (run.result["leaks"], run.result["leak_ids"]) == (1, [document_id])
    assert "1 leak among them" in run.verdict
    [alert] = webhook_posts
    assert alert.startswith(f"NEW LEAK in 1 record: {document_id}.")


@pytest.mark.parametrize(
    ("schema", "field"), [("Document", "displayName"), ("RecentActivity", "content")]
)
def test_reconcile_with_removed_words_reports_possible_redaction(
    environment, webhook_posts, schema, field
):
    record_id = environment.list_published(schema)[0]["_id"]
    environment.push_record(record_id, seconds_ago=600, **{field: "Letter from Jane Roe on noise"})
    environment.eagle.update_record(record_id, **{field: "Letter on noise"})

    run = run_command("reconcile")

    assert (run.process.returncode, run.result["possible_redactions"]) == (3, 1)
    assert "removed from 1 record, which may be a redaction" in run.verdict
    [alert] = webhook_posts
    assert alert.startswith("Possible redaction: the public can read removed text in 1 record.")


def change_mirrored_project_text(environment, field, **row_fields):
    """Let a project's row show its pushed `field`, change that in Eagle, and return the id."""
    project_id = environment.list_published("Project")[0]["_id"]
    row = environment.get_project_row(project_id)
    sources = row["sources"] | {"eagle": row["sources"]["eagle"] | {field: "Old text"}}
    environment.edit_row(
        "projects", row["id"], sources=sources, **{field: "Old text"}, **row_fields
    )
    environment.eagle.update_record(project_id, **{field: "Old text, amended"})
    return project_id


@pytest.mark.parametrize("field", ["name", "description"])
def test_reconcile_with_changed_project_text_reports_stale_content(environment, field):
    project_id = change_mirrored_project_text(environment, field)

    run = Reconcile.run()

    assert get_drift(run) == {("projects", "staleContent", project_id)}
    commands = [step.command for step in run.result.next_steps]
    assert commands == [f"opslib repush --from-run {run.result.run}"]


def test_reconcile_with_changed_text_of_owned_project_reports_no_drift(environment):
    change_mirrored_project_text(environment, "name", demiOwnedAt="2026-12-01T00:00:00.000Z")

    assert Reconcile.run().result.drift == 0


@pytest.mark.full_report
def test_default_reconcile_with_leaking_comment_names_comments_as_not_compared(environment):
    withdraw_record(environment, "Comment")

    run = Reconcile.start()
    leaks_text = repr(run.survey().leaks)
    run.run_remaining_steps()

    assert (run.result.exit_code, run.result.coverage["comments"]) == (0, "skipped")
    assert "comments" in run.result.verdict.lower()
    assert re.search(
        r"No leak was found in \d+ compared records\. Not compared: comments\.", leaks_text
    )
    assert "Not compared: comments." in run.folder.report_file.read_text()


def test_reconcile_after_one_leak_replaces_another_reports_new_and_resolved(
    environment, webhook_posts
):
    rename_organization(environment)
    fixed_id = withdraw_record(environment, "Document")
    run_command("reconcile")
    environment.push_record(fixed_id, seconds_ago=600)
    new_id = withdraw_record(environment, "Document")

    run = run_command("reconcile")

    expected = {"new": 1, "open": 1, "resolved": 1, "new_leaks": 1, "new_leak_ids": [new_id]}
    assert run.result["changes"] == expected
    assert "1 new, 1 still open, 1 resolved" in run.process.stdout
    assert "1 new, 1 still open, 1 resolved" in webhook_posts[1]
    assert webhook_posts[1].startswith(f"NEW LEAK in 1 record: {new_id}.")
    assert fixed_id not in webhook_posts[1]


def test_alert_with_seven_new_leaks_lists_five_ids(environment, webhook_posts):
    run_command("reconcile", "--comments")
    comment_ids = [withdraw_record(environment, "Comment") for _ in range(7)]

    run_command("reconcile", "--comments")

    [alert] = webhook_posts
    assert re.match(r"NEW LEAK in 7 records: [0-9a-f, ]+ and 2 more\.", alert)
    assert sum(comment_id in alert for comment_id in comment_ids) == 5


@pytest.mark.parametrize(("throttled_count", "expected_delays"), [(1, [7]), (9, [7, 7])])
def test_alert_throttled_by_webhook_is_retried_after_delay(
    monkeypatch, throttled_count, expected_delays
):
    posts, delays = [], []

    def handle_request(environ, start_response):
        posts.append(json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))))
        is_throttled = len(posts) <= throttled_count
        start_response("429 Too Many" if is_throttled else "200 OK", [("Retry-After", "7")])
        return [b""]

    monkeypatch.setattr("opslib.runs.alerts.time", SimpleNamespace(sleep=delays.append))
    with serve_app(handle_request) as url:
        monkeypatch.setenv("OPSLIB_ALERT_WEBHOOK", url)
        run = run_command("reconcile")  # it fails, because it has no settings

    assert delays == expected_delays
    assert posts == [posts[0]] * (len(expected_delays) + 1)
    assert run.name in posts[0]["text"]


@pytest.mark.parametrize("function", ["write_report", "write_manifest"])
def test_reconcile_with_disk_full_after_result_is_failed_and_fails_check(
    environment, monkeypatch, function
):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(f"opslib.report.record.{function}", raise_disk_full)

    run = run_command("reconcile")

    assert (run.process.returncode, run.result["exit_code"], run.result["status"]) == (
        1,
        1,
        "failed",
    )
    assert run_cli_in_process("runs", "check", "--max-age", "1d").returncode == 1
    assert '<span class="badge failed">Failed</span>' in Path("runs/index.html").read_text()
    pages = [run.path / "reconcile.ipynb", run.path / "report.html"]
    assert [p.name for p in pages if p.exists() and "Clean: reconcile" in p.read_text()] == []


@pytest.mark.full_report
def test_successful_repair_uses_past_tense_and_has_no_next_step(environment):
    withdraw_record(environment, "Document")

    run = run_command("repair", "--live", "--hide-unpublished")

    stdout = run.process.stdout
    assert stdout.startswith("Repaired 1 document. That hid 1 record from the public.")
    assert stdout.splitlines()[1].startswith("Fixed: document ")
    assert not re.search("Cause:|would |Next:", stdout)
    assert run.result["next_steps"] == []
    assert "would hide" not in run.read_text("report.html")


def test_partly_fixed_cause_counts_only_remaining_records(environment):
    for _ in range(3):
        withdraw_record(environment, "Comment")

    run = run_until_failure(Repair, environment, WriteFault("outage", 1), hide_unpublished=True)

    [cause], [fixed_cause] = run.result["causes"], run.result["fixed_causes"]
    assert cause.startswith("Leaked: 2 comments")
    assert cause.endswith("exposing 2 records.")
    assert fixed_cause.endswith("(leaked), which exposed 1 record.")


def test_hidden_document_with_stale_chunks_is_not_described_as_leaked(environment):
    withdraw_record(environment, "Document")

    run = run_until_failure(Repair, environment, WriteFault("outage", 1), hide_unpublished=True)

    [cause], [fixed_cause] = run.result["causes"], run.result["fixed_causes"]
    assert cause.startswith("Search chunks stale: document ")
    assert fixed_cause.endswith("(leaked), which exposed 1 record.")


def test_next_steps_are_live_only_with_plan(environment):
    withdraw_record(environment, "Document")
    change_mirrored_project_text(environment, "name")

    reconcile = run_command("reconcile")
    commands = list_next_commands(reconcile.process.stdout)
    plan = run_command(*commands[0])

    assert [arguments[0] for arguments in commands] == ["repair", "repush"]
    assert "--live" not in reconcile.process.stdout
    live_lines = [line.strip() for line in plan.process.stdout.splitlines() if "--live" in line]
    assert live_lines == [f"opslib repair --plan {plan.name} --live"]


def test_doctor_without_pushed_row_says_no_rule_was_tested(environment):
    for (container, _, row_id), row in environment.take_snapshot().items():
        if "eaglePushedAt" in row:
            environment.edit_row(container, row_id, eaglePushedAt=1000)

    verdict = Doctor.run().result.verdict

    assert "No rule was tested" in verdict
    assert "Nothing is wrong" not in verdict


def test_doctor_with_refused_connection_lists_marked_problem_first(environment, monkeypatch):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        port = unlistening_socket.getsockname()[1]
        monkeypatch.setenv("EAGLE_API_BASE", f"http://127.0.0.1:{port}/api/public")
        run = Doctor.start(clock=FakeClock())
        run.check_settings()
        [table] = run.check_eagle().tables.values()
        with pytest.raises(OpsError, match="Problems with: "):
            run.run_remaining_steps()

    assert table["result"].iloc[0] == "✗ PROBLEM"
    assert "ok" not in set(table["result"])
    assert run.result.summary[1].startswith("[doctor] problem: ")


def test_investigate_without_match_posts_no_alert(environment, webhook_posts):
    run = run_command("investigate", "f" * 24)

    assert (run.process.returncode, webhook_posts) == (2, [])


def test_undo_without_run_lists_runs_and_starts_none(environment, webhook_posts):
    rename_organization(environment)
    repair = run_command("repair", "--live")

    process = run_cli_in_process("undo")

    assert (process.returncode, webhook_posts) == (0, [])
    assert repair.name in process.stdout
    assert [path.name for path in Path("runs").glob("*/")] == [repair.name]
