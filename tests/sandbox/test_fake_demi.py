from contextlib import closing
from datetime import UTC, datetime

import pytest

from opslib.common.clock import Clock
from opslib.demi.sqlite import SqliteStore
from opslib.demi.store import WriteOperation
from opslib.model.kinds import KINDS, PERIODS
from opslib.sandbox.pushed_rows import build_echo_row, build_project_row
from opslib.sandbox.rate_limit import FixedWindowLimiter
from opslib.sandbox.record_collection import RecordCollection
from opslib.sandbox.seed import load_rows
from tests.rules.cases import parametrize_current_cases
from tests.support.fake_demi import FakePushHandler, create_app

KEY = "test-subscription-key"
PUBLIC, STAFF = ["public", "staff", "sysadmin"], ["staff", "sysadmin"]


def build_id(number):
    return f"65ab{number:020x}"


PROJECT, NOTIFICATION, DOCUMENT, PERIOD, COMMENT, UPDATE, LETTER = map(build_id, range(1, 8))
SEAL = {"read": ["compliance"], "sealedAt": "2026-01-01T00:00:00.000Z"}
CHILDREN = {"documents": DOCUMENT, "commentPeriods": PERIOD, "comments": COMMENT, "updates": UPDATE}


class FakeDemi:
    """A mirror into which one project and its descendants have been pushed."""

    def __init__(self, store):
        self.store, self.handler = store, FakePushHandler(store, Clock())
        records = {
            PROJECT: ("Project", {"legislation_2002": {"name": "Dam"}}),
            NOTIFICATION: ("ProjectNotification", {}),
            DOCUMENT: ("Document", {"project": PROJECT, "type": LETTER}),
            PERIOD: ("CommentPeriod", {"project": PROJECT}),
            COMMENT: ("Comment", {"period": PERIOD, "comment": "first"}),
            UPDATE: ("RecentActivity", {"project": PROJECT, "dateAdded": "2020-01-01"}),
            LETTER: ("List", {"name": "Letter"}),
        }
        self.collection = RecordCollection(
            {"_id": key, "_schemaName": name, "read": PUBLIC, **fields}
            for key, (name, fields) in records.items()
        )
        for key in list(records)[:-1]:
            assert self.push_edit(key, pushed_at=1000).status == 200

    def push_edit(self, key, pushed_at=None, **fields):
        self.collection.update_record(key, **fields)
        return self.handler.push_record(self.collection, key, pushed_at=pushed_at)

    def get_row(self, container):
        (row,) = self.store.scan_rows(container)
        return row

    def patch_row(self, container, **fields):
        row = self.get_row(container)
        partition = row[self.store.get_partition_field(container)]
        self.store.write_batch(
            container, partition, [WriteOperation("patch", row["id"], fields, row["_etag"])]
        )

    def get_public_containers(self):
        return {container for container in CHILDREN if self.get_row(container)["isPublished"]}


@pytest.fixture
def demi(tmp_path):
    with closing(SqliteStore.create(tmp_path / "mirror.db")) as store:
        yield FakeDemi(store)


def test_push_record_new_records_are_placed_labelled_and_stamped(demi):
    document, comment = demi.get_row("documents"), demi.get_row("comments")
    assert (document["projectId"], document["type"]) == (f"eagle-{PROJECT}", "Letter")
    assert (comment["projectId"], comment["periodId"]) == (f"eagle-{PROJECT}", PERIOD)
    assert (comment["read"], comment["eaglePushedAt"]) == (["staff", "idir", "public"], 1000)


def test_push_record_older_stamp_is_ignored(demi):
    stale = demi.push_edit(COMMENT, 999, comment="second")
    assert stale == ({"ok": True, "ignored": "stale", "eaglePushedAt": 1000}, 200)
    assert demi.get_row("comments")["comment"] == "first"
    assert demi.push_edit(COMMENT, 1000) == ({"id": COMMENT, "action": "upsert"}, 200)
    assert demi.get_row("comments")["comment"] == "second"


def test_push_record_missing_parent_writes_only_updates(demi):
    statuses = [
        demi.push_edit(key, project=build_id(99), period=build_id(99)).status
        for key in CHILDREN.values()
    ]
    assert statuses == [404, 404, 404, 200]


def test_push_record_project_access_cascades_both_ways(demi):
    demi.push_edit(PROJECT, read=STAFF)
    assert demi.get_public_containers() == set()
    demi.push_edit(PROJECT, read=PUBLIC)
    assert demi.get_public_containers() == set(CHILDREN)


def test_push_record_deleted_period_stays_hidden_after_cascades(demi):
    assert demi.push_edit(PERIOD, isDeleted=True).body["action"] == "delete"
    demi.push_edit(PROJECT, read=STAFF)
    demi.push_edit(PROJECT, read=PUBLIC)
    assert demi.get_public_containers() == {"documents", "updates"}


