from contextlib import closing

import pytest
from bson import ObjectId

from opslib.common.clock import Clock
from opslib.demi.store import WriteOperation, open_store
from opslib.settings import MirrorSettings
from tests.support.fake_gateway import PUBLIC, STAFF, build_record, get_findings, make_id, make_ids

PROJECT = ObjectId(make_id(900))


@pytest.fixture
def store_row(cosmos_env, monkeypatch):
    """A function that creates a row in the mirror."""
    for name, value in cosmos_env.items():
        monkeypatch.setenv(name, value)
    with closing(open_store(MirrorSettings.load(), Clock())) as store:

        def create_row(container, **row):
            partition = row[store.get_partition_field(container)]
            (outcome,) = store.write_batch(
                container, partition, [WriteOperation("create", row["id"], row)]
            )
            assert outcome.status == "done"

        yield create_row


@pytest.fixture
def documents(epic, store_row):
    """1 matches, 2 is narrow, 3 has a narrow project, 4 and 5 are restricted, 6 and 7 drift."""
    store_row("projects", id="10", eagleId=str(PROJECT), read=PUBLIC)
    store_row("projects", id="11", eagleId=make_id(901), read=STAFF)
    rows = {
        1: {"read": PUBLIC},
        2: {"read": STAFF},
        3: {"read": STAFF, "projectId": "11"},
        4: {"read": STAFF, "levelHeldAt": "2026-01-01"},
        5: {"read": ["compliance"], "sealedAt": "2026-01-01"},
        6: {"read": PUBLIC},
    }
    for number, row in rows.items():
        store_row("documents", **{"id": make_id(number), "projectId": "10", **row})
    epic.insert_many(
        build_record("Document", n, project=PROJECT, displayName="Map") for n in range(1, 8)
    )
    epic.update_one({"_id": ObjectId(make_id(6))}, {"$set": {"read": STAFF}})


@pytest.mark.usefixtures("documents")
def test_repush_with_possible_takedowns_excludes_them_until_allow_widen(gateway, run_repush):
    run = run_repush(kind="document", state="state.json")
    assert sorted(gateway.ids) == make_ids(1, 3, 6, 7)
    assert get_findings(run) == [(make_id(2), "held"), (make_id(4), "held"), (make_id(5), "held")]
    assert (run.result.exit_code, list(run.findings["name"])) == (3, ["Map", "", ""])
    assert (run.folder.path / "held-document.txt").read_text().split() == make_ids(2)

    rerun = run_repush(kind="document", state="state.json", allow_widen=True)
    assert gateway.ids[4:] == make_ids(2)
    assert get_findings(rerun) == [(make_id(4), "held"), (make_id(5), "held")]
    assert rerun.result.exit_code == 0


@pytest.mark.usefixtures("documents")
def test_repush_limit_does_not_count_excluded_records(gateway, run_repush):
    for _ in range(3):
        run_repush(kind="document", state="state.json", limit=1)
    assert gateway.ids == make_ids(1, 3, 6)


def test_repush_of_projects_finds_takedown_by_eagle_id(epic, store_row, gateway, run_repush):
    epic.insert_many(build_record("Project", n, legislation_2002={"name": "Dam"}) for n in (1, 2))
    store_row("projects", id="10", eagleId=make_id(1), read=STAFF)
    store_row("projects", id="11", eagleId=make_id(2), read=PUBLIC)
    assert list(run_repush(kind="project", live=False).findings["name"]) == ["Dam"]
    assert get_findings(run_repush(kind="project")) == [(make_id(1), "held")]
    assert gateway.ids == make_ids(2)


def test_repush_with_takedown_during_run_excludes_record(epic, store_row, gateway, run_repush):
    epic.insert_many(build_record("Project", number) for number in range(1, 61))

    def take_down_last_project(record_id, _):
        if record_id == make_id(1):
            store_row("projects", id="10", eagleId=make_id(60), read=STAFF)

    gateway.respond = take_down_last_project
    assert get_findings(run_repush(kind="project")) == [(make_id(60), "held")]
    assert gateway.ids == make_ids(*range(1, 60))


def test_repush_of_period_under_unpublished_notification_excludes_it(
    epic, gateway, store_row, run_repush
):
    hidden, published = ObjectId(make_id(8)), ObjectId(make_id(9))
    epic.insert_many(
        [
            build_record("ProjectNotification", 8, read=STAFF),
            build_record("ProjectNotification", 9),
            build_record("CommentPeriod", 1, project=hidden),
            build_record("CommentPeriod", 2, project=hidden, read=STAFF),
            build_record("CommentPeriod", 3, project=published),
        ]
    )
    assert get_findings(run_repush(kind="commentPeriod")) == [(make_id(1), "held")]
    assert sorted(gateway.ids) == make_ids(2, 3)


def test_repush_of_legacy_update_without_read_excludes_it(epic, gateway, run_repush):
    epic.insert_many(build_record("RecentActivity", n, active=n != 2) for n in (1, 2))
    epic.update_many({}, {"$unset": {"read": ""}})
    epic.insert_one(build_record("RecentActivity", 3, active=True, read=None))
    run = run_repush(kind="recentActivity", allow_email=True)
    assert get_findings(run) == [(make_id(1), "held"), (make_id(2), "noRead")]
    assert sorted(gateway.ids) == make_ids(2, 3)


def test_repush_of_published_update_with_empty_read_needs_allow_widen(epic, gateway, run_repush):
    epic.insert_one(build_record("RecentActivity", 1, status="published", read=[]))

    run = run_repush(kind="recentActivity", allow_email=True)

    assert (get_findings(run), gateway.ids) == ([(make_id(1), "held")], [])
    assert run.result.next_steps[0].command.endswith("--allow-email --allow-widen")
    run_repush(kind="recentActivity", allow_email=True, allow_widen=True)
    assert gateway.ids == make_ids(1)


def test_repush_of_compliance_level_without_seal_is_not_excluded(
    epic, store_row, gateway, run_repush
):
    epic.insert_many(build_record("Project", number) for number in (1, 2))
    store_row("projects", id="10", eagleId=make_id(1), read=["compliance"])
    store_row("projects", id="11", eagleId=make_id(2), read=["compliance"], sealedAt="2026-01-01")

    run = run_repush(kind="project")

    assert (gateway.ids, get_findings(run)) == (make_ids(1), [(make_id(2), "held")])
    assert run.findings["detail"].tolist() == ["DEMI's staff sealed it"]


def test_repush_findings_omit_names_of_unpublished_records(epic, gateway, run_repush):
    epic.insert_many(
        [
            build_record("ProjectNotification", 8, read=STAFF),
            build_record("Document", 1, displayName="Under hidden", project=ObjectId(make_id(8))),
            build_record("Document", 2, displayName="Draft", read=STAFF),
            build_record("Document", 3, displayName="Public"),
        ]
    )
    gateway.respond = lambda *_: ({}, 400)

    run = run_repush(kind="document", allow_widen=True)

    assert run.findings["name"].tolist() == ["", "", "Public"]
