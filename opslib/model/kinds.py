"""The table of kinds: where each is stored, under which parents, and what is private in it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from pydantic_core import core_schema

from opslib.model.access import AccessLevel, get_access_level, is_update_published
from opslib.model.rows import (
    LABEL_FIELDS,
    OWNER_SOURCES,
    is_externally_owned,
    is_project_owned_by_demi,
)
from opslib.model.values import ABSENT, Record, Row, coerce_list, get_reference_id, is_object_id

MAX_TITLE_LENGTH = 120

_FROM_EAGLE = {"sourceSystem": "eagle"}
_STAFF_NOTES = ("eaoNotes", "proponentNotes", "publishedNotes", "rejectedNotes", "rejectedReason")


def _build_identity_map(*fields: str) -> dict[str, str]:
    return {name: name for name in fields}


@dataclass(frozen=True, eq=False, kw_only=True)
class Kind:
    name: str
    """Its name in `--only`, in the state file and in findings."""
    noun: str
    dataset: str | None
    """Its dataset in Eagle's search. Comments have none: they are read by period."""
    container: str
    partition_field: str
    push_kind: str | None
    """Its name in `repush --kind`, if Eagle can push it."""
    title_field: str = "name"
    """The field that names a row in a report. It must not be private."""
    constants: Mapping[str, str] = field(default_factory=lambda: _FROM_EAGLE)

    parents: tuple[Kind, ...] = ()
    """The kinds that can be its parent, in order of precedence."""
    parent_field: str = "project"
    """The field of Eagle's record that references the parent."""
    uncapped_by: tuple[Kind, ...] = ()
    """The parent kinds whose ACL does not limit its own in DEMI's push."""
    is_shared_by_link: bool = False
    """Whether it keeps its access under such a parent that is not public, as staff intend."""
    placement_fields: Mapping[str, str] = field(default_factory=dict)
    """Row field to the parent row's field that it copies. Empty if the parent is optional."""

    withheld_fields: Mapping[str, str] = field(default_factory=dict)
    """Record field to row field, where absence from a published record does not mean empty."""
    private_fields: tuple[str, ...] = ()
    """Fields whose values never reach a notebook, report or log."""
    chunk_fields: tuple[str, ...] = ()
    """Fields that the row's search chunks copy."""
    label_fields: tuple[str, ...] = ()
    """Fields that store a List item's name, beside `<field>Id`."""
    attachment_fields: tuple[str, ...] = ()
    """Fields that list documents."""
    has_soft_delete: bool = False
    """Whether `isDeleted: true` limits its access to staff."""
    staff_can_take_down: bool = False

    def __repr__(self) -> str:
        return self.name

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        """In a file, a kind is its name."""
        return core_schema.no_info_after_validator_function(
            KINDS.__getitem__,
            core_schema.literal_schema(list(KINDS)),
            serialization=core_schema.to_string_ser_schema(when_used="always"),
        )

    def get_key(self, row: Row) -> str:
        """Return Eagle's id for a stored row, or DEMI's own id if the row has no `eagleId`."""
        has_own_id = self is PROJECTS or row.get("sourceSystem") in OWNER_SOURCES
        if has_own_id and (eagle_id := get_reference_id(row.get("eagleId"))):
            return eagle_id.lower() if is_object_id(eagle_id) else eagle_id
        return str(row["id"])

    def get_partition_key(self, row: Row) -> object:
        return row.get(self.partition_field, ABSENT)

    def get_parent_key(self, record: Record) -> str | None:
        parent_id = get_reference_id(record.get(self.parent_field)) if self.parents else None
        return parent_id and parent_id.lower()

    def iterate_attachment_ids(self, row_or_record: Row) -> Iterator[str]:
        for value in map(row_or_record.get, self.attachment_fields):
            for item in coerce_list(value) or [value]:
                is_image = isinstance(item, dict) and "document" in item
                document_id = get_reference_id(item["document"] if is_image else item)
                if document_id:
                    yield document_id.lower()

    def get_title(self, row_or_record: Row) -> str:
        """Return a short, unmasked name. For a run file, use `get_display_name`."""
        value = row_or_record.get(self.title_field)
        if self.title_field == "commentId":
            return f"Comment {value}" if isinstance(value, int) else "Comment"
        if self.title_field == "dateStarted":
            title = f"Period from {str(value)[:10]}" if value else "Period"
        else:
            title = str(value or "")[:MAX_TITLE_LENGTH]
        # JavaScript can store a lone surrogate, which UTF-8 cannot encode.
        return title if title.isascii() else title.encode(errors="replace").decode()

    def is_public(self, row: Row, now: datetime) -> bool:
        """Return whether the public can read this stored row."""
        has_public_acl = get_access_level(row.get("read")) is AccessLevel.PUBLIC
        return has_public_acl and (self is not UPDATES or is_update_published(row, now))

    def is_any_public(self, rows: Iterable[Row], now: datetime) -> bool:
        return any(self.is_public(row, now) for row in rows)

    def is_owned_by_demi(self, row: Row) -> bool:
        """Return whether DEMI or ENGAGE, and not Eagle, decides the row's access."""
        return is_externally_owned(row) or (self is PROJECTS and is_project_owned_by_demi(row))

    @property
    def parent_key_field(self) -> str:
        """The field in which a stored row references its parent."""
        return self.partition_field if self.placement_fields else "projectId"

    @cached_property
    def ancestors(self) -> tuple[Kind, ...]:
        """Every ancestor kind, root kinds first."""
        ancestors = {kind for parent in self.parents for kind in (parent, *parent.ancestors)}
        return tuple(kind for kind in KINDS.values() if kind in ancestors)

    @cached_property
    def children(self) -> tuple[Kind, ...]:
        return tuple(kind for kind in KINDS.values() if self in kind.parents)


