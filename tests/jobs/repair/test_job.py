import json
import stat
from pathlib import Path

import pytest
from flask import request

from opslib import Backfill, OpsError, Reconcile, Repair, StepOrderError
from opslib.common.clock import Clock
from opslib.model.kinds import DOCUMENTS
from opslib.sandbox.seed import build_chunk_rows
from tests.support.environment import (
    PRIVATE,
    PUBLIC,
    assert_converged,
    get_commands,
    get_drift,
    run_expecting_failure,
)
from tests.support.stores import SpyStore, call_once_for


def add_chunks(environment, document):
    environment.edit_row(
        "documents", document, contentExtracted=True, contentPageCount=2, pdfTitle="Kept"
    )
    for chunk in build_chunk_rows(DOCUMENTS, environment.get_row("documents", document), 2):
        environment.add_row("chunks", chunk)


def test_repair_with_only_projects_creates_all_rows(create_environment):
    environment = create_environment().seed_mirror("projects")
    run = Repair.run(live=True)

    assert (run.result.exit_code, run.result.summary[-1]) == (0, "[repair] before=285 drift=0")
    assert (len(environment.list_rows("documents")), len(environment.list_rows("comments"))) == (
        60,
        160,
    )
    assert stat.S_IMODE(run.folder.journal_file.stat().st_mode) == 0o600
    assert_converged(environment)


def test_dry_run_plans_the_live_writes_with_visibility_changes_first(environment):
    environment.inject_id_collision()
    leak, stale = (
        environment.get_document()["_id"],
        environment.list_published("Organization")[0]["_id"],
    )
    environment.eagle.delete_record(leak)
    environment.eagle.update_record(stale, city="Terrace")
    before = environment.take_snapshot()

    dry_run = Repair.run(hide_unpublished=True)
    plan = dry_run.plan().changes
    assert environment.take_snapshot() == before
    assert dry_run.result.exit_code == 0
    assert get_commands(dry_run) == [f"opslib repair --plan {dry_run.result.run} --live"]
    assert list(plan["visibility"]) == [*["becomes public"] * 94, "stops being public", ""]

    Repair.run(live=True, hide_unpublished=True)
    after = environment.take_snapshot()
    written = {
        key[2] for key, row in after.items() if key[0] != "chunks" and before.get(key) != row
    }
    assert written == set(plan["id"])


def test_repair_with_unordered_only_writes_in_fixed_order(environment):
    environment.inject_id_collision()
    order = []
    spy_store = SpyStore(environment.store, before=lambda container, _: order.append(container))
    Repair.run(live=True, only="comments,commentPeriods,documents", store=spy_store)

    assert list(dict.fromkeys(order)) == ["documents", "chunks", "commentPeriods", "comments"]
    assert order.index("commentPeriods") > len(order) - 1 - order[::-1].index("documents")


def test_step_out_of_order_raises_and_writes_nothing(environment):
    environment.inject_id_collision()
    before = environment.take_snapshot()
    run = Repair.start(live=True, only="documents,comments")
    run.survey()
    run.plan()
    with pytest.raises(StepOrderError, match="documents"):
        run.apply("comments")
    with pytest.raises(StepOrderError):
        run.finish()
    assert environment.take_snapshot() == before


def test_apply_after_30_idle_minutes_raises(environment):
    environment.inject_id_collision()
    clock = Clock(speed=36_000)
    run = Repair.start(live=True, only="documents", clock=clock)
    run.survey()
    run.plan()
    clock.sleep(1801)
    with pytest.raises(OpsError, match="30 minutes"):
        run.apply("documents")


def test_verify_without_drift_sends_no_request(environment):
    environment.inject_id_collision()
    run = Repair.start(live=True, only="commentPeriods")
    run.survey()
    run.plan()
    run.apply("commentPeriods")
    environment.requests.clear()
    run.verify()
    run.finish()
    assert environment.requests == []


def test_verify_after_concurrent_overwrite_reports_drift(environment):
    document = environment.get_document()["_id"]
    environment.eagle.update_record(document, displayName="New")
    overwrite_row = call_once_for(
        document, lambda: environment.edit_row("documents", document, displayName="Overwritten")
    )
    run = Repair.run(live=True, store=SpyStore(environment.store, after=overwrite_row))

    assert (run.result.exit_code, run.result.drift) == (3, 1)
    assert get_commands(run) == [
        f"opslib repair --from-run {run.result.run}",
    ]


