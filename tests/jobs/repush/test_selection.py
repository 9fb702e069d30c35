from datetime import UTC, datetime
from pathlib import Path

import pytest

from opslib import UsageError
from opslib.runs.directory import RunDirectory
from opslib.runs.manifest import write_manifest
from opslib.settings import MongoSettings
from tests.support.fake_gateway import (
    STAFF,
    build_comments,
    build_record,
    get_findings,
    make_id,
    make_ids,
)

OLD, CUT = datetime(2025, 12, 31, 23, 59, tzinfo=UTC), datetime(2026, 1, 1, tzinfo=UTC)


def create_source_run(job="reconcile", status="attention", mirror=None, **numbers_by_kind):
    directory = RunDirectory.create_for_job(job, CUT)
    result = directory.begin_run(job, CUT)
    result.mark_finished(status, "", at=CUT)
    result.environment = {"mirror": mirror} if mirror else {}
    directory.write_result(result)
    for push_kind, number in numbers_by_kind.items():
        directory.get_ids_file(push_kind).write_text(f"{make_id(number)}\n")
    return directory.path.name


def test_since_is_inclusive_and_reads_dates_stored_as_text(epic, gateway, run_repush):
    epic.insert_many(
        [
            build_record("Comment", 1, dateAdded=OLD, dateUpdated=OLD),
            build_record("Comment", 2, dateAdded=OLD, dateUpdated=CUT),
            build_record("Comment", 3, dateAdded=CUT),
            build_record("Comment", 4, dateUpdated="2026-02-01"),
            build_record("Comment", 5),
        ]
    )
    run = run_repush(since="2026-01-01")
    assert sorted(gateway.ids) == make_ids(2, 3, 4)
    assert "[repush] --since skipped 1 record with no date." in run.result.summary


def test_since_on_projects_reads_every_legislation_block(epic, gateway, run_repush):
    old, new = {"dateUpdated": OLD}, {"dateUpdated": CUT}
    epic.insert_one(build_record("Project", 1, legislation_2002=old, legislation_2018=None))
    epic.insert_one(build_record("Project", 2, legislation_2002=old, legislation_2025=new))
    run = run_repush(kind="project", since="2026-01-01", allow_widen=True)
    assert gateway.ids == make_ids(2)
    assert "set no timestamp" in run.result.summary[-1]


def test_ids_file_pushes_its_ids_and_lists_missing_ones(epic, gateway, run_repush):
    epic.insert_many([*build_comments(3), build_record("Document", 8)])
    Path("ids.txt").write_text("\n".join(make_ids(2, 8, 9)))
    run = run_repush(ids_file="ids.txt")
    assert gateway.ids == make_ids(2)
    assert get_findings(run) == [(make_id(8), "notInMongo"), (make_id(9), "notInMongo")]
    assert run.result.exit_code == 3


def test_record_without_read_is_pushed_and_reported(epic, gateway, run_repush):
    epic.insert_many(build_comments(2))
    epic.update_one({"commentId": 2}, {"$unset": {"read": ""}})
    run = run_repush()
    assert (get_findings(run), run.result.exit_code) == ([(make_id(2), "noRead")], 0)
    assert sorted(gateway.ids) == make_ids(1, 2)


def test_from_run_pushes_parent_kinds_first(epic, gateway, run_repush):
    schemas = ("Comment", "CommentPeriod", "Document", "ProjectNotification", "Project", "Comment")
    epic.insert_many(build_record(name, number) for number, name in enumerate(schemas, 1))
    run = create_source_run(
        comment=1, commentPeriod=2, document=3, projectNotification=4, project=5
    )
    assert run_repush(from_run=run, state="r.json", allow_widen=True).result.exit_code == 0
    assert gateway.ids == make_ids(5, 4, 3, 2, 1)
    assert Path("r.commentPeriod.json").is_file()
    run_repush(from_run=run, state="r.json")
    assert len(gateway.pushes) == 5


def test_from_run_excludes_updates_without_allow_email(epic, gateway, run_repush):
    epic.insert_many([build_record("Comment", 1), build_record("RecentActivity", 2)])
    source = create_source_run(comment=1, recentActivity=2)
    run = run_repush(from_run=source)
    assert (gateway.ids, get_findings(run)) == (make_ids(1), [(make_id(2), "held")])
    assert run.result.exit_code == 3
    assert run.result.next_steps[0].command.endswith("held-recentActivity.txt --allow-email")
    run_repush(from_run=source, kind="recentActivity", allow_email=True)
    assert gateway.ids == make_ids(1, 2)


