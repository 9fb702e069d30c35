"""A source that is consistently wrong changes few rows, or none, without a reviewed plan."""

import json
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest

from opslib import Backfill, Reconcile, Repair, UsageError
from opslib.common.clock import Clock
from opslib.model.values import ABSENT
from tests.support.environment import (
    PRIVATE,
    SMALL,
    assert_converged,
    get_commands,
    get_written_ids,
)

LARGE = replace(SMALL, documents=200, comments=220, periods=14)


class FastClock(Clock):
    def now(self):
        return super().now() + timedelta(seconds=180)


@pytest.fixture
def environment(create_environment):
    return create_environment(shape=LARGE).seed_mirror()


def list_ids(environment, schema, **fields):
    return [record["_id"] for record in environment.list_published(schema, **fields)]


def remove_field(environment, record_id, field):
    record = environment.eagle.get_record(record_id)
    record.pop(field, None)
    environment.eagle.put_record(record)


def assert_needs_plan(environment, job, **parameters):
    """Assert that a live run writes nothing, and return it."""
    before = environment.take_snapshot()
    run = job.run(live=True, **parameters)
    assert (run.result.exit_code, environment.take_snapshot()) == (3, before)
    assert get_commands(run)[0].startswith(f"opslib repair --plan {run.result.run} --live")
    return run


@pytest.mark.parametrize(
    ("schema", "limit"), [("Document", 50), ("Comment", 50), ("CommentPeriod", 5)]
)
def test_hides_are_written_up_to_the_limit(environment, schema, limit):
    record_ids = list_ids(environment, schema)[:limit]
    for record_id in record_ids:
        environment.eagle.delete_record(record_id)

    # The periods' comments would exceed the limit of a run without ids.
    scope = {"id": record_ids} if schema == "CommentPeriod" else {}
    assert Repair.run(live=True, hide_unpublished=True, **scope).result.exit_code == 0


@pytest.mark.parametrize(
    ("schema", "count", "limit"), [("Document", 120, 50), ("Comment", 51, 50), ("Project", 6, 5)]
)
def test_hides_over_the_limit_need_the_plan(environment, schema, count, limit):
    for record_id in list_ids(environment, schema)[:count]:
        environment.eagle.update_record(record_id, read=PRIVATE)
    environment.eagle.update_record(list_ids(environment, "Organization")[0], city="Terrace")

    run = assert_needs_plan(environment, Repair, hide_unpublished=True, force=True)

    assert f"{count} {schema.lower()}s; the limit is {limit}." in run.result.verdict
    assert Repair.run(plan=run.result.run, live=True).result.exit_code == 0
    assert_converged(environment)


def test_dry_run_over_the_limit_exits_0_and_counts_visibility_changes(environment):
    for record_id in list_ids(environment, "Document")[:120]:
        environment.eagle.delete_record(record_id)

    result = Repair.run(hide_unpublished=True).result

    assert result.exit_code == 0
    assert "hides 120 records from the public" in result.verdict
    assert "the limit is 50" in result.verdict


@pytest.mark.parametrize(("count", "is_written"), [(9, True), (10, False), (37, False)])
def test_hide_of_every_public_row_in_scope_is_limited_to_9(environment, count, is_written):
    project = list_ids(environment, "ProjectNotification")[0]
    [period] = list_ids(environment, "CommentPeriod", project=project)
    for index, record_id in enumerate(list_ids(environment, "Comment", period=period)):
        environment.eagle.delete_record(record_id)
        if index >= count:
            environment.remove_row("comments", record_id)
    before = environment.take_snapshot()

    run = Repair.run(live=True, project=project, hide_unpublished=True)

    assert run.result.exit_code == (0 if is_written else 3)
    assert len(get_written_ids(before, environment.take_snapshot())) == count * is_written


def test_hide_of_every_targeted_row_is_limited_to_9(environment):
    record_ids = list_ids(environment, "Document")[:10]
    for record_id in record_ids:
        environment.eagle.delete_record(record_id)

    assert_needs_plan(environment, Repair, id=record_ids, hide_unpublished=True)