def test_push_record_sealed_row_keeps_seal(demi):
    demi.patch_row("documents", **SEAL)
    demi.patch_row("comments", **SEAL)
    assert demi.push_edit(DOCUMENT, displayName="New") == ({"ok": True}, 200)
    demi.push_edit(COMMENT, comment="second")
    demi.push_edit(PROJECT, read=STAFF)
    document, comment = demi.get_row("documents"), demi.get_row("comments")
    assert (document["displayName"], comment["comment"]) == ("", "second")
    assert document["read"] == comment["read"] == ["compliance"]


def test_push_record_reverts_only_unmarked_takedown(demi):
    demi.patch_row("documents", read=["staff"], isPublished=False)
    demi.push_edit(DOCUMENT)
    assert "documents" in demi.get_public_containers()
    demi.patch_row("documents", read=["staff"], isPublished=False, levelHeldAt="2026-01-01")
    demi.push_edit(DOCUMENT)
    assert "documents" not in demi.get_public_containers()


def test_push_record_moved_document_keeps_owned_fields(demi):
    demi.patch_row("documents", contentExtracted=True)
    demi.push_edit(DOCUMENT, project=NOTIFICATION)
    row = demi.get_row("documents")
    assert (row["projectId"], row["contentExtracted"]) == (NOTIFICATION, True)


def test_push_record_duplicate_id_returns_409(demi):
    duplicate = {"id": PERIOD, "projectId": "7"}
    demi.store.write_batch("commentPeriods", "7", [WriteOperation("create", PERIOD, duplicate)])
    assert demi.push_edit(PERIOD).status == 409


def test_push_record_recent_update_notifies_once(demi):
    assert (demi.handler.emailed, demi.get_row("updates")["notifiedAt"]) == ([], None)
    demi.push_edit(UPDATE, dateAdded=datetime.now(UTC).isoformat())
    demi.push_edit(UPDATE, headline="Corrected")
    assert demi.handler.emailed == [UPDATE]


def test_create_app_checks_key_then_limit_then_body(demi):
    client = create_app(demi.handler, key=KEY, limiter=FixedWindowLimiter(3)).test_client()

    def put_record(key, route, doc_id):
        headers, body = {"Ocp-Apim-Subscription-Key": key}, {"doc": {"_id": doc_id}}
        return client.put(f"/eagle/{route}/{NOTIFICATION}", json=body, headers=headers).status_code

    assert put_record("another", "notifications", NOTIFICATION) == 401
    assert put_record(KEY, "notifications", NOTIFICATION) == 200
    assert put_record(KEY, "notifications", PROJECT) == 400
    assert put_record(KEY, "lists", NOTIFICATION) == 404
    assert put_record(KEY, "notifications", NOTIFICATION) == 429


@parametrize_current_cases("echo", "periodEcho")
def test_build_echo_row_current_case_returns_expected_row(case):
    inputs = case["input"]
    kind = KINDS[inputs["kind"]] if "kind" in inputs else PERIODS
    parent_acl = inputs.get("parent", {}).get("read")
    assert build_echo_row(kind, inputs["record"], inputs["stored"], parent_acl) == case["expected"]


@parametrize_current_cases("projectPush")
def test_build_project_row_current_case_returns_expected_fields(case):
    row = {"isDeleted": False} | build_project_row(case["input"]["record"], case["input"]["stored"])
    assert {field: row[field] for field in case["expected"]} == case["expected"]


def test_push_record_period_with_engage_url_claims_row_and_its_comments(demi):
    url, period_id, comment_id = "https://engage.example/dam", build_id(20), build_id(21)
    engage_row = {"id": "engage-7", "projectId": f"eagle-{PROJECT}", "sourceSystem": "engage"}
    load_rows(demi.store, [("commentPeriods", engage_row | {"metURL": url, "read": PUBLIC})])
    demi.collection.put_record(demi.collection.get_record(PERIOD) | {"_id": period_id})
    demi.collection.put_record(demi.collection.get_record(COMMENT) | {"_id": comment_id})

    assert demi.push_edit(period_id, metURL=url).body["id"] == "engage-7"
    demi.push_edit(comment_id, period=period_id)

    assert demi.store.get_rows("commentPeriods", [period_id]) == []
    assert demi.store.get_rows("comments", [comment_id])[0]["periodId"] == "engage-7"


def test_push_record_project_with_pending_cascade_cascades_and_clears_flag(demi):
    demi.patch_row("documents", read=["staff"], isPublished=False)
    demi.patch_row("projects", cascadePendingAt="2026-01-01T00:00:00.000Z")
    demi.push_edit(PROJECT)
    assert "documents" in demi.get_public_containers()
    assert "cascadePendingAt" not in demi.get_row("projects")
