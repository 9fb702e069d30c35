"""DEMI leaves a null marker on a row that it has moved."""

import pytest

from opslib import Reconcile, Repair
from tests.support.small_corpus import create_small_environment


@pytest.mark.parametrize(
    ("schema", "container", "field", "marker"),
    [
        ("CommentPeriod", "commentPeriods", "project", "movedFromProjectId"),
        ("Comment", "comments", "period", "movedFromPeriodId"),
    ],
)
def test_jobs_row_with_null_move_marker_has_no_finding(
    create_environment, schema, container, field, marker
):
    environment = create_small_environment(create_environment)
    first, *_, record = environment.list_published(schema)  # the last period has no comments
    assert first[field] != record[field]
    environment.push_record(record["_id"], seconds_ago=600, **{field: first[field]})
    assert environment.get_row(container, record["_id"])[marker] is None
    before = environment.take_snapshot()

    run = Reconcile.run(comments=True)
    Repair.run(live=True)

    assert (run.result.exit_code, record["_id"] in set(run.findings["id"])) == (0, False)
    assert environment.take_snapshot() == before
