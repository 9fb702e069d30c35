"""The message is this job's product, so its wording is tested. Each printed command is run."""

import os
import random
import secrets
import shlex
from pathlib import Path

import pytest
from bson import ObjectId
from flask import request
from pymongo import MongoClient

import opslib
from opslib import Investigate, Reconcile, Repair
from opslib.cli import main
from opslib.common.clock import Clock
from opslib.model.comparison import MASKED
from opslib.model.kinds import KINDS
from opslib.model.values import ABSENT
from opslib.sandbox import fake_demi
from opslib.sandbox.mongod import convert_to_bson
from opslib.sandbox.rate_limit import FixedWindowLimiter
from tests.support.environment import (
    PRIVATE,
    PUBLIC,
    get_commands,
    get_drift,
    get_findings,
    get_written_ids,
    run_expecting_failure,
)
from tests.support.servers.wsgi import serve_on_pooled_server

UNKNOWN_ID = "5fab00000000000000abcdef"
SEAL = {"read": ["compliance"], "sealedAt": "2026-01-01T00:00:00.000Z"}


class SampleIds:
    """A project with documents and a period with comments, and another project."""

    def __init__(self, environment):
        projects = [record["_id"] for record in environment.list_published("Project")]
        self.period, self.project = next(
            (period["_id"], period["project"])
            for period in environment.list_published("CommentPeriod")
            if period["project"] in projects
            and len(environment.list_published("Comment", period=period["_id"])) > 1
            and environment.list_published("Document", project=period["project"])
        )
        self.comments = [
            r["_id"] for r in environment.list_published("Comment", period=self.period)
        ]
        self.comment = self.comments[0]
        self.document = environment.list_published("Document", project=self.project)[0]["_id"]
        self.name = environment.get_project_row(self.project)["name"]
        self.track = environment.get_project_row(self.project)["id"]
        self.other_period, self.other = next(
            (period["_id"], period["project"])
            for period in environment.list_published("CommentPeriod")
            if period["project"] in projects and period["project"] != self.project
        )
        self.other_track = environment.get_project_row(self.other)["id"]


@pytest.fixture
def sample(environment):
    return SampleIds(environment)


@pytest.fixture
def mongodb_and_gateway(environment, mongod, monkeypatch):
    """MongoDB stores Eagle's records as they were generated, and the gateway writes the mirror."""
    name = f"investigate{secrets.token_hex(4)}"
    app = fake_demi.create_app(environment.pushes, key="test-key", limiter=FixedWindowLimiter())
    with MongoClient(mongod) as client, serve_on_pooled_server(app) as url:
        client[name]["epic"].insert_many(map(convert_to_bson, environment.records))
        monkeypatch.setenv("MONGODB_URI", f"{mongod}/{name}")
        monkeypatch.setenv("DEMI_API_BASE", url)
        monkeypatch.setenv("DEMI_APIM_KEY", "test-key")
        yield client[name]["epic"]
        client.drop_database(name)


def run_printed_command(command):
    """Run a printed command in this process, which is much faster than through a notebook."""
    program, job, *words = shlex.split(command)
    assert program == "opslib"
    parameters = {
        word[2:].replace("-", "_"): True if after.startswith("--") else after
        for word, after in zip(words, [*words[1:], "--"], strict=True)
        if word.startswith("--")
    }
    return getattr(opslib, job.capitalize()).run(**parameters)


def apply_repair_step(command):
    """Run a printed dry run, and then the command that it prints to apply its plan."""
    assert command.startswith("opslib repair")
    assert "--live" not in command
    apply_command = get_commands(run_printed_command(command))[0]
    assert "--plan" in apply_command
    return run_printed_command(apply_command)


def assert_no_drift_remains(run, unrelated_kinds=frozenset()):
    assert run.result.exit_code == 3
    assert {kind for kind, _, _ in get_drift(Reconcile.run(comments=True))} == unrelated_kinds
    assert Investigate.run(**run.result.parameters).result.exit_code == 0


def assert_repaired(run, unrelated_kinds=frozenset()):
    apply_repair_step(get_commands(run)[0])
    assert_no_drift_remains(run, unrelated_kinds)


def assert_repushed(run, command):
    assert get_commands(run)[0] == command
    run_printed_command(f"{command} --live")
    assert_no_drift_remains(run)


def assert_no_command(run, reason):
    assert (run.result.exit_code, run.result.drift) == (0, 0)
    [step] = run.result.next_steps
    assert step.command is None
    assert reason in step.what


