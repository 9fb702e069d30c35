"""Documents that Eagle keeps private and that an Update shows, through the Cosmos SDK."""

import pytest

from opslib import Reconcile, Repair
from tests.support.environment import get_drift
from tests.support.scenarios import get_leak_ids
from tests.support.small_corpus import create_small_environment
from tests.support.staff_scenarios import IMAGE_ID, UPDATE_ID, publish_image

IMAGE = {"document": IMAGE_ID, "alt": "The site"}


@pytest.fixture
def environment(create_environment):
    environment = create_small_environment(create_environment, "cosmos")
    publish_image(environment)
    return environment


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"featuredImage": None, "images": [IMAGE]},
        {"featuredImage": None, "attachments": [IMAGE_ID]},
    ],
    ids=["featuredImage", "images", "attachments"],
)
def test_repair_image_that_public_update_shows_is_not_hidden(environment, fields):
    environment.edit_row("updates", UPDATE_ID, **fields)
    before = environment.take_snapshot()

    reconcile = Reconcile.run()
    Repair.run(live=True, hide_unpublished=True)

    assert (reconcile.result.exit_code, get_drift(reconcile)) == (0, set())
    assert IMAGE_ID not in set(reconcile.findings["id"])
    assert environment.take_snapshot() == before


@pytest.mark.parametrize(
    "fields",
    [{"featuredImage": None}, {"status": "draft"}, {"read": ["staff"]}],
    ids=["not shown", "draft", "private"],
)
def test_repair_image_that_no_public_update_shows_is_leak_and_hidden(environment, fields):
    environment.edit_row("updates", UPDATE_ID, **fields)

    reconcile = Reconcile.run()
    Repair.run(live=True, hide_unpublished=True)

    assert (reconcile.result.exit_code, get_leak_ids(reconcile)) == (3, {IMAGE_ID})
    assert environment.get_row("documents", IMAGE_ID)["read"] == ["staff"]
