import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from flask import abort, request

from opslib import Backfill, Reconcile, StepOrderError, UsageError
from opslib.model.values import ABSENT
from tests.support.environment import (
    PRIVATE,
    PUBLIC,
    SMALL,
    get_commands,
    get_drift,
    run_expecting_failure,
)
from tests.support.stores import SpyStore, call_once_for

STATE = Path("seed-public-reads.state.json")
SIZES = {
    "lists": 20,
    "organizations": 20,
    "notifications": 3,
    "updates": 12,
    "commentPeriods": 10,
    "comments": 160,
}
SEED_COMMAND = "npm run db:seed-nosql -- --live --only projects"


@pytest.fixture
def cutover(create_environment):
    """A mirror that holds only what DEMI's own seed writes."""
    return create_environment().seed_mirror("projects", "documents")


def get_counts(run, name):
    return {stage: counts[name] for stage, counts in run.result.counts.items()}


def get_largest_period(environment):
    [period] = environment.list_published(
        "CommentPeriod", project=environment.list_published("ProjectNotification")[0]["_id"]
    )
    return period["_id"]


def get_project_period(environment):
    projects = {project["_id"] for project in environment.list_published("Project")}
    periods = [p for p in environment.list_published("CommentPeriod") if p["project"] in projects]
    return max(periods, key=lambda p: len(environment.list_published("Comment", period=p["_id"])))


def test_first_run_writes_all_published_records_and_second_none(cutover):
    first = Backfill.run(live=True)
    snapshot = cutover.take_snapshot()
    second = Backfill.run(live=True, state="fresh.json")

    assert get_counts(first, "written") == get_counts(second, "unchanged") == SIZES
    assert first.result.summary[0] == (
        "[backfill] lists (this run): "
        "fetched=20 written=20 unchanged=0 skipped=0 dropped=0 errors=0"
    )
    assert (first.result.exit_code, second.result.exit_code) == (0, 0)
    assert cutover.take_snapshot() == snapshot
    assert not second.folder.journal_file.exists()
    assert Reconcile.run(comments=True).result.drift == 0


@pytest.mark.parametrize("live", [False, "false", "False", "no"])
def test_dry_run_counts_the_live_writes_and_writes_nothing(cutover, live):
    before = cutover.take_snapshot()
    run = Backfill.run(live=live)

    assert get_counts(run, "written") == SIZES
    assert "would-write=160" in run.result.summary[-1]
    assert get_commands(run) == [
        f"opslib repair --plan {run.result.run} --live",
        "opslib backfill --live",
    ]
    assert [step.is_alternative for step in run.result.next_steps] == [False, True]
    assert cutover.take_snapshot() == before
    assert not STATE.exists()


def test_only_selects_stages_without_reordering(cutover):
    run = Backfill.run(live=True, only="comments, commentPeriods,notifications")

    assert list(run.result.counts) == ["notifications", "commentPeriods", "comments"]
    assert len(cutover.list_rows("comments")) == 160
    assert cutover.list_rows("lists") == cutover.list_rows("updates") == []


def test_steps_run_once_in_order_and_none_is_optional(cutover):
    run = Backfill.start(live=True, only="lists,organizations")
    run.check_projects()
    with pytest.raises(StepOrderError, match="lists"):
        run.apply("organizations")
    assert run.apply("lists") is run.apply("lists")
    with pytest.raises(StepOrderError, match="organizations"):
        run.finish()
    assert len(cutover.list_rows("lists")) == 20