def add_sibling_document(environment, sample):
    """Add a published document to the sample project, on both sides. Return its id."""
    environment.eagle.put_record(environment.eagle.get_record(sample.document) | {"_id": "cd" * 12})
    environment.push_record("cd" * 12, seconds_ago=600, description="Sibling")
    return "cd" * 12


def get_field_rows(run):
    [table] = run.fields().tables.values()
    return {field: tuple(rest) for field, *rest in table.to_numpy()}


@pytest.mark.parametrize("name", KINDS)
def test_record_without_drift_is_located_and_clean(environment, name):
    kind = KINDS[name]
    run = Investigate.run(id=environment.list_published(kind.dataset or "Comment")[0]["_id"])
    assert run.result.verdict.startswith(f"No drift in {kind.noun} ")
    assert (run.result.exit_code, run.result.drift, get_commands(run)) == (0, 0, [])


@pytest.mark.parametrize("id_type", ["eagle", "track", "url"])
def test_id_collision_is_traced_from_any_id(environment, id_type):
    notification = environment.inject_id_collision()
    track = environment.get_project_row(notification)["id"]
    url = f"https://projects.example/p/{notification}/commenting;currentPage=1"
    run = Investigate.run(id={"eagle": notification, "track": track, "url": url}[id_type])
    assert run.result.verdict == (
        f"5 documents and 1 comment period are stored under Track project {track}, but their "
        f"parent is notification {notification}. The wrong parent is private, so the public cannot "
        "see 5 documents, 1 comment period and 88 comments."
    )
    assert run.result.drift == 94
    assert run.result.findings["comments"] == {"aclMismatch": 88, "misfiledParent": 88}
    assert_repaired(run)


def test_hidden_comment_is_traced_to_its_period(each_environment):
    notification = each_environment.inject_id_collision()
    track = each_environment.get_project_row(notification)["id"]
    [period] = (
        r["_id"] for r in each_environment.list_published("CommentPeriod", project=notification)
    )
    comment = each_environment.list_published("Comment", period=period)[0]["_id"]
    before = each_environment.take_snapshot()
    run = Investigate.run(id=comment)
    assert each_environment.take_snapshot() == before
    assert run.result.verdict.startswith(
        f"Comment period {period} is stored under Track project {track}, but its parent is notif"
    )
    chain = run.chain().tables["From the top down"]
    assert chain[["role", "id", "in Eagle", "in DEMI", "should be"]].to_numpy().tolist() == [
        ["ancestor", notification, "published", "public", "as it is"],
        ["wrong parent", track, "not published", "staff", "as it is"],
        ["ancestor", period, "published", "staff", "public"],
        ["this record", comment, "published", "staff", "public"],
    ]
    assert get_field_rows(run)["projectId"] == ("differs", notification, track)
    assert_repaired(run, unrelated_kinds={"documents"})


@pytest.mark.parametrize("api_version", ["january", "december"])
@pytest.mark.parametrize("state", ["clean", "misfiled", "missing"])
def test_period_needs_few_requests_and_reads_only_its_comments(
    create_environment, api_version, state
):
    environment = create_environment(api_version=api_version).seed_mirror()
    period = environment.list_published("CommentPeriod")[0]["_id"]
    if state == "misfiled":
        environment.inject_id_collision()
    if state == "missing":
        environment.remove_row("commentPeriods", period)
    run = Investigate.run(id=period)
    assert run.result.exit_code == (0 if state == "clean" else 3)
    assert len(environment.requests) <= 15
    for path in environment.requests:
        is_lookup = "_id%5D=" in path or "[_id]=" in path or "/document?docIds=" in path
        assert is_lookup or "dataset=Project" in path or f"comment?period={period}&count" in path


def test_only_root_containers_are_scanned_whole(environment, sample):
    scans = []

    class ScanSpy:
        def __getattr__(self, name):
            return getattr(environment.store, name)

        def scan_rows(self, container, *, where=None, fields=None):
            scans.append((container, where))
            return environment.store.scan_rows(container, where=where, fields=fields)

    for id_type in (sample.project, sample.period, sample.comment, sample.document):
        Investigate.run(id=id_type, store=ScanSpy())
    assert {"documents", "comments"} <= {container for container, _ in scans}
    assert {container for container, where in scans if where is None} == {
        "projects",
        "notifications",
    }


def test_missing_period_explains_missing_comments(environment, sample):
    environment.remove_row("commentPeriods", sample.period)
    for comment in sample.comments:
        environment.remove_row("comments", comment)
    run = Investigate.run(
        id=f"https://projects.example/p/{sample.project}/cp/{sample.period}/details"
    )
    assert run.result.verdict == (
        f"Eagle publishes comment period {sample.period}, but DEMI lacks it. "
        f"So the public cannot see 1 comment period and {len(sample.comments)} comments."
    )
    assert_repaired(run)


