"""A pushed record and the same record from a real eagle-api map to equivalent rows."""

import json
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
from bson import json_util
from pymongo import MongoClient

from opslib.eagle.mongo.repository import MongoRepository
from opslib.model.kinds import PUSH_KINDS
from opslib.rules.access import compute_acl
from opslib.rules.parents import build_parent_entry
from opslib.rules.rows import build_row
from opslib.rules.staleness import find_stale_fields
from opslib.settings import MongoSettings
from tests.rules.builders import COMMENT_DEFAULTS, ORGANIZATION_DEFAULTS, PERIOD_DEFAULTS

FIXTURES = Path(__file__).parents[1] / "fixtures"
NOW = "2026-10-02T00:00:00.000Z"
EAGLE_ACL, CAPPED_ACL = ["public", "staff", "sysadmin"], ["staff", "idir", "public"]
EXCHANGES = {e["name"]: e["body"] for e in json.loads((FIXTURES / "exchanges.json").read_bytes())}
EXCHANGE_NAMES = {
    "organization": "organizations",
    "projectNotification": "notifications",
    "recentActivity": "updates",
    "document": "documents",
    "commentPeriod": "periods",
    "comment": "comments-one-period",
}


def fill_fields(value, fields):
    return dict.fromkeys(fields.split(), value)


def build_identity(record_id, read):
    return {"id": record_id, "eagleId": record_id, "read": read, "isPublished": True}


EXPECTED = {
    "organization": {
        **build_identity("5fac00000000000000000001", EAGLE_ACL),
        "sourceSystem": "eagle",
        **ORGANIZATION_DEFAULTS,
        "kind": "Organization",
        "name": "Quillfeather Minerals Ltd.",
        "description": "Invented organization.",
        "dateAdded": "2020-01-01T18:00:00.000Z",
        "dateUpdated": "2025-01-01T18:00:00.000Z",
        "companyType": "Proponent/Certificate Holder",
        "address1": "1 Example Road",
        "postal": "X0X 0X0",
        "city": "Ambervale",
        "province": "BC",
        "country": "Canada",
        "website": "",
    },
    "projectNotification": {
        **build_identity("5fad00000000000000000001", EAGLE_ACL),
        **fill_fields(None, "nature location decisionDate trigger dateStarted dateCompleted"),
        **fill_fields(None, "notificationThresholdValue notificationThresholdUnits"),
        **fill_fields(None, "associatedProjectId associatedProjectName"),
        "sourceSystem": "eagle",
        "name": "Marrowdale Gravel Pit",
        "type": "Mines",
        "subType": "Sand and Gravel",
        "proponent": "Marrowdale Aggregates",
        "region": "Cariboo",
        "decision": "In Progress",
        "notificationReceivedDate": "2025-04-01T18:00:00.000Z",
        "description": "Invented notification.",
        "centroid": [52.1, -122.1],
        "pcp": "none",
        "isMet": False,
        "metURL": "",
    },
    "recentActivity": {
        **build_identity("5fae00000000000000000001", EAGLE_ACL),
        **fill_fields(
            None, "notificationName contentUrl documentUrl category subject shortHeadline"
        ),
        **fill_fields(
            None, "summary location status projectNotification featuredImage engagementUrl"
        ),
        **fill_fields(None, "notifyClaimedAt notifySentAt notifyFailedAt notifyCancelledAt"),
        **fill_fields([], "attachments regions images"),
        **fill_fields("2025-01-10T18:00:00.000Z", "dateAdded publishDate"),
        "dateUpdated": "2025-01-11T18:00:00.000Z",
        "projectId": "5faa00000000000000000001",
        "pcp": "5faf00000000000000000001",
        "headline": "Update: normal",
        "content": "Invented update.",
        "type": "News",
        "pinned": False,
        "complianceAndEnforcement": False,
        "active": True,
        "notifiedAt": NOW,
        "notifiedBy": "backfill",
        "notifyAttempts": 0,
    },
    "document": {
        **build_identity("5fbb00000000000000000001", CAPPED_ACL),
        **fill_fields("", "description documentAuthor region eaoStatus mimeType"),
        **fill_fields("", "orcsClassification edrmsRecordNumber"),
        **fill_fields(False, "isFeatured isDeleted contentExtracted"),
        **fill_fields(None, "dateUploaded contentExtractedAt contentExtractionError"),
        "sourceSystem": "eagle",
        "projectId": "12",
        "ownRead": EAGLE_ACL,
        "displayName": "Document: project letter",
        "displayNameSort": "document: project letter",
        "documentFileName": "doc1.pdf",
        "documentSource": "PROJECT",
        "s3Key": "synthetic/doc1.pdf",
        "fileExt": "pdf",
        "fileSize": 1024,
        "sortOrder": 0,
        "uploadSha256": None,
        "type": "Letter",
        "typeId": "5fab00000000000000000001",
        "milestone": "Application Review",
        "milestoneId": "5fab00000000000000000002",
        "projectPhase": "Early Engagement",
        "projectPhaseId": "5fab00000000000000000003",
        "documentAuthorType": "Proponent",
        "documentAuthorTypeId": "5fab00000000000000000006",
        "legislation": 2018,
        "datePosted": "2025-01-15T18:00:00.000Z",
        "updatedAt": NOW,
        "contentPageCount": 0,
    },
    "commentPeriod": {
        **build_identity("5faf00000000000000000001", CAPPED_ACL),
        **fill_fields("", "metURL metBannerImageUrl informationLabel additionalText commentTip"),
        **fill_fields(False, "isMet isDeleted"),
        **fill_fields([], "openHouses relatedDocuments"),
        "sourceSystem": "eagle",
        "projectId": "12",
        **PERIOD_DEFAULTS,
        "commentIdCount": 0,
        "milestone": "5fab00000000000000000002",
        "dateUpdated": "2025-01-03T18:00:00.000Z",
        "instructions": "Period: mixed comments",
        "dateAdded": "2025-01-01T18:00:00.000Z",
        "dateStarted": "2025-01-02T18:00:00.000Z",
        "dateCompleted": "2025-01-28T18:00:00.000Z",
    },
    "comment": {
        **build_identity("5fba00000000000000000001", CAPPED_ACL),
        **fill_fields(False, "isAnonymous submittedCAC"),
        "sourceSystem": "eagle",
        "projectId": "12",
        "periodId": "5faf00000000000000000001",
        **COMMENT_DEFAULTS,
        "commentId": 2,
        "eaoNotes": "Invented staff note.",
        "publishedNotes": "Invented published note.",
        "author": "Invented Person 1",
        "comment": "Invented comment 1.",
        "location": "Ambervale",
        "eaoStatus": "Published",
        "documents": ["5fbb00000000000000000006"],
        "dateAdded": "2025-01-10T18:00:00.000Z",
        "dateUpdated": "2025-01-12T18:00:00.000Z",
    },
}
WITHHELD = {
    "organization": {"address1": "", "postal": "", "description": ""},
    "document": {"sortOrder": None},
    "commentPeriod": {"commentIdCount": None},
    "comment": {"eaoNotes": None, "publishedNotes": None},
}


