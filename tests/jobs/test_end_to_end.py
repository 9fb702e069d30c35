"""Through the command line, papermill and the real SDK."""

import json

from tests.support.environment import PRIVATE, PUBLIC, run_cli
from tests.support.in_process import run_cli_in_process


def parse_json_findings(stdout):
    return {
        (container, finding): ids
        for container, findings in json.loads(stdout).items()
        for finding, ids in findings.items()
        if ids
    }


def test_cli_backfill_then_reconcile_reports_each_injected_finding(create_environment):
    environment = create_environment("cosmos").seed_mirror("projects", "documents")
    first = run_cli("backfill", "--live")
    snapshot = environment.take_snapshot()
    second = run_cli_in_process("backfill", "--live", "--state", "fresh.json")
    clean = run_cli_in_process("reconcile", "--comments")

    assert (first.returncode, second.returncode, clean.returncode) == (0, 0, 0)
    assert "comments (this run): fetched=160 written=160 unchanged=0 " in first.stdout
    assert "comments (this run): fetched=160 written=0 unchanged=160 " in second.stdout
    assert environment.take_snapshot() == snapshot
    assert " parentFieldsPending=0 drift=0\n" in clean.stdout
    assert len(first.stdout + first.stderr) < 4096

    private_projects = environment.list_rows("projects", isPublished=False)
    track_only = min(
        (row for row in private_projects if not row["eagleId"]), key=lambda row: row["id"]
    )
    for row in private_projects:
        if row is not track_only:
            environment.remove_row("projects", row["id"])
    documents = [d["_id"] for d in environment.list_published("Document", documentSource="PROJECT")]
    missing, leak, hidden, held, misfiled, duplicated, pending = documents[:7]
    comment, stale = (
        environment.list_published("Comment")[0]["_id"],
        environment.list_published("List")[-1]["_id"],
    )
    other_project = environment.get_project_row(environment.list_published("Project")[-1]["_id"])[
        "id"
    ]
    orphan = environment.eagle.get_record(missing) | {
        "_id": "0123456789abcdef0123abcd",
        "project": "f" * 24,
    }
    environment.remove_row("documents", missing)
    environment.eagle.put_record(orphan)
    environment.eagle.update_record(leak, read=PRIVATE)
    environment.push_record(hidden, read=PRIVATE)
    environment.edit_row("documents", held, read=["staff"], levelHeldAt="2026-10-01")
    environment.edit_row("documents", misfiled, projectId=other_project)
    environment.add_row(
        "documents", environment.get_row("documents", duplicated) | {"projectId": other_project}
    )
    environment.edit_row("documents", pending, parentFieldsPending=True)
    environment.edit_row("comments", comment, read=PUBLIC, isPublished=False)
    environment.edit_row("lists", stale, listOrder=999)

    drifted = run_cli_in_process("reconcile", "--comments", "--json")
    assert drifted.returncode == 3
    assert parse_json_findings(drifted.stdout) == {
        ("projects", "trackOnly"): [track_only["id"]],
        ("documents", "eagleOnly"): [missing],
        ("documents", "unresolvedParent"): [orphan["_id"]],
        ("documents", "unpublishedOrDeleted"): [leak],
        ("documents", "hidden"): [hidden],
        ("documents", "held"): [held],
        ("documents", "misfiledParent"): [misfiled],
        ("documents", "duplicate"): [duplicated],
        ("documents", "parentFieldsPending"): [pending],
        ("comments", "aclMismatch"): [comment],
        ("lists", "staleContent"): [stale],
    }
    assert " parentFieldsPending=1 drift=6\n" in drifted.stderr

    assert run_cli_in_process("repair", "--live", "--hide-unpublished").returncode == 0
    assert run_cli_in_process("reconcile", "--comments").returncode == 0