@pytest.mark.parametrize(
    ("schema", "container"), [("Comment", "comments"), ("Document", "documents")]
)
def test_widening_over_the_limit_needs_the_plan(environment, schema, container):
    for record_id in list_ids(environment, schema)[:51]:
        environment.edit_row(container, record_id, read=["staff"])

    assert_needs_plan(environment, Repair, allow_widen=True)


def test_hides_are_counted_although_the_stored_copy_is_private(environment):
    for record_id in list_ids(environment, "Comment")[:51]:
        environment.push_record(record_id, seconds_ago=600, read=PRIVATE)
        environment.edit_row("comments", record_id, read=["public"])

    assert_needs_plan(environment, Repair, hide_unpublished=True)


def test_rerun_of_interrupted_collision_repair_needs_no_plan(environment):
    notification = environment.inject_id_collision()
    [period] = list_ids(environment, "CommentPeriod", project=notification)
    environment.edit_row("commentPeriods", period, projectId=notification, read=["public"])

    assert Repair.run(live=True).result.counts["comments"]["written"] == 88


def test_children_of_hidden_notification_count_only_in_unscoped_run(environment):
    notification = list_ids(environment, "ProjectNotification")[0]
    environment.eagle.update_record(notification, read=PRIVATE)

    unscoped = Repair.run(live=True, hide_unpublished=True)
    scoped = Repair.run(live=True, hide_unpublished=True, project=notification)

    assert "The plan would take 88 comments from the public" in unscoped.result.verdict
    assert (unscoped.result.exit_code, unscoped.result.write_count) == (3, 0)
    assert (scoped.result.exit_code, scoped.result.counts["comments"]["written"]) == (0, 88)


def test_moves_to_other_parents_over_the_limit_need_the_plan(environment):
    target = list_ids(environment, "Project")[-1]
    records = [r for r in environment.list_published("Document") if r["project"] != target]
    for record in records[:51]:
        environment.eagle.update_record(record["_id"], project=target)

    assert_needs_plan(environment, Repair)


@pytest.mark.parametrize(("count", "exit_code"), [(50, 0), (51, 3)])
def test_replaced_values_are_limited_to_50(environment, count, exit_code):
    for record_id in list_ids(environment, "Document")[:count]:
        environment.eagle.update_record(record_id, displayName="New")

    assert Repair.run(live=True).result.exit_code == exit_code


@pytest.mark.parametrize(("count", "exit_code"), [(60, 0), (61, 3)])
def test_replaced_values_are_limited_to_2_percent_if_more(create_environment, count, exit_code):
    environment = create_environment(shape=replace(SMALL, organizations=3000))
    environment.seed_mirror("projects", "organizations")
    for record_id in list_ids(environment, "Organization")[:count]:
        environment.eagle.update_record(record_id, name="New")

    assert Repair.run(live=True, only="organizations").result.exit_code == exit_code


def test_filled_fields_and_list_renames_are_not_counted(environment):
    for record_id in list_ids(environment, "Comment"):
        environment.edit_row("comments", record_id, commentId=ABSENT)
    for record_id in list_ids(environment, "List"):
        environment.eagle.update_record(record_id, name=f"Renamed {record_id}")

    counts = Repair.run(live=True).result.counts

    assert (counts["comments"]["written"], counts["documents"]["written"]) == (220, 200)


def test_descendants_of_hidden_and_restored_parent_are_not_counted(environment):
    notification = list_ids(environment, "ProjectNotification")[0]
    [period] = list_ids(environment, "CommentPeriod", project=notification)
    record = environment.eagle.get_record(period)
    environment.eagle.update_record(period, read=PRIVATE)
    hide = Repair.run(live=True, hide_unpublished=True, id=period)
    assert hide.result.counts["comments"]["written"] == 88

    environment.eagle.put_record(record)
    assert Repair.run(live=True).result.counts["comments"]["written"] == 88


