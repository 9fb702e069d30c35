"""Values that opslib does not write, but that a correct mirror may store. None of them is drift.

They come from earlier DEMI versions, from the casts in Eagle's push, and from DEMI's own backfill.
"""

from functools import partial

from opslib.model.access import AccessLevel, Acl, get_access_level, get_level_acl
from opslib.model.kinds import COMMENTS, NOTIFICATIONS, PERIODS, UPDATES, Kind
from opslib.model.values import Record, Row, coerce_list, coerce_text, get_raw_record
from opslib.rules.access import (
    PRIVILEGED_ROLES,
    AccessChange,
    compare_access,
    compute_acl,
    constrain_acl,
)
from opslib.rules.mappings import ADDED_COMMENT_FIELDS, ADDED_FIELDS, map_images
from opslib.rules.text import strip_markup

_UNREQUESTED_COMMENT_FIELDS = (("dateUpdated", "location", "submittedCAC"), ADDED_COMMENT_FIELDS)
"""The groups of fields that DEMI's own backfill does not request, and stores as empty."""


def is_accepted_value(kind: Kind, field: str, stored: Row, record: Record) -> bool:
    """Return whether a correct mirror may have `stored[field]`, which opslib's mapping does not."""
    value = stored.get(field)
    if field not in stored and field in ADDED_FIELDS.get(kind, ()):
        return True
    if kind is NOTIFICATIONS and field == "notificationReceivedDate":
        return not value and not record.get(field)
    if kind is PERIODS and field == "isVetted":
        return value == coerce_text(record.get(field))  # Eagle's push casts false to "false"
    if kind is COMMENTS and not value and (raw_record := get_raw_record(stored)):
        groups = (group for group in _UNREQUESTED_COMMENT_FIELDS if field in group)
        return any(raw_record.keys().isdisjoint(group) for group in groups)
    if kind is UPDATES and field in ("headline", "shortHeadline", "summary", "pinned"):
        return value == record.get(field)
    if kind is UPDATES and field in ("featuredImage", "images"):
        return bool(value == map_images(record, partial(strip_markup, keep_controls=True))[field])
    return False


def is_accepted_acl(kind: Kind, stored_acl: object, record: Record, parent_acl: Acl | None) -> bool:
    """Return whether any version of DEMI would store `stored_acl`, or one with its readers.

    An Update that the newest DEMI shows must not be hidden, although earlier versions hide it.
    """
    expected_acl = compute_acl(kind, record, parent_acl)
    if compare_access(stored_acl, expected_acl) is AccessChange.SAME:
        return True
    return "public" not in expected_acl and (
        compare_access(stored_acl, compute_legacy_acl(kind, record, parent_acl))
        is AccessChange.SAME
    )


def exceeds_parent(acl: Acl, parent_acl: Acl | None) -> bool:
    """Return whether `acl` has a reader that no version of DEMI allows under `parent_acl`."""
    if parent_acl is None or compare_access(parent_acl, acl) is not AccessChange.WIDER:
        return False
    return compare_access(acl, constrain_acl(acl, parent_acl)) is AccessChange.NARROWER and (
        compare_access(acl, constrain_legacy_acl(acl, parent_acl)) is not AccessChange.SAME
    )


def compute_legacy_acl(kind: Kind, record: Record, parent_acl: Acl | None) -> Acl:
    """Return the ACL that earlier DEMI versions store for `record`."""
    acl = compute_legacy_own_acl(record.get("read"))
    if kind is UPDATES:
        return _compute_legacy_update_acl(record, acl, parent_acl)
    if parent_acl is not None:
        acl = constrain_legacy_acl(acl, parent_acl)
    is_deleted = kind.has_soft_delete and record.get("isDeleted") is True
    return constrain_legacy_acl(acl, ["staff"]) if is_deleted else acl


def compute_legacy_own_acl(eagle_acl: object) -> Acl:
    names = coerce_list(eagle_acl)
    if not names:
        return ["staff"]
    roles = [name for name in names if isinstance(name, str) and name.strip()]
    return [role for role in roles if role != "compliance"] or (["sysadmin"] if roles else [])


def constrain_legacy_acl(own_acl: Acl, parent_acl: object) -> Acl:
    level = min(get_access_level(own_acl), get_access_level(parent_acl))
    if level is AccessLevel.TEAM:
        if all(role in PRIVILEGED_ROLES for role in own_acl):
            return list(own_acl)
        parent_roles = coerce_list(parent_acl)
        if parent_roles and all(role in PRIVILEGED_ROLES for role in parent_roles):
            return list(parent_roles)
    return get_level_acl(level)


def _compute_legacy_update_acl(record: Record, own_acl: Acl, parent_acl: Acl | None) -> Acl:
    acl = own_acl if coerce_list(record.get("read")) else []
    if parent_acl is None:
        return acl
    if record.get("read") is None and record.get("status") is None and record.get("active") is True:
        return list(parent_acl)
    is_constrained = get_access_level(parent_acl) < get_access_level(acl)
    return constrain_legacy_acl(acl, parent_acl) if is_constrained else acl