class TestState:
    def test_state_file_keeps_node_script_format(self, cutover):
        Backfill.run(live=True)
        state = json.loads(STATE.read_text())

        assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}Z", state["lists"].pop("completedAt"))
        counts = {"fetched": 20, "written": 20, "unchanged": 0, "skipped": 0, "dropped": 0}
        assert state["lists"] == counts | {"errors": 0}
        assert set(state["comments"]["periods"]) == {
            r["id"] for r in cutover.list_rows("commentPeriods")
        }
        assert (state["version"], state["since"]) == (1, None)
        assert set(state["environment"]) == {"eagle", "mirror"}

    def test_completed_stage_is_skipped_unless_named_in_only(self, cutover):
        Backfill.run(live=True)
        item, comment = cutover.list_rows("lists")[0], cutover.list_rows("comments")[0]
        cutover.remove_row("lists", item["id"])
        cutover.remove_row("comments", comment["id"])

        plain = Backfill.run(live=True)
        assert plain.result.summary[0].startswith("[backfill] lists: already done at 20")
        assert get_counts(plain, "fetched") == {"comments": 0}
        named = Backfill.run(live=True, only="lists,comments")
        assert get_counts(named, "written") == {"lists": 1, "comments": 1}

    def test_interrupted_run_resumes_at_incomplete_periods(self, create_environment):
        environment = create_environment(
            shape=replace(SMALL, periods=45, comments=400)
        ).seed_mirror("projects")
        last = max(comment["period"] for comment in environment.list_published("Comment"))
        interrupted_id = environment.list_published("Comment", period=last)[0]["_id"]

        def raise_interrupt():
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            Backfill.run(
                live=True,
                store=SpyStore(
                    environment.store, before=call_once_for(interrupted_id, raise_interrupt)
                ),
            )
        done = json.loads(STATE.read_text())["comments"]["periods"]
        environment.requests.clear()
        Backfill.run(live=True)

        assert len(done) == 40
        assert not any(period in path for path in environment.requests for period in done)
        assert len(environment.list_rows("comments")) == 400

    def test_since_run_does_not_checkpoint_for_plain_run(self, cutover):
        recent = [
            o for o in cutover.list_published("Organization") if o["dateUpdated"] >= "2022-01-01"
        ]
        since = Backfill.run(live=True, since="2022-01-01").result.counts
        Backfill.run(live=True)

        assert 0 < len(recent) < 20
        assert since["organizations"]["written"] == len(recent)
        assert since["organizations"]["skipped"] == 20 - len(recent)
        assert since["lists"]["written"] == 20  # a record without a date is kept
        assert Reconcile.run(comments=True).result.drift == 0

    def test_node_script_state_file_is_ignored(self, cutover, caplog):
        done = {"completedAt": "2026-10-01T00:00:00.000Z", "fetched": 1, "written": 1}
        STATE.write_text(
            json.dumps({"lists": done, "comments": {"periods": [get_largest_period(cutover)]}})
        )
        run = Backfill.run(live=True)

        assert get_counts(run, "written") == SIZES
        assert "not trusted" in repr(run.check_projects())

    def test_state_file_of_other_environment_is_ignored(self, create_environment):
        create_environment().seed_mirror("projects")
        Backfill.run(live=True)
        create_environment().seed_mirror("projects")

        assert get_counts(Backfill.run(live=True), "written") == SIZES

    @pytest.mark.parametrize("text", ['{"lists": ', "[]", '{"version": 2}', '{"lists": 3}'])
    def test_corrupt_state_file_raises_and_is_kept(self, cutover, text):
        STATE.write_text(text)
        with pytest.raises(UsageError, match="cannot be read"):
            Backfill.run(live=True)
        assert STATE.read_text() == text
        assert cutover.list_rows("lists") == []

    def test_empty_state_file_is_treated_as_new(self, cutover):
        STATE.touch()
        assert get_counts(Backfill.run(live=True), "written") == SIZES


