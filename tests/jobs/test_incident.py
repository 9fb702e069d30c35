"""The recorded incident: two Track projects carry the ids of notifications.

Their documents and periods were stored under those private projects, and 88 comments vanished.
Here three rejected comments are stored beside those, and the second period has 30.
"""

from collections import Counter
from types import SimpleNamespace

import pytest

from opslib import Reconcile, Repair, Undo
from opslib.sandbox.drift import inject_id_collision
from tests.support.environment import PRIVATE, get_drift
from tests.support.undo import get_content

PUBLIC, STAFF = ["staff", "idir", "public"], ["staff"]
EAGLE_PUBLIC = ["public", "staff", "sysadmin"]
TRACK_IDS = ("15", "16")


@pytest.fixture
def incident(each_environment):
    environment = each_environment
    first, second = (
        record["_id"] for record in environment.list_published("ProjectNotification")[:2]
    )
    for notification in (first, second):
        inject_id_collision(environment.store, environment.records, notification)
    [period] = environment.list_published("CommentPeriod", project=first)
    comments = environment.list_published("Comment", period=period["_id"])
    template = environment.get_row("comments", comments[0]["_id"])
    rejected = [f"{period['_id'][:8]}cd{number:014x}" for number in range(3)]
    for key in rejected:
        record = comments[0] | {"_id": key, "read": PRIVATE, "eaoStatus": "Rejected"}
        environment.eagle.put_record(record)
        own = {"id": key, "eagleId": key, "eaoStatus": "Rejected", "sources": {"eagle": record}}
        environment.add_row("comments", template | own)
    return SimpleNamespace(
        environment=environment, first=first, second=second, period=period["_id"], rejected=rejected
    )


def count_rows(environment, container, **fields):
    """Return the number of rows per project and read."""
    rows = environment.list_rows(container, **fields)
    return Counter((row["projectId"], *row["read"]) for row in rows)


def test_id_collision_is_found_repaired_and_undone(incident):
    environment, first, second = incident.environment, incident.first, incident.second
    original = get_content(environment)
    assert count_rows(environment, "comments", periodId=incident.period) == {("15", "staff"): 91}

    reconcile = Reconcile.run(comments=True)

    assert reconcile.result.exit_code == 3
    assert Counter(line[:2] for line in get_drift(reconcile)) == {
        ("documents", "misfiledParent"): 10,
        ("documents", "aclMismatch"): 10,
        ("commentPeriods", "misfiledParent"): 2,
        ("commentPeriods", "aclMismatch"): 2,
        ("comments", "misfiledParent"): 121,
        ("comments", "aclMismatch"): 118,
    }
    assert get_content(environment) == original

    repair = Repair.run(live=True)

    assert repair.result.exit_code == 0
    assert repair.result.summary[-1] == "[repair] before=133 drift=0"
    assert count_rows(environment, "comments", periodId=incident.period) == {
        (first, *PUBLIC): 88,
        (first, *STAFF): 3,
    }
    assert [environment.get_row("comments", key)["isPublished"] for key in incident.rejected] == [
        False
    ] * 3
    for notification, track_id in zip((first, second), TRACK_IDS, strict=True):
        periods = count_rows(environment, "commentPeriods", projectId=notification)
        assert periods == {(notification, *EAGLE_PUBLIC): 1}
        extracted = {"projectId": notification, "contentExtracted": True, "contentPageCount": 3}
        assert count_rows(environment, "documents", **extracted) == {
            (notification, *EAGLE_PUBLIC): 5
        }
        assert len(environment.list_rows("chunks", projectId=notification, itemHash=None)) == 15
        assert environment.get_row("projects", track_id)["read"] == STAFF
        for container in ("documents", "chunks", "commentPeriods", "comments"):
            assert environment.list_rows(container, projectId=track_id) == []
    assert Reconcile.run(comments=True).result.summary[0].endswith(" parentFieldsPending=0 drift=0")

    repaired = environment.take_snapshot()
    again = Repair.run(live=True)

    assert again.result.exit_code == 0
    assert environment.take_snapshot() == repaired
    assert not again.folder.journal_file.exists()

    undo = Undo.run(run_id=repair.result.run, live=True)

    assert undo.result.exit_code == 0
    assert {kind: counts["written"] for kind, counts in undo.result.counts.items()} == {
        "comments": 121,
        "commentPeriods": 2,
        "documents": 10,
    }
    assert get_content(environment) == original
    assert get_drift(Reconcile.run(comments=True)) == get_drift(reconcile)


def test_withdrawn_comment_stays_hidden_and_blocks_undo_of_its_period(incident):
    environment = incident.environment
    withdrawn = environment.list_published("Comment", period=incident.period)[0]["_id"]
    environment.eagle.update_record(withdrawn, read=PRIVATE)

    repair = Repair.run(live=True)

    repaired = {(incident.first, *PUBLIC): 87, (incident.first, *STAFF): 4}
    assert count_rows(environment, "comments", periodId=incident.period) == repaired
    assert environment.get_row("comments", withdrawn)["sources"]["eagle"]["read"] == STAFF

    undo = Undo.run(run_id=repair.result.run, live=True)

    assert undo.result.exit_code == 3
    assert Counter(undo.findings.query("finding == 'left'")["detail"]) == {
        "restoring it would widen access": 1,
        "its children would be inconsistent with it": 1,
        "its comment period is not undone": 90,
    }
    assert count_rows(environment, "comments", periodId=incident.period) == repaired
    assert len(environment.list_rows("documents", projectId="15")) == 5
    assert len(environment.list_rows("commentPeriods", projectId="16")) == 1
