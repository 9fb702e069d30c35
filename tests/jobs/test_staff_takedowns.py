"""Neither an old plan nor an old hide marker reverts a later staff takedown."""

import pytest

from opslib import Repair, Undo, UsageError
from tests.support.environment import PRIVATE, PUBLIC, get_drift
from tests.support.small_corpus import create_small_environment
from tests.support.staff_scenarios import EAGLE_PUBLIC


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment)


def set_document_acl(environment, key, acl):
    """Change the level as staff do in an earlier DEMI, which leaves no marker."""
    environment.edit_row("documents", key, read=acl, ownRead=acl)


@pytest.mark.parametrize("is_undone", [False, True], ids=["applied", "undone"])
def test_repair_used_plan_exits_2(environment, is_undone):
    key = environment.get_document()["_id"]
    set_document_acl(environment, key, ["staff"])
    plan = Repair.run(id=key, allow_widen=True).result.run
    applied = Repair.run(plan=plan, live=True)
    assert environment.get_row("documents", key)["read"] == PUBLIC
    if is_undone:
        Undo.run(run_id=applied.result.run, live=True)
    else:
        set_document_acl(environment, key, ["staff"])
    before = environment.take_snapshot()

    with pytest.raises(UsageError):
        Repair.run(plan=plan, live=True)

    assert environment.take_snapshot() == before


def test_repair_hide_marker_is_void_once_row_has_been_public(environment):
    key = environment.get_document()["_id"]
    environment.eagle.update_record(key, read=PRIVATE)
    Repair.run(live=True, hide_unpublished=True)
    environment.eagle.update_record(key, read=EAGLE_PUBLIC)
    set_document_acl(environment, key, PUBLIC)
    assert Repair.run(live=True).result.exit_code == 0
    set_document_acl(environment, key, ["staff"])

    run = Repair.run(live=True)

    assert environment.get_row("documents", key)["read"] == ["staff"]
    assert (run.result.exit_code, get_drift(run)) == (3, {("documents", "aclMismatch", key)})
