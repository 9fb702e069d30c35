"""An Eagle and a mirror for one test, with helpers that read and change both."""

import os
import secrets
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import replace

import pytest

from opslib import Reconcile, Repair
from opslib.common.clock import Clock
from opslib.demi.sqlite import SqliteStore
from opslib.demi.store import WriteOperation
from opslib.errors import OpsError
from opslib.model.kinds import CONTAINERS, KINDS
from opslib.model.rows import strip_system_fields
from opslib.model.values import ABSENT
from opslib.runs.directory import get_runs_root
from opslib.runs.listing import list_stored_runs
from opslib.sandbox.corpus import DEMO
from opslib.sandbox.drift import get_first_notification, inject_id_collision
from opslib.sandbox.seed import build_mirror_rows, load_rows
from tests.support.fake_demi import FakePushHandler

SMALL = replace(DEMO, documents=60, periods=10, comments=160, updates=12, largest_period=30)
"""12 projects, 3 notifications, 20 list items and 20 organizations; 88 comments in one period."""

PUBLIC = ["staff", "idir", "public"]
PRIVATE = ["staff", "sysadmin"]


class SyncEnvironment:
    """The environment variables select it, so a job started in the test works on it."""

    def __init__(self, records, data, store, requests):
        self.records = records
        """The corpus as it was generated."""
        self.eagle = data
        self.store = store
        self.requests = requests
        """The path and query of each request that Eagle has had."""
        self.pushes = FakePushHandler(store, Clock())

    def seed_mirror(self, *kinds):
        """Load these kinds, or all, in sync with the generated corpus."""
        selected_kinds = kinds or KINDS
        rows = build_mirror_rows(self.records)
        load = _import_rows if isinstance(self.store, SqliteStore) else load_rows
        load(self.store, ((k.container, row) for k, row in rows if k.name in selected_kinds))
        return self

    def inject_id_collision(self):
        """Store the first notification's descendants under its Track project. Return its id."""
        notification = get_first_notification(self.records)
        inject_id_collision(self.store, self.records, notification)
        return notification

    def list_published(self, schema, **fields):
        """Eagle's public records of a schema that have these values."""
        public = (
            r for r in self.eagle.list_records(schema) if "public" in r.get("read", ["public"])
        )
        return [record for record in public if fields.items() <= record.items()]

    def get_document(self, index=0):
        """Return a published document that is under a project."""
        return self.list_published("Document", documentSource="PROJECT")[index]

    def get_project_row(self, eagle_id):
        [row] = self.store.scan_rows("projects", where=("eagleId", [eagle_id]))
        return row

    def list_rows(self, container, **fields):
        return [row for row in self.store.scan_rows(container) if fields.items() <= row.items()]

    def get_row(self, container, row_id):
        """The one row with this id, or None."""
        found = self.store.get_rows(container, [row_id])
        assert len(found) <= 1, f"{row_id} is stored {len(found)} times"
        return found[0] if found else None

    def add_row(self, container, row):
        load_rows(self.store, [(container, strip_system_fields(row))])

    def remove_row(self, container, row_id):
        for row in self.store.get_rows(container, [row_id]):
            partition = row.get(CONTAINERS[container], ABSENT)
            self.store.write_batch(
                container, partition, [WriteOperation("delete", row_id, etag=row["_etag"])]
            )

    def edit_row(self, container, row_id, **fields):
        """Change a stored row, moving it if its partition changes. ABSENT removes a field."""
        row = self.get_row(container, row_id) | fields
        if "read" in fields and "isPublished" not in fields:
            row["isPublished"] = "public" in fields["read"]
        self.remove_row(container, row_id)
        self.add_row(container, {key: value for key, value in row.items() if value is not ABSENT})

    def push_record(self, record_id, *, seconds_ago=0, **fields):
        """Edit a record in Eagle, and let its push arrive."""
        self.eagle.update_record(record_id, **fields)
        stamp = round((time.time() - seconds_ago) * 1000)
        return self.pushes.push_record(self.eagle, record_id, pushed_at=stamp)

    def backdate_pushes(self, seconds=600):
        """Move every row's push time into the past, so that no push is recent."""
        for (container, partition, row_id), row in self.take_snapshot().items():
            if "eaglePushedAt" in row:
                pushed_at = row["eaglePushedAt"] - seconds * 1000
                body = strip_system_fields(row) | {"eaglePushedAt": pushed_at}
                self.store.write_batch(
                    container, partition, [WriteOperation("replace", row_id, body, row["_etag"])]
                )

    def take_snapshot(self):
        """Every row, etag and all, by container, partition and id."""
        return {
            (container, row.get(field), row["id"]): row
            for container, field in CONTAINERS.items()
            for row in self.store.scan_rows(container)
        }


def _import_rows(store, rows):
    """Store what `load_rows` would, in one transaction for each container instead of partition."""
    rows_by_container = defaultdict(list)
    for container, row in rows:
        system_fields = {"_etag": f'"{secrets.token_hex(8)}"', "_ts": int(time.time())}
        rows_by_container[container].append(row | system_fields)
    for container, container_rows in rows_by_container.items():
        store.import_rows(container, container_rows)


def get_findings(run):
    """Return a run's findings as a set of (kind, finding, id)."""
    return set(map(tuple, run.findings[["kind", "finding", "id"]].to_numpy()))


def get_drift(run):
    """Return the findings that need attention, as `get_findings` does."""
    passive_findings = ("trackOnly", "hidden", "held", "unresolvedParent")
    return {row for row in get_findings(run) if row[1] not in passive_findings}


def run_expecting_failure(job, **parameters):
    """Return the stored result of a run that must raise."""
    with pytest.raises(OpsError):
        job.run(**parameters)
    return list_stored_runs(get_runs_root())[0].result


def get_commands(run):
    return [step.command for step in run.result.next_steps]


def get_written_ids(before, after):
    """Return the ids of the rows, other than chunks, that differ between two snapshots."""
    addresses = (each for each in before.keys() | after.keys() if each[0] != "chunks")
    return {address[2] for address in addresses if before.get(address) != after.get(address)}


def assert_converged(environment, **options):
    """Assert that a reconcile finds no drift, and that another repair writes nothing."""
    before = environment.take_snapshot()
    assert Reconcile.run(comments=True).result.exit_code == 0
    assert Repair.run(live=True, **options).result.exit_code == 0
    assert environment.take_snapshot() == before


def run_cli(*arguments, **variables):
    """Run the opslib command to its end."""
    return subprocess.run(
        [sys.executable, "-m", "opslib", *map(str, arguments)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )
