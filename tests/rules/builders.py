from datetime import UTC, datetime

from opslib.rules.rows import build_row

NOW, NOW_TEXT = datetime(2026, 10, 2, 12, tzinfo=UTC), "2026-10-02T12:00:00.000Z"
ID, PARENT_ID = "5fee0000000000000000000a", "5faa0000000000000000000b"
PUBLIC = ["staff", "idir", "public"]

# The defaults of the fields that only the newest DEMI stores.
ORGANIZATION_DEFAULTS = dict.fromkeys(
    ["description", "address2", "company", "companyLegal", "addedBy", "updatedBy"], ""
) | dict.fromkeys(["parentCompany", "dateAdded", "dateUpdated"])
PERIOD_DEFAULTS = {
    **dict.fromkeys(["ceaaAdditionalText", "ceaaInformationLabel", "ceaaRelatedDocuments"], ""),
    **dict.fromkeys(["isVetted", "metURLAdmin", "periodType", "phase", "phaseName"], ""),
    **dict.fromkeys(["rangeOption", "rangeType", "userCan"], ""),
    **{f"{name}Roles": [] for name in ("classification", "commenter", "download", "vetting")},
    **{f"{name}Percent": None for name in ("classified", "published", "resolved", "vetted")},
    **dict.fromkeys(["commentIdCount", "isClassified", "isResolved", "milestone"]),
    **dict.fromkeys(["dateStartedEst", "dateCompletedEst", "dateUpdated"]),
}
COMMENT_DEFAULTS = {
    **dict.fromkeys(["datePosted", "eaoNotes", "proponentNotes", "proponentStatus"]),
    **dict.fromkeys(["publishedNotes", "rejectedNotes", "rejectedReason"]),
    "valuedComponents": [],
}


def build_test_row(kind, fields, *, stored=None, read=PUBLIC, placement=None, labels=None):
    return build_row(
        kind,
        {"_id": ID, **fields},
        read=read,
        placement=placement or {},
        stored=stored,
        labels=labels or {},
        now=NOW,
    )
