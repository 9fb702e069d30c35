"""A notification that is not public caps its periods and comments, but not its documents."""

import pytest

from opslib import Reconcile, Repair
from tests.support import staff_writes
from tests.support.environment import PRIVATE, assert_converged, get_written_ids
from tests.support.scenarios import get_leak_ids
from tests.support.small_corpus import create_small_environment
from tests.support.staff_scenarios import list_public_ids


def list_capped_ids(environment, notification_id):
    """Return the notification's public periods and comments."""
    return {
        row_id
        for container in ("commentPeriods", "comments")
        for row_id in list_public_ids(environment, container, projectId=notification_id)
    }


def test_repair_notification_that_staff_unpublish_narrows_and_restores_children(create_environment):
    environment = create_small_environment(create_environment, "cosmos")
    notification_id = environment.list_published("ProjectNotification")[0]["_id"]
    child_ids = list_capped_ids(environment, notification_id)
    assert len(child_ids) == 4
    staff_writes.set_published(environment.demi, "notifications", notification_id, False)
    before = environment.take_snapshot()

    reconcile = Reconcile.run(comments=True)
    assert (reconcile.result.exit_code, get_leak_ids(reconcile)) == (3, child_ids)

    assert Repair.run(live=True).result.exit_code == 0
    assert get_written_ids(before, environment.take_snapshot()) == child_ids
    assert list_capped_ids(environment, notification_id) == set()

    staff_writes.set_published(environment.demi, "notifications", notification_id, True)
    assert Repair.run(live=True).result.exit_code == 0
    assert list_capped_ids(environment, notification_id) == child_ids
    assert_converged(environment)


@pytest.mark.parametrize("is_pushed", [True, False])
def test_repair_documents_of_unpublished_notification_keep_access(create_environment, is_pushed):
    environment = create_small_environment(create_environment)
    notification_id = environment.list_published("ProjectNotification")[0]["_id"]
    documents = environment.list_rows("documents", projectId=notification_id, isPublished=True)
    assert documents
    environment.eagle.update_record(notification_id, read=PRIVATE)
    if is_pushed:
        environment.push_record(notification_id, seconds_ago=600)

    reconcile = Reconcile.run(comments=True)
    repair = Repair.run(live=True, hide_unpublished=True)

    assert get_leak_ids(reconcile) & {row["id"] for row in documents} == set()
    assert [environment.get_row("documents", row["id"]) for row in documents] == documents
    assert (repair.result.exit_code, list_capped_ids(environment, notification_id)) == (0, set())
