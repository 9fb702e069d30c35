"""A project selects the same rows in a DataFrame, a snapshot and a reconcile."""

import pytest

from opslib import Reconcile, UsageError, read_records, read_rows
from opslib.cli import main
from tests.support.id_notations import PASTED_NOTATIONS, SITE
from tests.support.scenarios import get_leak_ids, select_period
from tests.support.small_corpus import create_small_environment

SNAPSHOT = "incident.snapshot"


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment)


def save_snapshot(*arguments):
    assert main(["snapshot", SNAPSHOT, *arguments]) == 0


@pytest.fixture
def orphans(environment):
    """A project's Eagle id, and its three comments, whose period has no row. One of them leaks."""
    period, comment_ids = select_period(environment)
    environment.remove_row("commentPeriods", period["_id"])
    environment.eagle.delete_record(comment_ids[0])
    assert comment_ids[0] in get_leak_ids(Reconcile.run(project=period["project"], comments=True))
    return period["project"], comment_ids


def test_read_rows_period_row_missing_returns_its_comments(orphans):
    project, comment_ids = orphans
    save_snapshot()

    assert read_rows("comments", project)["id"].tolist() == comment_ids
    assert read_rows("comments", project, snapshot=SNAPSHOT)["id"].tolist() == comment_ids


def test_snapshot_project_period_row_missing_saves_its_comments(orphans):
    project, comment_ids = orphans

    save_snapshot("--project", project)

    assert read_rows("comments", snapshot=SNAPSHOT)["id"].tolist() == comment_ids
    assert read_rows("comments", project, snapshot=SNAPSHOT)["id"].tolist() == comment_ids


@pytest.mark.parametrize(("read_frame", "column"), [(read_rows, "eagleId"), (read_records, "_id")])
def test_read_frame_project_in_any_notation_selects_project(environment, read_frame, column):
    eagle_id = environment.get_row("projects", "2")["eagleId"]
    texts = [format_id(eagle_id) for format_id in PASTED_NOTATIONS.values()]

    for text in ("2", 2, *texts, f"{SITE}/projects/2"):
        assert read_frame("projects", text)[column].tolist() == [eagle_id], text


def test_snapshot_project_is_site_url_saves_project(environment):
    eagle_id = environment.get_row("projects", "2")["eagleId"]

    save_snapshot("--project", PASTED_NOTATIONS["URL"](eagle_id))

    assert read_rows("projects", snapshot=SNAPSHOT)["id"].tolist() == ["2"]


@pytest.mark.parametrize("read_frame", [read_rows, read_records])
@pytest.mark.parametrize("id_field", ["eagleId", "id"])
def test_read_frame_snapshot_of_other_project_raises_naming_scope(
    environment, read_frame, id_field
):
    scope = environment.get_row("projects", "2")["eagleId"]
    save_snapshot("--project", scope)

    with pytest.raises(UsageError, match=scope):
        read_frame("documents", environment.get_row("projects", "1")[id_field], snapshot=SNAPSHOT)
