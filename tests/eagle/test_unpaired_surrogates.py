"""Whole jobs on text that ends in half of a surrogate pair."""

from opslib import Backfill, Reconcile, Repair
from opslib.demi.store import WriteOperation
from opslib.model.kinds import PROJECTS

HEADLINE = "Fish habitat \ud83c"


def test_backfill_stores_every_update_and_reconciles_clean(create_environment):
    environment = create_environment().seed_mirror(PROJECTS.name)
    [update, *_] = environment.list_published("RecentActivity")
    environment.eagle.update_record(update["_id"], headline=HEADLINE)
    assert Backfill.run(live=True).result.exit_code == 0
    assert environment.get_row("updates", update["_id"])["headline"] == HEADLINE
    findings = Reconcile.run().findings
    assert findings[findings["kind"] == "updates"].empty


def test_repair_hides_leaking_row(each_environment):
    store = each_environment.store
    row = next(row for row in store.scan_rows("updates") if "public" in row["read"])
    write = WriteOperation("replace", row["id"], row | {"headline": HEADLINE}, row["_etag"])
    store.write_batch("updates", row["id"], [write])
    each_environment.eagle.delete_record(row["id"])
    assert Reconcile.run().result.exit_code == 3
    assert Repair.run(live=True, hide_unpublished=True).result.exit_code == 0
    hidden_row = each_environment.get_row("updates", row["id"])
    assert "public" not in hidden_row["read"]
    assert hidden_row["headline"] == HEADLINE
