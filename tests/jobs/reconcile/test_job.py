import re

import pytest
from flask import abort, request

from opslib import Reconcile, UsageError
from opslib.model.values import ABSENT
from tests.support.environment import (
    PRIVATE,
    PUBLIC,
    get_commands,
    get_drift,
    get_findings,
    run_expecting_failure,
)

COMMON_COUNTERS = "unpublishedOrDeleted=0 eagleOnly=0 aclMismatch=0"
CHILD_COUNTERS = "staleContent=0 misfiledParent=0 duplicate=0"


def matches_alert_query(line):
    """Whether DEMI's alert query fires on a line."""
    counts = (re.search(f"{name}=([0-9]+)", line) for name in ("drift", "parentFieldsPending"))
    return "[reconcile] projects" in line and any(int(match[1]) for match in counts if match)


def test_reconcile_of_clean_mirror_prints_alert_line_and_writes_nothing(environment):
    before = environment.take_snapshot()
    run = Reconcile.run()

    assert run.result.summary == [
        f"[reconcile] projects: {COMMON_COUNTERS} "
        "documents: unpublishedOrDeleted=0 eagleOnly=0 unresolvedParent=0 aclMismatch=0 "
        f"{CHILD_COUNTERS} commentPeriods: {COMMON_COUNTERS} {CHILD_COUNTERS} "
        f"lists: {COMMON_COUNTERS} staleContent=0 notifications: {COMMON_COUNTERS} staleContent=0 "
        f"updates: {COMMON_COUNTERS} staleContent=0 "
        "users: skipped groups: skipped inspections: skipped inspectionElements: skipped "
        "inspectionItems: skipped comments: skipped engageOrphans: skipped "
        "parentFieldsPending=0 drift=0"
    ]
    assert (run.result.exit_code, get_commands(run)) == (0, [])
    assert environment.take_snapshot() == before
    assert not any("/comment?" in path for path in environment.requests)


def test_row_with_several_findings_counts_once(environment):
    document = environment.get_document()["_id"]
    environment.edit_row("documents", document, displayName="Old", projectId="no-such-project")
    run = Reconcile.run()

    assert get_drift(run) == {
        ("documents", f, document) for f in ("misfiledParent", "staleContent")
    }
    assert run.result.summary[0].endswith(" drift=1")
    assert matches_alert_query(run.result.summary[0])


def test_pending_chunks_are_not_drift_but_trigger_alert(environment):
    environment.edit_row("documents", environment.get_document()["_id"], parentFieldsPending=True)
    result = Reconcile.run().result

    assert result.summary[0].endswith("parentFieldsPending=1 drift=0")
    assert (result.exit_code, matches_alert_query(result.summary[0])) == (3, True)


def test_partial_run_does_not_print_alert_line(environment):
    environment.eagle.delete_record(environment.list_published("Project")[-1]["_id"])
    result = Reconcile.run(only="projects").result

    assert (result.exit_code, result.whole) == (3, False)
    assert "unpublishedOrDeleted=1" in result.summary[0]
    assert not matches_alert_query(result.summary[0])


@pytest.mark.parametrize("api_version", ["january", "december"])
def test_public_descendants_of_unpublished_project_are_leaks(create_environment, api_version):
    environment = create_environment(api_version=api_version).seed_mirror()
    project = environment.list_published("CommentPeriod")[-1]["project"]
    environment.eagle.update_record(project, read=PRIVATE)
    demi_id = environment.get_project_row(project)["id"]
    expected = {("projects", project)} | {
        (container, row["id"])
        for container in ("documents", "commentPeriods", "comments", "updates")
        for row in environment.list_rows(
            container, projectId=project if container == "updates" else demi_id
        )
    }

    run = Reconcile.run(comments=True)
    assert get_drift(run) == {(kind, "unpublishedOrDeleted", key) for kind, key in expected}


def test_row_private_on_both_sides_is_not_drift(environment):
    document = environment.get_document()["_id"]
    environment.push_record(document, read=PRIVATE)
    run = Reconcile.run()

    assert ("documents", "hidden", document) in get_findings(run)
    assert run.result.exit_code == 0


def test_scheduled_update_is_hidden_and_not_a_leak(environment):
    update = environment.list_published("RecentActivity", status="published")[0]["_id"]
    environment.push_record(update, publishDate="2999-01-01T00:00:00.000Z")

    assert ("updates", "hidden", update) in get_findings(Reconcile.run())


