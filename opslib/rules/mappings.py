"""One mapping per kind, from an Eagle record to the content fields of its row in the newest DEMI.

Access, placement and the fields that DEMI owns are not content: see `rows`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from opslib.model.kinds import (
    COMMENTS,
    DOCUMENTS,
    LISTS,
    NOTIFICATIONS,
    ORGANIZATIONS,
    PERIODS,
    PROJECTS,
    UPDATES,
    Kind,
)
from opslib.model.rows import LABEL_FIELDS
from opslib.model.values import (
    ABSENT,
    Labels,
    Record,
    Row,
    coerce_list,
    coerce_text,
    get_or_default,
    get_reference_id,
    is_object_id,
    normalize_timestamp,
    parse_number,
)
from opslib.rules.text import (
    build_sort_key,
    remove_control_characters,
    strip_markup,
    truncate_utf16,
)

MAX_IMAGES = 5

# The fields that earlier DEMI versions do not store.
_ADDED_ORGANIZATION_FIELDS = (
    *("description", "address2", "company", "companyLegal", "addedBy", "updatedBy"),
    *("parentCompany", "dateAdded", "dateUpdated"),
)
_PERIOD_STAFF_TEXT = (
    *("ceaaAdditionalText", "ceaaInformationLabel", "ceaaRelatedDocuments", "isVetted"),
    *("metURLAdmin", "periodType", "phase", "phaseName", "rangeOption", "rangeType", "userCan"),
)
_PERIOD_STAFF_LISTS = ("classificationRoles", "commenterRoles", "downloadRoles", "vettingRoles")
_PERIOD_STAFF_VALUES = (
    *("classifiedPercent", "publishedPercent", "resolvedPercent", "vettedPercent"),
    *("commentIdCount", "isClassified", "isResolved"),
)
_PERIOD_STAFF_DATES = ("dateStartedEst", "dateCompletedEst", "dateUpdated")
ADDED_PERIOD_FIELDS = (
    *_PERIOD_STAFF_TEXT,
    *_PERIOD_STAFF_LISTS,
    *_PERIOD_STAFF_VALUES,
    *_PERIOD_STAFF_DATES,
    "milestone",
)
_COMMENT_STAFF_VALUES = (
    *("datePosted", "eaoNotes", "proponentNotes", "proponentStatus", "publishedNotes"),
    *("rejectedNotes", "rejectedReason"),
)
ADDED_COMMENT_FIELDS = (*_COMMENT_STAFF_VALUES, "valuedComponents")
_ADDED_UPDATE_FIELDS = ("complianceAndEnforcement",)
_ADDED_DOCUMENT_FIELDS = ("sortOrder", "uploadSha256")

_OPTIONAL_UPDATE_FIELDS = ("content", "dateAdded", "dateUpdated")
_ORGANIZATION_TEXT = (
    *("name", "companyType", "province", "country", "address1", "city", "postal", "website"),
    *("description", "address2", "company", "companyLegal", "addedBy", "updatedBy"),
)
_NOTIFICATION_VALUES = (
    *("name", "type", "subType", "proponent", "nature", "region", "location", "decision"),
    *("decisionDate", "notificationReceivedDate", "trigger", "description"),
    *("notificationThresholdUnits", "associatedProjectId", "associatedProjectName"),
    *("dateStarted", "dateCompleted"),
)
_PERIOD_TEXT = (
    *("metURL", "metBannerImageUrl", "informationLabel", "instructions", "additionalText"),
    *("commentTip", *_PERIOD_STAFF_TEXT),
)
_PERIOD_DATES = ("dateStarted", "dateCompleted", "dateAdded", *_PERIOD_STAFF_DATES)
_COMMENT_VALUES = (
    *("author", "comment", "dateAdded", "dateUpdated", "location", "eaoStatus"),
    *_COMMENT_STAFF_VALUES,
)
_UPDATE_VALUES = (
    *("notificationName", "contentUrl", "documentUrl", "category", "subject", "location"),
    *("status", "shortHeadline", "summary"),
)
_DOCUMENT_TEXT = (
    *("documentFileName", "description", "documentAuthor", "documentSource", "region"),
    *("eaoStatus", "orcsClassification", "edrmsRecordNumber"),
)
LABEL_ID_FIELDS = tuple((field, f"{field}Id") for field in LABEL_FIELDS)
"""Each label field of a document, with the field that stores the List item's id."""
ADDED_FIELDS = frozendict(
    {
        ORGANIZATIONS: _ADDED_ORGANIZATION_FIELDS,
        UPDATES: _ADDED_UPDATE_FIELDS,
        DOCUMENTS: _ADDED_DOCUMENT_FIELDS,
        PERIODS: ADDED_PERIOD_FIELDS,
        COMMENTS: ADDED_COMMENT_FIELDS,
    }
)
"""The mapped fields that only the newest DEMI stores. A row may lack them."""