def test_missing_document_is_located_in_eagle(environment, sample):
    environment.remove_row("documents", sample.document)
    run = Investigate.run(id=sample.document)
    assert run.result.verdict.endswith(", but DEMI lacks it.")
    assert get_findings(run) == {("documents", "eagleOnly", sample.document)}
    assert_repaired(run)


def test_missing_project_needs_seed(environment, sample):
    row = environment.get_project_row(sample.project)
    environment.remove_row("projects", sample.track)
    run = Investigate.run(id=sample.period)
    assert run.result.verdict.startswith(f'Eagle publishes project "{sample.name}", but DEMI lacks')
    assert get_commands(run)[0] == "npm run db:seed-nosql -- --live --only projects"
    environment.add_row("projects", row)
    assert Investigate.run(id=sample.period).result.exit_code == 0


def test_unpublished_comment_is_leak(environment, sample):
    environment.eagle.update_record(sample.comment, read=PRIVATE)
    run = Investigate.run(id=sample.comment)
    assert run.result.verdict == (
        f"Eagle no longer publishes comment {sample.comment}, but the public can still read it in "
        "DEMI."
    )
    assert_repaired(run)


@pytest.mark.parametrize("api_version", ["january", "december"])
@pytest.mark.parametrize("subject", ["project", "period", "comment", "document"])
def test_leaks_are_traced_to_unpublished_project(create_environment, api_version, subject):
    environment = create_environment(api_version=api_version).seed_mirror()
    sample = SampleIds(environment)
    environment.eagle.update_record(sample.project, read=PRIVATE)
    run = Investigate.run(id=getattr(sample, subject))
    cause, effect = run.result.verdict.split(". ")
    assert cause == (
        f'Eagle no longer publishes project "{sample.name}", '
        "but the public can still read it in DEMI"
    )
    assert effect.startswith("That also affects ")
    assert_repaired(run)


def test_incomplete_cascade_is_leak_under_project(environment, sample):
    environment.eagle.update_record(sample.project, read=PRIVATE)
    environment.edit_row("projects", sample.track, read=["staff"])
    run = Investigate.run(id=sample.period)
    assert run.result.verdict.startswith(
        f"Eagle does not publish project {sample.project}, but the public can still read comment "
        f"period {sample.period} under it. That also affects {len(sample.comments)} comments."
    )
    assert f"opslib investigate {sample.project}" in get_commands(run)
    apply_repair_step(get_commands(run)[0])
    assert Investigate.run(id=sample.period).result.exit_code == 0
    assert_repaired(Investigate.run(id=sample.project))


def test_public_track_only_project_is_leak(environment):
    track = environment.list_rows("projects", eagleId=None)[0]["id"]
    private_run = Investigate.run(id=track)
    assert "so DEMI correctly keeps it private" in private_run.result.verdict
    assert_no_command(private_run, "only once Eagle publishes it")
    environment.edit_row("projects", track, read=PUBLIC)
    run = Investigate.run(id=track)
    assert run.result.verdict.startswith("Only Track knows project ")
    assert_repaired(run)


def test_period_with_wrong_access_explains_comments(environment, sample):
    environment.edit_row("commentPeriods", sample.period, read=["staff"])
    for comment in sample.comments:
        environment.edit_row("comments", comment, read=["staff"])
    run = Investigate.run(id=sample.track)
    assert run.result.verdict == (
        f"Comment period {sample.period} has the wrong access: stored as staff, expected "
        f"public. So the public cannot see 1 comment period and {len(sample.comments)} comments."
    )
    assert_repaired(run)


def test_leak_is_reported_before_misfiled_period(environment):
    notification = environment.inject_id_collision()
    period = environment.list_published("CommentPeriod", project=notification)[0]["_id"]
    comment = environment.list_published("Comment", period=period)[0]["_id"]
    environment.edit_row("comments", comment, read=PUBLIC)
    environment.eagle.update_record(comment, read=PRIVATE)
    run = Investigate.run(id=period)
    assert run.result.verdict.startswith(f"Eagle no longer publishes comment {comment}, but")
    assert f"Comment period {period} is stored under Track project" in run.result.verdict
    assert_repaired(run, unrelated_kinds={"documents"})


def test_possible_document_takedown_needs_allow_widen(environment, sample):
    environment.edit_row("documents", sample.document, read=["staff"])
    run = Investigate.run(id=sample.document)
    assert run.result.verdict.endswith("Staff may have taken it down on purpose.")
    assert run.result.next_steps[0].what.startswith("Ask staff")
    assert_repaired(run)


def test_possible_project_takedown_explains_hidden_comments(
    environment, sample, mongodb_and_gateway
):
    environment.edit_row("projects", sample.track, read=["staff"])
    Repair.run(live=True)  # narrows its descendants, as DEMI's cascade would
    run = Investigate.run(id=sample.period)
    assert run.result.verdict == (
        f'Project "{sample.name}" has the wrong access: stored as staff, expected public. '
        f"So the public cannot see 1 project, 1 comment period and {len(sample.comments)} "
        "comments. Staff may have taken it down on purpose."
    )
    ids = run.folder.path / "possible-takedowns-project.txt"
    assert_repushed(run, f"opslib repush --kind project --ids-file {ids} --allow-widen")


def test_project_flag_mismatch_needs_repush(environment, sample, mongodb_and_gateway):
    environment.edit_row("projects", sample.track, isPublished=False)
    run = Investigate.run(id=sample.project)
    assert run.result.verdict.endswith("has the wrong access: isPublished disagrees with read.")
    assert_repushed(run, f"opslib repush --from-run {run.result.run}")


def test_duplicate_shows_both_copies(environment, sample):
    environment.add_row(
        "documents",
        environment.get_row("documents", sample.document) | {"projectId": sample.other_track},
    )
    run = Investigate.run(id=sample.document)
    assert "has more than one copy in DEMI (stored under " in run.result.verdict
    assert {title.split()[-1] for title in run.fields().tables} == {
        sample.track,
        sample.other_track,
    }
    assert_repaired(run)


def test_stale_content_shows_eagle_value_and_stored_length(environment, sample):
    old = environment.get_row("documents", sample.document)["description"]
    environment.eagle.update_record(sample.document, description="Amended")
    run = Investigate.run(id=sample.document)
    assert "is out of date in DEMI (differs in description)." in run.result.verdict
    assert run.result.possible_redactions == 1
    field_rows = get_field_rows(run)
    assert next(iter(field_rows.items())) == (
        "description",
        ("differs", "Amended", f"({len(old)} characters)"),
    )
    assert field_rows["fileExt"] == ("same", "pdf", "pdf")
    assert_repaired(run)


def test_pending_restamp_needs_attention_without_drift(environment, sample):
    pending = {"parentFieldsPending": True, "parentFieldsPendingAt": "2026-01-01T00:00:00.000Z"}
    environment.edit_row("documents", sample.document, **pending)
    run = Investigate.run(id=sample.document)
    assert run.result.verdict.endswith("so the search chunks are stale.")
    assert run.result.drift == 0
    assert_repaired(run)


@pytest.mark.parametrize("name", ["lists", "organizations", "updates"])
@pytest.mark.parametrize("fault", ["stale", "missing", "leak"])
def test_record_without_project_is_repaired(environment, name, fault):
    kind = KINDS[name]
    key = next(r["_id"] for r in environment.list_published(kind.dataset) if not r.get("project"))
    if fault == "missing":
        environment.remove_row(kind.container, key)
    elif fault == "stale":
        environment.eagle.update_record(key, type="Changed", city="Changed")
    else:
        environment.eagle.update_record(key, read=PRIVATE)
    run = Investigate.run(id=key)
    words = {"stale": "is out of date", "missing": "DEMI lacks it", "leak": "no longer publishes"}
    assert words[fault] in run.result.verdict
    assert get_commands(run)[0].endswith("--hide-unpublished") == (fault == "leak")
    assert_repaired(run)


def test_renamed_list_item_adds_document_repair(environment):
    item = environment.list_published("Document")[0]["type"]
    environment.eagle.update_record(item, name="Renamed")
    first, second = get_commands(Investigate.run(id=item))
    apply_repair_step(first)
    assert {kind for kind, _, _ in get_drift(Reconcile.run())} == {"documents"}
    apply_repair_step(second)
    assert get_drift(Reconcile.run()) == set()


@pytest.mark.parametrize(
    ("subject", "partition_key"),
    [
        *(("document", key) for key in ("9999", "", ABSENT)),
        *(("period", key) for key in (UNKNOWN_ID, None)),
        *(("comment", key) for key in (UNKNOWN_ID, "", ABSENT)),
    ],
)
def test_row_under_unknown_partition_is_moved(environment, sample, subject, partition_key):
    kind = KINDS[{"period": "commentPeriods"}.get(subject, f"{subject}s")]
    environment.edit_row(
        kind.container, getattr(sample, subject), **{kind.partition_field: partition_key}
    )
    run = Investigate.run(id=getattr(sample, subject))
    where = (
        f'"{partition_key}", which is unknown'
        if partition_key in ("9999", UNKNOWN_ID)
        else "no parent"
    )
    assert f"is stored under {where}, but its parent is " in run.result.verdict
    assert_repaired(run)


def test_leak_under_unknown_partition_is_hidden(environment, sample):
    environment.edit_row("documents", sample.document, projectId="9999")
    environment.eagle.delete_record(sample.document)
    run = Investigate.run(id=sample.document)
    assert_repaired(run)


@pytest.mark.parametrize("id_type", ["row", "project", "other"])
@pytest.mark.parametrize("subject", ["document", "period"])
def test_row_moved_to_other_project_is_no_leak(environment, sample, subject, id_type):
    environment.eagle.update_record(getattr(sample, subject), project=sample.other)
    run = Investigate.run(id=getattr(sample, subject if id_type == "row" else id_type))
    assert f"project {sample.track}, but its parent is " in run.result.verdict
    assert f"project {sample.other_track}." in run.result.verdict
    assert {finding for _, finding, _ in get_drift(run)} == {"misfiledParent"}
    assert_repaired(run)


@pytest.mark.parametrize("id_type", ["comment", "period", "other_period", "other"])
def test_comment_under_other_period_is_no_leak(environment, sample, id_type):
    environment.edit_row(
        "comments", sample.comment, periodId=sample.other_period, projectId=sample.other_track
    )
    run = Investigate.run(id=getattr(sample, id_type))
    assert run.result.verdict == (
        f"Comment {sample.comment} is stored under comment period {sample.other_period}, "
        f"but its parent is comment period {sample.period}."
    )
    assert_repaired(run)


def test_comments_with_stale_project_id_are_one_cause(environment, sample):
    for comment in sample.comments:
        environment.edit_row("comments", comment, projectId=sample.other_track)
    run = Investigate.run(id=sample.period)
    assert run.result.verdict == (
        f"{len(sample.comments)} comments have projectId {sample.other_track}, but "
        f"their comment period belongs to {sample.track}."
    )
    assert_repaired(run)


def test_comments_of_unpublished_period_are_correctly_hidden(environment, sample):
    environment.push_record(sample.period, read=PRIVATE)
    run = Investigate.run(id=sample.project)
    assert run.result.verdict.endswith(
        f"Eagle does not publish comment period {sample.period}, so DEMI correctly hides it. "
        f"That also affects {len(sample.comments)} comments."
    )
    assert_no_command(run, "must first publish")


def test_sealed_row_has_no_command_and_no_values(environment, sample):
    environment.edit_row("documents", sample.document, **SEAL, description="Sealed wording")
    run = Investigate.run(id=sample.document)
    assert "(sealed). So the public cannot see it." in run.result.verdict
    assert_no_command(run, "No command overrides")
    assert get_field_rows(run)["description"][2] == MASKED


def test_unpublished_content_is_omitted(environment, sample):
    description = environment.get_row("documents", sample.document)["description"]
    environment.eagle.delete_record(sample.document)
    field_rows = get_field_rows(Investigate.run(id=sample.document))
    assert field_rows["read"][0] == "differs"
    assert description not in str(field_rows)


def test_scheduled_update_is_clean_but_not_live(create_environment):
    environment = create_environment(api_version="january").seed_mirror()
    update = environment.list_published("RecentActivity", status="published")[0]["_id"]
    environment.push_record(update, publishDate="2999-01-01T00:00:00.000Z")
    result = Investigate.run(id=update).result
    assert result.verdict.endswith("The public cannot see it in DEMI, because it is not live.")
    assert result.exit_code == 0


def test_projects_with_same_eagle_id_are_compared_together(environment):
    row = environment.get_row("projects", "1")
    project, eagle_row_id = row["eagleId"], f"eagle-{row['eagleId']}"
    environment.add_row("projects", row | {"id": eagle_row_id, "sourceSystem": "eagle"})
    environment.edit_row(
        "documents",
        environment.list_published("Document", project=project)[0]["_id"],
        projectId=eagle_row_id,
    )
    for id_type in (eagle_row_id, "1"):
        run = Investigate.run(id=id_type)
        assert set(run.chain().tables["From the top down"]["id"]) == {eagle_row_id, "1"}
        assert (
            f"under project {eagle_row_id}, but its parent is Track project 1."
            in run.result.verdict
        )
    assert_repaired(run)


def test_missing_notification_explains_misfiled_rows(environment):
    notification = environment.inject_id_collision()
    environment.remove_row("notifications", notification)
    run = Investigate.run(id=environment.get_project_row(notification)["id"])
    assert run.result.verdict.startswith("Eagle publishes notification ")
    assert run.result.verdict.endswith(
        "but DEMI lacks it. So the public cannot see 1 notification, 5 documents, 1 comment period "
        "and 88 comments."
    )
    assert_repaired(run)


def test_record_without_parent_has_no_command(environment, sample):
    environment.eagle.update_record(sample.document, project=UNKNOWN_ID)
    environment.remove_row("documents", sample.document)
    run = Investigate.run(id=sample.document)
    assert get_findings(run) == {("documents", "unresolvedParent", sample.document)}
    assert_no_command(run, "until Eagle publishes every ancestor")


def test_missing_comment_is_located_by_id(environment, sample):
    environment.remove_row("comments", sample.comment)
    run = Investigate.run(id=sample.comment)
    assert run.result.verdict == f"Eagle publishes comment {sample.comment}, but DEMI lacks it."
    assert_repaired(run)


def test_unknown_id_exits_2(environment, sample):
    assert run_expecting_failure(Investigate, id="9999").verdict.startswith(
        "Neither the mirror nor Eagle's public records have the id 9999"
    )
    assert run_expecting_failure(Investigate, id="1" * 24).exit_code == 2
    environment.edit_row("comments", sample.comment, periodId=UNKNOWN_ID)
    assert (
        f'"opslib investigate {sample.comment}"'
        in run_expecting_failure(Investigate, id=UNKNOWN_ID).verdict
    )


def test_empty_eagle_is_read_failure(environment, sample):
    for record in environment.records:
        environment.eagle.delete_record(record["_id"])
    result = run_expecting_failure(Investigate, id=sample.period)
    assert (result.exit_code, [step.purpose for step in result.next_steps]) == (1, ["resume"])
    assert "Eagle returned no projects at all" in result.verdict


def test_eagle_of_other_environment_exits_2(environment, sample, create_environment, monkeypatch):
    mirror = os.environ["COSMOS_ENDPOINT"]
    create_environment(seed=1)
    monkeypatch.setenv("COSMOS_ENDPOINT", mirror)
    result = run_expecting_failure(Investigate, id=sample.period)
    assert (result.exit_code, result.next_steps) == (2, [])
    assert "different environments" in result.verdict


def test_unread_comments_fail_run(create_environment):
    def install_hooks(app):
        app.before_request(lambda: ({}, 500) if request.path.endswith("/comment") else None)

    sample = SampleIds(create_environment(prepare=install_hooks).seed_mirror())
    for id_type in (sample.period, sample.comment):
        result = run_expecting_failure(Investigate, id=id_type, clock=Clock(speed=1000))
        assert (result.exit_code, result.drift) == (1, None)
        assert result.verdict.startswith(
            f"The comments of period {sample.period} could not be read"
        )
        assert "No drift" not in result.verdict


def test_drift_fixed_by_concurrent_push_is_not_reported(create_environment):
    pending_pushes = []

    def install_hooks(app):
        @app.before_request
        def send_pending_push():
            if pending_pushes and "dataset=Document" in request.full_path:
                pending_pushes.pop()()

    environment = create_environment(prepare=install_hooks).seed_mirror()
    document = SampleIds(environment).document
    pending_pushes.append(lambda: environment.push_record(document, description="Amended"))
    assert Investigate.run(id=document).result.exit_code == 0
    assert not pending_pushes


@pytest.mark.parametrize("seed", range(6))
def test_findings_match_reconcile_and_commands_repair_them(environment, sample, seed):
    generator = random.Random(seed)
    tree_rows = [
        (kind, row["id"])
        for kind in (KINDS["documents"], KINDS["commentPeriods"], KINDS["comments"])
        for row in environment.list_rows(kind.container, projectId=sample.track)
    ]
    faults = [
        lambda kind, key: environment.remove_row(kind.container, key),
        lambda kind, key: environment.eagle.update_record(key, read=PRIVATE),
        lambda kind, key: environment.edit_row(kind.container, key, read=["staff"]),
        lambda kind, key: environment.edit_row(kind.container, key, projectId=sample.other_track),
    ]
    for kind, key in generator.sample(tree_rows, 4):
        generator.choice(faults)(kind, key)
    run = Investigate.run(id=sample.project)
    assert get_drift(run) == get_drift(Reconcile.run(comments=True)) != set()
    for step in run.result.next_steps:
        if step.command.startswith("opslib repair") and not step.is_alternative:
            apply_repair_step(step.command)
    assert get_drift(Reconcile.run(comments=True)) == set()


def test_history_lists_runs_against_this_mirror(create_environment):
    create_environment().seed_mirror().inject_id_collision()
    Repair.run(live=True)  # the same ids, in another mirror
    environment = create_environment().seed_mirror()
    notification = environment.inject_id_collision()
    period = environment.list_published("CommentPeriod", project=notification)[0]["_id"]
    assert "No earlier run" in repr(Investigate.run(id=period).history())
    reconciles = [Reconcile.run() for _ in range(3)]
    repair = Repair.run(live=True)
    run = Investigate.run(id=period)
    table = run.history().tables["Newest first"]
    table = table[table["id"] == period]
    assert table[["last run", "action"]].to_numpy().tolist() == [
        [repair.result.run, "done: move"],
        [reconciles[-1].result.run, "would move"],
    ]
    assert table["seen"].iloc[1].startswith("3 runs since ")
    assert repair.result.run in run.result.summary[-1]


def test_history_reads_journal_of_interrupted_run(environment, sample):
    environment.eagle.update_record(sample.document, description="Amended")
    corrupt, interrupted = Reconcile.run(), Repair.run(live=True)
    corrupt.folder.findings_file.write_bytes(b"\xff\n" + sample.document.encode() + b',"\x00')
    interrupted.folder.findings_file.unlink()
    interrupted.folder.manifest_file.unlink()
    interrupted.folder.write_result(interrupted.result.model_copy(update={"status": "interrupted"}))
    table = Investigate.run(id=sample.document).history().tables["Newest first"]
    assert table["last run"].tolist() == [interrupted.result.run]
    assert "did not finish" in table["action"][0]


def test_name_cannot_imitate_history_or_output(environment, sample):
    forged = f"x\n{sample.period},commentPeriods,held,,,,done: hide\nNext: y"
    environment.eagle.update_record(sample.document, displayName=forged)
    Reconcile.run()
    assert "No earlier run" in repr(Investigate.run(id=sample.period).history())
    result = Investigate.run(id=sample.document).result
    assert "\n" not in "".join([result.verdict, *result.summary])


def test_command_prints_cause_and_saves_no_private_text(environment, sample, capfd):
    stored = {"author": "Ann Oldname", "comment": "Oldtext", "location": "Oldtown"}
    environment.push_record(sample.comment, seconds_ago=600, isAnonymous=False, **stored)
    edited = {"author": "Ann Newname", "comment": "Newtext"}
    environment.eagle.update_record(sample.comment, **edited)
    field_rows = get_field_rows(Investigate.run(id=sample.comment))
    assert field_rows["author"][0] == field_rows["comment"][0] == "differs"
    assert (field_rows["location"][0], field_rows["sources.eagle"][0]) == ("same", "differs")

    exit_code = main(["investigate", sample.comment])
    stdout, stderr = capfd.readouterr()
    lines = stdout.splitlines()
    (command,) = (line.strip() for line in lines if line.strip().startswith("opslib repair"))
    assert exit_code == 3
    assert f"{sample.comment} is out of date in DEMI (differs in author, comment)." in stdout
    saved = {path.name: path.read_text() for path in Path(lines[-1]).iterdir()}
    assert "sources.eagle" in saved["report.html"]
    all_text = "".join([stdout, stderr, *saved.values()])
    assert [text for text in (*stored.values(), *edited.values()) if text in all_text] == []
    assert apply_repair_step(command).result.exit_code == 0
    assert get_drift(Reconcile.run(comments=True)) == set()


def test_first_step_for_leak_changes_only_that_record(environment, sample):
    leaked, hidden = sample.document, add_sibling_document(environment, sample)
    environment.eagle.update_record(leaked, read=PRIVATE)
    environment.remove_row("documents", hidden)
    before = environment.take_snapshot()

    apply_repair_step(get_commands(Investigate.run(id=leaked))[0])

    assert get_written_ids(before, environment.take_snapshot()) == {leaked}


@pytest.mark.parametrize("subject", ["comment", "period", "project"])
def test_comment_that_eagle_moved_to_other_project_stays_public(environment, sample, subject):
    environment.eagle.update_record(sample.comment, period=sample.other_period)

    run = Investigate.run(id=getattr(sample, subject))

    assert get_drift(run) == {("comments", "misfiledParent", sample.comment)}
    assert_repaired(run)
    row = environment.get_row("comments", sample.comment)
    assert (row["periodId"], row["read"]) == (sample.other_period, PUBLIC)