def test_public_track_only_project_is_leak_without_repush_step(environment):
    project = environment.list_rows("projects", eagleId=None)[0]["id"]
    environment.edit_row("projects", project, read=PUBLIC)
    run = Reconcile.run()

    assert get_drift(run) == {("projects", "unpublishedOrDeleted", project)}
    assert get_commands(run) == [f"opslib repair --from-run {run.result.run} --hide-unpublished"]


def test_access_is_compared_by_level(environment):
    environment.edit_row(
        "documents", environment.get_document()["_id"], read=["public", "sysadmin"]
    )
    assert Reconcile.run().result.drift == 0


@pytest.mark.parametrize("partition", [None, "", ABSENT], ids=["null", "blank", "absent"])
def test_row_without_parent_id_has_wrong_parent(each_environment, partition):
    document = each_environment.get_document()["_id"]
    each_environment.edit_row("documents", document, projectId=partition)

    assert get_drift(Reconcile.run()) == {("documents", "misfiledParent", document)}


@pytest.mark.parametrize(
    "restriction",
    [
        {"read": ["compliance"], "sealedAt": "2026-10-01"},
        {"read": ["staff"], "levelHeldAt": "2026-10-01"},
        {"read": ["staff"], "isDeleted": True},
        {"sourceSystem": "demi", "displayName": "Staff's own title"},
    ],
    ids=lambda restriction: list(restriction)[1 if "read" in restriction else 0],
)
def test_row_restricted_or_owned_by_demi_is_held(environment, restriction):
    document = environment.get_document()["_id"]
    environment.edit_row("documents", document, **restriction)
    run = Reconcile.run(only="documents")

    assert get_findings(run) == {("documents", "held", document)}
    assert run.result.exit_code == 0


def test_content_from_newer_demi_mapping_is_not_drift(environment):
    period = environment.list_published("CommentPeriod")[0]["_id"]
    environment.push_record(period)
    environment.edit_row("commentPeriods", period, instructions="Cleaned up by a later mapping.")
    assert Reconcile.run().result.drift == 0

    environment.eagle.update_record(period, commentTip="A lost edit.")
    assert get_drift(Reconcile.run()) == {("commentPeriods", "staleContent", period)}


def test_push_in_flight_is_not_drift(create_environment):
    pending_ids = []

    def prepare(app):
        @app.before_request
        def push_pending():  # after DEMI was read, and before Eagle is
            if request.args.get("dataset") == "Document" and pending_ids:
                environment.push_record(pending_ids.pop(), displayName="Renamed just now")

    environment = create_environment(prepare=prepare).seed_mirror()
    pending_ids.append(environment.get_document()["_id"])

    assert Reconcile.run().result.drift == 0
    assert pending_ids == []


def test_project_published_during_run_causes_no_leak(create_environment):
    pending_ids = []

    def prepare(app):
        @app.before_request
        def publish_pending():
            if request.args.get("dataset") == "RecentActivity" and pending_ids:
                environment.push_record(pending_ids.pop(), read=["public"])

    environment = create_environment(prepare=prepare).seed_mirror()
    project = environment.get_document()["project"]
    environment.push_record(project, read=PRIVATE, seconds_ago=600)
    pending_ids.append(project)

    assert get_drift(Reconcile.run(comments=True)) == set()
    assert pending_ids == []


def test_empty_dataset_fails_the_read(environment):
    for document in environment.eagle.list_records("Document"):
        environment.eagle.delete_record(document["_id"])
    result = run_expecting_failure(Reconcile)

    assert (result.exit_code, "documents" in result.findings) == (1, False)
    assert " documents: incomplete " in result.summary[0]
    assert result.summary[0].endswith("parentFieldsPending=incomplete drift=incomplete")


def test_unreadable_kind_marks_children_incomplete_and_keeps_other_drift(
    create_environment,
):
    def prepare(app):
        app.before_request(lambda: abort(400) if "CommentPeriod" in request.full_path else None)

    environment = create_environment(prepare=prepare).seed_mirror()
    environment.eagle.delete_record(environment.get_document()["_id"])
    result = run_expecting_failure(Reconcile, comments=True)

    incomplete_kinds = [kind for kind, state in result.coverage.items() if state == "incomplete"]
    assert (incomplete_kinds, result.exit_code) == (["commentPeriods", "comments"], 1)
    assert matches_alert_query(result.summary[0])


