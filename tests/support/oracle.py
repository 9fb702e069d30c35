"""The expected state of a mirror, computed without opslib's rules or comparator."""

from collections import defaultdict

CONTAINERS = {
    "Project": "projects",
    "ProjectNotification": "notifications",
    "Organization": "lists",
    "List": "lists",
    "RecentActivity": "updates",
    "Document": "documents",
    "CommentPeriod": "commentPeriods",
    "Comment": "comments",
}
TEXT_FIELDS = {
    "ProjectNotification": "name",
    "Organization": "name",
    "List": "name",
    "RecentActivity": "headline",
    "Document": "displayName",
    "CommentPeriod": "instructions",
    "Comment": "comment",
}
"""By schema: a field that a row copies from its record unchanged."""
INCOMPLETE_MOVE_FAULTS = ("is stored twice", "has move markers", "has stale chunks")

_PLACED_CONTAINERS = ("documents", "commentPeriods", "comments")
_MOVE_MARKERS = ("movedFromProjectId", "movedFromPeriodId")


def is_row_public(row):
    return "public" in row["read"]


def is_owned(row):
    """Return whether DEMI or ENGAGE owns the row."""
    return row.get("sourceSystem") in ("demi", "engage") or "demiOwnedAt" in row


def get_parent_id(record):
    return record.get("period") or record.get("project")


def get_ancestors(eagle, record_id):
    """Yield `record_id`, and the ids of its ancestors in Eagle."""
    while record_id:
        yield record_id
        record_id = get_parent_id(eagle.get_record(record_id) or {})


def is_record_public(record):
    """Return whether the record's own fields publish it."""
    return (
        bool(record) and not record.get("isDeleted") and "public" in record.get("read", ["public"])
    )


def is_published(eagle, record_id):
    return all(is_record_public(eagle.get_record(key)) for key in get_ancestors(eagle, record_id))


class MirrorSnapshot:
    """The rows by Eagle id, or else by their own. It omits the projects that Eagle never had."""

    def __init__(self, snapshot):
        copies, self.chunks = defaultdict(list), []
        self.container, self._by_id = {}, {}
        for (container, _, _), stored_row in snapshot.items():
            if container == "chunks":
                self.chunks.append(stored_row)
                continue
            row = stored_row | {"eagleId": stored_row["eagleId"] or stored_row["id"]}
            self._by_id[row["id"]] = container, row
            if container != "projects" or row["sources"].get("eagle"):
                copies[row["eagleId"]].append(row)
                self.container[row["eagleId"]] = container
        self.copies = dict(copies)

    def get_row(self, key):
        return self.copies.get(key, [None])[0]

    def is_public(self, key):
        return any(map(is_row_public, self.copies.get(key, ())))

    def get_stored_parent(self, key, row):
        """Return the container and the row that a document, period or comment is stored under."""
        is_placed = self.container[key] in _PLACED_CONTAINERS
        return self._by_id.get(is_placed and row.get("periodId", row["projectId"]), (None, None))

    def is_capped_by(self, key, parent_container):
        """Return whether a parent in `parent_container` limits the access of this row."""
        if parent_container != "notifications":
            return parent_container is not None
        return self.container[key] != "documents"

    def get_stored_ancestors(self, key):
        """Yield the keys of the rows that the first copy is stored under."""
        while row := self.get_row(key):
            if self.container[key] == "updates":
                key = row["projectId"]
            else:
                key = (self.get_stored_parent(key, row)[1] or {}).get("eagleId")
            yield key

    def find_wider_than_parent(self):
        """Return the public rows, of any source, under a private parent that caps them."""
        return {
            key
            for key, rows in self.copies.items()
            for row in filter(is_row_public, rows)
            for container, parent in [self.get_stored_parent(key, row)]
            if self.is_capped_by(key, container) and not is_row_public(parent)
        }

    def find_orphans(self):
        return {
            key
            for key, rows in self.copies.items()
            if self.container[key] in _PLACED_CONTAINERS
            and any(self.get_stored_parent(key, row)[1] is None for row in rows)
        }