class TestParents:
    def test_rows_under_missing_project_are_dropped_and_retried(self, cutover):
        period = get_project_period(cutover)
        project = cutover.get_project_row(period["project"])
        periods = cutover.list_published("CommentPeriod", project=period["project"])
        comments = [c for p in periods for c in cutover.list_published("Comment", period=p["_id"])]
        cutover.remove_row("projects", project["id"])

        run = Backfill.run(live=True)
        counts, state = run.result.counts, json.loads(STATE.read_text())
        assert (counts["commentPeriods"]["dropped"], counts["comments"]["dropped"]) == (
            len(periods),
            len(comments),
        )
        assert set(get_counts(run, "skipped").values()) == {0}
        assert (run.result.exit_code, get_commands(run)) == (
            3,
            [SEED_COMMAND],
        )
        assert period["project"] in run.result.next_steps[0].what
        assert "commentPeriods" not in state
        assert period["_id"] not in state["comments"]["periods"]

        cutover.add_row("projects", project)
        assert Backfill.run(live=True).result.exit_code == 0
        assert len(cutover.list_rows("comments")) == 160

    def test_rows_under_unpublished_project_are_dropped_with_exit_0(self, create_environment):
        environment = create_environment(api_version="january").seed_mirror("projects")
        period = get_project_period(environment)
        environment.eagle.update_record(period["project"], read=PRIVATE)  # and DEMI still shows it

        run = Backfill.run(live=True)
        assert run.result.counts["commentPeriods"]["dropped"] >= 1
        assert run.result.exit_code == 0
        assert environment.get_row("commentPeriods", period["_id"]) is None
        assert environment.list_rows("comments", periodId=period["_id"]) == []
        assert environment.list_rows("updates", projectId=period["project"]) == []

    def test_comments_without_periods_are_dropped(self, create_environment):
        environment = create_environment().seed_mirror("projects", "notifications")
        run = Backfill.run(live=True, only="comments")

        assert (run.result.counts["comments"]["dropped"], run.result.exit_code) == (160, 3)
        parents = run.folder.path / "missing-parents.txt"
        assert get_commands(run) == [
            f"opslib repair --from-run {run.result.run} --ids-file {parents}"
        ]
        assert environment.list_rows("comments") == []

    def test_mirror_without_projects_stops_run_before_any_write(self, create_environment):
        environment = create_environment()
        with pytest.raises(UsageError, match=r"publishes 12 projects, but the mirror stores 0"):
            Backfill.run(live=True)
        with pytest.raises(UsageError, match="publishes 12 projects"):
            Backfill.run(live=True, only="lists")
        assert environment.take_snapshot() == {}
        assert Backfill.run(live=True, force=True).result.exit_code == 3

    def test_notification_takes_precedence_over_track_project(self, cutover):
        notification = cutover.list_published("ProjectNotification")[0]["_id"]
        assert cutover.get_project_row(notification)["read"] == ["staff"]
        Backfill.run(live=True)

        comments = cutover.list_rows("comments", periodId=get_largest_period(cutover))
        assert len(comments) == 88
        assert {(row["projectId"], row["isPublished"]) for row in comments} == {
            (notification, True)
        }

    def test_period_move_cascades_to_comments(self, environment):
        notification = environment.inject_id_collision()
        period = get_largest_period(environment)
        withdrawn = environment.list_published("Comment", period=period)[0]["_id"]
        environment.eagle.update_record(withdrawn, read=PRIVATE)

        run = Backfill.run(live=True, only="commentPeriods")
        comments = environment.list_rows("comments", periodId=period)
        assert run.result.summary[0].endswith(
            "written=1 unchanged=9 skipped=0 dropped=0 errors=0 cascaded=88"
        )
        assert environment.get_row("commentPeriods", period)["projectId"] == notification
        assert {row["projectId"] for row in comments} == {notification}
        assert [row["id"] for row in comments if not row["isPublished"]] == [withdrawn]

    def test_interrupted_cascade_is_completed_despite_checkpoint(self, environment):
        Backfill.run(live=True)
        period = get_project_period(environment)["_id"]
        environment.edit_row("commentPeriods", period, read=["staff"], levelHeldAt="2026-10-01")

        Backfill.run(live=True)
        assert {
            tuple(row["read"]) for row in environment.list_rows("comments", periodId=period)
        } == {("staff",)}


