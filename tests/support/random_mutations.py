"""Seeded random edits in Eagle, whose pushes arrive or are lost, and staff writes in DEMI."""

import os
import random
import threading
import time
from itertools import count
from uuid import UUID

from opslib import Backfill, Repair
from opslib.model.kinds import DOCUMENTS, KINDS
from opslib.model.rows import strip_system_fields
from opslib.sandbox.owned_rows import ENGAGE_PERIOD_ID, ENGAGE_URL, add_owned_rows
from opslib.sandbox.seed import build_chunk_rows
from tests.support import oracle, staff_writes
from tests.support.stores import SpyStore

SEEDS = range(int(os.environ.get("OPSLIB_TEST_SEEDS", 10)))
"""Set OPSLIB_TEST_SEEDS=500 for a longer search."""

_PUBLIC_ACL, _PRIVATE_ACL = ["public", "staff", "sysadmin"], ["staff", "sysadmin"]
_ACCESS_FIELDS = {
    "opslibHidden",
    "read",
    "ownRead",
    "isPublished",
    "parentFieldsPending",
    "parentFieldsPendingAt",
}
_STAFF_FIELDS = {
    "projects": "sector",
    "organizations": "name",
    "notifications": "name",
    "updates": "headline",
    "documents": "displayName",
    "commentPeriods": "instructions",
    "comments": "eaoNotes",
}
"""By kind: a field that staff can edit."""
_SCHEMA_WEIGHTS = {
    "Project": 3,
    "ProjectNotification": 2,
    "Organization": 1,
    "RecentActivity": 2,
    "Document": 4,
    "CommentPeriod": 5,
    "Comment": 5,
}


