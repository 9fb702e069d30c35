"""A period's commentIdCount, which a comment that staff add raises, through the Cosmos SDK."""

import pytest

from opslib import Backfill, Reconcile, Repair
from tests.support import staff_writes
from tests.support.environment import get_drift
from tests.support.small_corpus import create_small_environment
from tests.support.staff_scenarios import add_comment_41


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment, "cosmos")


def test_repair_greater_stored_count_is_no_drift_and_next_number_is_new(environment):
    period_id = add_comment_41(environment)

    reconcile = Reconcile.run(comments=True)
    Repair.run(live=True)

    assert staff_writes.create_comment(environment.demi, "next-comment", period_id) == 42
    assert (reconcile.result.exit_code, get_drift(reconcile)) == (0, set())


@pytest.mark.parametrize("job", [Backfill, Repair])
@pytest.mark.parametrize(("eagle_count", "expected_count"), [(40, 41), (45, 45)])
def test_job_rewritten_period_has_greater_count(environment, job, eagle_count, expected_count):
    period_id = add_comment_41(environment)
    environment.eagle.update_record(period_id, instructions="New", commentIdCount=eagle_count)

    job.run(live=True, only="commentPeriods")

    row = environment.get_row("commentPeriods", period_id)
    assert (row["instructions"], row["commentIdCount"]) == ("New", expected_count)
