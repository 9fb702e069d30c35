"""An undo skips a row that its run created and that DEMI or ENGAGE has since taken over."""

import pytest

from opslib import Backfill, Undo
from tests.support.environment import PUBLIC, get_written_ids
from tests.support.scenarios import select_period
from tests.support.small_corpus import create_small_environment


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment)


@pytest.fixture
def backfill(environment):
    """The name of a run that created a period and three comments, and the ids of those."""
    period, comment_ids = select_period(environment)
    environment.remove_row("commentPeriods", period["_id"])
    for comment_id in comment_ids:
        environment.remove_row("comments", comment_id)
    return Backfill.run(live=True).result.run, period["_id"], comment_ids


def take_over_row(environment, container, row_id, owner):
    sources = environment.get_row(container, row_id)["sources"] | {owner: {"read": PUBLIC}}
    environment.edit_row(container, row_id, sourceSystem=owner, syncVersion=1, sources=sources)


def get_skipped_ids(run):
    return set(run.findings.loc[run.findings["finding"] == "left", "id"])


@pytest.mark.parametrize("owner", ["demi", "engage"])
def test_undo_period_taken_over_skips_period_and_comments(environment, backfill, owner):
    run_name, period_id, comment_ids = backfill
    take_over_row(environment, "commentPeriods", period_id, owner)
    before = environment.take_snapshot()

    run = Undo.run(run_id=run_name, live=True)

    assert get_written_ids(before, environment.take_snapshot()) == set()
    assert (run.result.exit_code, get_skipped_ids(run)) == (3, {period_id, *comment_ids})


def test_undo_comment_taken_over_skips_comment_and_period(environment, backfill):
    run_name, period_id, [comment_id, *_] = backfill
    take_over_row(environment, "comments", comment_id, "demi")
    before = environment.take_snapshot()

    run = Undo.run(run_id=run_name, live=True)

    assert get_written_ids(before, environment.take_snapshot()) & {period_id, comment_id} == set()
    assert run.result.exit_code == 3
    assert get_skipped_ids(run) >= {period_id, comment_id}
