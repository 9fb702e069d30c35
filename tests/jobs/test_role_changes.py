"""`[team]` and `[sysadmin]` have one level, but `[team]` admits more readers."""

import re

import pytest

from opslib import Doctor, Reconcile, Repair
from tests.support.environment import get_drift
from tests.support.scenarios import select_largest_period, set_pushed_acl


def hold_period(environment, acl):
    """Make staff hold the largest period at `acl`, which caps its 88 comments. Return their ids."""
    period_id, comment_ids = select_largest_period(environment)
    environment.edit_row("commentPeriods", period_id, read=acl, levelHeldAt="2026-01-01T00:00:00Z")
    return comment_ids


@pytest.mark.parametrize(
    ("stored_acl", "expected_acl", "expected_action"),
    [(["sysadmin"], ["team"], "widen"), (["team"], ["sysadmin"], "narrow")],
)
def test_repair_role_change_is_named_by_direction(
    environment, stored_acl, expected_acl, expected_action
):
    comment_id, *_ = hold_period(environment, expected_acl)
    set_pushed_acl(environment, "comments", comment_id, stored_acl)

    run = Repair.run(id=comment_id, live=True)

    assert environment.get_row("comments", comment_id)["read"] == expected_acl
    [action] = set(run.findings.loc[run.findings["id"] == comment_id, "action"])
    assert expected_action in action


def test_repair_88_rows_gain_role_requires_plan(environment):
    for comment_id in hold_period(environment, ["team"]):
        set_pushed_acl(environment, "comments", comment_id, ["sysadmin"])

    result = Repair.run(live=True).result

    assert (result.exit_code, len(environment.list_rows("comments", read=["sysadmin"]))) == (3, 88)
    assert {"88", "50"} <= set(re.findall(r"\d+", result.verdict))


def test_doctor_pushed_row_with_other_role_disagrees_as_reconcile_does(environment):
    comment_id, *_ = hold_period(environment, ["team"])
    environment.push_record(comment_id)
    environment.edit_row("comments", comment_id, read=["sysadmin"])
    assert ("comments", "aclMismatch", comment_id) in get_drift(Reconcile.run(id=comment_id))

    result = Doctor.run().result

    assert result.counts["comments"] == {"tested": 1, "agree": 0, "differ": 1}
    assert result.exit_code == 3
