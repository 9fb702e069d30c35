"""What a run did and left, read from the store and from Eagle without opslib's rules."""

from tests.support import oracle

NOUNS = {
    "projects": "project",
    "lists": "list item",
    "organizations": "organization",
    "notifications": "notification",
    "updates": "Update",
    "documents": "document",
    "commentPeriods": "comment period",
    "comments": "comment",
}
"""By kind: its name in a verdict."""


def get_key(row):
    return row["eagleId"] or row["id"]


def find_written_records(before, after):
    """Return the kind and the key of each record whose rows differ between two snapshots."""
    records = set()
    for address in before.keys() | after.keys():
        container, row = address[0], after.get(address) or before[address]
        if container != "chunks" and before.get(address) != after.get(address):
            is_organization = container == "lists" and row["kind"] != "List"
            records.add(("organizations" if is_organization else container, get_key(row)))
    return records


def find_pushed_keys(before, after):
    """Return the keys of the rows that have a new push time. DEMI's cascade sets none."""
    old_times = {
        (get_key(r), r.get("eaglePushedAt")) for a, r in before.items() if a[0] != "chunks"
    }
    rows = (row for address, row in after.items() if address[0] != "chunks")
    new_times = {(get_key(row), row.get("eaglePushedAt")) for row in rows} - old_times
    return {key for key, time in new_times if time}


def find_leaks(eagle, snapshot):
    """Return the keys of the records that certainly leak, and of those that may."""
    mirror, shared_keys = _separate_owned_copies(snapshot)
    bounds = _find_definite_leaks(eagle, mirror), _find_possible_leaks(eagle, mirror)
    return tuple({shared_keys.get(key, key) for key in keys} for keys in bounds)


def find_undetectable_chunk_faults(snapshot):
    """Return the ids of the documents whose chunks differ from them, with no flag to show it."""
    documents = {row_id: row for (name, _, row_id), row in snapshot.items() if name == "documents"}
    return {
        chunk["documentId"]
        for (container, _, _), chunk in snapshot.items()
        if container == "chunks"
        for document in [documents.get(chunk["documentId"], {})]
        if not document.get("parentFieldsPending")
        and any(chunk[field] != document.get(field) for field in ("projectId", "read"))
    }


def find_drift(eagle, snapshot):
    """Return each key's fault, of those that a repair from eagle-api can find and fix."""
    mirror, _ = _separate_owned_copies(snapshot)
    return {
        key: fault
        for key, fault in oracle.find_drift(eagle, mirror).items()
        if not (fault == "leaks" and _is_unverifiable(eagle, mirror, key))
    }


def _separate_owned_copies(snapshot):
    """Key an owned row by its own id if another row mirrors its `eagleId`: it is no duplicate.

    Return that mirror, and the `eagleId` of each such row by its id.
    """
    row_ids = {row_id for _, _, row_id in snapshot}
    shared_keys = {
        row["id"]: row["eagleId"]
        for row in snapshot.values()
        if oracle.is_owned(row) and row["eagleId"] in row_ids - {row["id"]}
    }
    rows = {
        a: row | {"eagleId": None} if a[2] in shared_keys else row for a, row in snapshot.items()
    }
    return oracle.MirrorSnapshot(rows), shared_keys


def _find_definite_leaks(eagle, mirror):
    """Return the keys of the public rows that Eagle has withdrawn, or whose parent it has."""
    withdrawn_keys = {
        key for key, fault in oracle.find_drift(eagle, mirror).items() if fault == "leaks"
    }
    return {key for key in withdrawn_keys if not _is_unverifiable(eagle, mirror, key)} | {
        key
        for key in mirror.find_wider_than_parent()
        if all(map(oracle.is_owned, mirror.copies[key]))
        and not oracle.is_published(eagle, next(mirror.get_stored_ancestors(key)))
    }


def _is_unverifiable(eagle, mirror, key):
    """Return whether eagle-api cannot be asked about the row, whose parent may rightly show it.

    That parent is an unpublished project that DEMI owns, or for a document, whose link staff may
    share, an unpublished notification.
    """
    rows = (row for copies in mirror.copies.values() for row in copies)
    project_id = mirror.get_row(key).get("projectId")
    return any(
        oracle.is_owned(row)
        or (mirror.container[row["eagleId"]], mirror.container[key])
        == ("notifications", "documents")
        for row in rows
        if row["id"] == project_id and not oracle.is_published(eagle, row["eagleId"])
    )


def _find_possible_leaks(eagle, mirror):
    """Return the keys of the public rows, other than those that are certainly no leak.

    Such a row has Eagle's text, and it and its ancestors on either side are public on both.
    """

    def is_correctly_public(key):
        rows = mirror.copies.get(key, [])
        return oracle.is_published(eagle, key) and all(map(oracle.is_row_public, rows))

    def is_safe(key):
        keys = {*oracle.get_ancestors(eagle, key), *mirror.get_stored_ancestors(key)} - {None}
        return all(map(is_correctly_public, keys)) and all(
            row.get("comment") == eagle.get_record(key).get("comment") for row in mirror.copies[key]
        )

    return {key for key in mirror.copies if mirror.is_public(key) and not is_safe(key)}
