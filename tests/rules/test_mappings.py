"""Each kind's new row, against literal rows."""

import pytest

from opslib.model import kinds
from tests.rules.builders import (
    COMMENT_DEFAULTS,
    ID,
    NOW_TEXT,
    ORGANIZATION_DEFAULTS,
    PARENT_ID,
    PERIOD_DEFAULTS,
    PUBLIC,
    build_test_row,
)

DAY, LATER = "2026-03-01T08:00:00.000Z", "2026-04-01T08:00:00.000Z"
COMMON = {"id": ID, "eagleId": ID, "read": PUBLIC, "isPublished": True}


def build_expected_row(record, **fields):
    return COMMON | {"sourceSystem": "eagle", "sources": {"eagle": {"_id": ID, **record}}} | fields


def test_build_row_list_item_maps_every_field():
    record = {"name": "Letter", "type": "doctype", "legislation": 0, "listOrder": 0, "guid": "g"}
    assert build_test_row(kinds.LISTS, record) == build_expected_row(
        record, kind="List", name="Letter", type="doctype", item="", legislation=0, listOrder=0
    )
    assert build_test_row(kinds.LISTS, {"name": None}) == build_expected_row(
        {"name": None}, kind="List", name="", type="", item="", legislation=None, listOrder=None
    )


def test_build_row_organization_maps_every_field():
    mapped = {
        "name": "Example Ltd",
        "companyType": "Proponent",
        "province": "BC",
        "country": "Canada",
        "address1": "1 Main St",
        "city": "Hope",
        "postal": "V0X 1L0",
        "website": "https://example.org",
    }
    record = mapped | {"address2": "Unit 2"}
    assert build_test_row(kinds.ORGANIZATIONS, record) == build_expected_row(
        record, kind="Organization", **ORGANIZATION_DEFAULTS | record
    )
    blank = dict.fromkeys(mapped, "")
    assert build_test_row(kinds.ORGANIZATIONS, {}) == build_expected_row(
        {}, kind="Organization", **ORGANIZATION_DEFAULTS, **blank
    )


def test_build_row_notification_maps_every_field():
    nullable = {
        "name": "Gravel Pit",
        "type": "Mines",
        "subType": "Sand",
        "proponent": "Example Ltd",
        "nature": "New",
        "region": "Peace",
        "location": "North",
        "decision": "In Progress",
        "decisionDate": "2026-03-01",
        "notificationReceivedDate": DAY,
        "trigger": "Area",
        "description": "<p>A pit</p>",
        "notificationThresholdUnits": "ha",
        "associatedProjectId": PARENT_ID,
        "associatedProjectName": "Mine",
        "dateStarted": DAY,
        "dateCompleted": LATER,
    }
    record = nullable | {
        "notificationThresholdValue": 0,
        "centroid": [55.1, -120.2],
        "pcp": "open",
        "isMet": True,
        "metURL": "https://example.org",
    }
    assert build_test_row(kinds.NOTIFICATIONS, record) == build_expected_row(record, **record)
    empty = dict.fromkeys(nullable, "") | {"centroid": "55,-120", "isMet": "true", "pcp": ""}
    assert build_test_row(kinds.NOTIFICATIONS, empty) == build_expected_row(
        empty,
        **dict.fromkeys(nullable) | {"notificationReceivedDate": "2020-12-31T16:44:48.000Z"},
        notificationThresholdValue=None,
        centroid=[],
        pcp="none",
        isMet=False,
        metURL="",
    )


def test_build_row_period_maps_every_field():
    texts = {
        "metURL": "https://example.org/a",
        "metBannerImageUrl": "https://example.org/b",
        "informationLabel": "Label",
        "instructions": "<b>Read</b>",
        "additionalText": "More",
        "commentTip": "Tip",
    }
    dates = {"dateStarted": DAY, "dateCompleted": LATER, "dateAdded": "2026-02-01"}
    rest = {"isMet": True, "openHouses": [{"eventDate": DAY}], "relatedDocuments": ["d"]}
    record = texts | dates | rest | {"project": PARENT_ID, "isPublished": False, "isVetted": "true"}
    assert build_test_row(
        kinds.PERIODS, record, placement={"projectId": "351"}
    ) == build_expected_row(
        record,
        **PERIOD_DEFAULTS | {"isVetted": "true"},
        **texts,
        **dates,
        **rest,
        isDeleted=False,
        projectId="351",
    )
    assert build_test_row(kinds.PERIODS, {"isDeleted": True}, read=["staff"]) == build_expected_row(
        {"isDeleted": True},
        **dict.fromkeys(texts, ""),
        **dict.fromkeys(dates),
        **PERIOD_DEFAULTS,
        isMet=False,
        openHouses=[],
        relatedDocuments=[],
        isDeleted=True,
        read=["staff"],
        isPublished=False,
    )


