"""A fake of the newest DEMI's push routes, and of the gateway in front of them.

It maps records with opslib's own rules. For a project it stores only presence and access.
"""

from datetime import timedelta
from http import HTTPStatus
from typing import NamedTuple

from flask import Flask, request

from opslib.common.clock import Clock
from opslib.demi.push_client import KEY_HEADER, ROUTES
from opslib.demi.store import Store
from opslib.model.access import is_sealed
from opslib.model.change import Change
from opslib.model.comparison import ApplyStatus
from opslib.model.kinds import COMMENTS, DOCUMENTS, PERIODS, PROJECTS, PUSH_KINDS, Kind
from opslib.model.parents import ParentEntry
from opslib.model.rows import CASCADE_PENDING_AT, MOVED_FROM, is_externally_owned
from opslib.model.values import (
    Record,
    Row,
    coerce_object,
    get_reference_id,
    is_object_id,
    parse_number,
    parse_timestamp,
)
from opslib.rules.access import AccessChange, compare_access, compute_acl
from opslib.rules.parents import ParentIndex, sort_by_precedence
from opslib.rules.rows import build_row
from opslib.rules.takedowns import remove_hide_marker
from opslib.sandbox.eagle_responses import flatten_project
from opslib.sandbox.fake_cascade import MAX_ATTEMPTS, cascade_access
from opslib.sandbox.pushed_rows import build_echo_row, build_project_row, limit_to_staff_restriction
from opslib.sandbox.rate_limit import FixedWindowLimiter
from opslib.sync.writer import ChangeWriter

GATEWAY_LIMIT = 300
"""Requests per minute."""

_NOTIFICATION_WINDOW = timedelta(days=7)


class PushResponse(NamedTuple):
    body: Record
    status: int = HTTPStatus.OK


def _build_error(status: int, message: str, **fields: str) -> PushResponse:
    return PushResponse({"error": message, **fields}, status)


