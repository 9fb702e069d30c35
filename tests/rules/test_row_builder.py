"""A rewrite from a published record keeps the values that only DEMI or a push can supply."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opslib.model.kinds import COMMENTS, DOCUMENTS, KINDS, ORGANIZATIONS, PERIODS, PROJECTS, UPDATES
from opslib.rules.rows import merge_copies
from opslib.rules.staleness import find_stale_fields
from tests.rules.builders import ID, NOW_TEXT, build_test_row

DAY = "2026-03-01T08:00:00.000Z"
WRITTEN_KINDS = [kind for kind in KINDS.values() if kind is not PROJECTS]


def find_stale(kind, fields, stored, labels=None):
    return find_stale_fields(kind, {"_id": ID, **fields}, stored, labels or {})


@pytest.mark.parametrize(
    ("kind", "public", "withheld"),
    [
        (
            ORGANIZATIONS,
            {"name": "Example Ltd"},
            {"address1": "1 Main St", "address2": "Unit 2", "postal": "V0X", "description": "D"},
        ),
        (
            COMMENTS,
            {"comment": "Text", "isAnonymous": True},
            {"author": "An Author", "eaoStatus": "Published", "eaoNotes": "N", "location": "Hope"},
        ),
        (UPDATES, {"headline": "News", "read": ["public"]}, {"notifiedAt": DAY, "_addedBy": "x"}),
        (DOCUMENTS, {"displayName": "Letter"}, {"internalURL": "key", "dateUploaded": DAY}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_build_row_withheld_fields_keep_stored_values(kind, public, withheld):
    pushed = build_test_row(kind, public | withheld)
    assert find_stale(kind, public, pushed) == []
    assert build_test_row(kind, public, stored=pushed) == pushed


def test_build_row_edited_comment_keeps_anonymous_author():
    pushed = build_test_row(
        COMMENTS, {"comment": "Old", "author": "An Author", "isAnonymous": True}
    )
    row = build_test_row(COMMENTS, {"comment": "New", "isAnonymous": True}, stored=pushed)
    for copied in (row, row["sources"]["eagle"]):
        assert (copied["comment"], copied["author"]) == ("New", "An Author")


def test_build_row_named_comment_without_author_removes_stored_author():
    pushed = build_test_row(COMMENTS, {"author": "An Author", "isAnonymous": True})
    assert "An Author" not in str(build_test_row(COMMENTS, {"isAnonymous": False}, stored=pushed))


def test_build_row_cleared_field_is_removed_from_raw_record():
    pushed = build_test_row(PERIODS, {"instructions": "Old", "__v": 3})
    assert find_stale(PERIODS, {}, pushed) == ["instructions"]
    row = build_test_row(PERIODS, {}, stored=pushed)
    assert (row["instructions"], row["sources"]["eagle"]) == ("", {"_id": ID, "__v": 3})


def test_build_row_document_keeps_owned_fields():
    owned = {
        "contentExtracted": True,
        "contentExtractedAt": DAY,
        "contentPageCount": 12,
        "contentExtractionError": "once",
        "parentFieldsPending": True,
        "parentFieldsPendingAt": DAY,
        "eaglePushedAt": 1772352000000,
        "pageCount": 12,
        "extraction": {"engine": "ocr"},
        "pdfTitle": "Title",
        "syncVersion": 3,
    }
    record = {"displayName": "New", "contentExtracted": False, "contentPageCount": 0}
    row = build_test_row(DOCUMENTS, record, stored=build_test_row(DOCUMENTS, {}) | owned)
    assert row["displayName"] == "New"
    assert {key: row[key] for key in owned} == owned


def test_build_row_held_document_keeps_own_acl():
    held = build_test_row(DOCUMENTS, {}) | {
        "levelHeldAt": DAY,
        "read": ["staff"],
        "ownRead": ["staff"],
    }
    assert build_test_row(DOCUMENTS, {"read": ["public"]}, stored=held)["ownRead"] == ["staff"]


def test_build_row_unknown_label_is_kept_until_id_changes():
    pushed = build_test_row(DOCUMENTS, {"type": "a"}, labels={"a": "Letter"})
    assert find_stale(DOCUMENTS, {"type": "a"}, pushed) == []
    assert find_stale(DOCUMENTS, {"type": "a"}, pushed, {"a": "Renamed"}) == ["type"]
    assert build_test_row(DOCUMENTS, {"type": "b"}, stored=pushed)["type"] == "b"


@pytest.mark.parametrize(("written_at", "expected"), [(1001, []), (9000, ["instructions"])])
def test_find_stale_fields_row_written_by_push_is_accepted(written_at, expected):
    record = {"instructions": "<b>Read</b>"}
    pushed = build_test_row(PERIODS, record) | {"eaglePushedAt": 1_000_000, "_ts": written_at}
    assert find_stale(PERIODS, record, pushed | {"instructions": "Read"}) == expected
    assert find_stale(PERIODS, {"instructions": "Edited"}, pushed) == ["instructions"]


def test_find_stale_fields_legacy_update_with_empty_acl_is_stale():
    older = build_test_row(UPDATES, {"active": True, "read": []}, read=[])
    assert find_stale(UPDATES, {"active": True}, older) == ["sources.eagle.read"]
    assert (
        build_test_row(UPDATES, {"active": True}, stored=older)["sources"]["eagle"]["read"] is None
    )


@pytest.mark.parametrize(
    ("record", "options", "claim"),
    [
        ({}, {}, (NOW_TEXT, "backfill")),
        ({"status": "published", "publishDate": DAY}, {}, (NOW_TEXT, "backfill")),
        ({"status": "published", "publishDate": "2999-01-01"}, {}, (None, None)),
        ({"status": "draft", "publishDate": DAY}, {}, (None, None)),
        ({}, {"read": ["staff"]}, (None, None)),
        ({"notifiedAt": "2026-03-01T08:00:00Z"}, {}, (DAY, "eagle")),
        ({"notifiedAt": "never"}, {}, (NOW_TEXT, "backfill")),
        ({"notifiedAt": NOW_TEXT}, {"stored": {"notifiedAt": DAY}}, (DAY, None)),
        ({}, {"stored": {"notifiedAt": DAY, "notifiedBy": "demi"}, "read": []}, (DAY, "demi")),
    ],
)
def test_build_row_public_update_claims_notification(record, options, claim):
    row = build_test_row(UPDATES, record, **options)
    assert (row["notifiedAt"], row["notifiedBy"]) == claim


def test_merge_copies_two_documents_keep_extraction_state():
    older = {"id": ID, "_ts": 1, "description": "Old", "contentExtracted": True, "pdfTitle": "T"}
    newer = {"id": ID, "_ts": 2, "description": "", "contentExtracted": False}
    merged = merge_copies([older, newer], mapped_fields=["description"])
    assert (merged["description"], merged["contentExtracted"], merged["pdfTitle"]) == (
        "",
        True,
        "T",
    )


FIELDS = (
    "name type author comment isAnonymous project dateAdded publishDate status read images "
    "featuredImage regions documents displayName internalExt internalSize internalURL headline "
    "postal centroid notifiedAt isDeleted"
)
values = st.sampled_from(
    [None, "", 0, 7, True, False, "Text", DAY, [], {}, ["public"], [None], {"_id": "a"}]
)
records = st.dictionaries(st.sampled_from(FIELDS.split()), values, max_size=10)


@pytest.mark.parametrize("kind", WRITTEN_KINDS, ids=repr)
@given(old=records, new=records)
def test_build_row_any_record_converges_and_keeps_unknown_keys(kind, old, new):
    stored = build_test_row(kind, old) | {"addedByALaterDemi": [1], "eaglePushedAt": 5}
    stored["sources"] = stored.get("sources", {}) | {"track": {"id": 351}}
    before = copy.deepcopy((stored, new))
    row = build_test_row(kind, new, stored=stored)
    assert (stored, new) == before
    assert (row["addedByALaterDemi"], row["eaglePushedAt"]) == ([1], 5)
    assert row["sources"]["track"] == {"id": 351}
    assert find_stale(kind, new, row) == []