class RandomMutator:
    def __init__(self, environment, seed):
        self.environment = environment
        self.random = random.Random(seed)
        self.log = []
        """The operations so far, for a failure's message."""
        self.edited = set()
        self.pushed = {}
        """By id: the record as last pushed onto a row that mirrors it, and that push's stamp."""
        self._serial_numbers = count(1)

    def inject_drift(self):
        """Maybe inject the id collision and owned rows, then edit and lose most of the pushes."""
        environment = self.environment
        for record in environment.list_published("Document")[2::2]:
            environment.edit_row("documents", record["_id"], contentExtracted=True)
            document = environment.get_row("documents", record["_id"])
            for chunk in build_chunk_rows(DOCUMENTS, document, 2):
                environment.add_row("chunks", chunk)
        if self.random.random() < 0.5:
            notification_id = environment.inject_id_collision()
            if self.random.random() < 0.3:
                environment.remove_row("notifications", notification_id)
        if self.random.random() < 0.6:
            self._add_owned_rows()
        for _ in range(self.random.randint(4, 24)):
            self.edit_record(is_push_lost=self.random.random() < 0.6, seconds_ago=600)
        for _ in range(self.random.randint(0, 4)):
            self.write_as_staff()
        self.edited.clear()
        self.pushed.clear()
        self.log.append("The run starts.")

    def _add_owned_rows(self):
        """Add each sort, and maybe let a new Eagle period with one comment claim ENGAGE's."""
        environment, eagle = self.environment, self.environment.eagle
        add_owned_rows(environment.store)
        self.log.append("add owned rows")
        if self.random.random() < 0.5:
            engage_row = environment.get_row("commentPeriods", ENGAGE_PERIOD_ID)
            project_id = environment.get_row("projects", engage_row["projectId"])["eagleId"]
            period_id, _ = self._add_record(eagle.list_records("CommentPeriod")[0])
            environment.push_record(
                period_id, seconds_ago=700, project=project_id, metURL=ENGAGE_URL
            )
            eagle.update_record(eagle.list_records("Comment")[0]["_id"], period=period_id)
            self.log.append(f"{period_id} claims {ENGAGE_PERIOD_ID}")

    def choose_partial_run(self):
        """Return a job and parameters that repair only some of the drift."""
        choose = self.random.choice
        project_rows = self.environment.list_rows("projects")
        project_id = choose([row["eagleId"] for row in project_rows if row["eagleId"]])
        kind = choose(["notifications", "updates", "commentPeriods", "comments"])
        job, parameters = choose(
            [
                (Backfill, {}),
                (Backfill, {"only": kind}),
                (Backfill, {"since": "2021-01-01"}),
                (Repair, {}),
                (Repair, {"only": choose([kind, "documents"])}),
                (Repair, {"only": choose([kind, "projects"]), "hide_unpublished": True}),
                (Repair, {"project": project_id, "hide_unpublished": True}),
            ]
        )
        self.log.append(f"{job.name} {parameters}")
        return job, parameters

    def edit_record(self, record_id=None, *, is_push_lost=False, seconds_ago=0):
        eagle, choose = self.environment.eagle, self.random.choice
        [schema] = self.random.choices([*_SCHEMA_WEIGHTS], _SCHEMA_WEIGHTS.values())
        record = eagle.get_record(record_id or "") or choose(
            eagle.list_records(schema) or eagle.list_records("Comment")
        )
        if record.get("isDeleted") or record["_schemaName"] == "List":
            return
        mutations = [*[self._toggle_access] * 4, *[self._move_record] * 3]
        mutate = choose([*mutations, self._edit_text, self._add_record, self._delete_record])
        key, fields = mutate(record)
        self.edited.add(key)
        response = None
        if eagle.get_record(key):
            eagle.update_record(key, **fields)
            stamp = round((time.time() - seconds_ago) * 1000)
            if not is_push_lost:
                response = self.environment.pushes.push_record(eagle, key, pushed_at=stamp)
        if response and "id" in response.body:
            container = oracle.CONTAINERS[record["_schemaName"]]
            rows = self.environment.store.get_rows(container, [response.body["id"]])
            # A push does not change the access of a stored organization.
            is_ignored = container == "lists" and not oracle.is_record_public(eagle.get_record(key))
            if is_ignored or any(map(oracle.is_owned, rows)):
                self.pushed.pop(key, None)
            else:
                self.pushed[key] = eagle.get_record(key), stamp
        outcome = response.status if response else "lost"
        self.log.append(f"{mutate.__name__[1:]} {record['_schemaName']} {key} {fields}: {outcome}")

    def write_as_staff(self):
        """Make one of the recorded staff writes, to a row that mirrors a record."""
        demi, choose = self.environment.demi, self.random.choice
        kind = choose([*_STAFF_FIELDS])
        rows = self.list_unique_rows(KINDS[kind].container)
        eagle = self.environment.eagle
        rows = [
            row
            for row in rows
            if row.get("kind") != "List"
            and not row.get("isDeleted")
            and eagle.get_record(row["eagleId"] or "")
        ]
        if not rows:
            return
        row, number = choose(rows), next(self._serial_numbers)
        operations = ["edit", "unpublish", "republish"]
        if kind == "documents":
            operations.append("delete")
        elif kind == "commentPeriods":
            operations += ["add comment"] * 2
        match operation := choose(operations):
            case "edit":
                fields = {_STAFF_FIELDS[kind]: f"Staff text {number}"}
                staff_writes.edit_content(demi, kind, row["id"], **fields)
            case "delete":
                staff_writes.delete_document(demi, row["id"])
            case "add comment":
                row_id = str(UUID(int=1000 + number))
                staff_writes.create_comment(demi, row_id, row["id"], eaoStatus="Published")
            case _:
                staff_writes.set_published(demi, kind, row["id"], False)
                if operation == "republish":
                    staff_writes.set_published(demi, kind, row["id"], True)
        self.edited.add(row["eagleId"])
        self.pushed.pop(row["eagleId"], None)
        self.log.append(f"staff {operation} {kind} {row['id']}")

    def list_unique_rows(self, container):
        """Return the rows whose id is stored once, by id."""
        rows = sorted(self.environment.list_rows(container), key=lambda row: row["id"])
        row_ids = [row["id"] for row in rows]
        return [row for row in rows if row_ids.count(row["id"]) == 1]

    def _toggle_access(self, record):
        acl = _PRIVATE_ACL if oracle.is_record_public(record) else _PUBLIC_ACL
        return record["_id"], {"read": acl, "active": True}

    def _edit_text(self, record):
        field = oracle.TEXT_FIELDS.get(record["_schemaName"], "projectCAC")
        return record["_id"], {field: f"Text {next(self._serial_numbers)}"}

    def _move_record(self, record):
        if not oracle.get_parent_id(record):
            return self._toggle_access(record)
        field = "period" if "period" in record else "project"
        schemas = ["CommentPeriod"] if field == "period" else ["Project", "ProjectNotification"]
        eagle = self.environment.eagle
        parent_ids = [parent["_id"] for schema in schemas for parent in eagle.list_records(schema)]
        return record["_id"], {field: self.random.choice(parent_ids or [record[field]])}

    def _add_record(self, record):
        key = f"{record['_id'][:8]}cd{next(self._serial_numbers):014x}"
        self.environment.eagle.put_record(
            record | {"_id": key, "read": _PUBLIC_ACL, "active": True}
        )
        return key, {}

    def _delete_record(self, record):
        eagle = self.environment.eagle
        if record["_schemaName"] in ("Document", "CommentPeriod") and self.random.random() < 0.5:
            return record["_id"], {"isDeleted": True}
        if len(eagle.list_records(record["_schemaName"])) > 1:
            eagle.delete_record(record["_id"])  # Eagle does not push a hard delete
        return record["_id"], {}


