"""The fields that eagle-api's models declare, with the cast and the default of each."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from opslib.eagle.mongo import casts
from opslib.model.values import ABSENT, Record


class FieldSpec(NamedTuple):
    cast: Callable[[Any], Any]
    default: object = ABSENT
    """Cast like a stored value, so that `{}` becomes an object's own defaults."""


Schema = Mapping[str, FieldSpec]


def apply_schema(schema: Schema, stored: Record) -> Record:
    """Hydrate `stored`: undeclared keys are kept, and a key whose cast fails is omitted."""
    defaults = {name: f.default for name, f in schema.items() if f.default is not ABSENT}
    result = {}
    for name, value in (defaults | stored).items():
        cast = schema[name].cast if name in schema else casts.convert_bson
        try:
            result[name] = None if value is None else cast(value)
        except casts.CastError:
            continue
    return {name: value for name, value in result.items() if value != {}}


def _define_array(cast: Callable[[Any], Any]) -> FieldSpec:
    def cast_array(value: Any) -> list[Any]:
        items = value if isinstance(value, list) else [value]
        return [None if item is None else cast(item) for item in items]

    return FieldSpec(cast_array, [])


def _define_object(schema: Schema) -> FieldSpec:
    def cast_object(value: Any) -> Record:
        if not isinstance(value, dict):
            raise casts.CastError
        return apply_schema(schema, value)

    return FieldSpec(cast_object, {})


def _define_schema(*groups: tuple[FieldSpec, str]) -> Schema:
    return {name: field for field, names in groups for name in names.split()}


_TEXT, _NULL_TEXT = FieldSpec(casts.cast_string, ""), FieldSpec(casts.cast_string, None)
_ID, _DATE = FieldSpec(casts.cast_object_id, None), FieldSpec(casts.cast_date, None)
_NUMBER, _ZERO = FieldSpec(casts.cast_number, None), FieldSpec(casts.cast_number, 0)
_FALSE = FieldSpec(casts.cast_boolean, False)
_TEXTS, _IDS, _MIXED_VALUES = (
    _define_array(casts.cast_string),
    _define_array(casts.cast_object_id),
    _define_array(casts.convert_bson),
)
# The model fills an absent one with the time that its process started. We omit it.
_DATE_WITHOUT_DEFAULT = FieldSpec(casts.cast_date)
_AUDIT = (FieldSpec(casts.cast_string, "system"), "_addedBy _updatedBy _deletedBy")
_COMMON = ((_TEXTS, "read write delete"), _AUDIT)

LEGISLATION_BLOCKS = tuple(f"legislation_{year}" for year in (1996, 2002, 2018, 2025))
PUSH_BOOKKEEPING = ("demiPushPending", "demiPushFailedAt", "demiPushError")
"""The fields in which eagle-api tracks a push. No route and no push body has them."""