class TestBackfill:
    def test_source_without_comment_field_changes_no_existing_row(self, environment):
        missing_id, *stored_ids = list_ids(environment, "Comment")
        environment.remove_row("comments", missing_id)
        for record_id in stored_ids:
            remove_field(environment, record_id, "comment")
        before = environment.take_snapshot()

        run = Backfill.run(live=True, state="state.json")

        assert get_written_ids(before, environment.take_snapshot()) == {missing_id}
        assert (run.result.exit_code, run.result.counts["comments"]["dropped"]) == (3, 219)
        assert get_commands(run)[0] == f"opslib repair --plan {run.result.run} --live"
        state = json.loads(Path("state.json").read_text())
        stale_periods = {environment.eagle.get_record(key)["period"] for key in stored_ids}
        assert "completedAt" in state["commentPeriods"]
        assert stale_periods.isdisjoint(state.get("comments", {}).get("periods", ()))
        assert "completedAt" not in state.get("comments", {})

    def test_stage_over_the_limit_stops_run_and_plan_includes_descendants(self, environment):
        period_ids = list_ids(environment, "CommentPeriod")[:6]
        for period_id in period_ids:
            sources = {"eagle": environment.eagle.get_record(period_id) | {"read": PRIVATE}}
            environment.edit_row("commentPeriods", period_id, read=["staff"], sources=sources)
            for row in environment.list_rows("comments", periodId=period_id):
                environment.edit_row("comments", row["id"], read=["staff"])

        run = assert_needs_plan(environment, Backfill, only="commentPeriods")

        assert Repair.run(plan=run.result.run, live=True).result.exit_code == 0
        assert_converged(environment)

    def test_later_stages_do_not_run(self, create_environment):
        environment = create_environment(shape=replace(SMALL, organizations=60))
        environment.seed_mirror("projects", "lists", "organizations")
        for record_id in list_ids(environment, "Organization"):
            remove_field(environment, record_id, "name")

        run = assert_needs_plan(environment, Backfill)

        assert list(run.result.counts) == ["lists", "organizations"]


class TestEnvironmentChecks:
    @pytest.mark.parametrize("job", [Backfill, Repair])
    def test_live_run_with_other_source_exits_2_until_forced(
        self, create_environment, monkeypatch, job
    ):
        environment = create_environment().seed_mirror()
        mirror = Reconcile.run().result.environment["mirror"]
        other = create_environment()
        monkeypatch.setenv("COSMOS_ENDPOINT", mirror)
        organization = list_ids(other, "Organization")[0]
        other.eagle.update_record(organization, city="Terrace")
        before = environment.take_snapshot()

        with pytest.raises(UsageError, match="paired"):
            job.run(live=True)
        assert "is paired with" in job.run(force=True).result.verdict
        assert "is paired with" in Reconcile.run().result.verdict
        assert environment.take_snapshot() == before

        assert job.run(live=True, force=True).result.exit_code == 0
        assert environment.get_row("lists", organization)["city"] == "Terrace"
        assert job.run(live=True).result.exit_code == 0

    @pytest.mark.parametrize("scope", [{}, {"only": "lists"}, {"project": "1"}, {"id": "1"}])
    def test_source_with_few_unrelated_projects_exits_2_and_is_not_paired(self, environment, scope):
        for index, record in enumerate(environment.eagle.list_records("Project")):
            environment.eagle.delete_record(record["_id"])
            if index < 5:
                environment.eagle.put_record(record | {"_id": f"abcd{index:020x}"})
        before = environment.take_snapshot()

        with pytest.raises(UsageError, match="shows 12 projects, but Eagle publishes 0"):
            Repair.run(live=True, hide_unpublished=True, **scope)

        assert environment.take_snapshot() == before
        assert not Path("runs/pairings.json").exists()


def test_host_clock_ahead_does_not_reopen_row_that_was_just_pushed(environment):
    comment = environment.list_published("Comment")[0]
    environment.push_record(comment["_id"], read=PRIVATE)
    environment.eagle.put_record(comment)  # as a cached response has it

    run = Repair.run(live=True, clock=FastClock())

    assert (run.result.exit_code, environment.get_row("comments", comment["_id"])["read"]) == (
        3,
        ["staff"],
    )
