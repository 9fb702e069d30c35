"""Row fields that are not mapped from Eagle: ownership, push time and markers."""

from collections.abc import Mapping

from opslib.model.values import Row, coerce_object, get_raw_record, is_object_id

LABEL_FIELDS = ("type", "milestone", "projectPhase", "documentAuthorType")

OWNER_SOURCES = ("demi", "engage")
"""The values of `sourceSystem` on a row whose content is not Eagle's."""

MOVED_FROM, MOVED_FROM_ETAG = "movedFromProjectId", "movedFromEtag"
PENDING, PENDING_AT = "parentFieldsPending", "parentFieldsPendingAt"
MOVE_MARKER_FIELDS = (MOVED_FROM, MOVED_FROM_ETAG, PENDING, PENDING_AT)
"""Set on a row only while it is being moved, or while its chunks are being restamped."""

CASCADE_PENDING_AT = "cascadePendingAt"
"""On a project: makes DEMI cascade the project's access at its next push."""

HIDE_MARKER = "opslibHidden"
"""On a row that opslib hid: `{version, read, eaglePushedAt, withAncestor}`."""

HOLD_MARKER = "opslibHeld"
"""On a row that a takedown holds, of a kind without `levelHeldAt`: `{version}`."""

LINK_FIELDS = ("_rid", "_self", "_attachments")
"""Cosmos's internal addresses, which no store returns."""
SYSTEM_FIELDS = ("_etag", "_ts", *LINK_FIELDS)
"""The fields that Cosmos adds to every row."""

BOOKKEEPING_FIELDS = frozenset(
    {*SYSTEM_FIELDS, *MOVE_MARKER_FIELDS, HIDE_MARKER, "sources", "updatedAt", "eaglePushedAt"}
)
"""The fields that describe how a row was written, and not its record."""

GENERATED_TIMESTAMP_FIELDS = ("updatedAt", "notifiedAt", "levelHeldAt", CASCADE_PENDING_AT)
"""The fields that a comparison may set to its own time."""


def is_externally_owned(row: Row) -> bool:
    """Return whether DEMI or a third system owns the content of a row that is not a project."""
    if source := row.get("sourceSystem"):
        return source not in ("eagle", "track")
    return not (row.get("eagleId") or is_object_id(row["id"]))  # an Update has no sourceSystem


def has_track_source(project: Row) -> bool:
    return isinstance(coerce_object(project.get("sources")).get("track"), dict)


def is_taken_over(project: Row) -> bool:
    """Return whether DEMI took over the access of a mirrored project."""
    timestamp = project.get("demiOwnedAt")
    return isinstance(timestamp, str) and bool(timestamp.strip())


def is_created_in_demi(project: Row) -> bool:
    """Return whether a project came from neither Track nor Eagle."""
    is_from_eagle = project.get("sourceSystem") == "eagle" or project["id"].startswith("eagle-")
    return not is_from_eagle and not has_track_source(project)


def is_deleted_in_demi(project: Row) -> bool:
    """Return whether DEMI deleted a project, which no push reverts."""
    return project.get("isDeleted") is True and get_raw_record(project).get("isDeleted") is not True


def is_project_owned_by_demi(project: Row) -> bool:
    """Return whether DEMI, and not Eagle, decides a project's access."""
    if is_taken_over(project) or is_deleted_in_demi(project):
        return True
    sync_state = coerce_object(coerce_object(project.get("syncOut")).get("eagle"))
    is_linked = project.get("eagleId") and project["eagleId"] != sync_state.get("mintedId")
    return is_created_in_demi(project) and not is_linked


def is_move_in_progress(row: Row) -> bool:
    """DEMI leaves the marker of a period's finished move as null."""
    return row.get(PENDING) is True or isinstance(row.get(MOVED_FROM), str)


def get_push_time(row: Row) -> float:
    """Return the time of Eagle's last push of the row in epoch seconds, or 0."""
    stamp = row.get("eaglePushedAt")
    return stamp / 1000 if isinstance(stamp, int | float) else 0


def strip_system_fields(row: Mapping[str, object]) -> Row:
    content = dict(row)
    for field in SYSTEM_FIELDS:
        content.pop(field, None)
    return content