PROJECTS = Kind(
    name="projects",
    noun="project",
    dataset="Project",
    container="projects",
    partition_field="id",
    push_kind="project",
    has_soft_delete=True,
    staff_can_take_down=True,
)
LISTS = Kind(
    name="lists",
    noun="list item",
    dataset="List",
    container="lists",
    partition_field="kind",
    push_kind=None,
    constants={**_FROM_EAGLE, "kind": "List"},
)
ORGANIZATIONS = Kind(
    name="organizations",
    noun="organization",
    dataset="Organization",
    container="lists",
    partition_field="kind",
    push_kind="organization",
    constants={**_FROM_EAGLE, "kind": "Organization"},
    withheld_fields=_build_identity_map(
        "address1", "address2", "postal", "description", "dateAdded", "dateUpdated"
    ),
)
NOTIFICATIONS = Kind(
    name="notifications",
    noun="notification",
    dataset="ProjectNotification",
    container="notifications",
    partition_field="id",
    push_kind="projectNotification",
)
# A Track project can store a notification's id in eagleId, so notifications take precedence.
ROOT_KINDS = (NOTIFICATIONS, PROJECTS)
UPDATES = Kind(
    name="updates",
    noun="Update",
    dataset="RecentActivity",
    container="updates",
    partition_field="id",
    push_kind="recentActivity",
    title_field="headline",
    constants={},
    attachment_fields=("attachments", "featuredImage", "images"),
    parents=ROOT_KINDS,
    # Eagle's push fills in a date that was never stored, and its search does not.
    withheld_fields=_build_identity_map("dateAdded", "dateUpdated"),
)
DOCUMENTS = Kind(
    name="documents",
    noun="document",
    dataset="Document",
    container="documents",
    partition_field="projectId",
    push_kind="document",
    title_field="displayName",
    parents=ROOT_KINDS,
    uncapped_by=(NOTIFICATIONS,),
    is_shared_by_link=True,
    placement_fields={"projectId": "id"},
    withheld_fields={
        **_build_identity_map("datePosted", "dateUploaded", "sortOrder"),
        "internalURL": "s3Key",
        "internalOriginalSha256": "uploadSha256",
    },
    chunk_fields=("projectId", "read", "isPublished", *(f"{label}Id" for label in LABEL_FIELDS)),
    label_fields=LABEL_FIELDS,
    has_soft_delete=True,
    staff_can_take_down=True,
)
PERIODS = Kind(
    name="commentPeriods",
    noun="comment period",
    dataset="CommentPeriod",
    container="commentPeriods",
    partition_field="projectId",
    push_kind="commentPeriod",
    title_field="dateStarted",
    attachment_fields=("relatedDocuments",),
    parents=ROOT_KINDS,
    uncapped_by=(NOTIFICATIONS,),
    placement_fields={"projectId": "id"},
    withheld_fields=_build_identity_map("commentIdCount"),
    has_soft_delete=True,
)
COMMENTS = Kind(
    name="comments",
    noun="comment",
    dataset=None,
    container="comments",
    partition_field="periodId",
    push_kind="comment",
    title_field="commentId",
    parents=(PERIODS,),
    parent_field="period",
    attachment_fields=("documents",),
    placement_fields={"periodId": "id", "projectId": "projectId"},
    withheld_fields=_build_identity_map(
        *("author", "dateAdded", "datePosted", "dateUpdated", "eaoStatus", "location"),
        *("submittedCAC", "proponentStatus", "valuedComponents", *_STAFF_NOTES),
    ),
    private_fields=("author", "comment", "location", *_STAFF_NOTES),
)

KINDS = {
    kind.name: kind
    for kind in (
        PROJECTS,
        LISTS,
        ORGANIZATIONS,
        NOTIFICATIONS,
        UPDATES,
        DOCUMENTS,
        PERIODS,
        COMMENTS,
    )
}
"""In write order: a parent before its children."""

PUSH_KINDS = {kind.push_kind: kind for kind in KINDS.values() if kind.push_kind}
"""By push kind name, each parent before its children."""

CHUNKS, CHUNK_PARTITION_FIELD = "chunks", "documentId"
CONTAINERS = {
    **{kind.container: kind.partition_field for kind in KINDS.values()},
    CHUNKS: CHUNK_PARTITION_FIELD,
}
"""Container to its partition field."""