def test_build_row_comment_maps_every_field():
    nullable = {
        "author": "An Author",
        "comment": "Too close to the river.",
        "dateAdded": DAY,
        "dateUpdated": LATER,
        "location": "Hope",
        "eaoStatus": "Published",
    }
    rest = {"commentId": 0, "submittedCAC": True, "isAnonymous": False, "documents": [PARENT_ID]}
    record, placement = nullable | rest | {"period": "p"}, {"periodId": "p", "projectId": "351"}
    assert build_test_row(kinds.COMMENTS, record, placement=placement) == build_expected_row(
        record, **COMMENT_DEFAULTS, **nullable, **rest, **placement
    )
    assert build_test_row(kinds.COMMENTS, {"isAnonymous": 0}) == build_expected_row(
        {"isAnonymous": 0},
        **dict.fromkeys(nullable),
        **COMMENT_DEFAULTS,
        commentId=None,
        submittedCAC=False,
        isAnonymous=True,
        documents=[],
    )


UNCLAIMED = {
    "notifiedAt": None,
    "notifiedBy": None,
    "notifyClaimedAt": None,
    "notifySentAt": None,
    "notifyFailedAt": None,
    "notifyCancelledAt": None,
    "notifyAttempts": 0,
}
NULLABLE_IN_UPDATE = {
    "notificationName": "Pit",
    "contentUrl": "/p/1",
    "documentUrl": "/d/1",
    "category": "Engagement",
    "subject": "Subject",
    "shortHeadline": "Short",
    "summary": "Summary",
    "location": "Hope",
    "status": "draft",
}


def test_build_row_update_maps_every_field():
    unchanged = {
        "headline": "",
        "content": "<p>News</p>",
        "type": None,
        "pinned": False,
        "dateAdded": "2026-01-01",
        "dateUpdated": DAY,
    }
    record = {
        **unchanged,
        **NULLABLE_IN_UPDATE,
        "project": {"_id": PARENT_ID, "name": "Populated"},
        "pcp": {"_id": "period"},
        "projectNotification": "notification",
        "attachments": ["a", {"_id": "b"}, None, "", {}],
        "regions": ["Peace", None],
        "featuredImage": {"document": {"_id": "d"}, "alt": "<b>A</b> dam", "caption": "c" * 400},
        "images": [
            {"alt": "none"},
            *({"document": f"i{n}", "credit": "k" * 200} for n in range(6)),
        ],
        "engagementUrl": "HTTPS://example.org",
        "publishDate": "2026-03-01T00:00:00-08:00",
        "active": True,
        "read": ["public", "compliance"],
    }
    assert build_test_row(kinds.UPDATES, record) == {
        **COMMON,
        **unchanged,
        **NULLABLE_IN_UPDATE,
        **UNCLAIMED,
        "projectId": PARENT_ID,
        "complianceAndEnforcement": False,
        "pcp": "period",
        "projectNotification": "notification",
        "attachments": ["a", "b"],
        "regions": ["Peace"],
        "featuredImage": {"document": "d", "alt": "A dam", "caption": "c" * 300, "credit": None},
        "images": [
            {"document": f"i{n}", "alt": "", "caption": None, "credit": "k" * 150} for n in range(5)
        ],
        "engagementUrl": "HTTPS://example.org",
        "publishDate": DAY,
        "active": True,
        "sources": {"eagle": {"_id": ID, **record, "read": ["public"]}},
    }


