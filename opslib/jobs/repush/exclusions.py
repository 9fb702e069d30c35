"""Finds the records whose push could wrongly publish or hide them, or send an email."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opslib.demi.rows import RowReader
from opslib.eagle.mongo.repository import MongoRepository, get_record_key
from opslib.eagle.mongo.schemas import MODELS, apply_schema
from opslib.model.access import (
    AccessLevel,
    get_access_level,
    has_hold_marker,
    is_restricted_by_staff,
    is_sealed,
)
from opslib.model.kinds import DOCUMENTS, NOTIFICATIONS, PERIODS, PROJECTS, UPDATES, Kind
from opslib.model.values import Record, Row
from opslib.rules.access import compute_acl, inherits_parent_acl
from opslib.rules.images import is_update_image
from opslib.rules.parents import build_parent_index
from opslib.rules.rows import has_raised_counter
from opslib.rules.takedowns import is_possible_takedown
from opslib.runs.listing import find_undone_runs, list_stored_runs
from opslib.runs.tables import iterate_findings


class Exclusion(NamedTuple):
    reason: str
    override_flag: str | None
    """The flag that pushes the record anyway, or None if no push of it would be correct."""
    is_restricted_by_staff: bool = False


MIRROR_CHECKED_KINDS = (PROJECTS, DOCUMENTS, PERIODS)
"""The kinds whose push can revert a staff write."""
_ACCESS_FIELDS = ("read", "isDeleted", "project", "commentIdCount")
ALLOW_WIDEN = "--allow-widen"
_MAY_EMAIL = Exclusion("DEMI may email subscribers about it", "--allow-email")
_WOULD_HIDE = Exclusion(
    "it inherits its parent's read, and a push can hide it: repair it instead", None
)
_WOULD_PUBLISH = Exclusion(
    "its read is empty, so Eagle hides it, but DEMI would give it its parent's", ALLOW_WIDEN
)
_LOWERS_COUNTER = Exclusion(
    "a push would make DEMI issue a comment number twice: repair it instead", None
)
_TAKEN_DOWN = Exclusion("a takedown holds it", None, is_restricted_by_staff=True)
_HIDES_IMAGE = Exclusion("an Update in DEMI shows this image, and a push would hide it", None)
_TAKEDOWN_UNKNOWN = Exclusion(
    "without COSMOS_ENDPOINT a staff takedown or comment cannot be detected, and a push would "
    "revert it",
    ALLOW_WIDEN,
)


@dataclass(frozen=True, kw_only=True)
class ExclusionChecker:
    repository: MongoRepository
    row_reader: RowReader | None
    allow_widen: bool
    allow_email: bool
    assume_takedowns: bool
    """Whether to exclude every record that staff could have taken down, without `row_reader`."""
    taken_down_ids: Collection[str] = ()
    """Without `row_reader`: the records that the stored runs show as taken down."""

    def find_exclusions(self, kind: Kind, record_ids: Sequence[str]) -> dict[str, Exclusion]:
        """Return the records among `record_ids` that must not be pushed now, by id."""
        return self._find_unsafe_pushes(kind, record_ids) | self._find_holds(kind, record_ids)

    def _find_holds(self, kind: Kind, record_ids: Sequence[str]) -> dict[str, Exclusion]:
        """A push drops opslib's hold, and no push caps a period by its notification."""
        held_ids = [key for key in record_ids if key in self.taken_down_ids]
        if self.row_reader and not kind.staff_can_take_down:
            rows = list(self.row_reader.read_rows(kind, record_ids))
            parents = build_parent_index(
                self.row_reader.read_parent_rows(kind, rows if kind.uncapped_by else ())
            )
            held_ids = [
                kind.get_key(row)
                for row in rows
                if has_hold_marker(row)
                or (
                    kind.uncapped_by
                    and (parent := parents.get_stored_parent(kind, row))
                    and parent.kind in kind.uncapped_by
                    and parent.is_restricted_by_staff
                )
            ]
        records = self._read_access_fields(kind, held_ids) if held_ids else {}
        return {
            key: _TAKEN_DOWN
            for key, record in records.items()
            if kind is UPDATES or _get_pushed_level(kind, record) > AccessLevel.STAFF
        }

    def _find_unsafe_pushes(self, kind: Kind, record_ids: Sequence[str]) -> dict[str, Exclusion]:
        if kind is UPDATES:
            emails = dict.fromkeys(() if self.allow_email else record_ids, _MAY_EMAIL)
            return emails | self._find_inheriting_updates(kind, record_ids)
        if kind not in MIRROR_CHECKED_KINDS:
            return {}
        records = self._read_access_fields(kind, record_ids)
        exclusions = {}
        if self.row_reader is None and self.assume_takedowns:
            exclusions = {
                record_id: _TAKEDOWN_UNKNOWN
                for record_id, record in records.items()
                if _get_pushed_level(kind, record) > AccessLevel.STAFF
            }
        if NOTIFICATIONS in kind.uncapped_by and not self.allow_widen:
            exclusions |= self._find_children_of_hidden_notifications(kind, records)
        if self.row_reader:
            rows = list(self.row_reader.read_rows(kind, records))
            exclusions |= self._find_takedowns(self.row_reader, kind, rows, records)
            exclusions |= _find_reverted_writes(self.row_reader, kind, rows, records)
        return exclusions

    def _find_inheriting_updates(
        self, kind: Kind, record_ids: Sequence[str]
    ) -> dict[str, Exclusion]:
        """Eagle shows an Update without `read` and hides one with `[]`. Both are pushed as `[]`."""
        exclusions = {}
        fields = ("read", "status", "active")
        for record in self.repository.get_records(str(kind.push_kind), fields, record_ids):
            if inherits_parent_acl(record) and record.get("status") in (None, "published"):
                if "read" not in record:
                    exclusions[get_record_key(record)] = _WOULD_HIDE
                elif record["read"] == [] and not self.allow_widen:
                    exclusions[get_record_key(record)] = _WOULD_PUBLISH
        return exclusions

    def _read_access_fields(self, kind: Kind, record_ids: Sequence[str]) -> dict[str, Record]:
        """Return the fields that decide each record's access, cast as in its payload."""
        push_kind = str(kind.push_kind)
        schema = {k: v for k, v in MODELS[push_kind].schema.items() if k in _ACCESS_FIELDS}
        records = self.repository.get_records(push_kind, _ACCESS_FIELDS, record_ids)
        return {get_record_key(record): apply_schema(schema, record) for record in records}

    def _find_children_of_hidden_notifications(
        self, kind: Kind, records: Mapping[str, Record]
    ) -> dict[str, Exclusion]:
        """Eagle hides an unpublished notification's children. DEMI's push handler does not."""
        parent_keys = {
            record_id: parent_key
            for record_id, record in records.items()
            if _get_pushed_level(kind, record) is AccessLevel.PUBLIC
            and (parent_key := kind.get_parent_key(record))
        }
        notifications = self._read_access_fields(NOTIFICATIONS, list({*parent_keys.values()}))
        hidden_keys = {
            key
            for key, notification in notifications.items()
            if notification.get("read") and "public" not in notification["read"]
        }
        return {
            record_id: Exclusion(
                f"DEMI would show it, but notification {parent_key} is unpublished", ALLOW_WIDEN
            )
            for record_id, parent_key in parent_keys.items()
            if parent_key in hidden_keys
        }

    def _find_takedowns(
        self, row_reader: RowReader, kind: Kind, rows: list[Row], records: Mapping[str, Record]
    ) -> dict[str, Exclusion]:
        """Return the records whose row is narrower than their read and their parent's explain."""
        # A parent can only explain a narrow row, so the other rows' parents are not read.
        narrow_rows = [
            row
            for row in rows
            if is_possible_takedown(kind, row, records[kind.get_key(row)], None)
            and not kind.is_owned_by_demi(row)  # a push does not change such a row's access
        ]
        parents = build_parent_index(row_reader.read_parent_rows(kind, narrow_rows))
        return {
            kind.get_key(row): _build_takedown_exclusion(row)
            # Of two copies, the restricted one comes last and takes precedence.
            for row in sorted(narrow_rows, key=is_restricted_by_staff)
            if is_possible_takedown(
                kind, row, records[kind.get_key(row)], parents.get_stored_parent(kind, row)
            )
            and (is_restricted_by_staff(row) or not self.allow_widen)
        }