def test_missing_document_with_project_stored_as_text_is_created(create_environment):
    def install_hooks(app):
        """eagle-api's parent filter matches only a parent id that is stored as an ObjectId."""

        @app.before_request
        def match_nothing():
            if request.args.get("dataset") == "Document" and "project" in request.full_path:
                return [{"searchResults": [], "meta": []}]
            return None

    environment = create_environment(prepare=install_hooks).seed_mirror()
    document = SampleIds(environment).document
    environment.remove_row("documents", document)

    assert_repaired(Investigate.run(id=document))


@pytest.mark.full_report
def test_redacted_text_and_private_names_reach_no_run_file(environment, sample):
    environment.edit_row("documents", sample.document, description="Ann, 12 Elm Street")
    draft = add_sibling_document(environment, sample)
    environment.push_record(draft, read=PRIVATE, displayName="Elm Street draft")

    for record_id in (sample.document, draft, sample.project):
        Investigate.run(id=record_id)

    assert not any("Elm Street" in path.read_text() for path in Path("runs").rglob("*.*"))


@pytest.mark.parametrize(
    ("fields", "expected"), [(SEAL, "sealed"), ({"read": ["compliance"]}, "compliance")]
)
def test_chain_calls_only_real_seal_sealed(environment, sample, fields, expected):
    environment.edit_row("documents", sample.document, **fields)

    run = Investigate.run(id=sample.document)

    assert run.chain().tables["From the top down"]["in DEMI"].iloc[-1] == expected
    assert ("sealed" in run.result.verdict) == (expected == "sealed")


def get_subject_id(run):
    return run.chain().tables["From the top down"].query("role == 'this record'")["id"].item()


@pytest.mark.parametrize(
    "query", ["Côte d'Or Route 97", "cote d\u2019or  route 97", '"ROUTE 97, côte"']
)
def test_name_selects_only_matching_project(environment, sample, query):
    environment.edit_row("projects", sample.track, name="Côte d'Or Route 97")
    assert get_subject_id(Investigate.run(id=query)) == sample.track


def test_name_finds_document_that_only_eagle_has(environment, sample):
    environment.eagle.update_record(sample.document, displayName="Quartz appendix")
    environment.remove_row("documents", sample.document)
    assert get_drift(Investigate.run(id="quartz")) == {("documents", "eagleOnly", sample.document)}


def test_ambiguous_name_lists_public_candidates(environment):
    exact, longer, private = (r["_id"] for r in environment.list_published("Document")[-3:])
    environment.push_record(exact, displayName="Quartz map")
    environment.push_record(longer, displayName="Quartz map, revised")
    environment.push_record(private, displayName="Quartz draft", read=PRIVATE)

    result = run_expecting_failure(Investigate, id="quartz")

    assert result.exit_code == 2
    assert [key in result.verdict for key in (exact, longer, private)] == [True, True, False]
    assert get_subject_id(Investigate.run(id="quartz map")) == exact


@pytest.mark.parametrize(
    "query", ["no such name", "ab" * 11 + "c", " ", "?!", "x" * 301, None, f"{UNKNOWN_ID},15"]
)
def test_unusable_id_or_name_exits_2(environment, query):
    assert run_expecting_failure(Investigate, id=query).exit_code == 2


def test_attachments_of_unpublished_comment_come_from_its_row(environment, sample):
    public, hidden = (r["_id"] for r in environment.list_published("Document")[-2:])
    environment.push_record(hidden, read=PRIVATE)
    environment.push_record(sample.comment, documents=[public, hidden])
    environment.eagle.update_record(sample.comment, read=PRIVATE)

    run = Investigate.run(id=sample.comment)

    assert run.attachment_ids == [public, hidden]
    assert run.attachments.tables["Attachments"].to_numpy().tolist() == [
        [public, environment.eagle.get_record(public)["displayName"], True, True],
        [hidden, "", False, False],
    ]


@pytest.mark.parametrize("subject", ["project", "period", "comment"])
def test_mongodb_source_explains_deleted_comment(
    environment, sample, mongodb_and_gateway, monkeypatch, subject
):
    monkeypatch.setenv("OPSLIB_SOURCE", "mongodb")
    monkeypatch.delenv("EAGLE_API_BASE")
    mongodb_and_gateway.delete_one({"_id": ObjectId(sample.comment)})

    run = Investigate.run(id=getattr(sample, subject))

    assert get_drift(run) == {("comments", "unpublishedOrDeleted", sample.comment)}
    assert "(deleted in Eagle)" in run.result.verdict
    assert_repaired(run)
    assert environment.requests == []