def test_build_row_empty_update_uses_defaults():
    record = {"featuredImage": {"document": None}, "engagementUrl": "javascript:alert(1)"}
    nulls = "projectId pcp projectNotification featuredImage engagementUrl publishDate"
    assert build_test_row(kinds.UPDATES, record, read=[]) == {
        **COMMON,
        **dict.fromkeys([*NULLABLE_IN_UPDATE, *nulls.split()]),
        **UNCLAIMED,
        "attachments": [],
        "regions": [],
        "images": [],
        **dict.fromkeys(["active", "pinned", "complianceAndEnforcement"], False),
        "headline": None,
        "type": None,
        "read": [],
        "isPublished": False,
        "sources": {"eagle": {"_id": ID, **record, "read": None}},
    }


@pytest.mark.parametrize("publish_date", [None, "", "soon"])
def test_build_row_update_without_publish_date_uses_date_added(publish_date):
    row = build_test_row(kinds.UPDATES, {"publishDate": publish_date, "dateAdded": "2026-03-01"})
    assert row["publishDate"] == "2026-03-01T00:00:00.000Z"


TEXT_IN_DOCUMENT = {
    "documentFileName": "Item 2.PDF",
    "description": "About",
    "documentAuthor": "EAO",
    "documentSource": "PROJECT",
    "region": "Peace",
    "eaoStatus": "Published",
    "orcsClassification": "30050",
    "edrmsRecordNumber": "D1",
}
NEW_DOCUMENT = COMMON | {
    "sourceSystem": "eagle",
    "updatedAt": NOW_TEXT,
    "isDeleted": False,
    "sortOrder": None,
    "uploadSha256": None,
    "contentExtracted": False,
    "contentExtractedAt": None,
    "contentPageCount": 0,
    "contentExtractionError": None,
}


def test_build_row_document_maps_every_field():
    record = TEXT_IN_DOCUMENT | {
        "displayName": "",
        "internalURL": "bucket/key.pdf",
        "internalMime": "application/pdf",
        "internalExt": ".PDF",
        "internalSize": "2048",
        "type": "named",
        "milestone": "unknown",
        "projectPhase": {"_id": "nameless"},
        "datePosted": "2026-03-01T08:00:00Z",
        "dateUploaded": LATER,
        "isFeatured": True,
        "legislation": 2018,
        "read": ["public", "sysadmin"],
        # Eagle has these too, and they mean nothing to DEMI.
        "isPublished": False,
        "s3Key": "wrong",
        "contentExtracted": True,
        "contentPageCount": 9,
    }
    labels = {"named": "Letter", "nameless": ""}
    assert build_test_row(
        kinds.DOCUMENTS, record, placement={"projectId": "351"}, labels=labels
    ) == {
        **NEW_DOCUMENT,
        **TEXT_IN_DOCUMENT,
        "projectId": "351",
        "displayName": "Item 2.PDF",
        "displayNameSort": "item 000000000002.pdf",
        "s3Key": "bucket/key.pdf",
        "mimeType": "application/pdf",
        "fileExt": "pdf",
        "fileSize": 2048,
        "type": "Letter",
        "typeId": "named",
        "milestone": "unknown",
        "milestoneId": "unknown",
        "projectPhase": "nameless",
        "projectPhaseId": "nameless",
        "documentAuthorType": None,
        "documentAuthorTypeId": None,
        "datePosted": DAY,
        "dateUploaded": LATER,
        "isFeatured": True,
        "legislation": 2018,
        "ownRead": ["public", "sysadmin"],
    }


def test_build_row_empty_document_uses_defaults():
    labels = ["type", "milestone", "projectPhase", "documentAuthorType"]
    blank = [*TEXT_IN_DOCUMENT, "displayName", "displayNameSort", "s3Key", "mimeType", "fileExt"]
    assert build_test_row(
        kinds.DOCUMENTS, {"legislation": 0, "internalSize": "", "datePosted": "?"}
    ) == {
        **NEW_DOCUMENT,
        **dict.fromkeys(blank, ""),
        **dict.fromkeys([*labels, *(f"{label}Id" for label in labels)]),
        **dict.fromkeys(["fileSize", "datePosted", "dateUploaded", "legislation"]),
        "isFeatured": False,
        "ownRead": ["staff"],
    }
