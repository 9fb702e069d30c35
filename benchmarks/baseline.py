"""A model of the Node scripts that opslib replaces: their access pattern, on opslib's rules.

Like them it does one thing at a time, pages by 100, requests comments one period at a time, looks
up each row and its parent in Cosmos, rewrites rows that have not changed, and waits only after
a 429. It leaves out their retries and state file, which cost nothing on a clean run.

    python -m benchmarks.baseline backfill [STAGE,STAGE] | documents | reconcile [--comments]

Their document seed and reconcile take Track's projects from an export: here, ./track.json.
"""

import json
import os
import sys
import time
from collections import Counter, defaultdict
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import httpx
from azure.core import MatchConditions
from azure.cosmos.exceptions import CosmosResourceNotFoundError
from more_itertools import chunked

from opslib.model.access import get_access_level
from opslib.model.kinds import (
    COMMENTS,
    DOCUMENTS,
    KINDS,
    LISTS,
    NOTIFICATIONS,
    ORGANIZATIONS,
    PERIODS,
    PROJECTS,
    UPDATES,
)
from opslib.rules.access import compute_acl, compute_cascade_acl, compute_own_acl, replace_acl
from opslib.rules.parents import build_parent_entry
from opslib.sandbox.seed import build_mirror_row
from tests.support.servers.cosmos import connect_client

PAGE_SIZE = 100
STAGES = "lists,organizations,notifications,updates,commentPeriods,comments"
COMMENT_FIELDS = "author|comment|commentId|dateAdded|documents|eaoStatus|isAnonymous|period"
EXTRACTION = "c.id, c.contentExtracted, c.contentExtractedAt, c.contentPageCount"
ACCESS = "c.id, c.projectId, c.read, c.isPublished"


class EagleClient:
    def __init__(self):
        self.http = httpx.Client(base_url=os.environ["EAGLE_API_BASE"], timeout=120)

    def scan_records(self, kind):
        def fetch_page(number):
            [body] = self._send_get("search", dataset=kind.dataset, pageNum=number).json()
            return body["searchResults"], sum(meta["searchResultsTotal"] for meta in body["meta"])

        return self._paginate_records(fetch_page)

    def scan_comments(self, period):
        def fetch_page(number):
            query = {"period": period, "count": "true", "fields": COMMENT_FIELDS}
            response = self._send_get("comment", pageNum=number, **query)
            return response.json(), int(response.headers["x-total-count"])

        return self._paginate_records(fetch_page)

    def _paginate_records(self, fetch_page):
        row_count = 0
        for number in count():
            rows, total = fetch_page(number)
            yield from rows
            row_count += len(rows)
            if len(rows) < PAGE_SIZE or row_count >= total:
                return

    def _send_get(self, path, **query):
        while (
            response := self.http.get(path, params=query | {"pageSize": PAGE_SIZE})
        ).status_code == 429:
            time.sleep(int(response.headers["retry-after"]))
        return response.raise_for_status()


class DemiClient:
    def __init__(self):
        client = connect_client(os.environ["COSMOS_ENDPOINT"], os.environ["COSMOS_KEY"])
        database = client.get_database_client(os.environ["COSMOS_NOSQL_DATABASE"])
        self.containers = {
            kind: database.get_container_client(kind.container) for kind in KINDS.values()
        }

    def read_row(self, kind, row_id, partition):
        try:
            return self.containers[kind].read_item(row_id, partition)
        except CosmosResourceNotFoundError:
            return None

    def query_rows(self, kind, select="*", *, where="true", value=None, partition=None):
        scope = (
            {"partition_key": partition} if partition else {"enable_cross_partition_query": True}
        )
        text = f"SELECT {select} FROM c WHERE {where}"
        parameters = [{"name": "@value", "value": value}] if value else None
        return list(
            self.containers[kind].query_items(text, parameters, max_item_count=1000, **scope)
        )

    def find_row(self, kind, field, value):
        return next(iter(self.query_rows(kind, where=f"c.{field} = @value", value=value)), None)

    def query_with_count(self, kind, select="*", **scope):
        """Rows, checked against a COUNT."""
        rows = self.query_rows(kind, select, **scope)
        if self.query_rows(kind, "VALUE COUNT(1)", **scope) != [len(rows)]:
            raise RuntimeError(f"{kind} was not read in full.")
        return rows

    def resolve_parent(self, parent_key):
        project = self.find_row(PROJECTS, "eagleId", parent_key)
        if notification := self.read_row(NOTIFICATIONS, parent_key, parent_key):
            return build_parent_entry(NOTIFICATIONS, notification)
        return project and build_parent_entry(PROJECTS, project)


