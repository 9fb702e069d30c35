"""The jobs against a mirror of the newest DEMI, end to end through the Cosmos SDK."""

import pytest

from opslib import Backfill, Reconcile, Repair
from opslib.model.rows import strip_system_fields
from opslib.rules.mappings import ADDED_FIELDS
from opslib.sandbox.owned_rows import (
    ENGAGE_PERIOD_ID,
    ENGAGE_URL,
    NATIVE_PROJECT_ID,
    add_owned_rows,
)
from opslib.sandbox.seed import build_mirror_rows, load_rows
from tests.support.environment import PRIVATE, get_drift, get_findings
from tests.support.small_corpus import TINY, create_small_environment

EAGLE_PUBLIC = ["public", "staff", "sysadmin"]
CHILD_CONTAINERS = ("documents", "commentPeriods", "comments", "updates")
NEW_ID = "65ab0000cd00000000000001"


@pytest.fixture
def environment(create_environment):
    environment = create_small_environment(create_environment, "cosmos")
    add_owned_rows(environment.store)
    return environment


@pytest.fixture
def project(environment):
    """The row of the project that has children from DEMI and ENGAGE."""
    return environment.get_row("projects", "1")


def list_children(environment, project, *, owned):
    return [
        strip_system_fields(row)
        for container in CHILD_CONTAINERS
        for row in sorted(environment.list_rows(container), key=lambda row: row["id"])
        if row["projectId"] in (project["id"], project["eagleId"])
        and (row.get("sourceSystem") in ("demi", "engage")) is owned
    ]


def assert_converged(environment):
    snapshot = environment.take_snapshot()
    assert get_drift(Reconcile.run(comments=True)) == set()
    Repair.run(live=True, hide_unpublished=True)
    assert environment.take_snapshot() == snapshot


def test_repair_hidden_project_narrows_owned_children_only_in_access(environment, project):
    before = list_children(environment, project, owned=True)
    environment.eagle.update_record(project["eagleId"], read=PRIVATE)

    Repair.run(live=True, hide_unpublished=True)

    assert len(before) >= 6
    markers = {"opslibHidden", "parentFieldsPending", "parentFieldsPendingAt"}
    after = list_children(environment, project, owned=True)
    assert [{name: row[name] for name in row.keys() - markers} for row in after] == [
        row | {"read": ["staff"], "isPublished": False} for row in before
    ]
    assert environment.get_row("projects", "1")["cascadePendingAt"]
    assert_converged(environment)


def test_reconcile_owned_children_of_private_project_are_leaks(environment, project):
    environment.edit_row("projects", "1", read=["staff"], demiOwnedAt="2026-11-20T00:00:00.000Z")
    findings = Reconcile.run(comments=True).findings
    leak_ids = set(findings["id"][findings["is_leak"]])
    owned_keys = {r["eagleId"] or r["id"] for r in list_children(environment, project, owned=True)}
    assert owned_keys <= leak_ids


def test_repair_projects_that_demi_owns_are_held_and_not_written(environment):
    [taken_over] = [row for row in environment.list_rows("projects") if "demiOwnedAt" in row]
    deleted = environment.get_row("projects", "2")
    environment.eagle.update_record(taken_over["eagleId"], read=PRIVATE)
    environment.edit_row("projects", "2", isDeleted=True, read=["staff"])
    Repair.run(live=True)  # narrows the deleted project's children
    snapshot = environment.take_snapshot()

    run = Repair.run(live=True, hide_unpublished=True, allow_widen=True)

    assert (run.result.exit_code, environment.take_snapshot()) == (0, snapshot)
    assert {NATIVE_PROJECT_ID, taken_over["eagleId"], deleted["eagleId"]} <= {
        key for kind, finding, key in get_findings(run) if (kind, finding) == ("projects", "held")
    }
    assert {row["isPublished"] for row in list_children(environment, taken_over, owned=False)} == {
        True
    }
    assert {row["isPublished"] for row in list_children(environment, deleted, owned=False)} == {
        False
    }


def test_repair_published_update_without_acl_stays_public_after_push(environment, project):
    record = {"_id": NEW_ID, "_schemaName": "RecentActivity", "project": project["eagleId"]}
    environment.eagle.put_record(
        record
        | {"headline": "News", "status": "published", "publishDate": "2020-01-01T00:00:00.000Z"}
    )
    Repair.run(live=True)
    assert environment.get_row("updates", NEW_ID)["read"] == EAGLE_PUBLIC

    environment.push_record(NEW_ID, seconds_ago=600)

    assert environment.get_row("updates", NEW_ID)["read"] == EAGLE_PUBLIC
    assert_converged(environment)