def test_from_run_without_ids_is_clean(epic, gateway, run_repush):
    epic.insert_many(build_comments(1))
    assert run_repush(from_run=create_source_run(status="clean")).result.exit_code == 0
    assert gateway.pushes == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"job": "doctor"}, "needs a reconcile, a repair"),
        ({"status": "failed"}, "did not finish"),
        ({"mirror": "sqlite:///other.db", "comment": 1}, "ran against sqlite:///other.db"),
    ],
)
def test_from_run_with_unusable_run_exits_2(
    source, message, epic, gateway, run_repush, monkeypatch
):
    monkeypatch.setenv("COSMOS_ENDPOINT", "sqlite:///mirror.db")
    with pytest.raises(UsageError, match=message):
        run_repush(from_run=create_source_run(**source))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"kind": "projectNotification", "since": "2026-01-01"}, "remove --since"),
        ({"kind": "recentActivity"}, "--allow-email"),
        ({"kind": "project"}, "undo what staff did.*--allow-widen"),
        ({"kind": "document"}, "undo what staff did.*--allow-widen"),
        ({"kind": "lists"}, "unknown"),
        ({"kind": ""}, "empty"),
        ({"ids_file": " "}, "blank"),
        ({"ids_file": "absent.txt"}, "cannot be read"),
        ({"from_run": "a-run", "since": "2026-01-01"}, "selects the records"),
        ({"rate": 0}, "Invalid rate"),
        ({"limit": 0}, "Invalid limit"),
    ],
)
def test_bad_parameters_send_nothing(parameters, message, epic, gateway, run_repush):
    with pytest.raises(UsageError, match=message):
        run_repush(**parameters)
    assert gateway.pushes == []


def test_dry_run_without_settings_names_all_variables(run_repush):
    names = "(?s)MONGODB_SERVICE_HOST.*MONGODB_URI.*DEMI_API_BASE.*DEMI_APIM_KEY"
    with pytest.raises(UsageError, match=names):
        run_repush(live=False)


def test_empty_database_exits_2(epic, gateway, run_repush):
    with pytest.raises(UsageError, match="Check MONGODB_DATABASE"):
        run_repush()


def test_eagle_api_variables_select_database(epic, gateway, run_repush, monkeypatch):
    epic.insert_many(build_comments(1))
    host, port = epic.database.client.address
    monkeypatch.setenv("MONGODB_URI", "")
    monkeypatch.setenv("MONGODB_SERVICE_HOST", host)
    monkeypatch.setenv("MONGODB_PORT", str(port))
    monkeypatch.setenv("MONGODB_DATABASE", epic.database.name)
    run_repush()
    assert gateway.ids == make_ids(1)


def test_mongo_settings_encode_credentials_and_omit_them_from_identity():
    settings = MongoSettings(
        mongodb_service_host="db.invalid", mongodb_username="ops", mongodb_password="p@ss/w?rd"
    )
    assert settings.uri == "mongodb://ops:p%40ss%2Fw%3Frd@db.invalid:27017/?authSource=admin"
    assert settings.identity == "mongodb://db.invalid:27017/epic"


@pytest.mark.parametrize("password", ["hunter@two/x", "1234/hunter", "1234?hunter", "x@hunter"])
def test_unencoded_password_is_refused_and_not_shown(password, monkeypatch):
    monkeypatch.setenv("MONGODB_URI", f"mongodb://ops:{password}@db.invalid/epic")
    with pytest.raises(UsageError, match="as %40") as refused:
        MongoSettings.load()
    assert "hunter" not in str(refused.value)


def test_from_run_without_mirror_excludes_public_projects_and_documents(epic, gateway, run_repush):
    epic.insert_many([build_record("Project", 1), build_record("Document", 2)])
    epic.insert_many([build_record("Document", 3, read=STAFF), build_record("Comment", 4)])
    source_run = create_source_run(project=1, document=2, comment=4)

    run = run_repush(from_run=source_run)

    assert (gateway.ids, run.result.exit_code) == (make_ids(4), 3)
    assert get_findings(run) == [(make_id(1), "held"), (make_id(2), "held")]
    assert run_repush(from_run=create_source_run(document=3)).result.exit_code == 0
    assert gateway.ids == make_ids(4, 3)


def test_from_run_with_altered_ids_file_exits_2(epic, gateway, run_repush):
    directory = RunDirectory.find_run(create_source_run(comment=1))
    write_manifest(directory)
    directory.get_ids_file("comment").write_text(make_id(2))

    with pytest.raises(UsageError, match="manifest"):
        run_repush(from_run=directory.path.name)


@pytest.mark.parametrize("kind", ["commentPeriod", "commentPeriods", "COMMENTPERIODS"])
def test_kind_accepts_either_spelling(kind, epic, gateway, run_repush):
    epic.insert_one(build_record("CommentPeriod", 1))
    assert run_repush(kind=kind, allow_widen=True).result.counts["commentPeriod"]["accepted"] == 1


def test_repush_from_restored_copy_exits_2_until_forced(epic, gateway, run_repush):
    epic.insert_many(build_comments(1))
    run_repush()
    epic.drop()
    epic.insert_many(build_comments(1))  # the same address and ids, with a new collection UUID

    with pytest.raises(UsageError, match="--force"):
        run_repush()
    dry_run = run_repush(live=False)

    assert len(gateway.pushes) == 1
    assert (dry_run.result.exit_code, "is paired with" in dry_run.result.verdict) == (0, True)
    assert "--force" not in dry_run.result.next_steps[0].command
    assert [run_repush(force=True).result.exit_code, run_repush().result.exit_code] == [0, 0]
