"""The newest DEMI's access rules: who may read a row, and how a parent limits its children."""

from opslib.model.access import AccessLevel, Acl, get_access_level, get_level_acl, is_sealed
from opslib.model.rows import OWNER_SOURCES
from opslib.model.values import Record, Row, coerce_list, coerce_object, get_raw_record

PRIVILEGED_ROLES = ("sysadmin", "demi-admin", "demi-service-read", "demi-service-write")
"""These roles read every row that is not at the compliance level."""

_LEVEL_ROLES = ("team", "staff", "idir", "public")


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


def is_same_access(first_acl: object, second_acl: object) -> bool:
    """Return whether two ACLs admit the same readers."""
    level = get_access_level(first_acl)
    if level is not get_access_level(second_acl):
        return False
    if level is AccessLevel.PUBLIC:
        return True
    ignored_roles = PRIVILEGED_ROLES if level >= AccessLevel.STAFF else ()
    return (_get_roles(first_acl) ^ _get_roles(second_acl)).issubset(ignored_roles)


def is_wider(acl: object, other_acl: object) -> bool:
    """Return whether `acl` has a higher level than `other_acl`, or another role at its level."""
    level, other_level = get_access_level(acl), get_access_level(other_acl)
    if level is not other_level or level is AccessLevel.PUBLIC:
        return level > other_level
    return not (_get_roles(acl) - _get_roles(other_acl)).issubset(PRIVILEGED_ROLES)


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


def get_owner_record(row: Row) -> Record:
    """Return the `sources` block of the system that owns the row."""
    if (owner := row.get("sourceSystem")) in OWNER_SOURCES:
        return coerce_object(coerce_object(row.get("sources")).get(owner))
    return get_raw_record(row)


def compute_cascade_acl(row: Row, parent_acl: Acl | None) -> Acl:
    """Return the ACL that DEMI's cascade gives a stored document, period or comment."""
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
