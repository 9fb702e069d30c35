import pytest
from flask import abort, request

from opslib import ReadError, UsageError, read_records, read_rows
from opslib.extract.snapshot import save_snapshot
from opslib.runs.directory import get_runs_root


def test_read_rows_returns_unmasked_private_rows_without_run(each_environment):
    comment = each_environment.list_published("Comment")[0]
    each_environment.edit_row("comments", comment["_id"], read=["staff"], author="Private Name")

    rows = read_rows("comments").set_index("id")

    assert len(rows) == 160
    assert rows.loc[comment["_id"], ["author", "read"]].tolist() == ["Private Name", ["staff"]]
    assert "_rid" not in rows
    assert not get_runs_root().exists()


@pytest.mark.parametrize(
    ("kind", "schema"),
    [("documents", "Document"), ("commentPeriod", "CommentPeriod"), ("comments", "Comment")],
)
def test_read_records_returns_published_records_sorted_by_id(environment, kind, schema):
    expected = sorted(record["_id"] for record in environment.list_published(schema))
    assert read_records(kind)["_id"].tolist() == expected


def test_read_rows_shared_container_returns_one_kind(environment):
    assert set(read_rows("organizations")["kind"]) == {"Organization"}


@pytest.mark.parametrize("use_snapshot", [False, True])
def test_read_frames_project_selects_descendants_by_either_id(environment, tmp_path, use_snapshot):
    period = next(
        period
        for period in environment.list_published("CommentPeriod")[2:]
        if environment.list_published("Comment", period=period["_id"])
    )
    eagle_id = period["project"]
    period_ids = {p["_id"] for p in environment.list_published("CommentPeriod", project=eagle_id)}
    expected = {
        "projects": [eagle_id],
        "updates": [
            r["_id"] for r in environment.list_published("RecentActivity", project=eagle_id)
        ],
        "documents": [r["_id"] for r in environment.list_published("Document", project=eagle_id)],
        "comments": [
            r["_id"] for r in environment.list_published("Comment") if r["period"] in period_ids
        ],
    }
    snapshot = tmp_path / "all.snapshot" if use_snapshot else None
    if snapshot:
        save_snapshot(snapshot)
    for project in (eagle_id.upper(), environment.get_project_row(eagle_id)["id"]):
        for kind, ids in expected.items():
            assert read_records(kind, project, snapshot=snapshot)["_id"].tolist() == sorted(ids)
            rows = read_rows(kind, project, snapshot=snapshot)
            assert sorted(rows.get("eagleId", [])) == sorted(ids)


def test_read_records_without_mirror_settings_succeeds(environment, monkeypatch):
    monkeypatch.delenv("COSMOS_ENDPOINT")
    assert len(read_records("projects")) == 12


def test_read_rows_no_match_returns_empty_frame_with_id_column(environment):
    rows = read_rows("documents", "f" * 24)
    assert (list(rows.columns), len(rows)) == (["id"], 0)


def test_read_records_lone_surrogate_is_kept(environment):
    update_id = environment.list_published("RecentActivity")[0]["_id"]
    environment.eagle.update_record(update_id, headline="Cut \ud83c")
    assert read_records("updates").set_index("_id").loc[update_id, "headline"] == "Cut \ud83c"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("document s",), "unknown"),
        (("documents,comments",), "several kinds"),
        (("lists", "1"), "belong to no project"),
        (("documents", "4040"), "no project"),
        (("documents", ""), "it is blank"),
    ],
)
def test_read_rows_invalid_argument_raises_usage_error(environment, arguments, message):
    with pytest.raises(UsageError, match=message):
        read_rows(*arguments)


def test_read_records_failed_period_raises_instead_of_partial_frame(create_environment):
    failing_ids = []

    def prepare(app):
        @app.before_request
        def fail_period():
            if set(request.args.getlist("period")) & set(failing_ids):
                abort(404)

    environment = create_environment(prepare=prepare)
    failing_ids.append(environment.list_published("CommentPeriod")[0]["_id"])
    with pytest.raises(ReadError, match=failing_ids[0]):
        read_records("comments")