def run_backfill(eagle, demi, stages=STAGES):
    for kind in (kind for kind in KINDS.values() if kind.name in stages.split(",")):
        written = 0
        for record, parent in scan_with_parents(eagle, demi, kind):
            if parent or not kind.placement_fields:
                write_row(demi, kind, record, parent)
                written += 1
        print(f"{kind}: written={written}", flush=True)


def scan_with_parents(eagle, demi, kind):
    if kind is COMMENTS:
        for period in list(eagle.scan_records(PERIODS)):
            if stored := demi.find_row(PERIODS, "id", period["_id"]):
                parent = build_parent_entry(PERIODS, stored)
                yield from ((comment, parent) for comment in eagle.scan_comments(period["_id"]))
    else:
        for record in eagle.scan_records(kind):
            parent_key = kind.get_parent_key(record)
            yield record, parent_key and demi.resolve_parent(parent_key)


def write_row(demi, kind, record, parent):
    """Mirror one record, as DEMI's push handler does."""
    container, row_id = demi.containers[kind], record["_id"]
    partition = parent.id if kind.placement_fields else kind.constants.get("kind", row_id)
    stored = demi.read_row(kind, row_id, partition)
    if not stored and kind.placement_fields:
        stored = demi.find_row(kind, "id", row_id)  # it may be under another parent
    row = build_mirror_row(kind, record, parent, stored=stored)
    claim = take_claim(row, stored) if kind is UPDATES else None

    if not stored:
        container.create_item(row)
    elif kind.get_partition_key(stored) == partition:
        guard = {"etag": stored["_etag"], "match_condition": MatchConditions.IfNotModified}
        container.replace_item(row_id, row, **guard)
    else:
        container.upsert_item(row)
        container.delete_item(row_id, kind.get_partition_key(stored))

    if claim:
        unclaimed = "FROM c WHERE c.isPublished = true AND IS_NULL(c.notifiedAt)"
        container.patch_item(row_id, partition, build_patch(claim), filter_predicate=unclaimed)
    if kind is PERIODS and (
        not stored or get_access_level(stored["read"]) != get_access_level(row["read"])
    ):
        cascade_acl(demi, row)


def take_claim(row, stored):
    """Our rules claim an Update in its own write. The scripts claim it in a second one."""
    if row["notifiedBy"] != "backfill" or (stored and stored["notifiedAt"]):
        return None
    claim = {field: row[field] for field in ("notifiedAt", "notifiedBy")}
    row.update(dict.fromkeys(claim))
    return claim


def cascade_acl(demi, period):
    stamp = {"updatedAt": datetime.now(UTC).isoformat()}
    patches = [
        (
            "patch",
            (
                row["id"],
                build_patch(replace_acl(stamp, compute_cascade_acl(COMMENTS, row, period["read"]))),
            ),
        )
        for row in demi.query_rows(COMMENTS, partition=period["id"])
    ]
    for batch in chunked(patches, PAGE_SIZE):
        demi.containers[COMMENTS].execute_item_batch(batch, period["id"])


def build_patch(fields):
    return [{"op": "set", "path": f"/{field}", "value": value} for field, value in fields.items()]


def build_parent_registry(eagle, projects):
    """Eagle id to parent, from Track and Eagle alone. A notification wins."""
    track = json.loads(Path("track.json").read_text())
    ids = {project["epic_guid"]: str(project["id"]) for project in track if project["epic_guid"]}
    parents = {}
    for project in projects:
        row_id = ids.get(project["_id"], f"eagle-{project['_id']}")
        row = {"id": row_id, "read": compute_own_acl(project.get("read"))}
        parents[project["_id"]] = build_parent_entry(PROJECTS, row)
    for notification in eagle.scan_records(NOTIFICATIONS):
        row = build_mirror_row(NOTIFICATIONS, notification, None)
        parents[row["id"]] = build_parent_entry(NOTIFICATIONS, row)
    return parents


