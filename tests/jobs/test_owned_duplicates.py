"""Under a private project, a public row of DEMI's or ENGAGE's has a mirrored row's `eagleId`."""

from dataclasses import replace

import pytest

from opslib import Reconcile, Repair
from tests.support.environment import PRIVATE
from tests.support.scenarios import add_owned_copy, get_leak_ids, select_period
from tests.support.small_corpus import TINY, create_small_environment

OWNED_ID = "engage-77"


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment)


def add_owned_duplicate(environment, container="documents", owner="engage"):
    """Return the `eagleId` that the new row shares with a mirrored row."""
    period, _ = select_period(environment)
    environment.push_record(period["project"], read=PRIVATE, seconds_ago=600)
    project_id = environment.get_project_row(period["project"])["id"]
    eagle_id = environment.list_rows(container, projectId=project_id, isPublished=False)[0]["id"]
    add_owned_copy(environment, container, eagle_id, owner=owner, id=OWNED_ID)
    return eagle_id


@pytest.mark.parametrize(
    ("container", "owner"),
    [("documents", "engage"), ("commentPeriods", "engage"), ("comments", "demi")],
)
def test_reconcile_owned_duplicate_reports_leak(environment, container, owner):
    eagle_id = add_owned_duplicate(environment, container, owner)

    run = Reconcile.run(comments=True)

    assert (run.result.exit_code, get_leak_ids(run)) == (3, {eagle_id})


def test_reconcile_owned_duplicate_with_missing_row_in_batch_reports_same_leak(environment):
    eagle_id = add_owned_duplicate(environment)
    leak_ids = [get_leak_ids(Reconcile.run())]
    environment.remove_row(
        "documents", environment.list_rows("documents", isPublished=True)[0]["id"]
    )
    leak_ids.append(get_leak_ids(Reconcile.run()))

    assert leak_ids == [{eagle_id}, {eagle_id}]


@pytest.mark.parametrize("use_own_id", [False, True])
def test_reconcile_id_of_owned_duplicate_reports_leak(environment, use_own_id):
    eagle_id = add_owned_duplicate(environment)

    run = Reconcile.run(id=OWNED_ID if use_own_id else eagle_id)

    assert (run.result.exit_code, get_leak_ids(run)) == (3, {eagle_id})


def test_repair_owned_duplicate_narrows_it(environment):
    add_owned_duplicate(environment)

    assert Repair.run(live=True).result.exit_code == 0
    assert environment.get_row("documents", OWNED_ID)["read"] == ["staff"]


class OwnerQueryCounter:
    """A store that counts the queries on `sourceSystem`, which Cosmos does not index."""

    def __init__(self, store):
        self._store = store
        self.query_count = 0

    def __getattr__(self, name):
        return getattr(self._store, name)

    def scan_rows(self, container, **options):
        self.query_count += "sourceSystem" in str(options.get("where"))
        return self._store.scan_rows(container, **options)


def test_reconcile_several_batches_does_not_query_source_system_per_batch(create_environment):
    query_counts = []
    for document_count in (10, 2100):
        environment = create_environment(shape=replace(TINY, documents=document_count))
        store = OwnerQueryCounter(environment.seed_mirror("projects", "notifications").store)
        assert Reconcile.run(only="documents", store=store).result.drift == document_count
        query_counts.append(store.query_count)

    assert query_counts[1] <= query_counts[0]
