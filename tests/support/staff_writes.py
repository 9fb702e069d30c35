"""What staff do in DEMI. tests/sandbox/test_recorded_writes.py checks each against DEMI's rows.

`demi` is a FakeRowWriter, and `kind` is a kind's name.
"""

from opslib.model.access import AccessLevel, get_access_level, get_level_acl
from opslib.model.kinds import COMMENTS, DOCUMENTS, KINDS, PERIODS, PROJECTS, UPDATES
from opslib.model.values import ABSENT
from opslib.rules.access import compute_cascade_acl, narrow_acl, replace_acl
from opslib.rules.mappings import map_content
from opslib.sandbox.owned_rows import STAFF_USER, take_over_row

_OWN_ACLS = {True: ["public", "staff", "sysadmin"], False: ["staff", "sysadmin"]}
"""By whether staff publish the row."""
_TAKEDOWN_REASON = "Ticket 17"


def edit_content(demi, kind, row_id, **fields):
    """Edit a row, which takes it over. DEMI has no route that edits a comment's text."""
    kind = KINDS[kind]
    stored = _get_row(demi, kind, row_id)
    if kind is UPDATES:
        _save_update(demi, stored, _take_over(demi, kind, stored) | fields)
        return
    timestamp = {"dateUpdated": demi.get_timestamp()} if kind is PROJECTS else {}
    _save_row(demi, kind, stored, _take_over(demi, kind, stored) | timestamp | fields)


def set_published(demi, kind, row_id, is_published):
    """Publish or unpublish a row of any kind but a List item, through that kind's route."""
    match kind:
        case "projects":
            set_project_level(demi, row_id, 4 if is_published else 2)
        case "documents":
            set_document_level(demi, row_id, 4 if is_published else 2)
        case "updates":
            edit_content(demi, kind, row_id, status="published" if is_published else "draft")
        case "comments":
            status = "Published" if is_published else "Rejected"
            _set_own_acl(demi, COMMENTS, row_id, is_published, eaoStatus=status)
        case "commentPeriods":
            _set_own_acl(demi, PERIODS, row_id, is_published)
        case _:  # a notification has no cascade
            stored = _get_row(demi, KINDS[kind], row_id)
            acl = ["public"] * is_published + [role for role in stored["read"] if role != "public"]
            row = replace_acl(_take_over(demi, KINDS[kind], stored), acl)
            _save_row(demi, KINDS[kind], stored, row)


def set_project_level(demi, row_id, level):
    stored = _get_row(demi, PROJECTS, row_id)
    row = _set_level(demi, _take_over(demi, PROJECTS, stored), level)
    _save_row(demi, PROJECTS, stored, row)
    assert demi.cascade_access(PROJECTS, row)


def set_document_level(demi, row_id, level):
    stored = _get_row(demi, DOCUMENTS, row_id)
    row = _set_level(demi, _take_over(demi, DOCUMENTS, stored), level)
    if row.get("levelHeldAt") != stored.get("levelHeldAt"):
        row["levelHeldReason"] = row["levelHeldAt"] and _TAKEDOWN_REASON
    row["eaoStatus"] = "Published" if row["isPublished"] else "Rejected"
    _save_document_level(demi, stored, row)


def delete_document(demi, row_id):
    stored, now = _get_row(demi, DOCUMENTS, row_id), demi.get_timestamp()
    acl = narrow_acl(stored["read"], None, is_deleted=True)
    row = replace_acl(_take_over(demi, DOCUMENTS, stored), acl) | {
        **dict.fromkeys(("deletedAt", "levelHeldAt"), now),
        "ownRead": acl,
        "isDeleted": True,
        "deletedBy": STAFF_USER,
        "levelHeldReason": None,
    }
    _save_row(demi, DOCUMENTS, stored, row)


def create_comment(demi, row_id, period_id, **fields):
    """Add a comment with the period's next number, and return it. The period stays Eagle's."""
    period = _get_row(demi, PERIODS, period_id)
    number = (period.get("commentIdCount") or 0) + 1
    _save_row(demi, PERIODS, period, period | {"commentIdCount": number})
    row = _build_new_row(demi, COMMENTS, row_id, {"eaoStatus": "Pending", **fields})
    own_acl = _OWN_ACLS[row["eaoStatus"] == "Published"]
    row |= {"commentId": number, "periodId": period_id, "projectId": period["projectId"]}
    row["sources"] = {"demi": {"read": own_acl}}
    _save_row(demi, COMMENTS, None, replace_acl(row, narrow_acl(own_acl, period["read"])))
    return number


