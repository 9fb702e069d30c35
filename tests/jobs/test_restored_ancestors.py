"""What opslib narrowed for a project is restored once the project is public again."""

import pytest

from opslib import Reconcile, Repair
from opslib.sandbox.owned_rows import add_owned_rows
from tests.support import staff_writes
from tests.support.environment import PRIVATE, assert_converged, get_drift
from tests.support.small_corpus import create_small_environment
from tests.support.staff_scenarios import EAGLE_PUBLIC


def list_public_keys(environment):
    rows = (row for address, row in environment.take_snapshot().items() if address[0] != "chunks")
    return {row["eagleId"] or row["id"] for row in rows if "public" in row["read"]}


@pytest.mark.parametrize("publisher", ["staff", "Eagle"])
def test_repair_republished_project_restores_children_of_every_owner(create_environment, publisher):
    environment = create_small_environment(create_environment)
    add_owned_rows(environment.store)
    eagle_id, expected_keys = (
        environment.get_row("projects", "1")["eagleId"],
        list_public_keys(environment),
    )
    environment.eagle.update_record(eagle_id, read=PRIVATE)
    Repair.run(live=True, hide_unpublished=True)
    assert {eagle_id, "engage-1", "engage-2"} <= expected_keys - list_public_keys(environment)
    if publisher == "staff":
        staff_writes.set_project_level(environment.demi, "1", 4)
    else:
        environment.eagle.update_record(eagle_id, read=EAGLE_PUBLIC)
    hidden_keys = expected_keys - list_public_keys(environment)
    assert hidden_keys

    reconcile = Reconcile.run(comments=True)
    Repair.run(live=True)

    assert list_public_keys(environment) == expected_keys
    assert {key for _, _, key in get_drift(reconcile)} == hidden_keys
    assert_converged(environment)