def test_repair_ignores_backfill_checkpoint_and_writes_its_own(environment):
    Backfill.run(live=True, state="state.json")
    environment.remove_row("comments", environment.list_rows("comments")[0]["id"])
    Repair.run(live=True, state="state.json")
    assert len(environment.list_rows("comments")) == 160

    Repair.run(live=True, state="repair.json", only="commentPeriods,comments")
    state = json.loads(Path("repair.json").read_text())
    assert ("lists" in state, len(state["comments"]["periods"])) == (False, 10)


def test_repair_of_one_project_writes_only_its_rows_in_few_requests(environment):
    notification = environment.inject_id_collision()
    out_of_scope_id = environment.get_document()["_id"]
    environment.eagle.update_record(out_of_scope_id, displayName="New")
    run = Repair.run(live=True, project=environment.get_project_row(notification)["id"])

    assert (run.result.exit_code, len(environment.requests) < 25) == (0, True)
    assert get_drift(Reconcile.run(comments=True)) == {
        ("documents", "staleContent", out_of_scope_id)
    }


class TestDocuments:
    def test_move_keeps_owned_fields_and_restamps_chunks(self, each_environment):
        environment, document = each_environment, each_environment.get_document()["_id"]
        add_chunks(environment, document)
        target = environment.list_published("Project")[-1]["_id"]
        environment.eagle.update_record(document, project=target)
        snapshots = []
        spy_store = SpyStore(
            environment.store,
            after=lambda *_: snapshots.append(environment.store.get_rows("documents", [document])),
        )

        Repair.run(live=True, store=spy_store)
        row, expected_project_id = (
            environment.get_row("documents", document),
            environment.get_project_row(target)["id"],
        )
        assert (row["projectId"], row["contentPageCount"], row["pdfTitle"]) == (
            expected_project_id,
            2,
            "Kept",
        )
        assert (row["parentFieldsPending"], row["parentFieldsPendingAt"]) == (False, None)
        assert not {"movedFromProjectId", "movedFromEtag"} & set(row)
        old, new = sorted(snapshots[0], key=lambda copy: copy["projectId"] == expected_project_id)
        assert (new["movedFromProjectId"], new["movedFromEtag"]) == (old["projectId"], old["_etag"])
        for chunk in environment.list_rows("chunks"):
            assert (chunk["projectId"], chunk["itemHash"], chunk["parentFieldsVersion"]) == (
                expected_project_id,
                None,
                1,
            )
            assert chunk["parentStampedAt"] == new["parentFieldsPendingAt"]
        assert_converged(environment)

    def test_list_rename_updates_labels_and_keeps_chunks(self, environment):
        document = environment.get_document()
        add_chunks(environment, document["_id"])
        chunks = environment.list_rows("chunks")
        environment.eagle.update_record(document["type"], name="Renamed type")

        Repair.run(live=True, only="documents")
        assert environment.get_row("documents", document["_id"])["type"] == "Renamed type"
        assert environment.list_rows("chunks") == chunks

    def test_merge_keeps_extraction_state_of_old_copy(self, environment):
        notification = environment.inject_id_collision()
        old = environment.list_rows("documents", contentExtracted=True)[0]
        reset = {"contentExtracted": False, "contentPageCount": 0}
        environment.add_row(
            "documents",
            old | reset | {"projectId": notification, "read": PUBLIC, "isPublished": True},
        )

        assert Repair.run(live=True).result.exit_code == 0
        row = environment.get_row("documents", old["id"])
        assert (row["projectId"], row["isPublished"], row["contentPageCount"]) == (
            notification,
            True,
            3,
        )
        assert {c["projectId"] for c in environment.list_rows("chunks", documentId=old["id"])} == {
            notification
        }
        assert_converged(environment)

    def test_merge_keeps_seal_of_either_copy(self, environment):
        row = environment.get_row("documents", environment.get_document()["_id"])
        seal = {"read": ["compliance"], "isPublished": False, "sealedAt": "2026-10-01"}
        environment.add_row("documents", row | seal | {"projectId": "other"})

        Repair.run(live=True)
        assert seal.items() <= environment.get_row("documents", row["id"]).items()
        assert_converged(environment)

    def test_pending_restamp_is_completed(self, environment):
        document = environment.get_document()["_id"]
        add_chunks(environment, document)
        chunk = environment.list_rows("chunks")[0]["id"]
        environment.edit_row("chunks", chunk, typeId="old")
        pending = {"parentFieldsPending": True, "parentFieldsPendingAt": "2026-10-01T00:00:00.000Z"}
        environment.edit_row("documents", document, **pending)

        Repair.run(live=True)
        assert environment.get_row("chunks", chunk)["typeId"] == environment.get_document()["type"]
        assert_converged(environment)

    def test_possible_takedown_is_rewritten_but_widened_only_with_allow_widen(self, environment):
        document = environment.get_document()["_id"]
        environment.edit_row("documents", document, read=["staff"], ownRead=["staff"])
        environment.eagle.update_record(document, displayName="New")

        run = Repair.run(live=True)
        row = environment.get_row("documents", document)
        assert (row["displayName"], row["read"], row["ownRead"]) == ("New", ["staff"], ["staff"])
        assert run.result.exit_code == 3
        assert get_commands(run) == [
            f"opslib repair --id {document} --allow-widen",
            f"opslib takedown {document}",
        ]

        Repair.run(live=True, only="documents", allow_widen=True)
        assert environment.get_row("documents", document)["read"] == PUBLIC

    @pytest.mark.parametrize("marker", [{"levelHeldAt": "2026-10-01"}, {"isDeleted": True}])
    def test_marked_restriction_is_kept_with_allow_widen(self, environment, marker):
        document = environment.get_document()["_id"]
        environment.edit_row("documents", document, read=["staff"], **marker)
        environment.eagle.update_record(
            document, displayName="New", project=environment.list_published("Project")[-1]["_id"]
        )

        assert Repair.run(live=True, allow_widen=True).result.exit_code == 0
        assert (marker | {"read": ["staff"]}).items() <= environment.get_row(
            "documents", document
        ).items()

    def test_failed_cascade_is_completed_by_narrowing(self, environment):
        project = environment.get_project_row(environment.get_document()["project"])
        environment.edit_row("projects", project["id"], read=["staff"], levelHeldAt="2026-10-01")

        assert Repair.run(live=True).result.exit_code == 0
        rows = environment.list_rows("documents", projectId=project["id"])
        assert {(row["isPublished"], "public" in row["ownRead"]) for row in rows} == {(False, True)}
        assert_converged(environment)