class FakePushHandler:
    """DEMI's handling of a push, without HTTP. Thread-safe."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self._writer = ChangeWriter(store, clock)

    def handle_push(self, push_kind: str, record_id: str, body: object) -> PushResponse:
        body = coerce_object(body)
        record = coerce_object(body.get("doc"))
        if record.get("_id") != record_id:
            return _build_error(400, "The id in the path is not that of the body's doc")
        kind = PUSH_KINDS[push_kind]
        if kind is PROJECTS and not flatten_project(record).get("name"):
            return _build_error(400, "The project has no usable legislation block")
        for _ in range(MAX_ATTEMPTS):
            if response := self._attempt_push(kind, body):
                return response
        return _build_error(503, "The row changed during every attempt; send it again")

    def _attempt_push(self, kind: Kind, body: Record) -> PushResponse | None:
        """Return None after an etag conflict."""
        record, stamp = body["doc"], parse_number(body.get("pushedAt"))
        parent = self._resolve_parent(kind, record)
        copies = self._find_rows(kind, record["_id"]) or self._find_unclaimed(kind, record, parent)
        if kind is PROJECTS:  # a Track row and an `eagle-` row can share an Eagle id
            copies = sort_by_precedence(kind, copies)[:1]
        old_partitions = {row[MOVED_FROM] for row in copies if MOVED_FROM in row}
        current = [row for row in copies if kind.get_partition_key(row) not in old_partitions]
        if len(current) > 1:
            return _build_error(409, "This id is stored more than once")
        stored = current[0] if current else {}
        if kind.placement_fields and parent is None:
            noun = "comment period" if kind is COMMENTS else "project or notification"
            is_valid = is_object_id(kind.get_parent_key(record))
            code = "PARENT_NOT_FOUND" if is_valid else "PARENT_REF_INVALID"
            return _build_error(404, f"Parent {noun} not found", code=code)
        if stamp is not None and stamp < (stored_stamp := stored.get("eaglePushedAt") or 0):
            return PushResponse({"ok": True, "ignored": "stale", "eaglePushedAt": stored_stamp})
        if kind is DOCUMENTS and is_sealed(stored):
            return PushResponse({"ok": True})

        row = self._build_row(kind, body, remove_hide_marker(stored), parent)
        row |= {} if stamp is None else {"eaglePushedAt": stamp}
        is_cascade_pending = row.pop(CASCADE_PENDING_AT, None)
        [result] = self._writer.apply_changes([Change(kind, record["_id"], tuple(copies), (row,))])
        if not result.is_complete:
            is_conflict = result.status is ApplyStatus.CONFLICT
            return None if is_conflict else _build_error(500, result.error_message)
        is_access_changed = (
            not stored or compare_access(stored.get("read"), row["read"]) is not AccessChange.SAME
        )
        needs_cascade = is_access_changed or is_cascade_pending
        if needs_cascade and not cascade_access(self._store, self._clock, kind, row):
            return _build_error(500, "The row was written, but its cascade failed")
        action = "delete" if record.get("isDeleted") else "upsert"
        return PushResponse({"id": row["id"], "action": action})

    def _find_rows(self, kind: Kind, key: str) -> list[Row]:
        """Return the rows with this id, or else those that are linked to it by `eagleId`."""
        rows = [] if kind is PROJECTS else self._store.get_rows(kind.container, [key])
        return rows or list(self._store.scan_rows(kind.container, where=("eagleId", [key])))

    def _find_unclaimed(self, kind: Kind, record: Record, parent: ParentEntry | None) -> list[Row]:
        if kind is not PERIODS or parent is None:
            return []
        siblings = self._store.scan_rows(kind.container, where=(kind.partition_field, [parent.id]))
        index = ParentIndex()
        index.put_unclaimed_periods(siblings)
        row_id = index.find_unclaimed_id(record, parent)
        return self._store.get_rows(kind.container, [row_id]) if row_id else []

    def _resolve_parent(self, kind: Kind, record: Record) -> ParentEntry | None:
        if (parent_key := kind.get_parent_key(record)) is None:
            return None
        index = ParentIndex()
        for parent_kind in kind.parents:
            index.put_rows(parent_kind, parent_key, self._find_rows(parent_kind, parent_key), None)
        return index.select_parent(kind, parent_key)

    def _build_row(self, kind: Kind, body: Record, stored: Row, parent: ParentEntry | None) -> Row:
        record, parent_acl = body["doc"], parent.get_acl_for(kind) if parent else None
        if kind is PROJECTS:
            return build_project_row(record, stored)
        if stored and is_externally_owned(stored):
            return build_echo_row(kind, record, stored, parent_acl)
        if "sources" in stored:  # a push replaces the copy of Eagle's record
            stored = stored | {"sources": coerce_object(stored["sources"]) | {"eagle": {}}}
        row = build_row(
            kind,
            record,
            read=limit_to_staff_restriction(compute_acl(kind, record, parent_acl), stored),
            placement=parent.build_placement(kind) if parent else {},
            stored=stored or None,
            labels={
                item_id: name
                for field, name in coerce_object(body.get("labels")).items()
                if name and (item_id := get_reference_id(record.get(field)))
            },
            now=self._clock.now(),
        )
        is_claimed = row.get("notifiedBy") == "backfill" and not stored.get("notifiedAt")
        return self._notify_subscribers(row) if is_claimed else row

    def _notify_subscribers(self, row: Row) -> Row:
        """A backfill claims an Update to suppress the email. A push sends it, if it is recent."""
        publish_date = parse_timestamp(row["publishDate"])
        if publish_date and self._clock.now() - publish_date <= _NOTIFICATION_WINDOW:
            return row | {"notifiedBy": "demi"}
        return row | {"notifiedAt": None, "notifiedBy": None}


def create_app(handler: FakePushHandler, *, key: str, limiter: FixedWindowLimiter) -> Flask:
    """Serve `handler` under /eagle to callers that send `key`, at the rate of `limiter`."""
    app = Flask(__name__)
    push_kinds = {route: push_kind for push_kind, route in ROUTES.items()}

    @app.before_request
    def check_key() -> PushResponse | None:
        if request.headers.get(KEY_HEADER) == key:
            return None
        body = {"statusCode": 401, "message": "The subscription key is not valid"}
        return PushResponse(body, 401)

    limiter.attach(app, advertise=False)

    @app.put(f"/eagle/<any({', '.join(push_kinds)}):route>/<record_id>")
    def handle_put(route: str, record_id: str) -> PushResponse:
        return handler.handle_push(push_kinds[route], record_id, request.get_json(silent=True))

    return app