class TestOverPushedRows:
    def test_rewrite_keeps_unmapped_and_withheld_fields(self, environment):
        comment = environment.list_published("Comment", isAnonymous=True)[0]
        organization = environment.list_published("Organization")[0]
        for record in (comment, organization):
            environment.push_record(record["_id"], seconds_ago=600)
        pushed = environment.get_row("comments", comment["_id"])
        sources = pushed["sources"] | {"engage": {"id": 7}}
        environment.edit_row("comments", comment["_id"], sources=sources, futureField="kept")
        environment.eagle.update_record(comment["_id"], comment="Corrected.")
        environment.eagle.update_record(organization["_id"], city="Terrace")

        run = Backfill.run(live=True)
        row, company = (
            environment.get_row("comments", comment["_id"]),
            environment.get_row("lists", organization["_id"]),
        )
        assert sum(get_counts(run, "written").values()) == 2
        assert (row["comment"], company["city"]) == ("Corrected.", "Terrace")
        assert row["author"] == row["sources"]["eagle"]["author"] == comment["author"]
        assert (row["futureField"], row["sources"]["engage"]) == ("kept", {"id": 7})
        assert row["eaglePushedAt"] == pushed["eaglePushedAt"]
        assert company["postal"] == company["sources"]["eagle"]["postal"] == "X0X 0X0"
        assert company["address1"] == organization["address1"]

    def test_pushed_rows_are_unchanged(self, environment):
        for schema in ("Organization", "ProjectNotification", "RecentActivity", "CommentPeriod"):
            # A push turns a legacy Update's absent read into [], which a backfill does fix.
            for record in (
                record for record in environment.list_published(schema) if "read" in record
            ):
                environment.push_record(record["_id"], seconds_ago=600)
        for record in environment.list_published("Comment")[::10]:
            environment.push_record(record["_id"], seconds_ago=600)

        assert get_counts(Backfill.run(live=True), "unchanged") == SIZES

    def test_public_update_is_never_stored_unclaimed(self, cutover):
        unclaimed = []

        def collect_unclaimed(container, writes):
            rows = cutover.list_rows("updates", isPublished=True)
            unclaimed.extend(row["id"] for row in rows if not row["notifiedAt"])

        Backfill.run(live=True, store=SpyStore(cutover.store, after=collect_unclaimed))
        assert unclaimed == []
        assert [row["notifiedBy"] for row in cutover.list_rows("updates", isPublished=True)] == [
            "backfill"
        ] * 12

    @pytest.mark.parametrize("store", ["sqlite", "cosmos"])
    @pytest.mark.parametrize("stored", ["stale", "missing"])
    def test_row_hidden_by_concurrent_push_stays_hidden(self, create_environment, store, stored):
        environment = create_environment(store).seed_mirror()
        comment = environment.list_published("Comment")[0]["_id"]
        if stored == "stale":
            environment.eagle.update_record(comment, comment="Edited.")
        else:
            environment.remove_row("comments", comment)
        push_withdrawal = call_once_for(
            comment, lambda: environment.push_record(comment, read=PRIVATE)
        )

        run = Backfill.run(live=True, store=SpyStore(environment.store, before=push_withdrawal))
        assert environment.get_row("comments", comment)["read"] == ["staff"]
        assert (run.result.counts["comments"]["written"], run.result.exit_code) == (0, 0)

    def test_recently_pushed_row_is_not_widened(self, environment):
        comment = environment.list_published("Comment")[0]
        environment.push_record(comment["_id"], read=PRIVATE)
        environment.eagle.put_record(comment)

        run = Backfill.run(live=True)
        assert environment.get_row("comments", comment["_id"])["read"] == ["staff"]
        assert (run.result.counts["comments"]["dropped"], run.result.exit_code) == (1, 3)
        assert comment["period"] not in json.loads(STATE.read_text())["comments"]["periods"]

    def test_comments_are_narrowed_if_period_is_hidden_during_write(self, environment):
        period = get_largest_period(environment)
        comments = [row["id"] for row in environment.list_rows("comments", periodId=period)]
        for comment in comments:
            environment.remove_row("comments", comment)
        push_withdrawal = call_once_for(
            comments[0], lambda: environment.push_record(period, read=PRIVATE)
        )

        Backfill.run(
            live=True, only="comments", store=SpyStore(environment.store, before=push_withdrawal)
        )
        assert [row["read"] for row in environment.list_rows("comments", periodId=period)] == [
            ["staff"]
        ] * 88

    def test_legacy_update_with_empty_read_takes_parent_access(self, environment):
        legacy = next(u for u in environment.list_published("RecentActivity") if "read" not in u)
        old_copy = {"eagle": legacy | {"read": []}}
        environment.edit_row("updates", legacy["_id"], read=[], sources=old_copy, notifiedAt=None)

        run = Backfill.run(live=True, only="updates")
        row = environment.get_row("updates", legacy["_id"])
        assert run.result.counts["updates"]["written"] == 1
        assert row["read"] == ["public", "staff", "sysadmin"]
        assert (row["sources"]["eagle"]["read"], row["notifiedBy"]) == (None, "backfill")

    def test_seal_is_kept_and_row_without_read_is_fixed(self, environment):
        sealed, without_read = (
            comment["_id"] for comment in environment.list_published("Comment")[:2]
        )
        environment.edit_row(
            "comments", sealed, read=["compliance"], sealedAt="2026-10-01", comment="Old."
        )
        environment.edit_row("comments", without_read, read=ABSENT, isPublished=ABSENT)
        before = environment.get_row("comments", sealed)

        counts = Backfill.run(live=True).result.counts["comments"]
        assert (counts["written"], counts["skipped"], counts["unchanged"]) == (1, 1, 158)
        assert environment.get_row("comments", sealed) == before
        assert environment.get_row("comments", without_read)["read"] == PUBLIC