def seed_documents(eagle, demi):
    """Upsert every document, in bulk. A moved one leaves its old copy behind."""
    list(eagle.scan_records(ORGANIZATIONS))  # their registry names each project's proponent
    parents = build_parent_registry(eagle, eagle.scan_records(PROJECTS))
    labels = {item["_id"]: item["name"] for item in eagle.scan_records(LISTS)}
    pending, extraction, written = defaultdict(list), {}, Counter()

    def flush_batch(parent):
        if parent not in extraction:
            rows = demi.query_rows(DOCUMENTS, EXTRACTION, partition=parent.id)
            extraction[parent] = {row["id"]: row for row in rows}
        stored_rows = extraction[parent]
        rows = [
            build_mirror_row(
                DOCUMENTS, record, parent, stored=stored_rows.get(record["_id"]), labels=labels
            )
            for record in pending.pop(parent)
        ]
        demi.containers[DOCUMENTS].execute_item_batch(
            [("upsert", (row,)) for row in rows], parent.id
        )
        written[parent] += len(rows)

    for record in eagle.scan_records(DOCUMENTS):
        if parent := parents.get(record["project"]):
            pending[parent].append(record)
            if len(pending[parent]) == PAGE_SIZE:
                flush_batch(parent)
    for parent in list(pending):
        flush_batch(parent)
    print(f"documents: written={written.total()}")


def run_reconcile(eagle, demi, *flags):
    """Compare ids, access and the periods' parents. Content is not compared."""
    projects = list(eagle.scan_records(PROJECTS))
    parents = build_parent_registry(eagle, projects)
    stored_projects = demi.query_with_count(PROJECTS, where="IS_STRING(c.eagleId)")
    notifications = demi.query_with_count(NOTIFICATIONS)
    periods = [
        period
        for parent in stored_projects + notifications
        for period in demi.query_with_count(PERIODS, partition=parent["id"])
    ]
    stored = {
        DOCUMENTS: demi.query_with_count(DOCUMENTS, ACCESS, where="c.sourceSystem = 'eagle'"),
        PERIODS: periods,
        LISTS: demi.query_with_count(LISTS, partition="List"),
        ORGANIZATIONS: demi.query_with_count(ORGANIZATIONS, partition="Organization"),
        NOTIFICATIONS: notifications,
        UPDATES: demi.query_with_count(UPDATES),
    }
    [pending] = demi.query_rows(DOCUMENTS, "VALUE COUNT(1)", where="c.parentFieldsPending = true")

    public_projects = [row for row in stored_projects if row["isPublished"]]
    drift = count_drift(PROJECTS, public_projects, projects, parents)
    for kind, rows in stored.items():
        drift += count_drift(kind, rows, eagle.scan_records(kind), parents)
    for period in periods if "--comments" in flags else ():
        rows, parent = (
            demi.query_with_count(COMMENTS, partition=period["id"]),
            build_parent_entry(PERIODS, period),
        )
        drift += count_drift(COMMENTS, rows, eagle.scan_comments(period["id"]), {parent.id: parent})
    print(f"parentFieldsPending={pending} drift={drift}")


def count_drift(kind, rows, records, parents):
    unseen = {kind.get_key(row): row for row in rows}
    drift = 0
    for record in records:
        row, parent = unseen.pop(record["_id"], None), parents.get(kind.get_parent_key(record))
        if parent or not kind.placement_fields:
            drift += (
                row is None
                or set(row["read"])
                != set(compute_acl(kind, record, parent and parent.get_acl_for(kind)))
                or (kind is PERIODS and row["projectId"] != parent.id)
            )
    return drift + len(unseen)


if __name__ == "__main__":
    job = {"backfill": run_backfill, "documents": seed_documents, "reconcile": run_reconcile}[
        sys.argv[1]
    ]
    job(EagleClient(), DemiClient(), *sys.argv[2:])
