"""A dry run counts changes against the limits as its live run does."""

import re

import pytest

from opslib import Backfill
from tests.support.scenarios import select_largest_period, set_pushed_acl


@pytest.fixture
def comment_ids(environment):
    """The 88 comments of a period whose row is missing."""
    period_id, comment_ids = select_largest_period(environment)
    environment.remove_row("commentPeriods", period_id)
    return comment_ids


def run_backfills():
    """Return whether a dry run names the limit of 50 rows, and the live run's exit code."""
    dry_result, live_result = (Backfill.run(live=live).result for live in (False, True))
    return bool(re.search(r"\b50\b", dry_result.verdict)), live_result.exit_code


def test_backfill_comments_follow_created_period_passes_dry_and_live(environment, comment_ids):
    for comment_id in comment_ids:
        environment.edit_row("comments", comment_id, read=["staff"])

    assert run_backfills() == (False, 0)
    assert environment.list_rows("comments", isPublished=False) == []


def test_backfill_comments_pushed_as_private_is_limited_dry_and_live(environment, comment_ids):
    for comment_id in comment_ids:
        set_pushed_acl(environment, "comments", comment_id, ["staff"])

    assert run_backfills() == (True, 3)
    assert len(environment.list_rows("comments", isPublished=False)) == 88