def create_update(demi, row_id, **fields):
    """Add an Update. If its `status` is "published", so are the documents that it shows."""
    row = _build_new_row(demi, UPDATES, row_id, fields) | {
        **dict.fromkeys(("notifiedAt", "notifiedBy", "notifyClaimedAt", "notifySentAt")),
        **dict.fromkeys(("notifyFailedAt", "notifyCancelledAt")),
        "notifyAttempts": 0,
        "projectId": fields.get("projectId"),
        "sources": {},
    }
    _save_update(demi, None, row)


def _get_row(demi, kind, row_id):
    [row] = demi.store.get_rows(kind.container, [row_id])
    return row


def _take_over(demi, kind, stored):
    return take_over_row(kind, stored, demi.get_timestamp())


def _save_row(demi, kind, stored, row):
    assert demi.save_row(kind, [stored] if stored else [], row)


def _build_new_row(demi, kind, row_id, fields):
    dates = dict.fromkeys(("dateAdded", "dateUpdated"), demi.get_timestamp())
    content = map_content(kind, dates | fields, {})
    return {field: value for field, value in content.items() if value is not ABSENT} | {
        **dict.fromkeys(("addedBy", "updatedBy"), STAFF_USER),
        "id": row_id,
        "eagleId": None,
        "sourceSystem": "demi",
        "syncVersion": 1,
    }


def _get_parent_acl(demi, kind, row):
    """Return the ACL by which DEMI limits `row`. A notification limits only its Updates."""
    store, parent_id = demi.store, row.get(kind.parent_key_field) or ""
    parents = store.get_rows("commentPeriods" if kind is COMMENTS else "projects", [parent_id])
    if kind is UPDATES:
        parents += store.get_rows("notifications", [parent_id])
        parents += store.scan_rows("projects", where=("eagleId", [parent_id]))
    return parents[0]["read"] if parents else None


def _set_own_acl(demi, kind, row_id, is_published, **fields):
    stored = _get_row(demi, kind, row_id)
    row = _take_over(demi, kind, stored) | fields
    row["sources"] = row["sources"] | {"demi": {"read": _OWN_ACLS[is_published]}}
    row = replace_acl(row, compute_cascade_acl(kind, row, _get_parent_acl(demi, kind, row)))
    _save_row(demi, kind, stored, row)
    assert demi.cascade_access(kind, row)


def _set_level(demi, row, level):
    """Return `row` at `level`. Narrowing sets `levelHeldAt`, and only publishing clears it."""
    if level < get_access_level(row["read"]):
        row = row | {"levelHeldAt": demi.get_timestamp()}
    elif level == AccessLevel.PUBLIC and row.get("levelHeldAt"):
        row = row | {"levelHeldAt": None}
    return replace_acl(row, get_level_acl(AccessLevel(level)))


def _save_document_level(demi, stored, row):
    """A change of level patches the chunks at once, and so raises no flag."""
    acl = narrow_acl(row["read"], _get_parent_acl(demi, DOCUMENTS, row))
    row = replace_acl(row | {"ownRead": row["read"], "updatedAt": demi.get_timestamp()}, acl)
    assert demi.write_row("documents", stored, row)
    assert demi.patch_chunks(row["id"], replace_acl({}, acl))


def _save_update(demi, stored, row):
    was_published = bool(stored) and _is_update_published(stored)
    status = row.get("status") or ("published" if row["active"] else "draft")
    is_published = status == "published"
    row |= {"status": status, "active": is_published}
    row["sources"] = row["sources"] | {"demi": {"read": _OWN_ACLS[is_published], "status": status}}
    if is_published and not was_published:
        row["publishDate"] = demi.get_timestamp()
    row = replace_acl(row, compute_cascade_acl(UPDATES, row, _get_parent_acl(demi, UPDATES, row)))
    _save_row(demi, UPDATES, stored, row)
    updates = filter(_is_update_published, demi.store.scan_rows("updates"))
    shown_ids = {key for update in updates for key in _list_image_ids(update)}
    for image in demi.store.get_rows("documents", _list_image_ids(row)):
        is_shown = image["id"] in shown_ids
        if image["documentSource"] == "UPDATE" and image["isPublished"] != is_shown:
            changed = _set_level(demi, image, 4 if is_shown else 2)
            if changed.get("levelHeldAt") != image.get("levelHeldAt"):
                changed["levelThreeReleasedAt" if is_shown else "levelHeldReason"] = None
            _save_document_level(demi, image, changed)


def _is_update_published(row):
    status = row.get("status")
    return row["isPublished"] and (status == "published" if status else row["active"])


def _list_image_ids(update):
    images = filter(None, [update.get("featuredImage"), *update.get("images", ())])
    return [*(image["document"] for image in images), *update.get("attachments", ())]
