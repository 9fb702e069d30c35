"""A fake of the newest DEMI's push routes, and of the gateway in front of them.

It maps records with opslib's own rules.
Of a project it merges only the name and the description.
"""

from datetime import timedelta
from http import HTTPStatus
from typing import NamedTuple

from flask import Flask, request

from opslib.common.clock import Clock
from opslib.demi.push_client import KEY_HEADER, ROUTES
from opslib.demi.store import Store
from opslib.errors import StoreError
from opslib.model.access import is_sealed
from opslib.model.kinds import (
    COMMENTS,
    DOCUMENTS,
    NOTIFICATIONS,
    ORGANIZATIONS,
    PERIODS,
    PROJECTS,
    PUSH_KINDS,
    UPDATES,
    Kind,
)
from opslib.model.parents import ParentEntry
from opslib.model.rows import CASCADE_PENDING_AT, is_externally_owned
from opslib.model.values import (
    Record,
    Row,
    coerce_list,
    coerce_object,
    get_reference_id,
    is_object_id,
    parse_number,
    parse_timestamp,
)
from opslib.rules.access import AccessChange, compare_access, compute_acl
from opslib.rules.parents import ParentIndex, sort_by_precedence
from opslib.rules.rows import build_row
from opslib.sandbox.eagle_responses import flatten_project
from opslib.sandbox.fake_cascade import MAX_ATTEMPTS, FakeRowWriter, get_move_marker
from opslib.sandbox.fake_public import SearchIndex
from opslib.sandbox.pushed_rows import (
    build_echo_row,
    build_project_row,
    limit_to_staff_restriction,
    select_retained_fields,
)
from opslib.sandbox.rate_limit import FixedWindowLimiter

GATEWAY_LIMIT = 300
"""Requests per minute."""

_NOTIFICATION_WINDOW = timedelta(days=7)


class PushResponse(NamedTuple):
    body: Record
    status: int = HTTPStatus.OK


def _build_error(status: int, message: str, **fields: str) -> PushResponse:
    return PushResponse({"error": message, **fields}, status)


def _needs_cascade(kind: Kind, stored: Row, row: Row) -> bool:
    if not stored or stored.get(CASCADE_PENDING_AT):
        return True
    if kind is PROJECTS:
        return set(coerce_list(stored.get("read"))) != set(row["read"])
    is_moved = kind.get_partition_key(stored) != kind.get_partition_key(row)
    return is_moved or compare_access(stored.get("read"), row["read"]) is not AccessChange.SAME


class FakePushHandler:
    """DEMI's handling of a push, without HTTP. Thread-safe."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self.writer = FakeRowWriter(store, clock)
        self.search_index: SearchIndex | None = None
        """If set, a push that creates, moves or changes the access of a row updates it at once."""

    def handle_push(self, push_kind: str, record_id: str, body: object) -> PushResponse:
        body = coerce_object(body)
        record = coerce_object(body.get("doc"))
        if record.get("_id") != record_id:
            return _build_error(400, "The id in the path is not that of the body's doc")
        kind = PUSH_KINDS[push_kind]
        if kind is PROJECTS and not flatten_project(record).get("name"):
            return _build_error(400, "The project has no usable legislation block")
        try:
            for _ in range(MAX_ATTEMPTS):
                if response := self._attempt_push(kind, body):
                    return response
        except StoreError as error:
            return _build_error(500, str(error))
        return _build_error(503, "The row changed during every attempt; send it again")

    def _attempt_push(self, kind: Kind, body: Record) -> PushResponse | None:
        """Return None after an etag conflict."""
        record, stamp = body["doc"], parse_number(body.get("pushedAt"))
        parent = self._resolve_parent(kind, record)
        copies = self._find_rows(kind, record["_id"]) or self._find_unclaimed(kind, record, parent)
        if kind is PROJECTS:  # a Track row and an `eagle-` row can share an Eagle id
            copies = sort_by_precedence(kind, copies)[:1]
        old_partitions = {row.get(get_move_marker(kind)) for row in copies} - {None}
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

        row = self._build_row(kind, body, stored, parent)
        row |= {} if stamp is None else {"eaglePushedAt": stamp}
        if not self.writer.save_row(kind, copies, row):
            return None
        needs_cascade = _needs_cascade(kind, stored, row)
        if needs_cascade and not self.writer.cascade_access(kind, row):
            return _build_error(500, "The row was written, but its cascade failed")
        if self.search_index and needs_cascade:
            self.search_index.index_pushed_row(kind, row["id"])
        action = "delete" if record.get("isDeleted") and row.get("isDeleted") else "upsert"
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
        record = body["doc"]
        is_capped = parent and (parent.kind is not NOTIFICATIONS or kind is UPDATES)
        parent_acl = list(parent.acl) if parent and is_capped else None
        if kind is PROJECTS:
            return build_project_row(record, stored) | {"updatedAt": self.writer.get_timestamp()}
        if stored and is_externally_owned(stored):
            return build_echo_row(kind, record, stored, parent_acl)
        acl = compute_acl(kind, record, parent_acl)
        if kind is ORGANIZATIONS:  # Eagle's ACL counts only when the row is created
            acl = stored.get("read", acl)
        stored = select_retained_fields(kind, stored)
        row = build_row(
            kind,
            record,
            read=limit_to_staff_restriction(acl, stored),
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