def test_unpublished_row_is_reported_and_not_deleted(environment):
    comment = environment.list_published("Comment")[0]["_id"]
    environment.eagle.delete_record(comment)

    run = Backfill.run(live=True)
    assert environment.get_row("comments", comment)
    assert get_drift(run) == {("comments", "unpublishedOrDeleted", comment)}
    assert get_commands(run) == [
        f"opslib repair --from-run {run.result.run} --hide-unpublished",
        f"opslib repush --from-run {run.result.run}",
    ]


def test_oversized_row_fails_only_itself_and_its_checkpoint(cutover):
    oversized = cutover.list_published("Comment")[0]
    cutover.eagle.update_record(oversized["_id"], comment="x" * 1_100_000)

    run = Backfill.run(live=True)
    counts, state = run.result.counts["comments"], json.loads(STATE.read_text())["comments"]
    assert (counts["written"], counts["errors"], run.result.exit_code) == (159, 1, 3)
    assert len(state["periods"]) == 9
    assert oversized["period"] not in state["periods"]
    assert "completedAt" not in state


def test_unreadable_period_fails_run_and_others_are_written(create_environment):
    failing_periods = []

    def prepare(app):
        app.before_request(
            lambda: abort(400) if {*failing_periods} & {*request.args.getlist("period")} else None
        )

    environment = create_environment(prepare=prepare).seed_mirror("projects")
    failing_periods.append(get_largest_period(environment))

    result = run_expecting_failure(Backfill, live=True)
    assert (result.status, result.exit_code) == ("failed", 1)
    assert failing_periods[0] in result.verdict
    assert len(environment.list_rows("comments")) == 160 - 88
    assert len(json.loads(STATE.read_text())["comments"]["periods"]) == 9


def test_legacy_update_is_dropped_until_project_is_seeded(cutover):
    legacy = next(u for u in cutover.list_published("RecentActivity") if "read" not in u)
    project = cutover.get_project_row(legacy["project"])
    cutover.remove_row("projects", project["id"])
    assert (run := Backfill.run(live=True)).result.counts["updates"]["dropped"] >= 1
    assert get_commands(run) == [SEED_COMMAND]

    cutover.add_row("projects", project)
    Backfill.run(live=True)
    assert cutover.get_row("updates", legacy["_id"])["isPublished"] is True


def test_comments_of_deleted_period_are_not_created(create_environment):
    environment = create_environment(api_version="january").seed_mirror(
        "projects", "notifications", "commentPeriods"
    )
    environment.eagle.update_record(get_largest_period(environment), isDeleted=True)

    assert Backfill.run(live=True, only="comments").result.counts["comments"]["dropped"] == 88
    assert environment.list_rows("comments", periodId=get_largest_period(environment)) == []


class TestSummaryFile:
    def test_summary_lists_counters_and_skipped_stages(self, cutover):
        Backfill.run(live=True, only="lists,organizations,notifications,updates")
        cutover.eagle.update_record(
            cutover.list_published("Comment")[0]["_id"], comment="x" * 1_100_000
        )

        run = Backfill.run(live=True, summary="summary.json")

        expected = {
            "eagle": run.result.environment["eagle"],
            "live": True,
            "stages": {
                "commentPeriods": {
                    "fetched": 10,
                    "written": 10,
                    "skipped": 0,
                    "dropped": 0,
                    "errors": 0,
                },
                "comments": {
                    "fetched": 160,
                    "written": 159,
                    "skipped": 0,
                    "dropped": 0,
                    "errors": 1,
                },
            },
            "skipped": ["lists", "organizations", "notifications", "updates"],
            "unfinished": ["comments"],
        }
        assert Path("summary.json").read_text() == json.dumps(expected, indent=2) + "\n"

    def test_summary_is_written_if_the_run_fails(self, create_environment):
        def prepare(app):
            app.before_request(lambda: abort(400) if "Organization" in request.full_path else None)

        create_environment(prepare=prepare).seed_mirror("projects")

        run_expecting_failure(Backfill, summary="summary.json")

        summary = json.loads(Path("summary.json").read_text())
        assert (list(summary["stages"]), summary["unfinished"]) == (
            ["lists", "organizations"],
            ["organizations"],
        )

    @pytest.mark.parametrize("path", ["--live", "no-such-directory/summary.json", "."])
    def test_unusable_summary_path_exits_2(self, cutover, path):
        with pytest.raises(UsageError, match="summary"):
            Backfill.run(live=True, summary=path)