def map_content(kind: Kind, record: Record, labels: Labels) -> Row:
    """Return the content fields of the row for `record`. `ABSENT` marks one to omit."""
    return _MAPPINGS[kind](record, labels)


@cache
def get_mapped_fields(kind: Kind) -> frozenset[str]:
    return frozenset(map_content(kind, {}, {}))


def map_project(record: Record, labels: Labels) -> Row:
    """Another tool writes projects, so opslib maps none of their content."""
    return {}


def map_list_item(record: Record, labels: Labels) -> Row:
    return {
        **_map_with_default(record, ("name", "type", "item"), ""),
        "legislation": record.get("legislation"),
        "listOrder": record.get("listOrder"),
    }


def map_organization(record: Record, labels: Labels) -> Row:
    return {
        **_map_with_default(record, _ORGANIZATION_TEXT, ""),
        **_map_with_default(record, ("dateAdded", "dateUpdated"), None),
        "parentCompany": get_reference_id(record.get("parentCompany")),
    }


def map_notification(record: Record, labels: Labels) -> Row:
    row = {
        **_map_with_default(record, _NOTIFICATION_VALUES, None),
        "pcp": get_or_default(record.get("pcp"), "none"),
        "metURL": get_or_default(record.get("metURL"), ""),
        "isMet": record.get("isMet") is True,
        "notificationThresholdValue": record.get("notificationThresholdValue"),
        "centroid": coerce_list(record.get("centroid")),
    }
    # DEMI pages its list by this date and cannot continue from a null.
    if row["notificationReceivedDate"] is None and is_object_id(record.get("_id")):
        creation_seconds = int(record["_id"][:8], 16)
        row["notificationReceivedDate"] = (
            normalize_timestamp(creation_seconds * 1000) or "1970-01-01T00:00:00.000Z"
        )
    return row


def map_comment_period(record: Record, labels: Labels) -> Row:
    lists = ("openHouses", "relatedDocuments", *_PERIOD_STAFF_LISTS)
    return {
        **_map_with_default(record, _PERIOD_DATES, None),
        **_map_with_default(record, _PERIOD_TEXT, ""),
        **{field: coerce_list(record.get(field)) for field in lists},
        **{field: record.get(field) for field in _PERIOD_STAFF_VALUES},
        "isMet": record.get("isMet") is True,
        "isDeleted": record.get("isDeleted") is True,
        "milestone": get_reference_id(record.get("milestone")),
    }


def map_comment(record: Record, labels: Labels) -> Row:
    row = _map_with_default(record, _COMMENT_VALUES, None)
    row["submittedCAC"] = record.get("submittedCAC") is True
    row["commentId"] = record.get("commentId")
    row["isAnonymous"] = record.get("isAnonymous") is not False
    row["documents"] = _map_references(record.get("documents"))
    row["valuedComponents"] = _map_references(record.get("valuedComponents"))
    return row