@pytest.mark.parametrize("job", [Backfill, Repair])
def test_job_period_matching_unclaimed_engage_row_is_not_created(environment, project, job):
    template = environment.list_published("CommentPeriod")[0]
    environment.eagle.put_record(
        template | {"_id": NEW_ID, "project": project["eagleId"], "metURL": ENGAGE_URL}
    )

    run = job.run(live=True)

    assert environment.get_row("commentPeriods", NEW_ID) is None
    assert (run.result.exit_code, get_drift(run)) == (3, {("commentPeriods", "eagleOnly", NEW_ID)})
    assert any("opslib repush" in str(step.command) for step in run.result.next_steps)
    assert environment.push_record(NEW_ID, seconds_ago=600).body["id"] == ENGAGE_PERIOD_ID
    assert_converged(environment)


def test_repair_children_of_admin_only_project_do_not_admit_team(environment, project):
    environment.edit_row(
        "projects", "1", read=["sysadmin", "inspector"], levelHeldAt="2026-11-20T00:00:00.000Z"
    )
    environment.remove_row(
        "documents",
        environment.list_rows("documents", projectId="1", sourceSystem="eagle")[0]["id"],
    )

    Repair.run(live=True)

    rows = [
        row for owned in (True, False) for row in list_children(environment, project, owned=owned)
    ]
    # A legacy Update takes its parent's ACL unchanged, and is capped by the same rule.
    assert {tuple(row["read"]) for row in rows} - {("sysadmin", "inspector")} == {("sysadmin",)}
    assert_converged(environment)


def test_repair_created_rows_have_newest_fields_and_keep_stored_values(create_environment):
    environment = create_environment("cosmos", shape=TINY).seed_mirror("projects")
    update_id = environment.list_published("RecentActivity")[0]["_id"]
    notification_id = environment.list_published("ProjectNotification")[0]["_id"]
    environment.eagle.update_record(update_id, pinned=None)
    environment.eagle.update_record(notification_id, notificationReceivedDate=None)

    Repair.run(live=True)

    rows = {
        "vettingRoles": environment.list_rows("commentPeriods"),
        "valuedComponents": environment.list_rows("comments"),
        "companyLegal": environment.list_rows("lists", kind="Organization"),
        "complianceAndEnforcement": environment.list_rows("updates"),
        "uploadSha256": environment.list_rows("documents"),
    }
    assert all(field in kind_rows[0] for field, kind_rows in rows.items())
    assert sum(len(fields) for fields in ADDED_FIELDS.values()) == 46
    assert environment.get_row("updates", update_id)["pinned"] is False
    received_date = "2024-05-06T07:08:09.000Z"
    environment.edit_row("notifications", notification_id, notificationReceivedDate=received_date)
    environment.eagle.update_record(notification_id, name="Renamed")
    Repair.run(live=True)
    row = environment.get_row("notifications", notification_id)
    assert (row["name"], row["notificationReceivedDate"]) == ("Renamed", received_date)


def test_repair_mirror_without_newest_fields_writes_nothing(create_environment):
    environment = create_environment("cosmos", shape=TINY)
    load_rows(
        environment.store,
        (
            (kind.container, {f: v for f, v in row.items() if f not in ADDED_FIELDS.get(kind, ())})
            for kind, row in build_mirror_rows(environment.records)
        ),
    )
    assert_converged(environment)


def test_repair_republished_project_restores_hidden_rows_but_no_takedown(environment, project):
    takedown_id = environment.list_rows("documents", projectId="1", sourceSystem="eagle")[0]["id"]
    environment.edit_row("documents", takedown_id, read=["staff"])
    before = list_children(environment, project, owned=False)
    environment.eagle.update_record(project["eagleId"], read=PRIVATE)
    Repair.run(live=True, hide_unpublished=True)
    environment.eagle.update_record(project["eagleId"], read=EAGLE_PUBLIC)

    run = Repair.run(live=True)

    after = list_children(environment, project, owned=False)
    assert environment.get_row("projects", "1")["read"] == EAGLE_PUBLIC
    assert [row["read"] for row in after] == [row["read"] for row in before]
    assert not any("opslibHidden" in row for row in after)
    assert run.result.exit_code == 3
    assert get_drift(Reconcile.run(comments=True)) == {("documents", "aclMismatch", takedown_id)}
    environment.push_record(project["eagleId"], seconds_ago=600)
    assert all(row["isPublished"] for row in list_children(environment, project, owned=True))


def test_repair_upper_case_eagle_id_hides_nothing(environment, project):
    environment.edit_row("projects", "1", eagleId=project["eagleId"].upper())
    assert_converged(environment)


def test_repair_lone_surrogate_is_stored_and_hidden(environment):
    edited_id, leaking_id = (r["_id"] for r in environment.list_published("RecentActivity")[:2])
    environment.eagle.update_record(edited_id, headline="Cut \ud83c")
    environment.edit_row("updates", leaking_id, headline="Cut \ud83c")
    environment.eagle.delete_record(leaking_id)

    run = Repair.run(live=True, hide_unpublished=True)

    assert run.result.exit_code == 0
    assert environment.get_row("updates", edited_id)["headline"] == "Cut \ud83c"
    assert environment.get_row("updates", leaking_id)["read"] == ["staff"]
