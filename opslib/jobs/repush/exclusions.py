"""Finds the records whose push could wrongly publish or hide them, or send an email."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opslib.demi.rows import RowReader
from opslib.eagle.mongo.repository import MongoRepository, get_record_key
from opslib.eagle.mongo.schemas import MODELS, apply_schema
from opslib.model.access import AccessLevel, get_access_level, is_restricted_by_staff, is_sealed
from opslib.model.kinds import NOTIFICATIONS, UPDATES, Kind
from opslib.model.values import Record, Row
from opslib.rules.access import compute_acl, inherits_parent_acl
from opslib.rules.parents import build_parent_index
from opslib.rules.takedowns import is_possible_takedown


class Exclusion(NamedTuple):
    reason: str
    override_flag: str | None
    """The flag that pushes the record anyway, or None if no push of it would be correct."""
    is_restricted_by_staff: bool = False


_ACCESS_FIELDS = ("read", "isDeleted", "project")
ALLOW_WIDEN = "--allow-widen"
_MAY_EMAIL = Exclusion("DEMI may email subscribers about it", "--allow-email")
_WOULD_HIDE = Exclusion(
    "it inherits its parent's read, and a push can hide it: repair it instead", None
)
_WOULD_PUBLISH = Exclusion(
    "its read is empty, so Eagle hides it, but DEMI would give it its parent's", ALLOW_WIDEN
)
_TAKEDOWN_UNKNOWN = Exclusion(
    "without COSMOS_ENDPOINT a staff takedown cannot be detected, and a push would revert it",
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

    def find_exclusions(self, kind: Kind, record_ids: Sequence[str]) -> dict[str, Exclusion]:
        """Return the records among `record_ids` that must not be pushed now, by id."""
        if kind is UPDATES:
            emails = dict.fromkeys(() if self.allow_email else record_ids, _MAY_EMAIL)
            return emails | self._find_inheriting_updates(kind, record_ids)
        checks_notifications = NOTIFICATIONS in kind.uncapped_by and not self.allow_widen
        if not (checks_notifications or kind.staff_can_take_down):
            return {}
        records = self._read_access_fields(kind, record_ids)
        exclusions = {}
        if kind.staff_can_take_down and self.row_reader is None and self.assume_takedowns:
            exclusions = {
                record_id: _TAKEDOWN_UNKNOWN
                for record_id, record in records.items()
                if _get_pushed_level(kind, record) > AccessLevel.STAFF
            }
        if checks_notifications:
            exclusions |= self._find_children_of_hidden_notifications(kind, records)
        if kind.staff_can_take_down and self.row_reader:
            exclusions |= self._find_takedowns(self.row_reader, kind, records)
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
        self, row_reader: RowReader, kind: Kind, records: Mapping[str, Record]
    ) -> dict[str, Exclusion]:
        """Return the records whose row is narrower than their read and their parent's explain."""
        # A parent can only explain a narrow row, so the other rows' parents are not read.
        narrow_rows = [
            row
            for row in row_reader.read_rows(kind, records)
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