def map_update(record: Record, labels: Labels) -> Row:
    url = record.get("engagementUrl")
    is_web_url = isinstance(url, str) and url.lower().startswith(("http://", "https://"))
    row = {
        **{field: record.get(field, ABSENT) for field in _OPTIONAL_UPDATE_FIELDS},
        **_map_with_default(record, _UPDATE_VALUES, None),
        **{
            field: record.get(field) is True
            for field in ("active", "pinned", *_ADDED_UPDATE_FIELDS)
        },
        **map_images(record),
        "headline": record.get("headline"),
        "type": record.get("type"),
        "projectId": get_reference_id(record.get("project")),
        "pcp": get_reference_id(record.get("pcp")),
        "projectNotification": get_reference_id(record.get("projectNotification")),
        "attachments": _map_references(record.get("attachments")),
        "regions": [
            coerce_text(name) for name in coerce_list(record.get("regions")) if name is not None
        ],
        "engagementUrl": url if is_web_url else None,
        "publishDate": normalize_timestamp(record.get("publishDate"))
        or normalize_timestamp(record.get("dateAdded")),
    }
    for field in ("headline", "shortHeadline", "summary"):
        row[field] = remove_control_characters(row[field])
    return row


def map_images(record: Record, to_text: Callable[[object], str] = strip_markup) -> Row:
    """Return an Update's `featuredImage` and `images`."""

    def map_image(image: Any) -> Row | None:
        if not isinstance(image, dict) or not (document := get_reference_id(image.get("document"))):
            return None
        return {
            "document": document,
            "alt": to_text(image.get("alt")),
            "caption": truncate_utf16(to_text(image.get("caption")), 300) or None,
            "credit": truncate_utf16(to_text(image.get("credit")), 150) or None,
        }

    images = [image for image in map(map_image, coerce_list(record.get("images"))) if image]
    return {"featuredImage": map_image(record.get("featuredImage")), "images": images[:MAX_IMAGES]}


def map_document(record: Record, labels: Labels) -> Row:
    get = record.get
    name = get("displayName") or get("documentFileName") or ""
    digest = get("internalOriginalSha256")
    row = _map_with_default(record, _DOCUMENT_TEXT, "")
    row["legislation"] = get("legislation") or get_or_default(get("legislation"), None)
    row["isFeatured"] = get("isFeatured") is True
    row["isDeleted"] = get("isDeleted") is True
    row["displayName"] = name
    row["displayNameSort"] = build_sort_key(name)
    row["s3Key"] = get("internalURL") or ""
    row["mimeType"] = get("internalMime") or ""
    row["fileExt"] = str(get("internalExt") or "").removeprefix(".").lower()
    row["fileSize"] = parse_number(get("internalSize"))
    row["sortOrder"] = parse_number(get("sortOrder"))
    row["uploadSha256"] = digest if isinstance(digest, str) else None
    row["datePosted"] = normalize_timestamp(get("datePosted"))
    row["dateUploaded"] = normalize_timestamp(get("dateUploaded"))
    for field, id_field in LABEL_ID_FIELDS:
        item_id = row[id_field] = get_reference_id(get(field))
        row[field] = item_id and (labels.get(item_id) or item_id)
    return row


def _map_with_default(record: Record, fields: tuple[str, ...], default: object) -> Row:
    """Return `value || default` for each field. This inlines `get_or_default` for speed."""
    return {
        field: default
        if (value := record.get(field)) is None or (not value and value not in ([], {}))
        else value
        for field in fields
    }


def _map_references(value: object) -> list[str]:
    if not value or not isinstance(value, list):
        return []
    return [reference for reference in map(get_reference_id, value) if reference]


_MAPPINGS = frozendict(
    {
        PROJECTS: map_project,
        LISTS: map_list_item,
        ORGANIZATIONS: map_organization,
        NOTIFICATIONS: map_notification,
        UPDATES: map_update,
        DOCUMENTS: map_document,
        PERIODS: map_comment_period,
        COMMENTS: map_comment,
    }
)