class TestLeaks:
    @pytest.mark.parametrize(
        ("schema", "container"),
        [
            ("List", "lists"),
            ("Organization", "lists"),
            ("ProjectNotification", "notifications"),
            ("RecentActivity", "updates"),
            ("Document", "documents"),
            ("CommentPeriod", "commentPeriods"),
            ("Comment", "comments"),
        ],
    )
    def test_deleted_record_is_hidden_only_with_hide_unpublished(
        self, environment, schema, container
    ):
        deleted_id = environment.list_published(schema)[0]["_id"]
        environment.eagle.delete_record(deleted_id)
        before = environment.take_snapshot()

        run = Repair.run(live=True)
        assert (run.result.exit_code, environment.take_snapshot()) == (3, before)
        assert (
            get_commands(run)[0] == f"opslib repair --from-run {run.result.run} --hide-unpublished"
        )

        plan = Repair.run(hide_unpublished=True).result.run
        assert Repair.run(plan=plan, live=True).result.exit_code == 0
        assert environment.get_row(container, deleted_id)["read"] == ["staff"]
        assert environment.take_snapshot().keys() == before.keys()
        assert_converged(environment, hide_unpublished=True)

    @pytest.mark.parametrize("api_version", ["january", "december"])
    def test_project_hide_with_only_hides_descendants_against_later_cascade(
        self, create_environment, api_version
    ):
        environment = create_environment(api_version=api_version).seed_mirror()
        eagle_id = next(
            period["project"]
            for period in environment.list_published("CommentPeriod")[2:]
            if environment.list_published("Comment", period=period["_id"])
        )
        update = next(u for u in environment.list_published("RecentActivity") if "read" not in u)
        environment.push_record(update["_id"], project=eagle_id, seconds_ago=600)
        project = environment.get_project_row(eagle_id)["id"]
        environment.eagle.update_record(eagle_id, read=PRIVATE)

        def list_public_children():
            containers = ("documents", "commentPeriods", "comments", "updates")
            rows = (
                row for name in containers for row in environment.list_rows(name, isPublished=True)
            )
            return [row["id"] for row in rows if row["projectId"] in (project, eagle_id)]

        assert len(list_public_children()) > 3
        assert Repair.run(live=True, only="projects", hide_unpublished=True).result.exit_code == 0
        assert (environment.get_row("projects", project)["read"], list_public_children()) == (
            ["staff"],
            [],
        )
        assert_converged(environment)

        environment.push_record(eagle_id, read=["public"])  # DEMI cascades from its stored copies
        assert list_public_children() == []

    def test_recently_pushed_row_is_not_hidden(self, environment):
        comment = environment.list_published("Comment")[0]["_id"]
        environment.push_record(comment)
        environment.eagle.delete_record(comment)

        assert Repair.run(live=True, hide_unpublished=True).result.exit_code == 3
        assert environment.get_row("comments", comment)["isPublished"] is True

    def test_withdrawn_comment_is_moved_and_stays_hidden_after_cascade(self, environment):
        notification = environment.inject_id_collision()
        [period] = environment.list_published("CommentPeriod", project=notification)
        withdrawn = environment.list_published("Comment", period=period["_id"])[0]["_id"]
        environment.eagle.update_record(withdrawn, read=PRIVATE)

        Repair.run(live=True)
        environment.push_record(period["_id"], read=PRIVATE)
        environment.push_record(period["_id"], read=["public"])
        row = environment.get_row("comments", withdrawn)
        assert (row["projectId"], row["read"]) == (notification, ["staff"])