def _find_reverted_writes(
    row_reader: RowReader, kind: Kind, rows: list[Row], records: Mapping[str, Record]
) -> dict[str, Exclusion]:
    """Return the records whose row staff have changed without taking it over."""
    pairs = [(kind.get_key(row), row) for row in rows if row.get("sourceSystem") != "demi"]
    if kind is PERIODS:
        return {key: _LOWERS_COUNTER for key, row in pairs if has_raised_counter(row, records[key])}
    image_ids = {
        key
        for key, row in pairs
        if is_update_image(row)
        and _get_pushed_level(kind, records[key]) < get_access_level(row.get("read"))
    }
    return dict.fromkeys(
        set().union(*row_reader.find_showing_updates(image_ids).values()), _HIDES_IMAGE
    )


def _get_pushed_level(kind: Kind, record: Record) -> AccessLevel:
    """Return the access level that a push gives `record` under a public parent."""
    return get_access_level(compute_acl(kind, record, None))


def _build_takedown_exclusion(row: Row) -> Exclusion:
    level = get_access_level(row.get("read"))
    if is_restricted_by_staff(row):
        restriction = "sealed it" if is_sealed(row) else f"restricted it to level {level}"
        return Exclusion(f"DEMI's staff {restriction}", None, is_restricted_by_staff=True)
    return Exclusion(
        f"stored at level {level}, narrower than Eagle's read explains: "
        "a staff takedown, or a publishing push that was lost",
        ALLOW_WIDEN,
    )


def list_taken_down_ids(root: Path) -> set[str]:
    """Return the records that the takedowns in `root` wrote, except those that were undone."""
    runs = list_stored_runs(root)
    undone_names = {name for name, undo in find_undone_runs(runs).items() if undo.is_complete}
    return {
        row.id
        for run in runs
        if run.result.job == "takedown"
        and run.name not in undone_names
        and run.directory.findings_file.exists()
        for row in iterate_findings(run.directory.findings_file)
        if row.action.startswith("done:")
    }