def get_results(exchange):
    return EXCHANGES[exchange][0].get("searchResults", EXCHANGES[exchange])


def build_stored_row(push_kind, record, labels):
    kind, parent = PUSH_KINDS[push_kind], None
    if kind.parents:
        parent_row = (
            EXPECTED["commentPeriod"] if push_kind == "comment" else build_identity("12", EAGLE_ACL)
        )
        parent = build_parent_entry(kind.parents[-1], parent_row)
    return build_row(
        kind,
        record,
        read=compute_acl(kind, record, parent and parent.get_acl_for(kind)),
        placement=parent.build_placement(kind) if parent else {},
        labels=labels,
        now=datetime(2026, 10, 2, tzinfo=UTC),
    )


def remove_sources(row):
    return {field: value for field, value in row.items() if field != "sources"}


LABELS = {item["_id"]: item["name"] for item in get_results("lists")}


@pytest.fixture
def push_results(mongod, monkeypatch):
    """Yields, for a push kind, each recorded API result with the row that its push stores."""
    monkeypatch.setenv("MONGODB_URI", f"{mongod}/equivalence")

    def build_rows(push_kind):
        for result in get_results(EXCHANGE_NAMES[push_kind]):
            body = repository.get_payload(push_kind, result["_id"])
            labels = {body["doc"][field]: name for field, name in body.get("labels", {}).items()}
            yield result, build_stored_row(push_kind, body["doc"], labels)

    lines = (FIXTURES / "corpus.jsonl").read_text(encoding="utf-8").splitlines()
    with (
        MongoClient(mongod) as client,
        closing(MongoRepository(MongoSettings.load())) as repository,
    ):
        client["equivalence"]["epic"].insert_many(map(json_util.loads, lines))
        yield build_rows
        client.drop_database("equivalence")


@pytest.mark.parametrize("push_kind", EXPECTED)
def test_build_row_push_and_api_result_return_expected_row(push_kind, push_results):
    result, pushed_row = next(push_results(push_kind))
    api_row = build_stored_row(push_kind, result, LABELS)
    assert remove_sources(pushed_row) == EXPECTED[push_kind]
    assert remove_sources(api_row) == EXPECTED[push_kind] | WITHHELD.get(push_kind, {})


def test_find_stale_fields_pushed_rows_are_stale_only_for_legacy_updates(push_results):
    stale_fields = {
        row["id"]: fields
        for push_kind in EXCHANGE_NAMES
        for result, row in push_results(push_kind)
        if (fields := find_stale_fields(PUSH_KINDS[push_kind], result, row, LABELS))
    }
    # The push sends [] for their absent ACL, which hides them. A repush excludes them.
    legacy_updates = ["5fae00000000000000000002", "5fae00000000000000000007"]
    assert stale_fields == dict.fromkeys(legacy_updates, ["sources.eagle.read"])  # noqa: RUF024
