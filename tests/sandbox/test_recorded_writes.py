"""The fake DEMI and the staff writes leave the rows that DEMI's own code left."""

from contextlib import closing
from datetime import datetime

import pytest

from opslib.common.clock import Clock
from opslib.demi.push_client import ROUTES
from opslib.demi.sqlite import SqliteStore
from opslib.sandbox.fake_demi import FakePushHandler
from opslib.sandbox.record_collection import RecordCollection
from tests.support import fake_demi, staff_writes
from tests.support.environment import import_rows
from tests.support.recorded_demi import READ_PHASES, WRITE_STEPS, read_stored_rows

PUSH_KINDS = {route: push_kind for push_kind, route in ROUTES.items()}
DERIVED_PROJECT_FIELDS = (
    *("assessments", "phaseIds", "activeWork", "currentPhaseName", "eacDecisionSort"),
    *("dateUpdated", "proponentName", "projectType", "sector", "region"),
)
"""DEMI's merge derives these. opslib reads none of them, so the fake does not create them."""


class FixedClock(Clock):
    def __init__(self, timestamp):
        super().__init__()
        self._time = datetime.fromisoformat(timestamp)

    def now(self):
        return self._time


@pytest.fixture
def store(tmp_path):
    with closing(SqliteStore.create(tmp_path / "mirror.sqlite")) as store:
        yield store


def parametrize_steps(action_type):
    steps = [
        step
        for step in WRITE_STEPS
        if step.action["type"] == action_type
        and (action_type != "staff" or step.response["status"] < 400)
    ]
    return pytest.mark.parametrize("step", steps, ids=lambda step: step.name)


def create_handler(store, step):
    """Return a handler over the rows before `step`. Like DEMI, it only queues its chunk jobs."""
    import_rows(store, ((address[0], row) for address, row in step.rows_before.items()))
    handler = FakePushHandler(store, FixedClock(step.at))
    handler.writer.run_chunk_job = lambda document_id: None
    return handler


def send_push(handler, step):
    _, _, route, record_id = step.action["path"].split("/")
    return handler.handle_push(PUSH_KINDS[route], record_id, step.action["body"])


def send_staff_request(demi, step):
    body = step.action.get("body", {})
    route, *segments = step.action["path"].removeprefix("/").split("/")
    kind = "commentPeriods" if route == "comment-periods" else route
    new_ids = [address[2] for address in step.rows_after.keys() - step.rows_before.keys()]
    match step.action["method"], kind, segments:
        case "POST", "comments", []:
            staff_writes.create_comment(demi, *new_ids, body["periodId"], **body)
        case "POST", "updates", []:
            staff_writes.create_update(demi, *new_ids, **body)
        case "DELETE", "documents", [row_id]:
            staff_writes.delete_document(demi, row_id)
        case "DELETE", "updates", [row_id]:
            staff_writes.edit_content(demi, kind, row_id, status="archived")
        case "PUT", _, [row_id]:
            staff_writes.edit_content(demi, kind, row_id, **body)
        case "PUT", "projects", [row_id, "level"]:
            staff_writes.set_project_level(demi, row_id, body["level"])
        case "PUT", "documents", [row_id, "level"]:
            staff_writes.set_document_level(demi, row_id, body["level"])
        case "PUT", _, [row_id, operation]:
            is_published = operation == "publish" or body.get("status") == "Published"
            staff_writes.set_published(demi, kind, row_id, is_published)


@parametrize_steps("push")
def test_handle_push_recorded_push_leaves_recorded_rows(store, step):
    response = send_push(create_handler(store, step), step)

    expected_rows = dict(step.rows_after)
    for address in expected_rows.keys() - step.rows_before.keys():
        if address[0] == "projects":
            row = expected_rows[address]
            expected_rows[address] = {k: row[k] for k in row if k not in DERIVED_PROJECT_FIELDS}
    assert response._asdict() == step.response
    assert read_stored_rows(store) == expected_rows


@parametrize_steps("runChunkQueue")
def test_run_chunk_job_recorded_queue_leaves_recorded_rows(store, step):
    demi = create_handler(store, step).writer
    del demi.run_chunk_job

    for container, _, row_id in step.rows_before:
        if container == "documents":
            demi.run_chunk_job(row_id)

    assert read_stored_rows(store) == step.rows_after


@parametrize_steps("staff")
def test_staff_writes_recorded_request_leaves_recorded_rows(store, step):
    send_staff_request(create_handler(store, step).writer, step)

    assert read_stored_rows(store) == step.rows_after


@pytest.mark.parametrize(
    "case_name",
    [
        "push_unpublishes_and_republishes_project",
        "push_moves_document",
        "push_changes_document_read_then_chunks_settle",
    ],
)
def test_handle_push_changed_document_runs_chunk_job_at_once(store, case_name):
    push, chunk_job, *_ = (step for step in WRITE_STEPS if step.name.startswith(case_name))
    handler = create_handler(store, push)
    del handler.writer.run_chunk_job

    send_push(handler, push)

    assert read_stored_rows(store) == chunk_job.rows_after


def test_push_record_children_of_private_parents_get_recorded_access(store):
    state = READ_PHASES[0]
    handler = fake_demi.FakePushHandler(store, Clock())
    collection = RecordCollection(state.records.values())

    for key, record in state.records.items():
        if record["_schemaName"] != "List":
            assert handler.push_record(collection, key).status == 200

    def get_acls(rows):
        rows = (row for address, row in rows.items() if address[0] != "chunks")
        return {row["eagleId"]: row["read"] for row in rows if row.get("kind") != "List"}

    assert get_acls(read_stored_rows(store)) == get_acls(state.rows_after)