def test_repush_ids_exclude_possible_takedowns(environment):
    leak, taken_down = (environment.get_document(n)["_id"] for n in range(2))
    environment.eagle.update_record(leak, read=PRIVATE)
    environment.edit_row("documents", taken_down, read=["staff"])
    environment.eagle.delete_record(environment.list_published("List")[-1]["_id"])
    run = Reconcile.run()

    assert [path.name for path in run.folder.path.glob("repush-*")] == ["repush-document.txt"]
    assert run.folder.get_ids_file("document").read_text() == f"{leak}\n"


class TestOneProject:
    @pytest.mark.parametrize("id_type", ["eagle id", "track id"])
    def test_eagle_or_track_id_selects_notification_and_colliding_project(
        self, environment, id_type
    ):
        notification = environment.inject_id_collision()
        environment.eagle.delete_record(environment.get_document()["_id"])  # out of scope
        project = (
            notification
            if id_type == "eagle id"
            else environment.get_project_row(notification)["id"]
        )
        run = Reconcile.run(project=project)

        misfiled = {
            kind: counts.get("misfiledParent") for kind, counts in run.result.findings.items()
        }
        assert misfiled == {"projects": None, "documents": 5, "commentPeriods": 1, "comments": 88}
        assert (run.result.drift, run.result.whole) == (94, False)
        assert not matches_alert_query(run.result.summary[0])
        assert get_commands(run) == [f"opslib repair --from-run {run.result.run}"]
        assert len(environment.requests) < 25

    def test_row_moved_between_projects_is_found_in_both_scopes(self, environment):
        document = environment.get_document()
        other = environment.list_published("Project")[-1]["_id"]
        environment.eagle.update_record(document["_id"], project=other)

        for project in (document["project"], other):
            assert get_drift(Reconcile.run(project=project)) == {
                ("documents", "misfiledParent", document["_id"])
            }

    @pytest.mark.parametrize("project", ["9999", "0123456789abcdef01234567"])
    def test_unknown_project_id_raises(self, environment, project):
        with pytest.raises(UsageError, match=project):
            Reconcile.run(project=project)


class TestRootCauses:
    def get_causes(self, run):
        columns = ["finding", "kind", "records", "descendants", "exposed", "hidden"]
        return [tuple(row) for row in run.survey().tables["Root causes"][columns].to_numpy()]

    def test_collision_and_leak_are_three_incidents(self, environment):
        notification = environment.inject_id_collision()
        [period] = environment.list_published("CommentPeriod", project=notification)
        environment.eagle.delete_record(environment.get_document()["_id"])

        run = Reconcile.run(comments=True)

        assert self.get_causes(run) == [
            ("unpublishedOrDeleted", "documents", 1, 0, 1, 0),
            ("misfiledParent", "commentPeriods", 1, 88, 0, 89),
            ("misfiledParent", "documents", 5, 0, 0, 5),
        ]
        assert set(run.findings.query("kind == 'comments'")["root_cause"]) == {period["_id"]}

    def test_wrongly_private_project_counts_its_hidden_descendants(self, environment):
        period = environment.eagle.get_record(environment.list_published("Comment")[-1]["period"])
        project = environment.eagle.get_record(period["project"])
        public_count = sum(row["isPublished"] for row in environment.take_snapshot().values())
        environment.push_record(project["_id"], read=PRIVATE, seconds_ago=600)
        environment.eagle.put_record(project)
        rows = environment.take_snapshot().values()
        hidden_count = public_count - sum(row["isPublished"] for row in rows)

        run = Reconcile.run(comments=True)

        assert (run.result.drift, hidden_count > 3) == (1, True)
        assert self.get_causes(run) == [("aclMismatch", "projects", 1, 0, 0, hidden_count)]
        assert f"hides {hidden_count} published records" in run.result.verdict

    def test_message_names_kinds_that_were_not_compared(self, environment):
        environment.eagle.update_record(environment.get_document()["_id"], displayName="New")

        assert Reconcile.run().result.verdict.endswith("Comments were not compared.")
        assert Reconcile.run(only="projects,documents").result.verdict.endswith(
            "Lists, organizations, notifications, updates, commentPeriods and comments were not "
            "compared."
        )


def test_edit_of_survey_findings_does_not_change_saved_findings(environment):
    record_id = environment.list_published("Organization")[0]["_id"]
    environment.eagle.update_record(record_id, city="Smithers")
    run = Reconcile.start(only="organizations")
    findings = run.survey().findings
    run.history()

    findings.loc[:, "id"] = "edited"
    run.run_remaining_steps()

    saved_text = run.folder.findings_file.read_text()
    assert record_id in saved_text
    assert "edited" not in saved_text
