"""The newest DEMI's access rules: who may read a row, and how a parent limits its children."""

from collections import defaultdict
from enum import Enum, auto

from opslib.model.access import AccessLevel, Acl, get_access_level, get_level_acl, is_sealed
from opslib.model.change import Change
from opslib.model.kinds import UPDATES, Kind
from opslib.model.rows import OWNER_SOURCES
from opslib.model.values import Record, Row, coerce_list, coerce_object, get_raw_record

PRIVILEGED_ROLES = ("sysadmin", "demi-admin", "demi-service-read", "demi-service-write")
"""These roles read every row that is not at the compliance level."""

_LEVEL_ROLES = ("team", "staff", "idir", "public")


class AccessChange(Enum):
    SAME = auto()
    WIDER = auto()
    """It has another reader, whether or not it also lacks one."""
    NARROWER = auto()
    RELABELED = auto()
    """It names other privileged roles. That changes no reader, but DEMI reports a mismatch."""


def compute_own_acl(eagle_acl: object) -> Acl:
    """Return a row's ACL before any parent limit. Only DEMI may seal: `compliance` is dropped."""
    if not isinstance(eagle_acl, list):
        return ["staff"]
    return [
        role
        for role in eagle_acl
        if isinstance(role, str) and role != "compliance" and role.strip()
    ] or ["sysadmin"]


def constrain_acl(own_acl: Acl, parent_acl: object) -> Acl:
    """Return `own_acl`, limited to the level of `parent_acl`."""
    level = min(get_access_level(own_acl), get_access_level(parent_acl))
    if level is not AccessLevel.TEAM:
        return get_level_acl(level)
    # `[team]` admits the project's team, so it is the result only if one side names a level.
    parent_roles = coerce_list(parent_acl)
    if not _has_level_role(own_acl):
        roles = [
            role
            for role in own_acl
            if "public" in parent_roles or role in PRIVILEGED_ROLES or role in parent_roles
        ]
    elif parent_roles and not _has_level_role(parent_roles):
        roles = [role for role in parent_roles if role in PRIVILEGED_ROLES]
    else:
        return get_level_acl(level)
    return roles or ["sysadmin"]


def _has_level_role(acl: Acl) -> bool:
    return any(role in _LEVEL_ROLES for role in acl)


def compare_access(old_acl: object, new_acl: object) -> AccessChange:
    """Return how the readers of `new_acl` differ from those of `old_acl`."""
    old_level, new_level = get_access_level(old_acl), get_access_level(new_acl)
    if old_level is not new_level:
        return AccessChange.WIDER if new_level > old_level else AccessChange.NARROWER
    if new_level is AccessLevel.PUBLIC:
        return AccessChange.SAME
    old_roles, new_roles = _get_roles(old_acl), _get_roles(new_acl)
    if not (new_roles - old_roles).issubset(PRIVILEGED_ROLES):
        return AccessChange.WIDER
    if not (old_roles - new_roles).issubset(PRIVILEGED_ROLES):
        return AccessChange.NARROWER
    is_same = old_roles == new_roles or new_level >= AccessLevel.STAFF
    return AccessChange.SAME if is_same else AccessChange.RELABELED


def get_access_change(change: Change) -> AccessChange:
    """Return WIDER if `change` adds a reader to a stored row, or else NARROWER if it removes one.

    The result is SAME for any other change, and for a create.
    """
    results_by_row = defaultdict(set)
    for old_row, row in change.row_pairs:
        results_by_row[row["id"]].add(compare_access(old_row.get("read"), row.get("read")))
    # A merged row is wider only if it is wider than each of its copies.
    if {AccessChange.WIDER} in results_by_row.values():
        return AccessChange.WIDER
    is_narrower = any(AccessChange.NARROWER in results for results in results_by_row.values())
    return AccessChange.NARROWER if is_narrower else AccessChange.SAME


def _get_roles(acl: object) -> set[str]:
    return {role for role in coerce_list(acl) if isinstance(role, str)}


def narrow_acl(own_acl: Acl, parent_acl: Acl | None, *, is_deleted: bool = False) -> Acl:
    """Return `own_acl` under `parent_acl` (None sets no limit), and at most staff if deleted."""
    acl = own_acl if parent_acl is None else constrain_acl(own_acl, parent_acl)
    return constrain_acl(acl, ["staff"]) if is_deleted else acl


def compute_own_update_acl(record: Record) -> Acl:
    return compute_own_acl(record["read"]) if coerce_list(record.get("read")) else []


def inherits_parent_acl(update: Record) -> bool:
    """Return whether an Update has no ACL of its own, and takes its parent's unchanged."""
    if update.get("status") is None:
        return update.get("read") is None and update.get("active") is True
    return update["status"] != "archived" and update.get("read") in (None, [])


def compute_update_acl(record: Record, parent_acl: Acl | None) -> Acl:
    """Return an Update's ACL. `parent_acl` is None if DEMI stores no parent."""
    own_acl = compute_own_update_acl(record)
    if parent_acl is None:
        return own_acl
    if inherits_parent_acl(record):
        return list(parent_acl)
    is_constrained = get_access_level(parent_acl) < get_access_level(own_acl) or (
        own_acl
        and (not _has_level_role(own_acl) or (parent_acl and not _has_level_role(parent_acl)))
    )
    return constrain_acl(own_acl, parent_acl) if is_constrained else own_acl


def compute_acl(kind: Kind, record: Record, parent_acl: Acl | None) -> Acl:
    """Return the ACL of the row for `record`. A `parent_acl` of None sets no limit."""
    if kind is UPDATES:
        return compute_update_acl(record, parent_acl)
    is_deleted = kind.has_soft_delete and record.get("isDeleted") is True
    own_acl = compute_own_acl(record.get("read"))
    return narrow_acl(own_acl, parent_acl, is_deleted=is_deleted)


def get_owner_record(row: Row) -> Record:
    """Return the `sources` block of the system that owns the row."""
    if (owner := row.get("sourceSystem")) in OWNER_SOURCES:
        return coerce_object(coerce_object(row.get("sources")).get(owner))
    return get_raw_record(row)


def compute_cascade_acl(kind: Kind, row: Row, parent_acl: Acl | None) -> Acl:
    """Return the ACL that DEMI's cascade gives a stored row. It depends on no record of Eagle's."""
    if kind is UPDATES:
        return compute_update_acl(get_owner_record(row), parent_acl)
    if source_acl := coerce_list(get_owner_record(row).get("read")):
        own_acl = compute_own_acl(source_acl)
    else:
        own_acl = coerce_list(row.get("ownRead") or row.get("read")) or ["staff"]
    return narrow_acl(own_acl, parent_acl, is_deleted=row.get("isDeleted") is True)


def get_parent_acl(parent: Row) -> Acl:
    """Return the ACL by which a stored parent limits its children."""
    if get_access_level(parent.get("read")) is AccessLevel.COMPLIANCE and not is_sealed(parent):
        return compute_own_acl(get_raw_record(parent).get("read"))
    return [role for role in coerce_list(parent.get("read")) if isinstance(role, str)]


def replace_acl(row: Row, acl: Acl) -> Row:
    return {**row, "read": acl, "isPublished": "public" in acl}