class TestProjects:
    def test_missing_project_is_unresolved_with_seed_command(self, environment):
        project = environment.get_project_row(environment.get_document()["project"])
        environment.remove_row("projects", project["id"])
        run = Repair.run(live=True)

        assert run.result.exit_code == 3
        assert get_commands(run)[0] == "npm run db:seed-nosql -- --live --only projects"
        assert environment.get_row("projects", project["id"]) is None

    def test_private_project_that_eagle_publishes_is_not_widened(self, environment):
        project = environment.get_project_row(environment.get_document()["project"])
        environment.edit_row("projects", project["id"], read=["staff"])
        run = Repair.run(live=True, allow_widen=True)

        ids = run.folder.path / "possible-takedowns-project.txt"
        assert environment.get_row("projects", project["id"])["read"] == ["staff"]
        assert get_commands(run) == [
            f"opslib repush --kind project --ids-file {ids} --allow-widen",
            f"opslib takedown {project['eagleId']}",
        ]
        assert ids.read_text() == f"{project['eagleId']}\n"


def test_late_child_of_hidden_parent_is_narrowed(environment):
    period = environment.list_published("Comment")[-1]["period"]
    late_id = environment.eagle.list_records("Comment")[-1]["_id"]
    environment.eagle.update_record(period, read=PRIVATE)
    push_late_child = call_once_for(
        period, lambda: environment.push_record(late_id, period=period, read=["public"])
    )

    Repair.run(
        live=True, hide_unpublished=True, store=SpyStore(environment.store, before=push_late_child)
    )
    assert environment.get_row("comments", late_id)["read"] == ["staff"]


@pytest.mark.parametrize(
    "restriction",
    [
        {"read": ["compliance"], "sealedAt": "2026-10-01"},
        {"read": ["staff"], "levelHeldAt": "2026"},
    ],
    ids=["sealed", "narrowed"],
)
@pytest.mark.parametrize("restricted", ["track", "eagle"])
def test_row_under_restricted_project_does_not_move_to_public_duplicate(
    environment, restriction, restricted
):
    document, other = environment.get_document()["_id"], environment.get_document(1)["_id"]
    track = environment.get_project_row(environment.get_document()["project"])
    twin = f"eagle-{track['eagleId']}"
    environment.add_row("projects", track | {"id": twin, "sourceSystem": "eagle"})
    expected_project_id = track["id"] if restricted == "track" else twin
    environment.edit_row("projects", expected_project_id, **restriction)
    environment.edit_row(
        "documents", document, projectId=expected_project_id, read=restriction["read"]
    )

    Repair.run(live=True)
    row = environment.get_row("documents", document)
    assert (row["projectId"], row["isPublished"]) == (expected_project_id, False)
    assert environment.get_row("documents", other)["isPublished"] is (restricted == "eagle")