class ConcurrentWriter(SpyStore):
    """A store that lets the mutator write around reads and writes, often to the same row.

    It also checks that the job changes only the access of a row that DEMI or ENGAGE owns,
    and that it reverts no staff write.
    """

    def __init__(self, mutator, *, edits):
        super().__init__(mutator.environment.store, before=self._before_write, after=self._on_write)
        self.mutator = mutator
        self.remaining_edits = edits
        self._edit_lock = threading.Lock()

    def on_read(self):
        self._edit_at_random(0.04, [None], "at a read")

    def scan_rows(self, *arguments, **options):
        rows = list(self._store.scan_rows(*arguments, **options))
        self.on_read()
        return iter(rows)

    def get_rows(self, *arguments):
        rows = self._store.get_rows(*arguments)
        self.on_read()
        return rows

    def _before_write(self, container, writes):
        stored_rows = self._store.get_rows(container, [write.id for write in writes])
        owned_rows = {row["_etag"]: row for row in stored_rows if oracle.is_owned(row)}
        for write in writes:
            if write.etag in owned_rows:
                before, after = strip_system_fields(owned_rows[write.etag]), write.body or {}
                changed = {
                    field for field in before | after if before.get(field) != after.get(field)
                }
                assert changed <= _ACCESS_FIELDS, f"the owned row {write.id} changes in {changed}"
        rows_by_etag = {row["_etag"]: row for row in stored_rows}
        for write in writes:
            if write.operation == "replace" and (stored := rows_by_etag.get(write.etag)):
                assert oracle.find_reverted_staff_writes(stored, write.body) == [], write.id
        self._on_write(container, writes)

    def _on_write(self, container, writes):
        key = (writes[0].body or {}).get("eagleId") or writes[0].id.partition("-")[0]
        targets = [*oracle.get_ancestors(self.mutator.environment.eagle, key), None]
        self._edit_at_random(0.15, targets, f"at a {writes[0].operation} of {key}")

    def _edit_at_random(self, probability, target_ids, description):
        with self._edit_lock:
            if self.remaining_edits and self.mutator.random.random() < probability:
                self.remaining_edits -= 1
                self.mutator.log.append(description)
                if self.mutator.random.random() < 0.2:
                    self.mutator.write_as_staff()
                else:
                    self.mutator.edit_record(self.mutator.random.choice(target_ids))