def find_drift(eagle, mirror):
    """Return each id's fault, of those that `repair --hide-unpublished --allow-widen` fixes."""
    keys = {
        *mirror.copies,
        *(record["_id"] for schema in CONTAINERS for record in eagle.list_records(schema)),
    }
    return {key: fault for key in keys if (fault := _find_fault(eagle, mirror, key))}


def _find_fault(eagle, mirror, key):
    record, row = eagle.get_record(key), mirror.get_row(key)
    if fault := row and _find_inconsistency(mirror, key, row):
        return fault
    if row and is_owned(row):
        parent = mirror.get_row(next(mirror.get_stored_ancestors(key)))
        is_capped = parent and mirror.is_capped_by(key, mirror.container[parent["eagleId"]])
        is_too_wide = is_capped and is_row_public(row) and not is_row_public(parent)
        return "is too wide" if is_too_wide else None
    schema = record["_schemaName"] if record else None
    parent = mirror.get_row(get_parent_id(record or {}))
    if not is_published(eagle, key):
        is_orphan = schema == "RecentActivity" and is_record_public(record) and parent is None
        is_shared = _is_notification_document(eagle, mirror, key)
        is_exempt = is_orphan or is_shared or _has_unpublished_owned_ancestor(eagle, mirror, key)
        return "leaks" if mirror.is_public(key) and not is_exempt else None
    if schema == "Project" or (get_parent_id(record) and parent is None):
        return None  # DEMI's own seed has to run first
    if row is None:
        return "is missing"
    if row[TEXT_FIELDS[schema]] != record[TEXT_FIELDS[schema]]:
        return "is stale"
    parent_id = row.get("periodId", row.get("projectId"))
    if parent and parent_id != parent["eagleId" if schema == "RecentActivity" else "id"]:
        return "is misfiled"
    is_uncapped = parent is None or _is_notification_document(eagle, mirror, key)
    if is_row_public(row) != (is_uncapped or is_row_public(parent)):
        return "is too wide" if is_row_public(row) else "is too narrow"
    return None


def _is_notification_document(eagle, mirror, key):
    """Return whether this is a notification's public document, whose link staff may share."""
    record = eagle.get_record(key) or {}
    parent_id = get_parent_id(record)
    return (
        record.get("_schemaName") == "Document"
        and is_record_public(record)
        and mirror.container.get(parent_id) == "notifications"
    )


def find_reverted_staff_writes(stored, row):
    """Return what staff did to `stored` that is lost if a job replaces it with `row`."""
    faults = []
    if (row.get("commentIdCount") or 0) < (stored.get("commentIdCount") or 0):
        faults.append("lowers commentIdCount")
    if is_row_public(row) and not is_row_public(stored):
        owner_record = stored.get("sources", {}).get("demi", {})
        if stored.get("levelHeldAt") or "public" not in owner_record.get("read", ["public"]):
            faults.append("publishes what staff unpublished")
    return faults


def _has_unpublished_owned_ancestor(eagle, mirror, key):
    """Such an ancestor's stored access governs, and Eagle cannot be asked about its children."""
    return any(
        is_owned(mirror.get_row(ancestor) or {}) and not is_published(eagle, ancestor)
        for ancestor in {*get_ancestors(eagle, key), *mirror.get_stored_ancestors(key)}
    )


def _find_inconsistency(mirror, key, row):
    if len(mirror.copies[key]) > 1:
        return "is stored twice"
    if row["isPublished"] != is_row_public(row):
        return "has the wrong isPublished"
    if row.get("parentFieldsPending") or any(map(row.get, _MOVE_MARKERS)):
        return "has move markers"
    fields = ("projectId", "read", "isPublished")
    chunks = [chunk for chunk in mirror.chunks if chunk["documentId"] == row["id"]]
    if any(chunk[field] != row[field] for chunk in chunks for field in fields):
        return "has stale chunks"
    container, period = mirror.get_stored_parent(key, row)
    # DEMI leaves the old projectId when it moves a period, and no job rewrites an owned row.
    if (
        container == "commentPeriods"
        and period["projectId"] != row["projectId"]
        and not is_owned(row)
    ):
        return "disagrees with its period"
    return None