class TestEmptyResponses:
    """Eagle returns an empty search result, although it has the records."""

    @pytest.fixture
    def create_with_empty_responses(self, create_environment):
        def create_seeded(is_blank):
            def prepare(app):
                empty = [{"searchResults": [], "meta": []}]
                app.before_request(lambda: empty if is_blank(request.args) else None)

            return create_environment(prepare=prepare).seed_mirror()

        return create_seeded

    def test_one_empty_recheck_response_hides_nothing(self, create_with_empty_responses):
        responses = iter([True])
        environment = create_with_empty_responses(
            lambda args: "and[_id]" in args and next(responses, False)
        )
        document = environment.get_document()["_id"]
        environment.eagle.update_record(document, displayName="New")

        assert Repair.run(live=True, hide_unpublished=True).result.exit_code == 0
        assert environment.get_row("documents", document)["isPublished"] is True

    def test_many_empty_recheck_responses_fail_the_run(self, create_with_empty_responses):
        environment = create_with_empty_responses(lambda args: "and[_id]" in args)
        for number in range(15):
            environment.eagle.update_record(
                environment.get_document(number)["_id"], displayName="New"
            )
        before = environment.take_snapshot()

        assert run_expecting_failure(Repair, live=True, hide_unpublished=True).exit_code == 1
        assert environment.take_snapshot() == before

    @pytest.mark.parametrize("dataset", ["Document", "List"])
    def test_empty_dataset_fails_a_scoped_run(self, create_with_empty_responses, dataset):
        environment = create_with_empty_responses(lambda args: args.get("dataset") == dataset)
        before, project = environment.take_snapshot(), environment.get_document()["project"]

        assert (
            run_expecting_failure(
                Repair, live=True, hide_unpublished=True, project=project
            ).exit_code
            == 1
        )
        assert environment.take_snapshot() == before


def test_update_created_under_private_project_is_claimed(environment):
    update = next(
        u for u in environment.list_published("RecentActivity", status="published") if u["project"]
    )
    environment.remove_row("updates", update["_id"])
    environment.edit_row(
        "projects", environment.get_project_row(update["project"])["id"], read=["staff"]
    )

    Repair.run(live=True)
    row = environment.get_row("updates", update["_id"])
    assert (row["isPublished"], row["notifiedBy"]) == (False, "backfill")


def test_scoped_rerun_finds_comments_of_period_moved_out_of_scope(environment):
    period = environment.get_row(
        "commentPeriods", environment.list_published("Comment")[-1]["period"]
    )
    old, new = (
        environment.get_row("projects", period["projectId"]),
        environment.list_rows("projects", id="1")[0],
    )
    environment.eagle.update_record(period["id"], project=new["eagleId"])
    environment.edit_row("commentPeriods", period["id"], projectId="1")

    Repair.run(live=True, project=old["id"])
    assert old != new
    assert {
        row["projectId"] for row in environment.list_rows("comments", periodId=period["id"])
    } == {"1"}


@pytest.mark.parametrize("fields", [{"sources": "x"}, {"sources": [1]}, {"eagleId": {"_id": None}}])
def test_row_with_unexpected_types_is_rewritten(environment, fields):
    period = environment.list_rows("commentPeriods")[0]["id"]
    environment.edit_row("commentPeriods", period, instructions="Old.", **fields)

    assert Repair.run(live=True).result.exit_code == 0
    assert environment.get_row("commentPeriods", period)["sources"]["eagle"]["_id"] == period


def test_rewrite_under_private_project_keeps_takedown(environment):
    document = environment.get_document()
    environment.push_record(document["project"], read=PRIVATE, seconds_ago=600)
    environment.edit_row("documents", document["_id"], ownRead=["staff"])
    environment.eagle.update_record(document["project"], read=["public"])
    environment.eagle.update_record(document["_id"], description="New.")

    Repair.run(live=True)
    environment.push_record(document["project"])
    row = environment.get_row("documents", document["_id"])
    assert (row["description"], row["read"]) == ("New.", ["staff"])


def test_comments_under_engage_period_are_rewritten(environment):
    period = environment.get_row(
        "commentPeriods", environment.list_published("Comment")[-1]["period"]
    )
    environment.remove_row("commentPeriods", period["id"])
    environment.add_row("commentPeriods", period | {"id": "engage-1", "sourceSystem": "engage"})
    for comment in environment.list_rows("comments", periodId=period["id"]):
        environment.edit_row("comments", comment["id"], periodId="engage-1", comment="Old.")

    assert Repair.run(live=True).result.exit_code == 0
    assert environment.list_rows("comments", comment="Old.") == []
    assert_converged(environment)


def test_row_not_from_eagle_is_not_hidden(environment):
    environment.add_row(
        "documents", {"id": "upload-1", "projectId": "1", "read": PUBLIC, "isPublished": True}
    )
    assert_converged(environment, hide_unpublished=True)