_BLOCK = _define_schema(
    (_TEXT, "CELead CELeadEmail CELeadPhone projectLead projectLeadEmail projectLeadPhone"),
    (_TEXT, "responsibleEPD responsibleEPDEmail responsibleEPDPhone primaryContact addedBy"),
    (_TEXT, "description location region type legislation build CEAALink code commodity"),
    (_TEXT, "dateAdded dateCommentsClosed dateCommentsOpen duration eaoMember proMember"),
    (_TEXT, "fedElecDist provElecDist sector shortName status eaStatus activeStatus"),
    (_ID, "CEAAInvolvement eacDecision currentPhaseName applicableRegulation proponent"),
    (_ID, "projectLeadId responsibleEPDId projLead execProjectDirector complianceLead"),
    (_DATE, "dateUpdated decisionDate eaStatusDate projectStatusDate substantiallyDate"),
    (_DATE, "disputeDate activeDate review180Start review45Start"),
    (_FALSE, "isTermsAgreed substitution hasMetCommentPeriods substantially dispute"),
    (_MIXED_VALUES, "centroid reviewSuspensions reviewExtensions"),
    (_TEXTS, "nameSearchTerms"),
    (_IDS, "groups"),
    (FieldSpec(casts.cast_string), "name"),
    (FieldSpec(casts.cast_number), "legislationYear overallProgress"),
    (FieldSpec(casts.convert_bson, ""), "phaseHistory intake"),
)
_PROJECT = _define_schema(
    *_COMMON,
    (_define_object(_BLOCK), " ".join(LEGISLATION_BLOCKS)),
    (_TEXT, "region"),
    (_TEXTS, "pinsRead"),
    (_IDS, "pins featuredDocuments cacMembers"),
    (_MIXED_VALUES, "pinsHistory links"),
    (_FALSE, "projectCAC projectCACPublished"),
    (_define_array(casts.cast_number), "legislationYearList"),
    (FieldSpec(casts.cast_number), "trackProjectId"),
    # The model's default for cacEmail is an address of its deployment, which we do not know.
    (FieldSpec(casts.cast_string), "currentLegislationYear cacEmail"),
)
_DOCUMENT = _define_schema(
    *_COMMON,
    (_TEXT, "region orcsClassification documentFileName documentSource displayName description"),
    (_TEXT, "internalOriginalName internalURL internalExt internalSize internalMime"),
    (_TEXT, "documentAuthor eaoStatus keywords demiReviewStatus extractionMethod"),
    (_NULL_TEXT, "contentExtractionError"),
    (_ID, "_comment milestone type documentAuthorType projectPhase"),
    (_DATE_WITHOUT_DEFAULT, "_createdDate _updatedDate dateUploaded datePosted"),
    (_DATE, "contentExtractedAt"),
    (_FALSE, "passedAVCheck legislationYearVetted contentExtracted isFeatured"),
    (_ZERO, "legislation contentPageCount sortOrder publicHitCount secureHitCount"),
    (_MIXED_VALUES, "labels"),
    (FieldSpec(casts.cast_object_id), "project"),
    (FieldSpec(casts.cast_string), "edrmsRecordNumber"),
)
_PERIOD = _define_schema(
    *_COMMON,
    (_TEXT, "additionalText ceaaAdditionalText ceaaInformationLabel ceaaRelatedDocuments"),
    (_TEXT, "commentTip metURL metURLAdmin informationLabel instructions isVetted periodType"),
    (_TEXT, "phase phaseName rangeOption rangeType userCan"),
    (_TEXTS, "classificationRoles commenterRoles downloadRoles relatedDocuments vettingRoles"),
    (_NUMBER, "classifiedPercent publishedPercent resolvedPercent vettedPercent"),
    (_DATE, "dateAdded dateCompleted dateCompletedEst dateStarted dateStartedEst dateUpdated"),
    (_ID, "milestone project"),
    (_MIXED_VALUES, "openHouses"),
    (_ZERO, "commentIdCount"),
    (_FALSE, "isMet"),
    (FieldSpec(casts.cast_boolean, None), "isClassified isPublished isResolved"),
)
_COMMENT = _define_schema(
    *_COMMON,
    (_NULL_TEXT, "author comment location eaoNotes eaoStatus proponentNotes proponentStatus"),
    (_NULL_TEXT, "publishedNotes rejectedNotes rejectedReason"),
    (_DATE_WITHOUT_DEFAULT, "dateAdded datePosted dateUpdated"),
    (_IDS, "documents valuedComponents"),
    (_ID, "period"),
    (_NUMBER, "commentId"),
    (_FALSE, "submittedCAC"),
    (FieldSpec(casts.cast_boolean, True), "isAnonymous"),
)
_ORGANIZATION = _define_schema(
    *_COMMON,
    (_TEXT, "name description addedBy updatedBy companyType companyLegal company"),
    (_TEXT, "country postal province city address1 address2"),
    (_DATE_WITHOUT_DEFAULT, "dateAdded dateUpdated"),
    (_ID, "parentCompany"),
)
_NOTIFICATION = _define_schema(
    *_COMMON,
    (_NULL_TEXT, "name type subType proponent nature region location decision description"),
    (_NULL_TEXT, "notificationThresholdUnits trigger associatedProjectId associatedProjectName"),
    (_DATE, "decisionDate notificationReceivedDate dateStarted dateCompleted"),
    (_NUMBER, "notificationThresholdValue"),
    (_FALSE, "isMet"),
    (_TEXT, "metURL"),
    (_MIXED_VALUES, "centroid"),
    (FieldSpec(casts.cast_string, "none"), "pcp"),
)
_IMAGE = _define_object(_define_schema((_ID, "document"), (_NULL_TEXT, "alt caption credit")))
_UPDATE = _define_schema(
    *_COMMON,
    (_NULL_TEXT, "headline shortHeadline summary content type category subject status location"),
    (_NULL_TEXT, "documentUrl contentUrl engagementUrl notificationName"),
    (_DATE_WITHOUT_DEFAULT, "dateAdded dateUpdated"),
    (_DATE, "publishDate notifiedAt"),
    (_FALSE, "pinned active complianceAndEnforcement"),
    (_ID, "project pcp projectNotification"),
    (_IDS, "attachments"),
    (_TEXTS, "regions"),
    (_IMAGE, "featuredImage"),
    (_define_array(_IMAGE.cast), "images"),
)
_LIST = _define_schema(
    (_NULL_TEXT, "name type item guid"),
    (_TEXTS, "read write"),
    (_ZERO, "legislation"),
    (FieldSpec(casts.cast_number), "listOrder"),
    _AUDIT,
)


def hydrate_list_item(stored: Record) -> Record:
    """Return a List item as eagle-api lists it. No other dataset is hydrated."""
    item = apply_schema(_LIST, stored)
    return item | {"id": item["_id"]}


class ModelSpec(NamedTuple):
    name: str
    """Its `_schemaName`."""
    schema: Schema
    update_time_paths: tuple[str, ...] = ("dateUpdated", "dateAdded")
    """The dotted paths of the dates that `since` looks at."""


MODELS = {
    "project": ModelSpec(
        "Project", _PROJECT, tuple(f"{block}.dateUpdated" for block in LEGISLATION_BLOCKS)
    ),
    "document": ModelSpec("Document", _DOCUMENT, ("_updatedDate", "dateUploaded")),
    "commentPeriod": ModelSpec("CommentPeriod", _PERIOD),
    "comment": ModelSpec("Comment", _COMMENT),
    "organization": ModelSpec("Organization", _ORGANIZATION),
    "projectNotification": ModelSpec("ProjectNotification", _NOTIFICATION, ()),
    "recentActivity": ModelSpec("RecentActivity", _UPDATE),
}
"""By push kind."""
