"""The sandbox's fake DEMI, with eagle-api's side of a push and a log of the emails."""

from opslib.eagle.mongo.push_payloads import build_payload
from opslib.eagle.mongo.schemas import MODELS
from opslib.sandbox import fake_demi
from opslib.sandbox.fake_demi import create_app

__all__ = ["FakePushHandler", "create_app"]

_PUSH_KINDS = {model.name: push_kind for push_kind, model in MODELS.items()}


class FakePushHandler(fake_demi.FakePushHandler):
    def __init__(self, store, clock):
        super().__init__(store, clock)
        self.emailed = []
        """The ids of the Updates about which DEMI would have emailed subscribers."""

    def push_record(self, collection, record_id, *, pushed_at=None):
        """Push a record as eagle-api does after a write. `pushed_at` is epoch milliseconds."""
        stamp = round(self._clock.now().timestamp() * 1000) if pushed_at is None else pushed_at
        collection.refresh_records()
        record = collection.get_record(record_id)
        if record is None:
            raise KeyError(record_id)
        push_kind = _PUSH_KINDS[record["_schemaName"]]
        body = build_payload(push_kind, record, _ReferenceResolver(collection), stamp)
        return self.handle_push(push_kind, record_id, body)

    def handle_push(self, push_kind, record_id, body):
        if push_kind != _PUSH_KINDS["RecentActivity"]:
            return super().handle_push(push_kind, record_id, body)
        was_emailed = self._is_emailed(record_id)
        response = super().handle_push(push_kind, record_id, body)
        if self._is_emailed(record_id) and not was_emailed:
            self.emailed.append(record_id)
        return response

    def _is_emailed(self, update_id):
        rows = self._store.get_rows("updates", [update_id])
        return any(row.get("notifiedBy") == "demi" for row in rows)


class _ReferenceResolver:
    def __init__(self, collection):
        self._collection = collection

    def list_items(self):
        return {item["_id"]: item for item in self._collection.list_records("List")}

    def get_organizations(self, ids):
        return {key: record for key in ids if (record := self._collection.get_record(key))}
